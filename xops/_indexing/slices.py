"""One gather or one scatter in `lax`, on int32 coordinates. A scatter drops those out of range.

A table has shape `(*batch, *indexed, *slice)`, its indices `(*batch, *points, len(indexed))`, and
the values that they select `(*batch, *points, *slice)`.
"""

from collections.abc import Callable
from math import prod

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops._indexing.indices import slice_shape

_SCATTERS: dict[str, Callable[..., Array]] = {
    "set": lax.scatter,
    "add": lax.scatter_add,
    "mul": lax.scatter_mul,
    "min": lax.scatter_min,
    "max": lax.scatter_max,
}


def take(x: Array, indices: Array, batch_dims: int, unique: bool = False) -> Array:
    """The slices of `x` at `indices`, which are clipped into range."""
    window = slice_shape(x.shape, indices, batch_dims)
    if 0 in x.shape:
        return jnp.zeros(indices.shape[:-1] + window, x.dtype)
    values, indexed, batch = _axes(x, indices, batch_dims)
    numbers = lax.GatherDimensionNumbers(values, indexed, indexed, batch, batch)
    sizes = (1,) * (x.ndim - len(window)) + window
    return lax.gather(x, indices, numbers, sizes, unique_indices=unique, mode="clip")


def put(
    x: Array, indices: Array, updates: Array, batch_dims: int, reduce: str, unique: bool = False
) -> Array:
    """`x` with the updates combined into it, one at a time and in its own dtype."""
    if 0 in x.shape or 0 in updates.shape:
        return x
    if x.dtype == jnp.bool_:
        reduce = {"add": "max", "mul": "min"}.get(reduce, reduce)
    values, indexed, batch = _axes(x, indices, batch_dims)
    numbers = lax.ScatterDimensionNumbers(values, indexed, indexed, batch, batch)
    return _SCATTERS[reduce](x, indices, updates, numbers, unique_indices=unique, mode="drop")


def _axes(x: Array, indices: Array, batch_dims: int) -> list[tuple[int, ...]]:
    """The slice axes of the values, the indexed axes of the table, and the batch axes."""
    first, end = indices.ndim - 1, batch_dims + indices.shape[-1]
    axes = range(first, first + x.ndim - end), range(batch_dims, end), range(batch_dims)
    return [tuple(group) for group in axes]


def count_points(indices: Array, batch_dims: int) -> int:
    """The number of indices in each batch entry, which may be symbolic."""
    return prod(indices.shape[batch_dims:-1])


def positions(indices: Array, batch_dims: int) -> Array:
    """The place of each index among those of its batch entry, in row-major order."""
    points = indices.shape[batch_dims:-1]
    place = jnp.arange(prod(points), dtype=jnp.int32).reshape(points)
    return jnp.broadcast_to(place, indices.shape[:-1])


def keep_only(keep: Array, indices: Array, batch_dims: int) -> Array:
    """Move the indices that are not kept out of range, each to a place of its own."""
    return jnp.where(keep[..., None], indices, ~positions(indices, batch_dims)[..., None])


def running_sum(x: Array) -> Array:
    """The cumulative sum of int32 along the last axis."""
    # The cuda lowering of `jnp.cumsum` aborts the CPU's compiler in JAX 0.12.
    n, others = x.shape[-1], x.ndim - 1
    window, padding = [1] * others + [n], [(0, 0)] * others + [(n - 1, 0)]
    return lax.reduce_window(x, np.int32(0), lax.add, window, [1] * x.ndim, padding)
