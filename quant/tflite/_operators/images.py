"""Operators on images: convolutions, pools and resizes."""

from collections.abc import Mapping

import numpy as np

from quant._graph import layers
from quant._graph.layers.base import require
from quant._graph.tensor import Shape
from quant.tflite._operators.base import Operator, Options, with_settings
from xops.extend import Window

_INPUTS = ("x", "weights", "bias")
_WINDOW = ("strides", "padding", "activation")
_SAMPLING = ("align_corners", "half_pixel_centers")


class _Windowed(Operator):
    """An operator that names its padding, where its layer has a `Window`."""

    def to_layer(self, options: Options, shapes: Mapping[str, Shape]) -> layers.Layer:
        spelled = ("window", "strides", "padding", "dilation", "depth_multiplier")
        others = {name: value for name, value in options.items() if name not in spelled}
        return super().to_layer({**others, "window": _window(options, shapes)}, shapes)

    def from_layer(self, layer: layers.Layer, shapes: Mapping[str, Shape]) -> Options:
        options = super().from_layer(layer, shapes)
        window = options["window"]
        options |= {"window": window.shape, "strides": window.strides, "dilation": window.dilation}
        options["padding"] = "same" if np.any(window.padding) else "valid"
        if isinstance(layer, layers.DepthwiseConv):
            options["depth_multiplier"] = shapes["weights"][3] // shapes["x"][3]
        return options


class _TransposedConv(_Windowed):
    """Its window slides over its result, so the file gives the result's shape."""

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


def _window(options: Options, shapes: Mapping[str, Shape]) -> Window:
    """Lay a window out, with "same" or "valid" made explicit."""
    images = [shapes[role] for role in ("x", "weights") if role in shapes]
    require(all(len(shape) == 4 for shape in images), "needs tensors of 4 axes", *images)
    cells = options["window"] if "window" in options else shapes["weights"][1:3]
    strides, dilation = options["strides"], options.get("dilation", (1, 1))
    require(max(*cells, *strides, *dilation) < 2**15, "absurd window", cells)
    return Window.over("its window", shapes["x"], cells, strides, options["padding"], dilation)


OPERATORS: dict[str, Operator] = {
    "CONV_2D": _Windowed(
        layers.Conv,
        _INPUTS,
        optional=("bias",),
        table="Conv2D",
        options=(*_WINDOW, "dilation", "quantized_bias_type"),
    ),
    "DEPTHWISE_CONV_2D": _Windowed(
        layers.DepthwiseConv,
        _INPUTS,
        optional=("bias",),
        table="DepthwiseConv2D",
        options=(*_WINDOW, "dilation", "depth_multiplier"),
    ),
    "TRANSPOSE_CONV": _TransposedConv(
        layers.TransposedConv,
        ("output_shape", "weights", "x", "bias"),
        settings=("output_shape",),
        optional=("bias",),
        table="TransposeConv",
        options=(*_WINDOW, "quantized_bias_type"),
    ),
    "AVERAGE_POOL_2D": _Windowed(layers.AveragePool, table="Pool2D", options=("window", *_WINDOW)),
    "MAX_POOL_2D": _Windowed(layers.MaxPool, table="Pool2D", options=("window", *_WINDOW)),
    "RESIZE_BILINEAR": with_settings(
        layers.ResizeBilinear, "size", table="ResizeBilinear", options=_SAMPLING
    ),
    "RESIZE_NEAREST_NEIGHBOR": with_settings(
        layers.ResizeNearest, "size", table="ResizeNearestNeighbor", options=_SAMPLING
    ),
}
