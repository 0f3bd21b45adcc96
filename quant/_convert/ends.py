"""A model's inputs and outputs: their names, and the dtypes that `io` gives them."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from quant._graph import draft, layers
from quant._graph.draft import Operation, Value
from quant._graph.graph import Graph

_REARRANGEMENTS = layers.Reshape, layers.Transpose


def checked_names(kind: str, given: Any, default: Sequence[str]) -> list[str]:
    """The names of the inputs or the outputs, according to `kind`."""
    if given is None:
        return list(default)
    is_list = isinstance(given, Sequence) and not isinstance(given, str)
    if not is_list or not all(isinstance(name, str) and name for name in given):
        raise TypeError(
            f"convert: `{kind}_names` must be a list of strings that are not empty, got {given!r}."
        )
    if len(given) != len(default):
        raise ValueError(
            f"convert: `{kind}_names` must have a name for each of the {len(default)} {kind}s, "
            f"got {len(given)}."
        )
    return list(given)


def add_conversions(
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    pinned: Container[Value],
    io: str,
    pixels: Container[int],
) -> tuple[list[Value], list[Value]]:
    """The inputs and outputs of a draft, with layers between them and its int8 tensors.

    The inputs at the places `pixels` have such a layer whatever `io` is, and integers have none.
    """
    ends, indices = list(inputs), {x for x in inputs if x.dtype != np.float32}
    for i, x in enumerate(inputs):
        if i in pixels or (io != "int8" and x not in indices):
            ends[i] = Value(x.shape)
            x.maker = Operation(layers.Quantize(), {"x": ends[i]})
            x.maker.results = [x]
    if io == "int8":
        return ends, list(outputs)
    for operation in draft.in_order(outputs):
        gives_indices = isinstance(operation.layer, layers.ArgMax | layers.ArgMin)
        if gives_indices or indices.issuperset(operation.operands.values()):
            indices.update(operation.results)

    def converted(y: Value) -> Value:
        return _in_float(y, pinned) if io == "float32" else draft.apply(layers.Quantize(), x=y)

    return ends, [y if y in indices else converted(y) for y in outputs]


def dtypes_of_ends(graph: Graph, io: str) -> dict[str, np.dtype]:
    """The real activations that are not int8, in a graph that went through `add_conversions`."""
    if io == "int8":
        return {}
    floats = (n.results[0] for n in graph.nodes if isinstance(n.layer, layers.Dequantize))
    names = (*graph.inputs, *graph.outputs, *graph.downstream(floats))
    return {name: np.dtype(io) for name in names if graph.tensors[name].is_real}


def neighbours(graph: Graph, dtypes: Mapping[str, np.dtype]) -> dict[str, str]:
    """For each uint8 input or output, the int8 tensor beside it, whose grid it takes."""
    found = {}
    for node in graph.nodes:
        if isinstance(node.layer, layers.Quantize):
            x, (y,) = node.operands["x"], node.results
            for end, inner in (x, y), (y, x):
                if end in dtypes and dtypes[end] == np.uint8 and inner not in dtypes:
                    found[end] = inner
    return found


def _in_float(y: Value, pinned: Container[Value]) -> Value:
    """An output as floats. Parts are joined last, so that each keeps a range of its own."""
    source = y
    while source not in pinned and (maker := source.made_by(*_REARRANGEMENTS)):
        source = maker.x
    join = None if source in pinned else source.made_by(layers.Concatenate)
    if y.maker is None or join is None or any(x.data is not None for x in join.operands.values()):
        return draft.apply(layers.Dequantize(), x=y)
    return y.maker.but(None, **{role: _in_float(x, pinned) for role, x in y.maker.operands.items()})
