"""How each LiteRT operator spells a layer. Reading and writing both go by this table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias, TypeVar

import numpy as np

from quant._graph import layers
from quant._graph.layers.base import require
from quant._graph.tensor import Shape
from xops.extend import Window

Input = TypeVar("Input")

Options: TypeAlias = dict[str, Any]
"""An operator's options and settings, under LiteRT's names in snake case."""


@dataclass(frozen=True)
class Operator:
    """A LiteRT operator.

    Attributes:
        layer: The type of layer that it is.
        inputs: A name for each of its inputs, in order. Each is an operand of the layer or one of
            `settings`. `None` if it takes any number of operands.
        settings: The inputs that are constant integers, and options of the layer.
        optional: The inputs that a file may leave out.
        table: The name of its table of options, without "Options".
        options: The options in that table that matter.
        version: The operator version that LiteRT's int8 kernel needs.
    """

    layer: type[layers.Layer]
    inputs: tuple[str, ...] | None = ("x",)
    settings: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    table: str = ""
    options: tuple[str, ...] = ()
    version: int = 2

    def name_inputs(
        self, inputs: Sequence[Input | None]
    ) -> tuple[dict[str, Input], dict[str, Input]]:
        """The operands and the settings among some inputs, by name. `None` is one left out."""
        if self.inputs is None:
            named = layers.Concatenate.operands(inputs)
        else:
            named = dict(zip(self.inputs, inputs, strict=False))
        given = {name: entry for name, entry in named.items() if entry is not None}
        operands = {name: entry for name, entry in given.items() if name not in self.settings}
        return operands, {name: entry for name, entry in given.items() if name in self.settings}

    def takes(self, inputs: Sequence[object | None]) -> bool:
        """Whether these are all the inputs that the operator needs, and no more."""
        if self.inputs is None:
            return bool(inputs) and None not in inputs
        given = {
            name for name, entry in zip(self.inputs, inputs, strict=False) if entry is not None
        }
        extra = [entry for entry in inputs[len(self.inputs) :] if entry is not None]
        return not extra and given >= set(self.inputs) - set(self.optional)

    def to_layer(self, options: Options, shapes: Mapping[str, Shape]) -> layers.Layer:
        """The layer for some options and operands' shapes, or a `ValueError` if they misfit."""
        options = dict(options)
        options.pop("depth_multiplier", None)  # The shapes say it too.
        if "padding" in options:
            options = {"window": _window(options, shapes), "activation": options["activation"]}
        if "squeeze_dims" in options:
            options["axes"] = options.pop("squeeze_dims")
        if "axes" in options:
            options["axes"] = tuple(np.ravel(options["axes"]).astype(int).tolist())
        if "axis" in options:
            require(np.size(options["axis"]) == 1, "needs one axis", options["axis"])
            options["axis"] = np.ravel(options["axis"]).item()
        if options.get("new_shape") == (0,):  # How old files spell a scalar.
            options["new_shape"] = ()
        return self.layer(**options)

    def from_layer(self, layer: layers.Layer, shapes: Mapping[str, Shape]) -> Options:
        """The options of a layer that is legal in LiteRT."""
        options = {field.name: getattr(layer, field.name) for field in fields(layer)}
        if isinstance(layer, layers.Windowed):
            window = layer.window
            options |= {"window": window.shape, "strides": window.strides}
            options["dilation"] = window.dilation
            options["padding"] = "same" if np.any(window.padding) else "valid"
        if isinstance(layer, layers.DepthwiseConv):
            options["depth_multiplier"] = shapes["weights"][3] // shapes["x"][3]
        if isinstance(layer, layers.Squeeze):
            options["squeeze_dims"] = layer.axes
        return options


def _window(options: Options, shapes: Mapping[str, Shape]) -> Window:
    """Lay a window out, with "same" or "valid" made explicit."""
    images = [shapes[role] for role in ("x", "weights") if role in shapes]
    require(all(len(shape) == 4 for shape in images), "needs tensors of 4 axes", *images)
    cells = options["window"] if "window" in options else shapes["weights"][1:3]
    strides, dilation = options["strides"], options.get("dilation", (1, 1))
    require(max(*cells, *strides, *dilation) < 2**15, "absurd window", cells)
    return Window.over("its window", shapes["x"], cells, strides, options["padding"], dilation)


def _weighted(layer: type[layers.Layer], table: str, *options: str, version: int) -> Operator:
    inputs = ("x", "weights", "bias")
    return Operator(
        layer, inputs, optional=("bias",), table=table, options=options, version=version
    )


def _binary(layer: type[layers.Layer], table: str) -> Operator:
    return Operator(layer, ("a", "b"), table=table, options=("activation",))


def _with_setting(layer: type[layers.Layer], setting: str, **others: Any) -> Operator:
    """An operator whose second input is a setting."""
    return Operator(layer, ("x", setting), settings=(setting,), **others)


_WINDOW = ("strides", "padding", "activation")
_SAMPLING = ("align_corners", "half_pixel_centers")

OPERATORS: dict[str, Operator] = {
    "CONV_2D": _weighted(layers.Conv, "Conv2D", *_WINDOW, "dilation", version=3),
    "DEPTHWISE_CONV_2D": _weighted(
        layers.DepthwiseConv, "DepthwiseConv2D", *_WINDOW, "dilation", "depth_multiplier", version=3
    ),
    "FULLY_CONNECTED": _weighted(
        layers.Dense, "FullyConnected", "activation", "keep_num_dims", version=5
    ),
    "ADD": _binary(layers.Add, "Add"),
    "SUB": _binary(layers.Subtract, "Sub"),
    "MUL": _binary(layers.Multiply, "Mul"),
    "AVERAGE_POOL_2D": Operator(layers.AveragePool, table="Pool2D", options=("window", *_WINDOW)),
    "MAX_POOL_2D": Operator(layers.MaxPool, table="Pool2D", options=("window", *_WINDOW)),
    "MEAN": _with_setting(layers.Mean, "axes", table="Reducer", options=("keep_dims",)),
    "SOFTMAX": Operator(layers.Softmax, table="Softmax", options=("beta",)),
    "LOGISTIC": Operator(layers.Logistic),
    "TANH": Operator(layers.Tanh),
    "HARD_SWISH": Operator(layers.HardSwish, version=1),
    "RELU": Operator(layers.Relu),
    "RELU6": Operator(layers.Relu6),
    "LEAKY_RELU": Operator(layers.LeakyRelu, table="LeakyRelu", options=("alpha",)),
    "RESHAPE": _with_setting(
        layers.Reshape,
        "new_shape",
        optional=("new_shape",),  # Old files have it among the options instead.
        table="Reshape",
        options=("new_shape",),
        version=1,
    ),
    "SQUEEZE": Operator(layers.Squeeze, table="Squeeze", options=("squeeze_dims",), version=1),
    "EXPAND_DIMS": _with_setting(layers.ExpandDims, "axis", version=1),
    "TRANSPOSE": _with_setting(layers.Transpose, "permutation"),
    "PAD": _with_setting(layers.Pad, "widths"),
    "CONCATENATION": Operator(
        layers.Concatenate, inputs=None, table="Concatenation", options=("axis", "activation")
    ),
    "RESIZE_BILINEAR": _with_setting(
        layers.ResizeBilinear, "size", table="ResizeBilinear", options=_SAMPLING, version=3
    ),
    "RESIZE_NEAREST_NEIGHBOR": _with_setting(
        layers.ResizeNearest, "size", table="ResizeNearestNeighbor", options=_SAMPLING, version=3
    ),
    "ARG_MAX": _with_setting(layers.ArgMax, "axis", table="ArgMax"),
    "QUANTIZE": Operator(layers.Quantize, version=1),
    "DEQUANTIZE": Operator(layers.Dequantize),
}

NAMES: dict[type[layers.Layer], str] = {entry.layer: name for name, entry in OPERATORS.items()}
"""The operator that each type of layer is written as."""
