"""The mean over some axes."""

import math
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic import LIMIT, Multiplier, multiplier, nearest_even, round_twice
from quant._calibration.arrays import calibrate
from quant._ops.common import axis_index, fit_output, params_of
from quant._runtimes import RUNTIMES
from quant._tensor.dispatch import public
from quant._tensor.gradient import finish
from quant._tensor.params import QParams, check_shared, map_leaves
from quant._tensor.qarray import QArray
from xops.extend import exact_divide, exact_multiply, materialize

_MOST_CELLS = (2**31 - 1) // 255


@public("x", "out")
def mean(
    x: QArray,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    out: QParams | None = None,
) -> QArray:
    """The mean over some axes: an int32 sum of codes, rescaled as the runtime of `x` does it.

    That can be a step from the rounded true mean. The mean of no cells is zero. The derivative is
    that of `jnp.mean`, and zero where the result was clipped.

    Args:
        x: A `QArray` whose parameters do not vary along `axis`.
        axis: The axes to reduce, by default all. They may hold at most 8,421,504 cells.
        keepdims: Whether to keep those axes, with size 1.
        out: The result's parameters, or `None` to calibrate on the result.

    Examples:
        >>> x = quant.quantize([[1.0, 2.0], [3.0, 5.0]], quant.QParams(0.5, 0))
        >>> quant.mean(x, axis=1, out=quant.QParams(0.25, 0)).dequantize()
        Array([1.5, 4. ], dtype=float32)
    """
    params = params_of("mean", x)
    listed = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    axes = tuple(axis_index("mean", a, x.ndim) for a in listed)
    if len(set(axes)) < len(axes):
        raise ValueError(f"mean: `axis` must name each axis once, got {axis}.")
    check_shared("mean", params, axes)
    sums, count = sum_codes("mean", x.values, axes, keepdims)
    if not keepdims:
        params = map_leaves(partial(jnp.squeeze, axis=axes), params)

    calibrated = out is None
    if calibrated:
        step = exact_divide(params.scale, jnp.maximum(count, 1))
        real = exact_multiply(sums - count * params.zero_point, step)
        out = calibrate(real, dtype=params.dtype, runtime=params.runtime)
    out = fit_output("mean", params, out, sums.shape)
    codes = mean_codes(sums, count, params, out)
    if calibrated:  # Rounding may push an extreme a code too far. That is no clipping.
        codes = jnp.clip(codes, out.qmin, out.qmax)
    return finish(codes, out, partial(jnp.mean, axis=axes, keepdims=keepdims), x)


def sum_codes(op: str, values: Array, axes: Sequence[int], keepdims: bool) -> tuple[Array, Array]:
    """The int32 sums of codes, and how many each has."""
    count = math.prod(values.shape[axis] for axis in axes)
    if isinstance(count, int) and count > _MOST_CELLS:
        raise ValueError(
            f"{op}: at most {_MOST_CELLS} cells fit the int32 sum that runtimes keep, got {count}. "
            "Reduce one axis at a time, or dequantize first."
        )
    return values.sum(axes, jnp.int32, keepdims=keepdims), jnp.asarray(count, jnp.int32)


def mean_codes(sums: Array, count: Array, params: QParams, out: QParams) -> Array:
    """The unclamped codes of a mean, from the sums of `count` codes."""
    rule = _RULES[RUNTIMES[params.runtime].mean]
    sums = jnp.where(count > 0, sums, params.zero_point)
    return rule(sums, jnp.maximum(count, 1), *lax.stop_gradient((params, out)))


def _fixed_point(sums: Array, count: Array, params: QParams, out: QParams) -> Array:
    """Fold `1 / count` into the multiplier, which is first shifted up as far as it can be."""
    mantissa, exponent = multiplier(params.scale, 1.0, out.scale)
    shift = jnp.minimum(31 - lax.clz(count), 31 + exponent)
    divisor = count.astype(jnp.uint32)
    quotient, rest = jnp.divmod(mantissa.astype(jnp.uint32), divisor)
    for done in range(0, 24, 8):  # Long division, since the shifted mantissa has up to 54 bits.
        bits = jnp.clip(shift - done, 0, 8).astype(jnp.uint32)
        digit, rest = jnp.divmod(rest << bits, divisor)
        quotient = (quotient << bits) + digit
    by = Multiplier(materialize(quotient.astype(jnp.int32)), materialize(exponent - shift))
    steps = round_twice(sums - count * params.zero_point, by)
    return jnp.clip(steps, -LIMIT, LIMIT) + out.zero_point


def _affine(sums: Array, count: Array, params: QParams, out: QParams) -> Array:
    """Both zero points go into one float32 offset."""
    ratio = jnp.minimum(exact_divide(params.scale, out.scale), 2.0**64)
    slope = exact_multiply(ratio, exact_divide(np.float32(1), count))
    offset = out.zero_point.astype(jnp.float32) - exact_multiply(count * params.zero_point, slope)
    return nearest_even(exact_multiply(sums, slope) + offset)


def _float32(sums: Array, count: Array, params: QParams, out: QParams) -> Array:
    slope = jnp.minimum(exact_divide(params.scale, exact_multiply(out.scale, count)), LIMIT)
    return nearest_even(exact_multiply(sums - count * params.zero_point, slope)) + out.zero_point


_RULES = {"fixed_point": _fixed_point, "affine": _affine, "float32": _float32}
