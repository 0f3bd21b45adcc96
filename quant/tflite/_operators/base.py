"""`Operator`: how the inputs and options of a LiteRT operator map to those of a layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias, TypeVar

import numpy as np

from quant._graph import layers
from quant._graph.layers.base import require
from quant._graph.tensor import Shape, Tensor

Input = TypeVar("Input")

Options: TypeAlias = dict[str, Any]
"""An operator's options and settings, under LiteRT's names in snake case."""

# The options for which a layer has another name than LiteRT.
_RENAMED = {
    "adj_x": "transpose_a",
    "adj_y": "transpose_b",
    "asymmetric_quantize_inputs": "asymmetric",
    "num": "count",
    "num_splits": "count",
    "pot_scale_int16": "shifts",
    "proj_clip": "projection_clip",
    "quantized_bias_type": "bias_type",
    "recurrent_activation": "activation",
    "squeeze_dims": "axes",
}


@dataclass(frozen=True)
class Operator:
    """A LiteRT operator. One whose options are not simply its layer's has a subclass.

    Attributes:
        layer: The type of layer that it computes.
        inputs: A name for each of its inputs, in order. Each is an operand of the layer or one of
            `settings`. `None` if it takes any number of operands.
        settings: The inputs that are options of the layer: integers that are constant, or are
            computed from shapes.
        optional: The inputs that a file may leave out.
        table: The name of its table of options, without "Options".
        options: The options in that table that matter.
        reads_intermediates: Whether its options include "intermediates": the scale and zero
            point, or `None`, of each tensor that its kernel keeps to itself.
    """

    layer: type[layers.Layer]
    inputs: tuple[str, ...] | None = ("x",)
    settings: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    table: str = ""
    options: tuple[str, ...] = ()
    reads_intermediates: bool = False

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
        operands, settings = self.name_inputs(inputs)
        extra = [entry for entry in inputs[len(self.inputs) :] if entry is not None]
        return not extra and {*operands, *settings} >= set(self.inputs) - set(self.optional)

    def read_custom(self, raw: bytes) -> Options:
        """The options of a custom operator from their bytes, or a `ValueError`."""
        return {}

    def to_layer(self, options: Options, shapes: Mapping[str, Shape]) -> layers.Layer:
        """The layer for some options and operands' shapes, or a `ValueError` if they do not fit."""
        options = {_RENAMED.get(name, name): value for name, value in options.items()}
        if "axes" in options:
            options["axes"] = tuple(np.ravel(options["axes"]).astype(int).tolist())
        for name in options.keys() & {"axis", "depth", "k"}:
            require(np.size(options[name]) == 1, f"needs one {name}", options[name])
            options[name] = np.ravel(options[name]).item()
        return self.layer(**options)

    def with_types(
        self, layer: layers.Layer, operands: Mapping[str, Tensor], result: Tensor
    ) -> layers.Layer:
        """What `to_layer` gave, with the options that follow from the types of its tensors."""
        return layer

    def from_layer(self, layer: layers.Layer, shapes: Mapping[str, Shape]) -> Options:
        """The options of a layer that is legal in LiteRT."""
        options = {option.name: getattr(layer, option.name) for option in fields(layer)}
        return options | {
            name: options[_RENAMED[name]] for name in self.options if name in _RENAMED
        }


def with_settings(layer: type[layers.Layer], *settings: str, **others: Any) -> Operator:
    """An operator whose inputs are `x` and then settings."""
    return Operator(layer, ("x", *settings), settings, **others)
