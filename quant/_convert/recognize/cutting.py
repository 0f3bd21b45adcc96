"""Slices of a draft's values."""

from collections.abc import Mapping
from math import prod

from quant._graph import draft, layers
from quant._graph.draft import Value

_MOST_SLICED_AXES = 4  # In TFLite Micro.


def cut(x: Value, cells: Mapping[int, range]) -> Value:
    """Some cells along some axes after the first, and the whole of the others."""
    cells = {axis: kept for axis, kept in cells.items() if kept != range(x.shape[axis])}
    if not cells:
        return x
    if len(x.shape) <= _MOST_SLICED_AXES:
        every = [cells.get(axis, range(size)) for axis, size in enumerate(x.shape)]
        return draft.apply(layers.StridedSlice(tuple(map(_bounds, every)), _sizes(every)), x=x)
    for axis, kept in cells.items():
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        merged = draft.reshape(x, (before[0], prod(before[1:]), x.shape[axis], prod(after)))
        x = draft.reshape(cut(merged, {2: kept}), (*before, len(kept), *after))
    return x


def _bounds(cells: range) -> tuple[int, int, int]:
    """The start, stop and step, with a stop right after the last cell."""
    step = cells.step if len(cells) > 1 else 1
    return cells[0], cells[-1] + (1 if step > 0 else -1), step


def _sizes(cells: list[range]) -> tuple[int, ...]:
    return tuple(map(len, cells))
