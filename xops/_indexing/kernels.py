"""The lowerings of a gather, an update and a mean, for the CPU and for accelerators."""

from collections.abc import Callable
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops import extend
from xops._compiler import thresholds, tricks
from xops._indexing import sums
from xops._indexing.arguments import identity, per_slice
from xops._indexing.indices import in_range, indexed_sizes, slice_shape
from xops._indexing.runs import Runs
from xops._indexing.slices import count_points, keep_only, positions, put, take
from xops.extend import may_be_split
from xops.extend._precision import accumulator, widen

SHRINK = 2.0**32  # There are fewer than 2**31 terms, so terms this much smaller cannot overflow.

COMBINE: dict[str, Any] = {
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
    each = slice_shape(x.shape, indices, batch_dims)
    x = tricks.stored_for_gather(x, prod((*indices.shape[:-1], *each)))
    width = each[-1] if each else 0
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
    totals = runs.scan(COMBINE[reduce], values, identity(reduce, values.dtype), side=-1)
    ends = keep_only(~runs.continues(1), runs.indices, batch_dims)
    return put(widen(x), ends, totals, batch_dims, reduce, unique=True).astype(x.dtype)


def mean(
    counts: Array,
    indices: Array,
    updates: Array,
    batch_dims: int,
    deterministic: bool,
    update: Callable[..., Array] = update_in_parallel,
) -> Array:
    """The sums of real floats over `counts`, which has the shape of the table.

    They neither drift nor overflow.
    """
    largest = float(jnp.finfo(updates.dtype).max)
    wide = accumulator(updates.dtype)

    def average(terms: Array) -> Array:
        zeros = jnp.zeros(counts.shape, wide)
        totals = update(zeros, indices, terms, batch_dims, "add", deterministic, precise=True)
        return extend.exact_divide(totals, counts.astype(wide))

    def clip(means: Array, limit: float) -> Array:
        """Undo any rounding past the end of the range."""
        return jnp.where(jnp.isfinite(means), jnp.clip(means, -limit, limit), means)

    def mend(means: Array) -> Array:
        shrunk = clip(average(widen(updates) / SHRINK), largest / SHRINK)
        return jnp.where(jnp.isfinite(means), means, shrunk * SHRINK)

    means = average(widen(updates))
    if largest * SHRINK < float(jnp.finfo(wide).max):
        means = clip(means, largest)
    elif may_be_split(indices):  # To agree on a branch, devices would communicate.
        means = mend(means)
    else:
        means = lax.cond(jnp.isfinite(means).all(), lambda means: means, mend, means)
    return means.astype(updates.dtype)


def mean_on_cpu(
    counts: Array, indices: Array, updates: Array, batch_dims: int, deterministic: bool
) -> Array:
    """`mean`, in float64 where that is the better way."""
    suits_float64 = sums.has_narrow_rows(counts, indices, batch_dims) or may_be_split(indices)
    if updates.dtype == np.float64 or not suits_float64:
        return mean(counts, indices, updates, batch_dims, deterministic, update_serially)
    with jax.enable_x64(True):
        zeros = jnp.zeros(counts.shape, np.float64)
        totals = put(zeros, indices, updates.astype(np.float64), batch_dims, "add")
        means = (totals / counts.astype(np.float64)).astype(np.float32)
    return means.astype(updates.dtype)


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
