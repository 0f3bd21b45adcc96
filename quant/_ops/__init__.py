"""The ops on quantized tensors. Users reach some of them, and a model's layers all."""

from quant._ops.activations import hard_swish, leaky_relu, logistic, relu, relu6, tanh
from quant._ops.averaging import mean
from quant._ops.bias import Bias
from quant._ops.convolution import conv, depthwise_conv
from quant._ops.dense import matmul
from quant._ops.elementwise import add, mul, requantize, sub
from quant._ops.layout import concatenate, concatenation_layer, pad
from quant._ops.normalizing import softmax, softmax_layer
from quant._ops.output import activate, clamp
from quant._ops.pooling import avg_pool, max_pool
from quant._ops.quantization import apply, fake_quantize, quantize
from quant._ops.resizing import resize, resize_bilinear, resize_nearest

__all__ = [
    "Bias",
    "activate",
    "add",
    "apply",
    "avg_pool",
    "clamp",
    "concatenate",
    "concatenation_layer",
    "conv",
    "depthwise_conv",
    "fake_quantize",
    "hard_swish",
    "leaky_relu",
    "logistic",
    "matmul",
    "max_pool",
    "mean",
    "mul",
    "pad",
    "quantize",
    "relu",
    "relu6",
    "requantize",
    "resize",
    "resize_bilinear",
    "resize_nearest",
    "softmax",
    "softmax_layer",
    "sub",
    "tanh",
]
