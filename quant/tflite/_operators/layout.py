"""Operators that only move values: reshapes, joins, pads, slices, gathers and selects."""

from collections.abc import Mapping

import numpy as np

from quant._graph import layers
from quant._graph.layers.base import require
from quant._graph.tensor import Shape
from quant.tflite._operators.base import Operator, Options, with_settings

_BOUNDS = ("begin", "end", "steps")
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


class _Reshape(Operator):
    def to_layer(self, options: Options, shapes: Mapping[str, Shape]) -> layers.Layer:
        is_scalar = options["new_shape"] == (0,) and 0 not in shapes["x"]  # As old files spell it.
        return super().to_layer({"new_shape": ()} if is_scalar else options, shapes)


class _Pack(Operator):
    def to_layer(self, options: Options, shapes: Mapping[str, Shape]) -> layers.Layer:
        count = options["values_count"]
        require(count == len(shapes), f"it must have {count} inputs", len(shapes))
        return super().to_layer({"axis": options["axis"]}, shapes)

    def from_layer(self, layer: layers.Layer, shapes: Mapping[str, Shape]) -> Options:
        return super().from_layer(layer, shapes) | {"values_count": len(shapes)}


class _StridedSlice(Operator):
    """Each entry of the bounds is an item of a NumPy index, and the masks say of which sort."""

    def to_layer(self, options: Options, shapes: Mapping[str, Shape]) -> layers.Layer:
        x, bounds = shapes["x"], [options[name] for name in _BOUNDS]
        alike = len({np.shape(bound) for bound in bounds}) == 1 and np.ndim(bounds[0]) == 1
        require(alike and all(options["steps"]), "needs a start, end and step an axis", *bounds)
        sorts = [_sort(options, entry) for entry in range(len(bounds[0]))]
        sorts += [] if "ellipsis" in sorts else ["ellipsis"]
        skipped = len(x) - sorts.count("shrink_axis") - sorts.count("slice")
        require(skipped >= 0 and sorts.count("ellipsis") == 1, "it has too many axes", x, *bounds)

        cells: list[range] = []
        shape: list[int] = []
        for entry, sort in enumerate(sorts):
            rest = x[len(cells) :]
            if sort == "ellipsis":
                cells += map(range, rest[:skipped])
                shape += rest[:skipped]
            elif sort == "new_axis":
                shape.append(1)
            elif sort == "shrink_axis":
                cells.append(_one_cell(options, entry, rest[0]))
            else:
                cells.append(_cells(options, entry, rest[0]))
                shape.append(len(cells[-1]))
        return layers.StridedSlice(tuple((r.start, r.stop, r.step) for r in cells), tuple(shape))

    def from_layer(self, layer: layers.Layer, shapes: Mapping[str, Shape]) -> Options:
        assert isinstance(layer, layers.StridedSlice)
        entries: list[tuple[tuple[int, int, int], tuple[str, ...]]] = []
        sizes = list(layer.new_shape)
        for bounds, length in zip(layer.ranges, shapes["x"], strict=True):
            cells = range(*bounds)
            while len(cells) != 1 and sizes[0] == 1:
                entries.append(((0, 0, 1), ("new_axis_mask",)))
                sizes.pop(0)
            if sizes[:1] != [len(cells)]:
                entries.append(((cells[0], cells[0] + 1, 1), ("shrink_axis_mask",)))
                continue
            # Open ends let the axis grow with the batch, and let a backward slice reach cell 0.
            ends = ("end_mask",) if cells.stop in (-1, length) else ()
            entries.append((bounds, ends) if sizes.pop(0) else ((0, 0, 1), ()))
        entries += [((0, 0, 1), ("new_axis_mask",))] * len(sizes)
        options: Options = {name: [e[0][i] for e in entries] for i, name in enumerate(_BOUNDS)}
        for mask in _MASKS:
            options[mask] = sum(1 << i for i, (_, masks) in enumerate(entries) if mask in masks)
        return options | {"offset": False}


def _sort(options: Options, entry: int) -> str:
    sorts = ("ellipsis", "new_axis", "shrink_axis")
    return next((sort for sort in sorts if options[f"{sort}_mask"] >> entry & 1), "slice")


def _one_cell(options: Options, entry: int, length: int) -> range:
    begin, step = options["begin"][entry], options["steps"][entry]
    begin = 0 if options["begin_mask"] >> entry & 1 else begin
    require(-length <= begin < length and step > 0, f"an index must be one of {length}", begin)
    return range(begin % length, begin % length + 1)


def _cells(options: Options, entry: int, length: int) -> range:
    begin, end, step = (options[name][entry] for name in _BOUNDS)
    begin = None if options["begin_mask"] >> entry & 1 else begin
    if options["end_mask"] >> entry & 1:
        end = None
    elif options["offset"]:  # The end counts from the start.
        end = max(range(length)[begin::step].start + end, -1)
        end = None if end == -1 and step < 0 else max(end, 0)
    return range(length)[begin:end:step]


OPERATORS: dict[str, Operator] = {
    "RESHAPE": _Reshape(
        layers.Reshape,
        ("x", "new_shape"),
        settings=("new_shape",),
        optional=("new_shape",),  # Old files have it among the options instead.
        table="Reshape",
        options=("new_shape",),
    ),
    "SQUEEZE": Operator(layers.Squeeze, table="Squeeze", options=("squeeze_dims",)),
    "EXPAND_DIMS": with_settings(layers.ExpandDims, "axis"),
    "TRANSPOSE": with_settings(layers.Transpose, "permutation"),
    "REVERSE_V2": with_settings(layers.Reverse, "axes"),
    "CONCATENATION": Operator(
        layers.Concatenate, inputs=None, table="Concatenation", options=("axis", "activation")
    ),
    "PACK": _Pack(layers.Pack, inputs=None, table="Pack", options=("values_count", "axis")),
    "PAD": with_settings(layers.Pad, "widths"),
    "PADV2": Operator(layers.PadWith, ("x", "widths", "value"), settings=("widths",)),
    "MIRROR_PAD": with_settings(layers.MirrorPad, "widths", table="MirrorPad", options=("mode",)),
    "FILL": Operator(layers.Fill, ("new_shape", "x"), settings=("new_shape",)),
    "BROADCAST_TO": with_settings(layers.BroadcastTo, "new_shape"),
    "TILE": with_settings(layers.Tile, "multiples"),
    "DEPTH_TO_SPACE": Operator(layers.DepthToSpace, table="DepthToSpace", options=("block_size",)),
    "SPACE_TO_DEPTH": Operator(layers.SpaceToDepth, table="SpaceToDepth", options=("block_size",)),
    "SPACE_TO_BATCH_ND": with_settings(layers.SpaceToBatch, "block", "widths"),
    "BATCH_TO_SPACE_ND": with_settings(layers.BatchToSpace, "block", "widths"),
    "STRIDED_SLICE": _StridedSlice(
        layers.StridedSlice,
        ("x", *_BOUNDS),
        settings=_BOUNDS,
        table="StridedSlice",
        options=(*_MASKS, "offset"),
    ),
    "SLICE": with_settings(layers.Slice, "begin", "size"),
    "DYNAMIC_UPDATE_SLICE": Operator(layers.UpdateSlice, ("x", "update", "starts")),
    "SPLIT": Operator(
        layers.Split, ("axis", "x"), settings=("axis",), table="Split", options=("num_splits",)
    ),
    "SPLIT_V": with_settings(
        layers.SplitUnevenly, "sizes", "axis", table="SplitV", options=("num_splits",)
    ),
    "UNPACK": Operator(layers.Unpack, table="Unpack", options=("num", "axis")),
    "GATHER": Operator(
        layers.Gather, ("x", "indices"), table="Gather", options=("axis", "batch_dims")
    ),
    "GATHER_ND": Operator(layers.GatherNd, ("x", "indices")),
    "EMBEDDING_LOOKUP": Operator(layers.EmbeddingLookup, ("indices", "x")),
    "SCATTER_ND": Operator(
        layers.ScatterNd, ("indices", "x", "new_shape"), settings=("new_shape",)
    ),
    "ONE_HOT": Operator(
        layers.OneHot,
        ("indices", "depth", "on", "off"),
        settings=("depth",),
        table="OneHot",
        options=("axis",),
    ),
    "SELECT": Operator(layers.SelectRows, ("condition", "a", "b")),
    "SELECT_V2": Operator(layers.Select, ("condition", "a", "b")),
}
