"""Quantized tensors and their parameters."""

from quant._tensor.calibration import calibrate
from quant._tensor.comparison import assert_close, compare
from quant._tensor.observer import Observer
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray, dequantize
from quant._tensor.quantization import apply, fake_quantize, quantize

__all__ = [
    "Observer",
    "QArray",
    "QParams",
    "apply",
    "assert_close",
    "calibrate",
    "compare",
    "dequantize",
    "fake_quantize",
    "quantize",
]
