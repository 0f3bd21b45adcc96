"""What LiteRT and TFLite Micro ignore or refuse in layers on int16 codes."""

from collections.abc import Iterator, Mapping

import numpy as np

from quant._arithmetic.ratios import nearest_power
from quant._graph import layers
from quant._graph.tensor import Tensor

# The layers whose int16 kernels take no zero point: in any runtime, and in just some.
_NO_ZERO_POINT = (
    layers.Absolute,
    layers.BatchMatMul,
    layers.Concatenate,
    layers.Conv,
    layers.DepthwiseConv,
    layers.Logistic,
    layers.Multiply,
    layers.Relu,
    layers.Rsqrt,
    layers.Softmax,
    layers.Tanh,
    layers.TransposedConv,
)
_NONE_IN_LITERT = (
    layers.Additive,
    layers.Dense,
    layers.Dequantize,
    layers.Exp,
    layers.LeakyRelu,
    layers.Log,
    layers.Quantize,
    layers.Reduction,
    layers.Relu6,
    layers.Sqrt,
)
_NONE_IN_MICRO = (layers.Pad,)


def of_layer(
    layer: layers.Layer, operands: Mapping[str, Tensor], result: Tensor, runtime: str
) -> Iterator[str]:
    """Each such thing about any layer."""
    if isinstance(layer, layers.Weighted) and operands["x"].kind == "int16" and "bias" in operands:
        yield from _of_bias(layer, operands["bias"], runtime)
    if isinstance(layer, layers.Additive) and layer.shifts:
        yield from _of_shifts(operands["a"], operands["b"], result, runtime)
    yield from _of_zero_points(layer, operands, result, runtime)


def _of_bias(layer: layers.Weighted, bias: Tensor, runtime: str) -> Iterator[str]:
    """LiteRT checks the option, and TFLite Micro goes by the bias alone."""
    if runtime != "tflite_micro" and layer.bias_type not in (None, bias.kind):
        yield f"an {bias.kind} bias, where its quantized_bias_type is {layer.bias_type}"
    reads_only_int64 = runtime == "tflite_micro" and isinstance(layer, layers.TransposedConv)
    if reads_only_int64 and bias.kind == "int32":
        yield "int16 activations and an int32 bias"


def _of_shifts(a: Tensor, b: Tensor, result: Tensor, runtime: str) -> Iterator[str]:
    """Where all scales are powers of two, LiteRT can only shift one input to the right."""
    exponents, are_powers = nearest_power(np.array([a.scale, b.scale, result.scale], np.float32))
    if runtime != "tflite_micro" and are_powers.all() and exponents[:2].max() != exponents[2]:
        yield "pot_scale_int16, and an output whose scale is not the larger of the inputs'"


def _of_zero_points(
    layer: layers.Layer, operands: Mapping[str, Tensor], result: Tensor, runtime: str
) -> Iterator[str]:
    """Most int16 kernels insist on zero points of 0, or assume them."""
    tensors = [result, *(tensor for role, tensor in operands.items() if role != "weights")]
    wide = [tensor for tensor in tensors if tensor.kind == "int16"]
    if len(wide) < len(tensors) and isinstance(layer, layers.Quantize | layers.Softmax):
        return
    insisting = _NO_ZERO_POINT + (_NONE_IN_MICRO if runtime == "tflite_micro" else _NONE_IN_LITERT)
    if isinstance(layer, insisting) and any(any(tensor.zero_point) for tensor in wide):
        yield "int16 codes with a zero point"
