"""From primitives to a float graph of layers."""
