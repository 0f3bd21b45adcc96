"""Operators that slide a window over images, or resize them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from quant._graph import layers
from quant._graph.layers.base import require
from quant._graph.tensor import Shape
from quant.tflite._operators.spelling import Operator, Options, with_settings
from xops.extend import Window

WINDOW = ("strides", "padding", "activation")


@dataclass(frozen=True)
class Sliding(Operator):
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


def _window(options: Options, shapes: Mapping[str, Shape]) -> Window:
    """Lay a window out, with "same" or "valid" made explicit."""
    images = [shapes[role] for role in ("x", "weights") if role in shapes]
    require(all(len(shape) == 4 for shape in images), "needs tensors of 4 axes", *images)
    cells = options["window"] if "window" in options else shapes["weights"][1:3]
    strides, dilation = options["strides"], options.get("dilation", (1, 1))
    require(max(*cells, *strides, *dilation) < 2**15, "absurd window", cells)
    return Window.over("its window", shapes["x"], cells, strides, options["padding"], dilation)


_SAMPLING = ("align_corners", "half_pixel_centers")

OPERATORS: dict[str, Operator] = {
    "AVERAGE_POOL_2D": Sliding(layers.AveragePool, table="Pool2D", options=("window", *WINDOW)),
    "MAX_POOL_2D": Sliding(layers.MaxPool, table="Pool2D", options=("window", *WINDOW)),
    "RESIZE_BILINEAR": with_settings(
        layers.ResizeBilinear, "size", table="ResizeBilinear", options=_SAMPLING, version=3
    ),
    "RESIZE_NEAREST_NEIGHBOR": with_settings(
        layers.ResizeNearest, "size", table="ResizeNearestNeighbor", options=_SAMPLING, version=3
    ),
}
