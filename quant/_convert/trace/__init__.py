"""From a function to a flat graph of primitives."""
