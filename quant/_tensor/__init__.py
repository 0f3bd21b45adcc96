"""Quantized tensors and their parameters."""
