"""Choosing the precision of each layer."""
