"""`quantile`, and `quantile_bins`, whose edges share values equally among bins."""

from collections.abc import Sequence
from math import prod
from typing import Any, TypeVar, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from xops import extend
from xops._binning import order
from xops._binning.selection import select
from xops._indexing.arguments import check_count
from xops.extend import ArrayLike
from xops.extend._arguments import checked_axes
from xops.extend._precision import accumulator, float_dtype, widen
from xops.typing import QuantileMethod

_MOST_BINS = 2**24

Numbers = TypeVar("Numbers", np.ndarray, Array)


def quantile(
    x: ArrayLike,
    q: ArrayLike,
    axis: int | Sequence[int] | None = None,
    *,
    method: QuantileMethod = "linear",
    keepdims: bool = False,
) -> Array:
    """The value that a share `q` of the samples lie below, as `numpy.quantile` gives it.

    A NaN makes the result NaN. Beside an infinity the result is that infinity, and a quantile
    that falls on a sample is that sample. Equal samples share their gradient equally. There is
    also a gradient in `q`.

    Args:
        x: Real array.
        q: A number from 0 to 1, or an array of them. A traced one outside that range gives NaN,
            or the nearest extreme if the result holds integers. As in NumPy, `q * (n - 1)` is
            rounded in the dtype of `q`, which is float64 for a Python float that is not traced.
        axis: The axis or axes that hold the samples; all of them by default.
        method: What to give between two samples: `"linear"`, `"lower"`, `"higher"`, `"midpoint"`,
            or `"nearest"`, whose ties go to the even rank.
        keepdims: Whether those axes stay, with length 1.

    Returns:
        An array with the axes of `q`, and then the other axes of `x`. It has the dtype of `x`,
        except that `"linear"` and `"midpoint"` turn integers into floats.

    Examples:
        >>> xops.quantile([7.0, 1.0, 4.0, 2.0], 0.5)
        Array(3., dtype=float32)
        >>> xops.quantile([[7, 1, 4], [2, 9, 5]], [0.25, 1.0], axis=1, method="lower")
        Array([[1, 2],
               [7, 9]], dtype=int32)
    """
    extend.check_choice("quantile", "method", method, get_args(QuantileMethod))
    shares, places = extend.known(q), None
    if shares is not None and shares.dtype.kind in "biufV":
        if not (inside := (shares >= 0) & (shares <= 1)).all():
            raise ValueError(
                f"quantile: `q` must lie from 0 to 1, got {shares[~inside][0]}. Divide a "
                "percentile by 100."
            )
        if shares.dtype == np.float64:
            places = _places_on_host(extend.unwrap(x), shares.ravel(), axis, method)
    ranks, weights = places or (None, None)
    return _quantile(x, q, ranks, weights, axis, method, keepdims)


def _places_on_host(
    x: Any, q: np.ndarray, axis: Any, method: QuantileMethod
) -> tuple[np.ndarray, np.ndarray] | None:
    """The ranks and weights for a float64 `q`. In float32, one could pass a whole rank."""
    shape = x.shape if hasattr(x, "shape") else jnp.asarray(x).shape
    size = _sample_axes("quantile", shape, extend.static_value("quantile", "axis", axis))[1]
    if export.is_symbolic_dim(size):
        return None
    fractions, whole = np.modf(q * (size - 1))
    ranks = whole.astype(np.int32)
    return ranks, np.asarray(_weights(ranks, fractions, method), np.float64)


@extend.public("x", "q", "ranks", "weights")
def _quantile(
    x: Any, q: Any, ranks: Any, weights: Any, axis: Any, method: QuantileMethod, keepdims: bool
) -> Array:
    x, q = jnp.asarray(x), jnp.asarray(q)
    extend.check_real("quantile", "x", x)
    extend.check_real("quantile", "q", q)
    along, size = _sample_axes("quantile", x.shape, axis)
    shares = q.astype(accumulator(float_dtype(q))).ravel()
    is_valid = (shares >= 0) & (shares <= 1)
    if ranks is None:
        ranks, fractions = _places(
            jnp.where(is_valid, shares, (shares > 1).astype(shares.dtype)), size
        )
        weights = _weights(ranks, fractions, method)

    def per_result(values: Array) -> Array:
        return lax.broadcast_to_rank(values, x.ndim - len(along) + 1)

    low, high = select(order.at_least_32_bits(x), per_result(ranks), along=along)
    if method in ("linear", "midpoint"):
        dtype = float_dtype(x)
        operands = low, high, per_result(weights)
        y = _interpolate(*[operand.astype(accumulator(dtype)) for operand in operands])
    else:
        dtype, y = x.dtype, jnp.where(per_result(weights) > 0, high, low)
    if jnp.issubdtype(dtype, jnp.floating):
        y = jnp.where(per_result(is_valid) & ~jnp.isnan(x).any(along)[..., None], y, jnp.nan)
    y = jnp.moveaxis(y.astype(dtype), -1, 0).reshape(*q.shape, *y.shape[:-1])
    return jnp.expand_dims(y, [q.ndim + a for a in along]) if keepdims else y


def _places(q: Array, size: int) -> tuple[Array, Array]:
    """The whole and the fractional part of `q * (size - 1)`."""
    last = jnp.asarray(size - 1).astype(jnp.int32)
    rest = jnp.where(last < 2**24, 0, last % 128)  # What float32 may not hold.
    place = extend.exact_multiply(q, (last - rest).astype(q.dtype))
    more = place - jnp.floor(place) + extend.exact_multiply(q, rest.astype(q.dtype))
    ranks = jnp.floor(place).astype(jnp.int32) + jnp.floor(more).astype(jnp.int32)
    return jnp.minimum(ranks, last), more - jnp.floor(more)


def _weights(ranks: Numbers, fractions: Numbers, method: QuantileMethod) -> Numbers:
    """How much the sample after each rank counts."""
    if method == "linear":
        return fractions
    if method == "nearest":
        return (fractions > 0.5) | ((fractions == 0.5) & (ranks % 2 == 1))
    return (fractions > 0) * {"lower": 0.0, "midpoint": 0.5, "higher": 1.0}[method]


@extend.public("x")
def quantile_bins(x: ArrayLike, num_bins: int, *, axis: int | Sequence[int] | None = None) -> Array:
    """The `num_bins - 1` inner edges that put equally many values in each bin.

    Edge `k` is `numpy.nanquantile(x, (k + 1) / num_bins, axis)`: it interpolates between two
    values, which share its gradient in the same proportion, and equally with any that equal them.
    NaN is taken as missing. Edges never fall, but they repeat where values do.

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
    along, _ = _sample_axes("quantile_bins", x.shape, axis)
    if jnp.issubdtype(x.dtype, jnp.integer) and jnp.iinfo(x.dtype).bits < 8:
        x = x.astype(jnp.int8)  # JAX promotes these to nothing.
    x = extend.promote(x, 1.0)[0]
    counts = (x == x).sum(along, dtype=jnp.int32)[..., None]
    ranks, steps = _edge_places(counts, num_bins)
    low, high = select(widen(x), ranks, along=along)
    high = jnp.where(steps > 0, high, low)
    edges = _interpolate(low, high, extend.exact_divide(steps.astype(low.dtype), num_bins))
    return jnp.where(jnp.isnan(edges), low, edges).astype(x.dtype)


def _edge_places(counts: Array, num_bins: int) -> tuple[Array, Array]:
    """The rank before each edge, and how far the edge lies past it in steps of `1 / num_bins`."""
    last = jnp.maximum(counts - 1, 0)
    k = lax.broadcast_to_rank(jnp.arange(1, num_bins, dtype=jnp.int32), counts.ndim)
    # `k * last / num_bins` is too long for int32 and for float32. But the error of a float
    # estimate is short, so arithmetic that wraps around finds it exactly.
    whole, part = jnp.divmod(last, num_bins)
    estimate = (k.astype(jnp.float32) * part.astype(jnp.float32) / num_bins).astype(jnp.int32)
    error, rest = jnp.divmod(k * part - estimate * num_bins, num_bins)
    return k * whole + estimate + error, rest


def _sample_axes(op: str, shape: Sequence[int], axis: object) -> tuple[tuple[int, ...], int]:
    """The axes that hold the samples, and the number of those."""
    along = checked_axes(op, axis, shape)
    size = prod(shape[a] for a in along)
    if size == 0:
        raise ValueError(f"{op}: `x` must hold a sample, got shape {shape} and axis={axis}.")
    check_count(op, "the samples in `x`", size)
    return along, size


@extend.op("quantile")
def _interpolate(low: Array, high: Array, weight: Array) -> Array:
    """From `low` towards `high`, with no overflow and the same bits in any program."""
    weight = jnp.minimum(weight, 1 - jnp.finfo(weight.dtype).epsneg)  # It may have rounded up.
    # Each form rises with the weight. The first is the more accurate, where it cannot overflow.
    gap, times = high - low, extend.exact_multiply
    near, far = low + times(weight, gap), times(1 - weight, low) + times(weight, high)
    return jnp.where(weight == 0, low, jnp.clip(jnp.where(jnp.isfinite(gap), near, far), low, high))


@_interpolate.def_jvp
def _interpolate_jvp(operands: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    low, high, weight = operands
    gap = high - low
    slopes = 1 - weight, weight, jnp.where(jnp.isfinite(gap), gap, 0)
    terms = [slope * t for slope, t in zip(slopes, tangents, strict=True) if t is not None]
    return _interpolate(*operands), sum(terms[1:], terms[0])
