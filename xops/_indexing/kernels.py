"""The lowerings of a gather and of an update, for the CPU and for accelerators."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops import extend
from xops._compiler import thresholds
from xops._indexing import sums
from xops._indexing.arguments import per_slice
from xops._indexing.dtypes import identity
from xops._indexing.indices import in_range, indexed_sizes, slice_shape
from xops._indexing.runs import Runs
from xops._indexing.slices import count_points, keep_only, positions, put, take
from xops.extend._precision import widen

_COMBINE: dict[str, Any] = {
    "add": jnp.add,
    "mul": jnp.multiply,
    "min": jnp.minimum,
    "max": jnp.maximum,
}


def gather(x: Array, indices: Array, batch_dims: int) -> Array:
    """The slices of `x` at `indices`, and zeros for those out of range."""
    values = take(x, indices, batch_dims)
    valid = in_range(indices, indexed_sizes(x.shape, indices, batch_dims))
    return jnp.where(per_slice(valid, values), values, identity("add", x.dtype))


def gather_on_cpu(x: Array, indices: Array, batch_dims: int) -> Array:
    """`gather`, with a test for each column where that keeps the copy of a row vectorized.

    LLVM unrolls a cheap loop over such a row into scalar moves, which take twice as long.
    """
    width = x.shape[-1] if slice_shape(x.shape, indices, batch_dims) else 0
    if not isinstance(width, int) or width not in thresholds.UNROLLED_ROWS:
        return gather(x, indices, batch_dims)
    values = take(x, indices, batch_dims)

    def columns(value: Any) -> Array:
        return extend.materialize(lax.broadcast_to_rank(jnp.full(width, value), values.ndim))

    valid = in_range(indices, indexed_sizes(x.shape, indices, batch_dims))
    flag = per_slice(valid.astype(jnp.int32), values)
    keep = flag > columns(np.int32(0))
    if width < 48:  # A shorter row needs more work, so it gets a test that always passes.
        keep &= flag < columns(np.int32(2))
    return jnp.where(keep, values, columns(identity("add", x.dtype)))


def update_serially(
    x: Array,
    indices: Array,
    updates: Array,
    batch_dims: int,
    reduce: str,
    deterministic: bool,
    precise: bool,
) -> Array:
    """Combine `updates` into `x` on a CPU, which applies a scatter in order."""
    if reduce == "add" and precise:
        return sums.add_on_cpu(widen(x), indices, widen(updates), batch_dims).astype(x.dtype)
    if reduce in ("add", "mul"):
        return put(widen(x), indices, widen(updates), batch_dims, reduce).astype(x.dtype)
    return put(x, indices, updates, batch_dims, reduce)


def update_in_parallel(
    x: Array,
    indices: Array,
    updates: Array,
    batch_dims: int,
    reduce: str,
    deterministic: bool,
    precise: bool,
) -> Array:
    """Combine `updates` into `x` on a device that applies a scatter in any order."""
    if reduce == "set":
        position = positions(indices, batch_dims)
        last = jnp.full(x.shape[: batch_dims + indices.shape[-1]], -1, jnp.int32)
        last = update_in_parallel(
            last, indices, position, batch_dims, "max", deterministic, precise
        )
        indices = keep_only(take(last, indices, batch_dims) == position, indices, batch_dims)
        return put(x, indices, updates, batch_dims, reduce, unique=True)
    if 0 in indices.shape:
        return x
    if not deterministic and reduce == "add" and precise:
        return sums.add(widen(x), indices, updates, batch_dims).astype(x.dtype)
    if not deterministic:
        return update_serially(x, indices, updates, batch_dims, reduce, deterministic, precise)
    # The scan combines in pairs, so it is always precise.
    runs, values = _sort(indices, widen(updates), batch_dims)
    totals = runs.scan(_COMBINE[reduce], values, identity(reduce, values.dtype), side=-1)
    ends = keep_only(~runs.continues(1), runs.indices, batch_dims)
    return put(widen(x), ends, totals, batch_dims, reduce, unique=True).astype(x.dtype)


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
    inverse = put(place, runs.order, place, batch_dims, "set", unique=True)
    return take(before * after, inverse[..., None], batch_dims, unique=True).reshape(updates.shape)


def _sort(indices: Array, updates: Array, batch_dims: int) -> tuple[Runs, Array]:
    flat = (*indices.shape[:batch_dims], count_points(indices, batch_dims))
    runs = Runs(indices.reshape(*flat, indices.shape[-1]))
    updates = updates.reshape(*flat, *updates.shape[indices.ndim - 1 :])
    return runs, take(updates, runs.order, batch_dims, unique=True)
