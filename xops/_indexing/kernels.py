"""Gathers and scatters in `lax`, on int32 coordinates. Those out of range are dropped.

A table has shape `(*batch, *indexed, *slice)`, its indices `(*batch, *points, len(indexed))`, and
the values that they select `(*batch, *points, *slice)`.
"""

from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops import extend
from xops._indexing.arguments import per_slice, widen
from xops._indexing.indices import in_range, indexed_sizes, slice_shape
from xops._indexing.runs import Runs

_SCATTERS: dict[str, Any] = {
    "set": lax.scatter,
    "add": lax.scatter_add,
    "mul": lax.scatter_mul,
    "min": lax.scatter_min,
    "max": lax.scatter_max,
}
_COMBINE: dict[str, Any] = {
    "add": jnp.add,
    "mul": jnp.multiply,
    "min": jnp.minimum,
    "max": jnp.maximum,
}
REDUCTIONS = tuple(_SCATTERS)
_UNROLLED_WIDTHS = range(32, 80)


def identity(reduce: str, dtype: Any) -> np.ndarray:
    """The value that a reduction other than `"set"` leaves everything unchanged with."""
    if reduce in ("add", "mul"):
        return np.array(reduce == "mul", dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).max if reduce == "min" else jnp.iinfo(dtype).min, dtype)
    if dtype == jnp.bool_:
        return np.array(reduce == "min")
    return np.array(np.inf if reduce == "min" else -np.inf, dtype)


def gather(x: Array, indices: Array, batch_dims: int) -> Array:
    """The slices of `x` at `indices`, and zeros for those out of range."""
    values = _take(x, indices, batch_dims)
    valid = in_range(indices, indexed_sizes(x.shape, indices, batch_dims))
    return jnp.where(per_slice(valid, values), values, np.zeros((), x.dtype))


def gather_on_cpu(x: Array, indices: Array, batch_dims: int) -> Array:
    """`gather`, with a test for each column where that keeps the copy of a row vectorized.

    LLVM unrolls a cheap loop over such a row into scalar moves, which take twice as long.
    """
    width = x.shape[-1] if slice_shape(x.shape, indices, batch_dims) else 0
    if not isinstance(width, int) or width not in _UNROLLED_WIDTHS:
        return gather(x, indices, batch_dims)
    values = _take(x, indices, batch_dims)

    def columns(value: Any) -> Array:
        return extend.materialize(lax.broadcast_to_rank(jnp.full(width, value), values.ndim))

    valid = in_range(indices, indexed_sizes(x.shape, indices, batch_dims))
    flag = per_slice(valid.astype(jnp.int32), values)
    keep = flag > columns(np.int32(0))
    if width < 48:  # A shorter row needs more work, so it gets a test that always passes.
        keep &= flag < columns(np.int32(2))
    return jnp.where(keep, values, columns(np.zeros((), x.dtype)))


def _take(x: Array, indices: Array, batch_dims: int, unique: bool = False) -> Array:
    window = slice_shape(x.shape, indices, batch_dims)
    if 0 in x.shape:
        return jnp.zeros(indices.shape[:-1] + window, x.dtype)
    values, indexed, batch = _axes(x, indices, batch_dims)
    numbers = lax.GatherDimensionNumbers(values, indexed, indexed, batch, batch)
    sizes = (1,) * (x.ndim - len(window)) + window
    return lax.gather(x, indices, numbers, sizes, unique_indices=unique, mode="clip")


def _put(
    x: Array, indices: Array, updates: Array, batch_dims: int, reduce: str, unique: bool = False
) -> Array:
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


def update_serially(
    x: Array, indices: Array, updates: Array, batch_dims: int, reduce: str, deterministic: bool
) -> Array:
    """Combine `updates` into `x` by one scatter, which a CPU applies in order."""
    if reduce in ("add", "mul"):
        return _put(widen(x), indices, widen(updates), batch_dims, reduce).astype(x.dtype)
    return _put(x, indices, updates, batch_dims, reduce)


def update_in_parallel(
    x: Array, indices: Array, updates: Array, batch_dims: int, reduce: str, deterministic: bool
) -> Array:
    """Combine `updates` into `x` on a device that applies a scatter in any order."""
    if reduce == "set":
        position = positions(indices, batch_dims)
        last = jnp.full(x.shape[: batch_dims + indices.shape[-1]], -1, jnp.int32)
        last = update_in_parallel(last, indices, position, batch_dims, "max", deterministic)
        indices = _keep(_take(last, indices, batch_dims) == position, indices, batch_dims)
        return _put(x, indices, updates, batch_dims, reduce, unique=True)
    if not deterministic or 0 in indices.shape:
        return update_serially(x, indices, updates, batch_dims, reduce, deterministic)
    runs, values = _sort(indices, widen(updates), batch_dims)
    totals = runs.scan(_COMBINE[reduce], values, identity(reduce, values.dtype), side=-1)
    ends = _keep(~runs.continues(1), runs.indices, batch_dims)
    return _put(widen(x), ends, totals, batch_dims, reduce, unique=True).astype(x.dtype)


def product_of_others(indices: Array, updates: Array, batch_dims: int) -> Array:
    """For each update, the product of the others at its index.

    Nothing is divided, so it is right with zeros, and so are its derivatives.
    """
    if 0 in indices.shape:
        return updates
    runs, values = _sort(indices, updates, batch_dims)
    one = identity("mul", values.dtype)
    before, after = (
        runs.neighbour(runs.scan(jnp.multiply, values, one, side), side, one) for side in (-1, 1)
    )
    place = positions(runs.order, batch_dims)
    inverse = _put(place, runs.order, place, batch_dims, "set", unique=True)
    return _take(before * after, inverse[..., None], batch_dims, unique=True).reshape(updates.shape)


def positions(indices: Array, batch_dims: int) -> Array:
    """The place of each index among those of its batch entry, in row-major order."""
    points = indices.shape[batch_dims:-1]
    place = jnp.arange(prod(points), dtype=jnp.int32).reshape(points)
    return jnp.broadcast_to(place, indices.shape[:-1])


def _keep(keep: Array, indices: Array, batch_dims: int) -> Array:
    """Move the indices that are not kept out of range, each to a place of its own."""
    return jnp.where(keep[..., None], indices, ~positions(indices, batch_dims)[..., None])


def _sort(indices: Array, updates: Array, batch_dims: int) -> tuple[Runs, Array]:
    flat = (*indices.shape[:batch_dims], prod(indices.shape[batch_dims:-1]))
    runs = Runs(indices.reshape(*flat, indices.shape[-1]))
    updates = updates.reshape(*flat, *updates.shape[indices.ndim - 1 :])
    return runs, _take(updates, runs.order, batch_dims, unique=True)
