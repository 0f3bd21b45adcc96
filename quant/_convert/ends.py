"""A model's inputs and outputs: their names, and the dtypes that `io` gives them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from quant._convert.float_model import INT8, UINT8, FloatModel
from quant._graph import layers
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


def dtypes_of_ends(graph: Graph, io: str | None, pixels: Iterable[str]) -> dict[str, np.dtype]:
    """The inputs and outputs whose dtype does not follow from the layers beside them."""
    reals = [name for name in (*graph.inputs, *graph.outputs) if graph.tensors[name].is_real]
    return (dict.fromkeys(reals, np.dtype(io)) if io else {}) | dict.fromkeys(pixels, UINT8)


def last_joins(model: FloatModel) -> set[str]:
    """The layers that only join and rearrange an output's parts.

    If they compute in floats, each part keeps a range of its own.
    """
    makers = {node.results[0]: node for node in model.graph.nodes}
    found, stack = set(), list(model.graph.outputs)
    while stack:
        names = [stack.pop()]
        while (node := makers.get(names[-1])) and isinstance(node.layer, _REARRANGEMENTS):
            names.append(node.operands["x"])
        is_join = node is not None and isinstance(node.layer, layers.Concatenate)
        if node and is_join and model.pinned.keys().isdisjoint(names) and names[-1] not in found:
            found.update(names)
            stack += node.operands.values()
    return found


def neighbours(model: FloatModel) -> dict[str, str]:
    """For each uint8 input or output, the int8 tensor beside it, whose grid it takes."""
    found = {}
    for node in model.graph.nodes:
        if isinstance(node.layer, layers.Quantize):
            x, (y,) = node.operands["x"], node.results
            for end, inner in (x, y), (y, x):
                if (model.dtype(end), model.dtype(inner)) == (UINT8, INT8):
                    found[end] = inner
    # An output that is fed back and its input must be alike, whatever is beside them.
    return {end: inner for end, inner in found.items() if end not in _fed_back(model)}


def _fed_back(model: FloatModel) -> set[str]:
    return {*model.feedback, *model.feedback.values()}
