"""Choosing parameters from one array.

Every sum over the array is of integers, so the result does not depend on how the array is sharded.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import xops
from quant._calibration import observer, ranges
from quant._calibration.ranges import Axes, Method, Options, per_channel
from quant._tensor.arguments import public
from quant._tensor.formats import format_of
from quant._tensor.params import QParams, Runtime, decode, encode, mark_calibrated
from quant._tensor.qarray import QArray
from xops import extend
from xops.extend import ArrayLike


def calibrate(
    x: ArrayLike | QArray,
    *,
    axis: int | Sequence[int] | None = None,
    block: int | Sequence[int] | None = None,
    symmetric: bool = False,
    dtype: DTypeLike = jnp.int8,
    scale_dtype: DTypeLike | None = None,
    runtime: Runtime = "litert_reference",
    method: Method | None = None,
    percentile: float | None = None,
) -> QParams:
    """Choose parameters for `x`. For 8 bits, `scale = (high - low) / 255` with `low` lowest.

    The range `[low, high]` is widened to hold zero, and an empty one gets scale 1. Values are
    read as float32, and those that are not finite are ignored. The result passes no gradient.

    Args:
        x: Real array.
        axis: The axis or axes that keep parameters of their own. They then have the rank of `x`.
        block: Also give each run of so many elements its own, along the one axis that `axis`
            leaves. The last run may be shorter. Or a shape such as `(128, 128)`, which lines up
            with the last axes and needs no `axis`.
        symmetric: Whether to calibrate on `abs(x)`, with `high` at the highest code, narrow
            codes, and zero point 0, or 128 for uint8. Codes that are no integers always are.
        dtype: That of the codes. See `QParams`.
        scale_dtype: bfloat16, float16, float8_e8m0fnu for powers of two, or float8_e4m3fn under a
            global scale for each matrix. `None` is float32.
        runtime: See `QParams`.
        method: How to find the range. `"minmax"` takes the extremes. `"percentile"` takes
            `np.percentile(x, [100 - percentile, percentile])`, or the extremes if both are zero.
            `"mse"` searches for the least squared error after quantizing, and never does worse than
            the extremes. The default is `"minmax"`, or `"percentile"` if a `percentile` is given.
        percentile: From 50 to 100, and by default 99.99.

    Examples:
        >>> quant.calibrate([-1.0, 4.1, np.inf])
        QParams(scale=0.02, zero_point=-78, dtype=int8)
        >>> quant.calibrate([[127.0, -254.0], [1.0, 1.0]], axis=1, symmetric=True)
        QParams(scale=[[1.0, 2.0]], zero_point=[[0, 0]], dtype=int8, narrow=True)
    """
    options = axis, symmetric, dtype, runtime, method, percentile, block, scale_dtype
    return mark_calibrated(_calibrate(x, *options))


@public(reals=["x"])
def _calibrate(
    x: ArrayLike | QArray,
    axis: int | Sequence[int] | None,
    symmetric: bool,
    dtype: DTypeLike,
    runtime: Runtime,
    method: Method | None,
    percentile: float | None,
    block: int | Sequence[int] | None,
    scale_dtype: DTypeLike | None,
) -> QParams:
    given = ranges.checked_options(
        "calibrate", axis, symmetric, dtype, runtime, method, percentile, block, scale_dtype
    )
    x = ranges.samples("calibrate", x, given)
    options = ranges.by_channel(given, x.ndim)
    if options.method == "percentile":
        ranges.check_tally("calibrate", x.shape, options.axis, 1)
    divisor = ranges.global_scale(*ranges.extremes(x, options.axis), given)
    low, high = _range(x, *jax.tree.leaves(divisor), options=options)
    return ranges.by_block(ranges.cover(low, high, options, divisor), given)


@extend.classic_scan()
def _find_range(
    x: Array, global_scale: Array | None = None, *, options: Options, loop: bool = False
) -> tuple[Array, Array]:
    """The range to cover. Its few passes over `x` are unrolled, unless `loop` is set."""
    low, high = ranges.extremes(x, options.axis)
    if options.method == "minmax" or 0 in x.shape:
        return low, high
    if options.method == "percentile":
        bottom = low if options.symmetric else _lower_tail(x, options)
        return ranges.unless_empty((bottom, -_lower_tail(-x, options)), low, high)
    padded = x
    if loop and options.axis is None and not extend.may_be_split(x):
        padded = jnp.pad(x.ravel(), (0, extend.even_length(x.size) - x.size))  # With no error.
    step = ranges.mean_gap(low, high, options)
    error = partial(_squared_error, padded, extend.exact_divide(1.0, step), options.axis)
    if not observer.is_worth_a_histogram(x.size, low.size, options):
        return ranges.least_error(error, low, high, options, loop, global_scale)
    cover = partial(ranges.cover, options=options, global_scale=global_scale)
    lower, upper = observer.range_by_histogram(x, options, global_scale)
    is_better = error(cover(lower, upper)) < error(cover(low, high))
    return jnp.where(is_better, lower, low), jnp.where(is_better, upper, high)


def _lower_tail(x: Array, options: Options) -> Array:
    """The value that `100 - percentile` percent of the finite values lie below, if negative."""

    def of_channel(x: Array) -> Array:
        # The other values go last, so the share is of the finite ones alone.
        finite = jnp.isfinite(x)
        gaps = jnp.maximum(finite.sum(dtype=jnp.int32) - 1, 0).astype(jnp.float32)
        part = extend.exact_divide(gaps, jnp.maximum(jnp.float32(x.size - 1), 1))
        share = extend.exact_multiply(part, np.float32((100 - options.percentile) / 100))
        return xops.quantile(jnp.where(finite, x, np.inf), share)

    shared, tail = ranges.shared_axes(options.axis, x.ndim), of_channel
    own = [axis for axis in range(x.ndim) if axis not in shared]
    for outer, axis in reversed(list(enumerate(own))):
        tail = jax.vmap(tail, axis - outer)
    return jnp.minimum(tail(x), 0).reshape(ranges.parameter_shape(x.shape, options.axis))


def _squared_error(x: Array, per_step: Array, axis: Axes, params: QParams) -> Array:
    """The squared error of quantizing `x`, in units of `2**-14` of the min-max step squared."""
    x = jnp.where(jnp.isfinite(x), x, 0)
    rounded = decode(jnp.clip(encode(x, params), params.qmin, params.qmax), params)
    levels = format_of(params.dtype).levels
    error = jnp.minimum(extend.exact_multiply(abs(x - rounded), per_step), levels) * 128
    units = jnp.round(extend.exact_multiply(error, error))
    # The integer sum is exact but wraps. The float sum tells how many times.
    low_words = units if (levels * 128) ** 2 < 2**32 else units % 2.0**32
    rest = per_channel(jnp.sum, low_words.astype(jnp.uint32), axis, dtype=jnp.uint32)
    wraps = jnp.round((per_channel(jnp.sum, units, axis) - rest.astype(jnp.float32)) / 2.0**32)
    return wraps * 2.0**32 + rest.astype(jnp.float32)


_range = extend.Op("calibration_range", _find_range, multiple_results=True)
_range.def_lowering("cpu")(partial(_find_range, loop=True))
_range.def_shape(lambda x, *_, options: ranges.extremes(x, options.axis))
