"""Integer ops that rescale an accumulator."""

from quant._scaled.convolution import conv, depthwise_conv
from quant._scaled.dense import matmul
from quant._scaled.elementwise import add, mul, requantize, sub

__all__ = ["add", "conv", "depthwise_conv", "matmul", "mul", "requantize", "sub"]
