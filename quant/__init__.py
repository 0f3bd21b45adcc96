"""Affine int8 tensors that compute what a deployment runtime computes."""

from quant import _compat, tflite  # noqa: F401  (`_compat` acts on import.)
from quant._calibration import Observer, calibrate
from quant._convert import convert
from quant._model import Model
from quant._ops import (
    add,
    apply,
    avg_pool,
    concatenate,
    conv,
    depthwise_conv,
    fake_quantize,
    matmul,
    max_pool,
    mean,
    mul,
    pad,
    quantize,
    requantize,
    resize,
    softmax,
    sub,
)
from quant._tensor import QArray, QParams, assert_close, compare, dequantize

__all__ = [
    "Model",
    "Observer",
    "QArray",
    "QParams",
    "add",
    "apply",
    "assert_close",
    "avg_pool",
    "calibrate",
    "compare",
    "concatenate",
    "conv",
    "convert",
    "depthwise_conv",
    "dequantize",
    "fake_quantize",
    "matmul",
    "max_pool",
    "mean",
    "mul",
    "pad",
    "quantize",
    "requantize",
    "resize",
    "softmax",
    "sub",
    "tflite",
]
