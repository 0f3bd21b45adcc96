"""Quantized tensors and their parameters."""

from quant._tensor.calibration import calibrate
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray, dequantize
from quant._tensor.quantization import apply, fake_quantize, quantize

__all__ = ["QArray", "QParams", "apply", "calibrate", "dequantize", "fake_quantize", "quantize"]
