"""Faster lowerings for a CPU. Importing registers them, and no result depends on it."""

from quant._ops.cpu import convolution, matmul

__all__ = ["convolution", "matmul"]
