"""Affine int8 tensors that compute what a deployment runtime computes."""

from quant import tflite
from quant._convert import convert
from quant._kernels import avg_pool, concatenate, max_pool, mean, pad, resize, softmax
from quant._model import Model
from quant._scaled import add, conv, depthwise_conv, matmul, mul, requantize, sub
from quant._tensor import (
    Observer,
    QArray,
    QParams,
    apply,
    assert_close,
    calibrate,
    compare,
    dequantize,
    fake_quantize,
    quantize,
)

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
