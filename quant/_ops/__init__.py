"""The ops on quantized tensors. Users reach some of them, and a model's layers all.

A family has one file, with its public functions, their float twins and a `RuleTable` of each
runtime's arithmetic. They share `operands` (checking arguments), `rules` (the tables), `results`
(the result's parameters and activation), `lookup`, `elementwise`, `accumulator` and `bias`.
"""

from quant._ops import accelerators, cpu, operators, selecting  # noqa: F401  # Importing them installs them.
from quant._ops.activations import hard_swish, leaky_relu, logistic, relu, relu6, tanh
from quant._ops.addition import add, add_layer, sub, sub_layer
from quant._ops.averaging import mean
from quant._ops.batch_matmul import batch_matmul
from quant._ops.bias import Bias
from quant._ops.concatenation import concatenate, stack
from quant._ops.contraction import dot_general, einsum
from quant._ops.convolution import conv, depthwise_conv
from quant._ops.dense import matmul
from quant._ops.differences import comparable, squared_difference
from quant._ops.division import div
from quant._ops.float_conv import float_conv_layer
from quant._ops.float_functions import apply
from quant._ops.hybrid import (
    hybrid_conv,
    hybrid_depthwise_conv,
    hybrid_matmul,
    hybrid_transposed_conv,
)
from quant._ops.multiplication import mul
from quant._ops.normalizing import softmax, softmax_layer
from quant._ops.padding import pad
from quant._ops.phases import Phases
from quant._ops.piecewise import (
    absolute,
    clip_to_one,
    float_clip_to_one,
    float_prelu,
    negate,
    prelu,
)
from quant._ops.pooling import avg_pool, max_pool
from quant._ops.quantization import fake_quantize, quantize, quantize_layer
from quant._ops.requantization import requantize
from quant._ops.resizing import resize, resize_bilinear, resize_nearest
from quant._ops.results import activate, clamp
from quant._ops.roots import rsqrt, sqrt
from quant._ops.rows import float_l2_normalize, l2_normalize, log_softmax
from quant._ops.totals import product, total
from quant._ops.transcendentals import elu, exp, gelu, log
from quant._ops.transposed_conv import transposed_conv
from quant._ops.weighted import conv_layer, dense_layer, depthwise_conv_layer

__all__ = [
    "Bias",
    "Phases",
    "absolute",
    "activate",
    "add",
    "add_layer",
    "apply",
    "avg_pool",
    "batch_matmul",
    "clamp",
    "clip_to_one",
    "comparable",
    "concatenate",
    "conv",
    "conv_layer",
    "dense_layer",
    "depthwise_conv",
    "depthwise_conv_layer",
    "div",
    "dot_general",
    "einsum",
    "elu",
    "exp",
    "fake_quantize",
    "float_clip_to_one",
    "float_conv_layer",
    "float_l2_normalize",
    "float_prelu",
    "gelu",
    "hard_swish",
    "hybrid_conv",
    "hybrid_depthwise_conv",
    "hybrid_matmul",
    "hybrid_transposed_conv",
    "l2_normalize",
    "leaky_relu",
    "log",
    "log_softmax",
    "logistic",
    "matmul",
    "max_pool",
    "mean",
    "mul",
    "negate",
    "pad",
    "prelu",
    "product",
    "quantize",
    "quantize_layer",
    "relu",
    "relu6",
    "requantize",
    "resize",
    "resize_bilinear",
    "resize_nearest",
    "rsqrt",
    "softmax",
    "softmax_layer",
    "sqrt",
    "squared_difference",
    "stack",
    "sub",
    "sub_layer",
    "tanh",
    "total",
    "transposed_conv",
]
