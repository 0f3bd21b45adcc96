"""The mean of the updates at each index, which neither drifts nor overflows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops import extend
from xops._indexing import kernels, sums
from xops._indexing.slices import put
from xops.extend import may_be_split
from xops.extend._precision import accumulator, widen

SHRINK = 2.0**32  # There are fewer than 2**31 terms, so terms this much smaller cannot overflow.


def mean(
    counts: Array,
    indices: Array,
    updates: Array,
    batch_dims: int,
    deterministic: bool,
    update: Callable[..., Array] = kernels.update_in_parallel,
) -> Array:
    """The sums of real floats over `counts`, which has the shape of the table."""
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
        return mean(counts, indices, updates, batch_dims, deterministic, kernels.update_serially)
    with jax.enable_x64(True):
        zeros = jnp.zeros(counts.shape, np.float64)
        totals = put(zeros, indices, updates.astype(np.float64), batch_dims, "add")
        means = (totals / counts.astype(np.float64)).astype(np.float32)
    return means.astype(updates.dtype)
