"""The ops on quantized tensors. Users reach some of them, and a model's layers all.

A family has one file, with its public functions, their float twins and a `RuleTable` of each
runtime's arithmetic. They share `operands` (checking arguments), `rules` (the tables), `results`
(the result's parameters and activation), `lookup`, `elementwise`, `accumulator` and `bias`.
"""

from quant._ops import accelerators, cpu, operators, selecting  # noqa: F401  # Importing them installs them.
from quant._ops.activations import hard_swish, leaky_relu, logistic, relu, relu6, tanh
from quant._ops.addition import add, add_layer, sub, sub_layer
from quant._ops.averaging import mean
from quant._ops.bias import Bias
from quant._ops.concatenation import concatenate, concatenation_layer
from quant._ops.contraction import dot_general, einsum
from quant._ops.convolution import conv, depthwise_conv
from quant._ops.dense import matmul
from quant._ops.hybrid import hybrid_conv, hybrid_depthwise_conv, hybrid_matmul, hybrid_phase_conv
from quant._ops.multiplication import mul
from quant._ops.normalizing import softmax, softmax_layer
from quant._ops.padding import pad
from quant._ops.pooling import avg_pool, max_pool
from quant._ops.quantization import apply, fake_quantize, quantize, quantize_layer
from quant._ops.requantization import requantize
from quant._ops.resizing import resize, resize_bilinear, resize_nearest
from quant._ops.results import activate, clamp

__all__ = [
    "Bias",
    "activate",
    "add",
    "add_layer",
    "apply",
    "avg_pool",
    "clamp",
    "concatenate",
    "concatenation_layer",
    "conv",
    "depthwise_conv",
    "dot_general",
    "einsum",
    "fake_quantize",
    "hard_swish",
    "hybrid_conv",
    "hybrid_depthwise_conv",
    "hybrid_matmul",
    "hybrid_phase_conv",
    "leaky_relu",
    "logistic",
    "matmul",
    "max_pool",
    "mean",
    "mul",
    "pad",
    "quantize",
    "quantize_layer",
    "relu",
    "relu6",
    "requantize",
    "resize",
    "resize_bilinear",
    "resize_nearest",
    "softmax",
    "softmax_layer",
    "sub",
    "sub_layer",
    "tanh",
]
