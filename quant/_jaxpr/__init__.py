"""Reading the jaxpr of a user's function."""
