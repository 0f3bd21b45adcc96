"""Quantized tensors and models, which train in JAX and can match a deployment runtime's bits."""

from quant import _compat, tflite  # noqa: F401  (`_compat` acts on import.)
from quant._autoquant import Scheme, autoquant, quantize_weights, sensitivity
from quant._calibration import Observer, calibrate
from quant._convert import AccuracyWarning, convert
from quant._model import Model
from quant._ops import (
    add,
    apply,
    avg_pool,
    concatenate,
    conv,
    depthwise_conv,
    dot_general,
    einsum,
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
    stack,
    sub,
)
from quant._tensor import QArray, QParams, assert_close, compare, dequantize

__all__ = [
    "AccuracyWarning",
    "Model",
    "Observer",
    "QArray",
    "QParams",
    "Scheme",
    "add",
    "apply",
    "assert_close",
    "autoquant",
    "avg_pool",
    "calibrate",
    "compare",
    "concatenate",
    "conv",
    "convert",
    "depthwise_conv",
    "dequantize",
    "dot_general",
    "einsum",
    "fake_quantize",
    "matmul",
    "max_pool",
    "mean",
    "mul",
    "pad",
    "quantize",
    "quantize_weights",
    "requantize",
    "resize",
    "sensitivity",
    "softmax",
    "stack",
    "sub",
    "tflite",
]
