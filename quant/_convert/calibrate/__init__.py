"""From data to the parameters of each activation."""
