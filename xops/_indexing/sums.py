"""Adding up duplicates so that long float32 sums do not drift.

A scatter adds one term at a time to a running total, and each addition can lose 2**-24 of that
total. So no total here takes much more than `LONG_SUM` terms. A longer sum is a sum of
partial sums, in at most three stages.
"""

from math import prod
from typing import Final, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from xops._compiler import thresholds
from xops._indexing.indices import HIGHEST, in_range, indexed_sizes, slice_shape
from xops._indexing.sharding import auto_mesh
from xops._indexing.slices import count_points, keep_only, positions, put, running_sum, take
from xops.extend._precision import LONG_SUM

Precise: TypeAlias = bool | Literal["counted"]

COUNTED: Final = "counted"
"""A value of `precise` for sums that share their indices, so that one count can serve them all.

A CPU then takes care only if some slot is crowded.
"""

_SMALL_RESULT = 8  # With this many updates for each slot, a sum is precise without being asked.
_FEW_SLOTS = LONG_SUM // 4  # A table for each block then takes a quarter of the updates' memory.


def add(x: Array, indices: Array, updates: Array, batch_dims: int, precise: Precise) -> Array:
    """Add `updates` into `x`, without drift if `precise` or if `x` is small beside them."""
    points = count_points(indices, batch_dims)
    most = HIGHEST if export.is_symbolic_dim(points) else points
    if most <= LONG_SUM or not needs_care(x, indices, batch_dims, precise):
        return put(x, indices, updates, batch_dims, "add")
    slots = prod(indexed_sizes(x.shape, indices, batch_dims))
    if not export.is_symbolic_dim(slots) and slots <= _FEW_SLOTS:
        return _add_by_blocks(x, indices, updates, batch_dims)
    return _add_by_spilling(x, indices, updates, batch_dims, most)


def add_on_cpu(
    x: Array, indices: Array, updates: Array, batch_dims: int, precise: Precise
) -> Array:
    """`add`, in float64 where that is the better way."""
    if precise == COUNTED and auto_mesh(indices) is None:  # Devices would have to agree.
        return lax.cond(
            _counts(x, indices, batch_dims).max(initial=0) <= LONG_SUM,
            lambda: put(x, indices, updates, batch_dims, "add"),
            lambda: add_on_cpu(x, indices, updates, batch_dims, precise=True),
        )
    if not needs_care(x, indices, batch_dims, precise) or not suits_float64(x, indices, batch_dims):
        return add(x, indices, updates, batch_dims, precise)
    with jax.enable_x64(True):
        wide = np.complex128 if jnp.iscomplexobj(x) else np.float64
        return put(x.astype(wide), indices, updates.astype(wide), batch_dims, "add").astype(x.dtype)


def suits_float64(x: Array, indices: Array, batch_dims: int) -> bool:
    """Whether a CPU should add in float64, which is slow on wide rows but adds no collective."""
    width = prod(slice_shape(x.shape, indices, batch_dims))
    narrow = not export.is_symbolic_dim(width) and width < thresholds.WIDE_ROW
    return narrow or auto_mesh(indices) is not None


def needs_care(x: Array, indices: Array, batch_dims: int, precise: Precise) -> bool:
    """Whether the sums could drift, and must not."""
    if x.dtype not in (np.float32, np.complex64) or 0 in (*x.shape, *indices.shape):
        return False
    points = count_points(indices, batch_dims)
    if precise or export.is_symbolic_dim(points):
        return True
    slots = prod(indexed_sizes(x.shape, indices, batch_dims))
    return points > LONG_SUM and (export.is_symbolic_dim(slots) or points >= _SMALL_RESULT * slots)


def _counts(x: Array, indices: Array, batch_dims: int) -> Array:
    """The number of updates to each slot."""
    zeros = jnp.zeros(x.shape[: batch_dims + indices.shape[-1]], jnp.int32)
    return put(zeros, indices, jnp.ones(indices.shape[:-1], jnp.int32), batch_dims, "add")


def _add_by_blocks(x: Array, indices: Array, updates: Array, batch_dims: int) -> Array:
    """Add each block of `LONG_SUM` updates into a table of its own, and then sum the tables."""
    blocks = count_points(indices, batch_dims) // LONG_SUM + 1
    tables = jnp.zeros((*x.shape[:batch_dims], blocks, *x.shape[batch_dims:]), x.dtype)
    block = positions(indices, batch_dims) // LONG_SUM
    indices = jnp.concatenate([block[..., None], indices], -1)
    totals = put(tables, indices, updates, batch_dims, "add").sum(batch_dims)
    return jnp.where(totals == 0, x, x + totals)  # A slot with no update keeps its bits.


def _add_by_spilling(x: Array, indices: Array, updates: Array, batch_dims: int, most: int) -> Array:
    """Deal the updates of each crowded slot over spare rows, and then add those rows into it.

    A slot gets a row for every `LONG_SUM // 2` of its updates, so all the spare rows together are a
    small fraction of the updates, whatever the size of the table. `most` bounds their number.
    """
    if most <= LONG_SUM:
        return put(x, indices, updates, batch_dims, "add")
    batch, window = x.shape[:batch_dims], slice_shape(x.shape, indices, batch_dims)
    sizes, per_row = indexed_sizes(x.shape, indices, batch_dims), LONG_SUM // 2

    shares = _counts(x, indices, batch_dims) // per_row
    ends = running_sum(shares.reshape(*batch, prod(sizes))).reshape(shares.shape)
    share, end = (take(table, indices, batch_dims) for table in (shares, ends))
    crowded = (share > 1) & in_range(indices, sizes)
    choice = lax.rem(_scramble(positions(indices, batch_dims)), jnp.maximum(share, 1))
    row = keep_only(crowded, (end - share + choice)[..., None], batch_dims)

    spare = (*batch, count_points(indices, batch_dims) // per_row + 1)
    partial_sums = put(jnp.zeros(spare + window, x.dtype), row, updates, batch_dims, "add")
    owners = put(jnp.full((*spare, len(sizes)), -1, jnp.int32), row, indices, batch_dims, "max")
    x = put(x, keep_only(~crowded, indices, batch_dims), updates, batch_dims, "add")
    return _add_by_spilling(x, owners, partial_sums, batch_dims, most // per_row + 1)


def _scramble(position: Array) -> Array:
    """A hash that is not negative, so that indices with a period still fill all rows evenly."""
    bits = position.astype(jnp.uint32)
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * np.uint32(0x9E3779B1)  # 2**32 over the golden ratio.
    return ((bits ^ (bits >> 16)) >> 1).astype(jnp.int32)
