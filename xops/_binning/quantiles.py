"""Edges that share values equally among bins."""

from collections.abc import Sequence
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from xops import extend
from xops._binning import order
from xops._indexing.arguments import check_count
from xops._indexing.gather import gather_nd
from xops.extend import ArrayLike

_MOST_BINS = 2**24


@extend.public("x")
def quantile_bins(x: ArrayLike, num_bins: int, *, axis: int | Sequence[int] | None = None) -> Array:
    """The `num_bins - 1` inner edges that put equally many values in each bin.

    Edge `k` is `numpy.nanquantile(x, (k + 1) / num_bins, axis)`: it interpolates between two
    values, which share its gradient in the same proportion. NaN is taken as missing. Edges
    never fall, but they repeat where values do.

    Args:
        x: Real array.
        num_bins: The number of bins. Static and positive.
        axis: The axis or axes that hold the samples; all of them by default.

    Returns:
        Floats, with the other axes of `x` first and the edges last, as `discretize` and
        `searchsorted` take them.

    Examples:
        >>> xops.quantile_bins([[1, 10], [2, 30], [5, 20]], 4, axis=0)
        Array([[ 1.5,  2. ,  3.5],
               [15. , 20. , 25. ]], dtype=float32)
    """
    x = jnp.asarray(x)
    extend.check_real("quantile_bins", "x", x)
    if type(num_bins) is not int:
        raise TypeError(f"quantile_bins: `num_bins` must be an integer, got {num_bins!r}.")
    if not 1 <= num_bins <= _MOST_BINS:
        raise ValueError(f"quantile_bins: `num_bins` must be from 1 to 2**24, got {num_bins}.")
    given = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = {a % x.ndim for a in given if type(a) is int and -x.ndim <= a < x.ndim}
    if len(axes) != len(given):
        raise ValueError(
            f"quantile_bins: `axis` must name distinct axes of `x`, got {axis!r} and shape "
            f"{x.shape}."
        )
    if any(x.shape[a] == 0 for a in axes):
        raise ValueError(
            f"quantile_bins: `x` must hold a sample, got shape {x.shape} and axis={axis}."
        )
    check_count("quantile_bins", "the samples in `x`", prod(x.shape[a] for a in axes))
    if jnp.issubdtype(x.dtype, jnp.integer) and jnp.iinfo(x.dtype).bits < 8:
        x = x.astype(jnp.int8)  # JAX promotes these to nothing.
    return _quantiles(extend.promote(x, 1.0)[0], num_bins=num_bins, along=tuple(sorted(axes)))


@extend.op("quantiles")
def _quantiles(x: Array, *, num_bins: int, along: tuple[int, ...]) -> Array:
    rows = _samples_last(x, along)
    lower, upper, weight = _neighbours(rows, num_bins)
    ranked = jnp.sort(rows, stable=False)
    low, high = _take(ranked, lower), _take(ranked, upper)
    # Each form rises with the weight. The first is the more accurate, where it cannot overflow.
    gap = high - low
    edges = jnp.where(jnp.isfinite(gap), low + weight * gap, (1 - weight) * low + weight * high)
    return jnp.where(jnp.isnan(edges), low, jnp.clip(edges, low, high)).astype(x.dtype)


@_quantiles.def_jvp
def _quantiles_jvp(
    operands: Sequence[Array], tangents: Sequence[Array], *, num_bins: int, along: tuple[int, ...]
) -> tuple[Array, Array]:
    rows, changes = _samples_last(operands[0], along), _samples_last(tangents[0], along)
    lower, upper, weight = _neighbours(rows, num_bins)
    ranking = jnp.argsort(rows)

    def change(rank: Array) -> Array:
        # Any number of edges may share one value, whose gradient is then a long sum.
        source = _take(ranking, rank)[..., None]
        return gather_nd(changes, source, batch_dims=rows.ndim - 1)

    low, high = change(lower), change(upper)
    return _quantiles(*operands, num_bins=num_bins, along=along), (1 - weight) * low + weight * high


@_quantiles.def_sharding
def _quantiles_sharding(x: Any, *, num_bins: int, along: tuple[int, ...]) -> PartitionSpec:
    return PartitionSpec(*[part for a, part in enumerate(x.sharding.spec) if a not in along], None)


def _samples_last(x: Array, along: tuple[int, ...]) -> Array:
    kept = [a for a in range(x.ndim) if a not in along]
    shape = (*[x.shape[a] for a in kept], prod(x.shape[a] for a in along))
    return order.at_least_32_bits(x).transpose(*kept, *along).reshape(shape)


def _neighbours(rows: Array, num_bins: int) -> tuple[Array, Array, Array]:
    """The ranks of the values on either side of each edge, and the weight of the upper one."""
    last = jnp.maximum((rows == rows).sum(-1, dtype=jnp.int32, keepdims=True) - 1, 0)
    k = lax.broadcast_to_rank(jnp.arange(1, num_bins, dtype=jnp.int32), rows.ndim)
    # `k * last / num_bins` is too long for int32 and for float32. But the error of a float
    # estimate is short, so arithmetic that wraps around finds it exactly.
    whole, part = jnp.divmod(last, num_bins)
    estimate = (k.astype(jnp.float32) * part.astype(jnp.float32) / num_bins).astype(jnp.int32)
    error, rest = jnp.divmod(k * part - estimate * num_bins, num_bins)
    lower = k * whole + estimate + error
    weight = extend.exact_divide(rest.astype(rows.dtype), num_bins)
    return lower, jnp.where(rest > 0, lower + 1, lower), weight


def _take(rows: Array, indices: Array) -> Array:
    return jnp.take_along_axis(rows, indices, -1, mode="promise_in_bounds")
