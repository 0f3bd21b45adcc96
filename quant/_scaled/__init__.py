"""Integer ops that rescale an accumulator."""

from quant._scaled.elementwise import add, mul, requantize, sub
from quant._scaled.linear import conv, depthwise_conv, matmul

__all__ = ["add", "conv", "depthwise_conv", "matmul", "mul", "requantize", "sub"]
