"""Quantized tensors and their parameters."""

__all__: list[str] = []
