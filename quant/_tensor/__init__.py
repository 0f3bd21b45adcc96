"""Quantized tensors and their parameters."""

from quant._tensor.comparison import assert_close, compare
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray, dequantize

__all__ = ["QArray", "QParams", "assert_close", "compare", "dequantize"]
