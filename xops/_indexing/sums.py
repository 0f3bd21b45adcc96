"""Adding up duplicates so that long float32 sums do not drift.

A scatter adds one term at a time to a running total, and each addition can lose 2**-24 of that
total. So where a slot is crowded, its sum is taken in float64, or in at most three stages of about
`LONG_SUM` terms each. Where none is, which is decided at run time, a plain scatter does it.
"""

from collections.abc import Callable
from math import prod
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from xops._compiler import thresholds, tricks
from xops._indexing.indices import HIGHEST, in_range, indexed_sizes, slice_shape
from xops._indexing.slices import count_points, keep_only, positions, put, running_sum, take
from xops.extend import may_be_split
from xops.extend._precision import LONG_SUM, widen
from xops.extend._sharding import vary_together

AddAt: TypeAlias = Callable[[Array, Array], Array]
"""Given a table and indices, adds the updates there, one at a time and in the table's dtype."""

_CROWD = LONG_SUM * 7 // 4  # A slot is crowded if it seems to have more updates than this.
_SMALL_TABLE = 8  # A table with this many updates for each slot is small.
_FEW_SLOTS = LONG_SUM // 4  # A table for each block then takes a quarter of the updates' memory.


def add(x: Array, indices: Array, updates: Array, batch_dims: int) -> Array:
    """Add `updates` into `x` without drift, on any platform."""
    x, indices, updates = vary_together([x, indices, updates])
    return add_with(_adding(updates, batch_dims), x, indices, batch_dims)


def add_with(add_at: AddAt, x: Array, indices: Array, batch_dims: int) -> Array:
    """`add_at(x, indices)` without drift. Updates that `add_at` computes need not be stored."""
    slots = prod(indexed_sizes(x.shape, indices, batch_dims))
    has_few_slots = not export.is_symbolic_dim(slots) and slots <= _FEW_SLOTS
    careful = _add_by_blocks if has_few_slots else _add_by_spilling
    return _by_crowding(careful, add_at, x, indices, batch_dims)


def add_on_cpu(x: Array, indices: Array, updates: Array, batch_dims: int) -> Array:
    """`add`, in float64 where that is the better way."""
    x, indices, updates = vary_together([x, indices, updates])
    add_at = _adding(updates, batch_dims)
    if _may_drift(x, indices, batch_dims) and _is_small_on_mesh(x, indices, batch_dims):
        return _add_in_float64(add_at, x, indices, batch_dims)
    if has_narrow_rows(x, indices, batch_dims):
        return _by_crowding(_add_in_float64, add_at, x, indices, batch_dims)
    return add(x, indices, updates, batch_dims)


def add_on_cpu_with(add_at: AddAt, x: Array, indices: Array, batch_dims: int) -> Array:
    """`add_with` on a CPU. The indices that `add_at` gets keep their shape."""
    careful = _add_in_float64 if has_narrow_rows(x, indices, batch_dims) else _add_by_spilling
    return _by_crowding(careful, add_at, x, indices, batch_dims)


def has_narrow_rows(x: Array, indices: Array, batch_dims: int) -> bool:
    """Whether the slices of `x` are so short that a CPU adds them quickly in float64."""
    width = prod(slice_shape(x.shape, indices, batch_dims))
    return not export.is_symbolic_dim(width) and width < thresholds.WIDE_ROW


def _adding(updates: Array, batch_dims: int) -> AddAt:
    return lambda x, indices: put(x, indices, widen(updates).astype(x.dtype), batch_dims, "add")


def _by_crowding(
    add_carefully: Callable[[AddAt, Array, Array, int], Array],
    add_at: AddAt,
    x: Array,
    indices: Array,
    batch_dims: int,
) -> Array:
    """Add carefully if a sum at `indices` could drift, and otherwise plainly.

    Under `vmap` both ways would run, so each op that is lowered to this has a batching rule.
    """

    def careful(x: Array) -> Array:
        return add_carefully(add_at, x, indices, batch_dims)

    def plain(x: Array) -> Array:
        return add_at(x, indices)

    if not _may_drift(x, indices, batch_dims):
        return plain(x)
    if batch_dims > 0 and may_be_split(indices):  # To agree on a branch, devices would communicate.
        return careful(x)
    crowded = is_crowded(x.shape, indices, batch_dims)
    return tricks.cond_in_place(crowded, careful, plain, x)


def _may_drift(x: Array, indices: Array, batch_dims: int) -> bool:
    """Whether the dtype and the shapes allow a sum that drifts."""
    if x.dtype not in (np.float32, np.complex64) or 0 in (*x.shape, *indices.shape):
        return False
    return _may_be_crowded(indices, batch_dims)


def _is_small_on_mesh(x: Array, indices: Array, batch_dims: int) -> bool:
    """Whether devices may share the updates to a small table, and need exchange nothing else."""
    points = count_points(indices, batch_dims)
    slots = prod(indexed_sizes(x.shape, indices, batch_dims))
    is_known = not export.is_symbolic_dim(points) and not export.is_symbolic_dim(slots)
    return may_be_split(indices) and batch_dims == 0 and is_known and points >= _SMALL_TABLE * slots


def _add_in_float64(add_at: AddAt, x: Array, indices: Array, batch_dims: int) -> Array:
    """Hold the totals in double precision, which only a CPU is sure to have."""
    with jax.enable_x64(True):
        wide = np.complex128 if jnp.iscomplexobj(x) else np.float64
        return add_at(x.astype(wide), indices).astype(x.dtype)


def _add_by_blocks(add_at: AddAt, x: Array, indices: Array, batch_dims: int) -> Array:
    """Add each block of `LONG_SUM` updates into a table of its own, and then sum the tables."""
    blocks = count_points(indices, batch_dims) // LONG_SUM + 1
    tables = jnp.zeros((*x.shape[:batch_dims], blocks, *x.shape[batch_dims:]), x.dtype)
    block = positions(indices, batch_dims) // LONG_SUM
    indices = jnp.concatenate([block[..., None], indices], -1)
    totals = add_at(tables, indices).sum(batch_dims)
    return jnp.where(totals == 0, x, x + totals)  # A slot with no update keeps its bits.


def _add_by_spilling(
    add_at: AddAt, x: Array, indices: Array, batch_dims: int, most: int = HIGHEST
) -> Array:
    """Deal the updates of each crowded slot over spare rows, and then add those rows into it.

    A slot gets a row for every `LONG_SUM // 2` of its updates, so all the spare rows together are a
    small fraction of the updates, whatever the size of the table. `most` bounds their number.
    """
    points = count_points(indices, batch_dims)
    most = most if export.is_symbolic_dim(points) else points
    if most <= LONG_SUM:
        return add_at(x, indices)
    batch, window = x.shape[:batch_dims], slice_shape(x.shape, indices, batch_dims)
    sizes, per_row = indexed_sizes(x.shape, indices, batch_dims), LONG_SUM // 2

    shares = _counts(x, indices, batch_dims) // per_row
    ends = running_sum(shares.reshape(*batch, prod(sizes))).reshape(shares.shape)
    share, end = (take(table, indices, batch_dims) for table in (shares, ends))
    crowded = (share > 1) & in_range(indices, sizes)
    choice = lax.rem(_scramble(positions(indices, batch_dims)), jnp.maximum(share, 1))
    row = keep_only(crowded, (end - share + choice)[..., None], batch_dims)

    spare = (*batch, points // per_row + 1)
    partial_sums = add_at(jnp.zeros(spare + window, x.dtype), row)
    owners = put(jnp.full((*spare, len(sizes)), -1, jnp.int32), row, indices, batch_dims, "max")
    x = add_at(x, keep_only(~crowded, indices, batch_dims))
    return _add_by_spilling(
        _adding(partial_sums, batch_dims), x, owners, batch_dims, most // per_row + 1
    )


def _counts(x: Array, indices: Array, batch_dims: int) -> Array:
    """The number of updates to each slot."""
    zeros = jnp.zeros(x.shape[: batch_dims + indices.shape[-1]], jnp.int32)
    return put(zeros, indices, jnp.ones(indices.shape[:-1], jnp.int32), batch_dims, "add")


def _may_be_crowded(indices: Array, batch_dims: int) -> bool:
    """Whether there are enough indices to crowd a slot."""
    points = count_points(indices, batch_dims)
    return export.is_symbolic_dim(points) or points > _CROWD


def is_crowded(shape: tuple[int, ...], indices: Array, batch_dims: int) -> Array:
    """Whether the indices crowd a slot of a table of this shape, in any batch entry.

    To count every index would cost as much as to scatter scalars. So one index in each
    `COUNT_STRIDE` is counted, at a place that a hash picks, so that no order or period of the
    indices hides a slot. A slot with `LONG_SUM` updates seldom counts as crowded. One with
    `SINGLE_STAGE_SUM`, the most that can safely be added in a row, is missed with a chance below
    1e-11.
    """
    sample, sizes = _sample(indices, batch_dims), indexed_sizes(shape, indices, batch_dims)
    # The slots of a large table share counters, which can only make one seem more crowded.
    counters = jnp.zeros(sample.shape[:-1], jnp.int32)
    slot, *others = jnp.unstack(sample.astype(jnp.uint32), axis=-1)
    for coordinate, size in zip(others, sizes[1:], strict=True):
        slot = slot * jnp.uint32(size) + coordinate
    counter = lax.rem(slot, jnp.uint32(counters.shape[-1])).astype(jnp.int32)
    lands = in_range(sample, sizes).astype(jnp.int32)
    counts = put(counters, counter[..., None], lands, batch_dims, "add")
    return counts.max(initial=0) > _CROWD // thresholds.COUNT_STRIDE


def _sample(indices: Array, batch_dims: int) -> Array:
    """One of each `COUNT_STRIDE` indices, in the shape `(*batch, samples, depth)`."""
    batch, points = indices.shape[:batch_dims], count_points(indices, batch_dims)
    stride = np.int32(thresholds.COUNT_STRIDE)
    block = lax.broadcasted_iota(jnp.int32, (*batch, points // int(stride) + 1, 1), batch_dims)
    place = block * stride + lax.rem(_scramble(block), stride)
    # By coordinates, since to flatten the indices could move them all between devices.
    coordinates: list[Array] = []
    for size in reversed(indices.shape[batch_dims + 1 : -1]):
        place, coordinate = jnp.divmod(place, jnp.int32(size))
        coordinates.insert(0, coordinate)
    return take(indices, jnp.concatenate([place, *coordinates], -1), batch_dims)


def _scramble(position: Array) -> Array:
    """A hash of int32 that is not negative."""
    bits = position.astype(jnp.uint32)
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * np.uint32(0x9E3779B1)  # 2**32 over the golden ratio.
    return ((bits ^ (bits >> 16)) >> 1).astype(jnp.int32)
