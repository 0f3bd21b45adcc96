"""Operators that sum products."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from quant._graph import layers
from quant._graph.layers.base import require
from quant._graph.tensor import Shape
from quant.tflite._operators.spelling import Operator, Options
from quant.tflite._operators.windows import WINDOW, Sliding


@dataclass(frozen=True)
class Transposed(Sliding):
    """An operator whose window slides over its result, whose shape it is told."""

    def to_layer(self, options: Options, shapes: Mapping[str, Shape]) -> layers.Layer:
        others = dict(options)
        shape = others.pop("output_shape")
        is_images = np.shape(shape) == (4,) and min(shape) > 0
        require(is_images, "the output's shape must be 4 positive sizes", shape)
        fits = shape[:1] == shapes["x"][:1] and shape[3:] == shapes["weights"][:1]
        require(fits, "the output must have the input's batch and the weights' channels", shape)
        return super().to_layer(others, {**shapes, "x": shape})

    def from_layer(self, layer: layers.Layer, shapes: Mapping[str, Shape]) -> Options:
        return super().from_layer(layer, shapes) | {"output_shape": layer.shape(**shapes)}


_INPUTS = ("x", "weights", "bias")
_BIAS_TYPE = {"quantized_bias_type": "bias_type"}
_ASYMMETRIC = {"asymmetric_quantize_inputs": "asymmetric"}

OPERATORS: dict[str, Operator] = {
    "BATCH_MATMUL": Operator(
        layers.BatchMatMul,
        ("a", "b"),
        table="BatchMatMul",
        options=("adj_x", "adj_y", *_ASYMMETRIC),
        renamed={"adj_x": "transpose_a", "adj_y": "transpose_b", **_ASYMMETRIC},
    ),
    "CONV_2D": Sliding(
        layers.Conv,
        _INPUTS,
        optional=("bias",),
        table="Conv2D",
        options=(*WINDOW, "dilation", *_BIAS_TYPE),
        renamed=_BIAS_TYPE,
        version=3,
    ),
    "DEPTHWISE_CONV_2D": Sliding(
        layers.DepthwiseConv,
        _INPUTS,
        optional=("bias",),
        table="DepthwiseConv2D",
        options=(*WINDOW, "dilation", "depth_multiplier"),
        version=3,
    ),
    "FULLY_CONNECTED": Operator(
        layers.Dense,
        _INPUTS,
        optional=("bias",),
        table="FullyConnected",
        options=("activation", "keep_num_dims", *_ASYMMETRIC, *_BIAS_TYPE),
        renamed=_ASYMMETRIC | _BIAS_TYPE,
        version=5,
    ),
    "TRANSPOSE_CONV": Transposed(
        layers.TransposedConv,
        ("output_shape", "weights", "x", "bias"),
        settings=("output_shape",),
        optional=("bias",),
        table="TransposeConv",
        options=(*WINDOW, *_BIAS_TYPE),
        renamed=_BIAS_TYPE,
        version=4,
    ),
}
