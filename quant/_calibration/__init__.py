"""Choosing parameters for an array, or for a stream of batches."""
