"""The mean over some axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic import LIMIT, Multiplier, multiplier, nearest_even, round_twice, wide
from quant._arithmetic.wide import Wide
from quant._arithmetic.wide_rescaling import round_wide_twice
from quant._numerics import INT32_MAX, moderating_power
from quant._ops.core.operands import axis_index, kept_params
from quant._ops.core.results import calibrate_like, fit_output, keeps_groups, produce_by_groups
from quant._ops.core.rules import RuleTable, eight_bit, int8_only, sixteen_bit
from quant._tensor.arguments import public
from quant._tensor.blocks import runs_of
from quant._tensor.formats import integer_format
from quant._tensor.gradient import finish
from quant._tensor.layout import check_shared
from quant._tensor.params import QParams, map_leaves
from quant._tensor.qarray import QArray, check_quantized, faults, without_blocks
from xops.extend import exact_divide, exact_multiply, materialize


@public("x", "out", sees_constants=True, takes_blocks=True)
def mean(
    x: QArray,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    out: QParams | None = None,
) -> QArray:
    """The mean over some axes: an exact sum of codes, rescaled as the runtime of `x` does it.

    That can be a step from the rounded true mean. The mean of no cells is zero. The derivative is
    that of `jnp.mean`, and zero where the result was clipped.

    Args:
        x: A `QArray`. With `out`, its parameters must not vary along `axis`.
        axis: The axes to reduce, by default all. They may hold at most 8,421,504 cells.
        keepdims: Whether to keep those axes, with size 1.
        out: The result's parameters, or `None` to calibrate on the result, with the rows,
            channels and blocks of `x`.

    Examples:
        >>> x = quant.quantize([[1.0, 2.0], [3.0, 5.0]], quant.QParams(0.5, 0))
        >>> quant.mean(x, axis=1, out=quant.QParams(0.25, 0)).dequantize()
        Array([1.5, 4. ], dtype=float32)
    """
    check_quantized("mean", "x", x)
    listed = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    axes = tuple(axis_index("mean", a, x.ndim) for a in listed)
    if len(set(axes)) < len(axes):
        raise ValueError(f"mean: `axis` must name each axis once, got {axis}.")
    if keeps_groups(out, x):
        return _mean_by_groups(x, axes, keepdims)
    x = without_blocks("mean", x)
    params = kept_params("mean", x)
    check_shared("mean", params, axes)
    add_up = _sum_wide_codes if params.dtype == np.int16 else sum_codes
    sums, count = add_up("mean", x.values, axes, keepdims)
    bad = faults(x)
    if not keepdims:
        params, bad = map_leaves(lambda leaf: leaf.squeeze(axes), params), bad.squeeze(axes)

    calibrated = out is None
    if out is None:
        power = moderating_power(params.scale)
        share = exact_divide(params.scale * power, jnp.maximum(count, 1))
        steps = _steps(sums, count, params)
        total = wide.to_float32(steps) if isinstance(steps, Wide) else steps
        out = calibrate_like(exact_multiply(total, share) / power, params)
    out = fit_output("mean", params, out, (sums.low if isinstance(sums, Wide) else sums).shape)
    codes = mean_codes("mean", sums, count, params, out)
    if calibrated:  # Rounding may push an extreme a code too far. That is no clipping.
        codes = jnp.clip(codes, out.qmin, out.qmax)
    return finish(codes, out, partial(jnp.mean, axis=axes, keepdims=keepdims), x, bad=[bad])


def _mean_by_groups(x: QArray, axes: Sequence[int], keepdims: bool) -> QArray:
    count = jnp.maximum(jnp.asarray(math.prod(x.shape[axis] for axis in axes), jnp.float32), 1)
    real = (x.dequantize() / count).sum(axes, keepdims=keepdims)  # The plain sum may overflow.
    runs = [None if axis in axes else run for axis, run in enumerate(runs_of(x))]
    kept = tuple(run for axis, run in enumerate(runs) if keepdims or axis not in axes)
    return produce_by_groups("mean", real, kept, x)


def sum_codes(op: str, values: Array, axes: Sequence[int], keepdims: bool) -> tuple[Array, Array]:
    """The int32 sums of codes, and how many each has."""
    count = math.prod(values.shape[axis] for axis in axes)
    most = INT32_MAX // integer_format(values.dtype).span
    if isinstance(count, int) and count > most:
        raise ValueError(
            f"{op}: at most {most} cells fit the int32 sum that runtimes keep, got {count}. "
            "Reduce one axis at a time, or dequantize first."
        )
    return values.sum(axes, jnp.int32, keepdims=keepdims), jnp.asarray(count, jnp.int32)


def _sum_wide_codes(
    op: str, values: Array, axes: Sequence[int], keepdims: bool
) -> tuple[Wide, Array]:
    """`sum_codes` for as many int16 codes as it takes 8-bit ones."""
    high, low = wide.split_bytes(values)
    upper, count = sum_codes(op, high.astype(np.int8), axes, keepdims)
    lower, _ = sum_codes(op, low.astype(np.uint8), axes, keepdims)
    return wide.join_bytes(wide.widen(upper), wide.widen(lower)), count


def _steps(sums: Array | Wide, count: Array, params: QParams) -> Array | Wide:
    """The sums, less that of their zero points."""
    if isinstance(sums, Wide):
        return wide.add(sums, wide.multiply(wide.widen(-jnp.asarray(params.zero_point)), count))
    return sums - count * params.zero_point


def mean_codes(op: str, sums: Array | Wide, count: Array, params: QParams, out: QParams) -> Array:
    """The unclamped codes of a mean, from the sums of `count` codes."""
    rule = _RULES.find(op, params, out)
    empty = jnp.asarray(params.zero_point)
    if isinstance(sums, Wide):
        sums = jax.tree.map(partial(jnp.where, count > 0), sums, wide.widen(empty))
    else:
        sums = jnp.where(count > 0, sums, empty)
    return rule(sums, jnp.maximum(count, 1), *lax.stop_gradient((params, out)))


def _fixed_point(sums: Array | Wide, count: Array, params: QParams, out: QParams) -> Array:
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
    total = _steps(sums, count, params)
    steps = round_wide_twice(total, by) if isinstance(total, Wide) else round_twice(total, by)
    return jnp.clip(steps, -LIMIT, LIMIT) + out.zero_point


def _affine(sums: Array, count: Array, params: QParams, out: QParams) -> Array:
    """Both zero points go into one float32 offset."""
    ratio = jnp.minimum(exact_divide(params.scale, out.scale), 2.0**64)
    slope = exact_multiply(ratio, exact_divide(np.float32(1), count))
    offset = out.zero_point.astype(jnp.float32) - exact_multiply(count * params.zero_point, slope)
    return nearest_even(exact_multiply(sums, slope) + offset)


def _float32(sums: Array, count: Array, params: QParams, out: QParams) -> Array:
    """One float32 slope, and the zero point added after rounding."""
    power = moderating_power(out.scale)  # Or its product with the count may overflow.
    divisor = exact_multiply(exact_multiply(out.scale, power), count)
    slope = jnp.minimum(exact_divide(exact_multiply(params.scale, power), divisor), LIMIT)
    return nearest_even(exact_multiply(sums - count * params.zero_point, slope)) + out.zero_point


_RULES: RuleTable[Callable[[Any, Array, QParams, QParams], Array]] = RuleTable(
    litert_reference=eight_bit(_fixed_point),
    litert_xnnpack=eight_bit(_affine),
    tflite_micro=int8_only(_fixed_point),
    onnxruntime=eight_bit(_float32),
    int16=sixteen_bit(_fixed_point),
)
