"""Operators that reshape, reorder, join, pad and repeat tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

from quant._graph import layers
from quant._graph.layers.base import require
from quant._graph.tensor import Shape
from quant.tflite._operators.spelling import Operator, Options, with_settings


@dataclass(frozen=True)
class _Reshape(Operator):
    def to_layer(self, options: Options, shapes: Mapping[str, Shape]) -> layers.Layer:
        is_scalar = options["new_shape"] == (0,) and 0 not in shapes["x"]  # As old files spell it.
        return super().to_layer({"new_shape": ()} if is_scalar else options, shapes)


@dataclass(frozen=True)
class _Pack(Operator):
    def to_layer(self, options: Options, shapes: Mapping[str, Shape]) -> layers.Layer:
        count = options["values_count"]
        require(count == len(shapes), f"it must have {count} inputs", len(shapes))
        return super().to_layer({"axis": options["axis"]}, shapes)

    def from_layer(self, layer: layers.Layer, shapes: Mapping[str, Shape]) -> Options:
        return super().from_layer(layer, shapes) | {"values_count": len(shapes)}


OPERATORS: dict[str, Operator] = {
    "RESHAPE": _Reshape(
        layers.Reshape,
        ("x", "new_shape"),
        settings=("new_shape",),
        optional=("new_shape",),  # Old files have it among the options instead.
        table="Reshape",
        options=("new_shape",),
        version=1,
    ),
    "SQUEEZE": Operator(
        layers.Squeeze,
        table="Squeeze",
        options=("squeeze_dims",),
        renamed={"squeeze_dims": "axes"},
        version=1,
    ),
    "EXPAND_DIMS": with_settings(layers.ExpandDims, "axis", version=1),
    "TRANSPOSE": with_settings(layers.Transpose, "permutation"),
    "REVERSE_V2": with_settings(layers.Reverse, "axes", version=3),
    "CONCATENATION": Operator(
        layers.Concatenate, inputs=None, table="Concatenation", options=("axis", "activation")
    ),
    "PACK": _Pack(layers.Pack, inputs=None, table="Pack", options=("values_count", "axis")),
    "PAD": with_settings(layers.Pad, "widths"),
    "PADV2": Operator(layers.PadWith, ("x", "widths", "value"), settings=("widths",)),
    "MIRROR_PAD": with_settings(layers.MirrorPad, "widths", table="MirrorPad", options=("mode",)),
    "FILL": Operator(layers.Fill, ("new_shape", "x"), settings=("new_shape",), version=3),
    "BROADCAST_TO": with_settings(layers.BroadcastTo, "new_shape", version=3),
    "TILE": with_settings(layers.Tile, "multiples", version=3),
    "DEPTH_TO_SPACE": Operator(layers.DepthToSpace, table="DepthToSpace", options=("block_size",)),
    "SPACE_TO_DEPTH": Operator(layers.SpaceToDepth, table="SpaceToDepth", options=("block_size",)),
    "SPACE_TO_BATCH_ND": with_settings(layers.SpaceToBatch, "block", "widths", version=3),
    "BATCH_TO_SPACE_ND": with_settings(layers.BatchToSpace, "block", "widths", version=3),
}
