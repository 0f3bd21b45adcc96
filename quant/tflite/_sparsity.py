"""Sparse tensors, which store a tree of the places that have values.

Each level of the tree is an axis of the tensor's grid of blocks, or an axis within a block. A
dense level has every index below each node, and a compressed one lists some.
"""

from math import prod

import numpy as np

from quant._graph.layers.base import require
from quant._graph.tensor import Shape
from quant.tflite._schema import Table, freeze, schema


def stored_places(sparsity: Table, shape: Shape) -> np.ndarray:
    """Where each stored value lies in the flat dense tensor, or a `ValueError`."""
    places = np.zeros(1, np.int64)
    for level, size, stride in _levels(sparsity, shape):
        if level.format == schema().DimensionType.DENSE:
            require(
                level.denseSize == size, f"a dense level must have size {size}", level.denseSize
            )
            places = np.add.outer(places, stride * np.arange(size)).ravel()
            continue
        ends, indices = _vector(level.arraySegments), _vector(level.arrayIndices)
        fits = len(ends) == len(places) + 1 and ends[0] == 0 and ends[-1] == len(indices)
        require(fits and np.all(np.diff(ends) >= 0), "the segments must cut up the indices", ends)
        require(
            np.all((indices >= 0) & (indices < size)), f"an index must be below {size}", indices
        )
        places = np.repeat(places, np.diff(ends)) + stride * indices
        require(len(np.unique(places)) == len(places), "an index must not repeat", indices)
    return places


def storing_everything(shape: Shape) -> Table:
    """The sparsity of a tensor whose values are all stored, in order."""
    levels = [schema().DimensionMetadataT(schema().DimensionType.DENSE, size) for size in shape]
    return schema().SparsityParametersT(list(range(len(shape))), [], levels)


def _levels(sparsity: Table, shape: Shape) -> list[tuple[Table, int, int]]:
    """Each level from the root, with its size and the distance between its indices."""
    order, blocked = freeze(sparsity.traversalOrder), freeze(sparsity.blockMap)
    rank, levels = len(shape), sparsity.dimMetadata or []
    whole = sorted(order) == list(range(rank + len(blocked))) and len(levels) == len(order)
    require(whole, "the levels must name each axis once", order)
    distinct = len(set(blocked)) == len(blocked) and set(blocked) <= set(range(rank))
    require(distinct, "the blocks must lie along its axes", blocked)

    axes = [(size, prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]
    for axis in blocked:
        (size, stride), block = axes[axis], levels[order.index(len(axes))].denseSize
        require(block > 0 and size % block == 0, f"a block must divide {size}", block)
        axes[axis] = size // block, stride * block
        axes.append((block, stride))
    return [(level, *axes[axis]) for level, axis in zip(levels, order, strict=True)]


def _vector(table: Table) -> np.ndarray:
    values = getattr(table, "values", None)
    return np.asarray([] if values is None else values, np.int64)
