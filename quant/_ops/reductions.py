"""Reductions over some axes: the mean, the sum and the product, and dividing by an L2 norm."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic import gemmlowp, wide
from quant._arithmetic.ratios import Multiplier, known_multiplier, multiplier
from quant._arithmetic.rescaling import (
    LIMIT,
    nearest_away,
    nearest_even,
    rescale,
    round_twice,
    round_wide_twice,
)
from quant._arithmetic.wide import Wide
from quant._arrays import slopes
from quant._compiler import thresholds
from quant._numerics import INT32_MAX, moderating_power
from quant._ops.core.operands import Operand, axis_index, kept_params
from quant._ops.core.results import (
    calibrate_like,
    fit_output,
    keeps_groups,
    produce,
    produce_by_groups,
)
from quant._ops.core.rules import RuleTable, StandIn, eight_bit, int8_only, no_kernel, sixteen_bit
from quant._tensor.arguments import public
from quant._tensor.blocks import runs_of
from quant._tensor.formats import integer_format
from quant._tensor.gradient import finish
from quant._tensor.layout import check_shared
from quant._tensor.params import QParams, map_leaves, widened
from quant._tensor.qarray import QArray, check_quantized, faults, with_wide_params, without_blocks
from xops import extend
from xops.extend import Window, exact_divide, exact_multiply, materialize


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
    x = without_blocks("mean", with_wide_params(x))
    out = widened(out) if isinstance(out, QParams) else out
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


@public("x", "out", sees_constants=True)
def total(x: QArray, axes: tuple[int, ...], out: QParams) -> QArray:
    """SUM over `axes`, which stay with size 1. As in the runtimes, the int32 sum wraps around."""
    sums = x.values.sum(axes, jnp.int32, keepdims=True)
    count = jnp.int32(math.prod(x.shape[axis] for axis in axes))
    rule = partial(_SUM_RULES.find("total", x._params, out), sums, count, Operand.of("total", x))
    twin = partial(jnp.sum, axis=axes, keepdims=True)
    return produce("total", rule, twin, (x,), sums.shape, None, out)


def product(x: QArray, axes: tuple[int, ...], out: QParams) -> QArray:
    """REDUCE_PROD over `axes`, which stay with size 1. The scales must be known."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    codes = jnp.moveaxis(x.values, axes, range(len(axes))).reshape(-1, *shape)
    factors = Operand.of("product", QArray(codes, x.params))
    encode = partial(_PRODUCT_RULES.find("product", x._params, out), factors)
    twin = partial(jnp.prod, axis=axes, keepdims=True)
    return produce("product", encode, twin, (x,), shape, None, out)


@public("x", "out", sees_constants=True)
def l2_normalize(x: QArray, out: QParams) -> QArray:
    """L2_NORMALIZATION along the last axis. Runtimes assume that `out` spans `[-1, 1)`."""
    rule = partial(_L2_RULES.find("l2_normalize", x._params, out), Operand.of("l2_normalize", x))
    return produce("l2_normalize", rule, float_l2_normalize, (x,), x.shape, None, out)


def float_l2_normalize(x: Array) -> Array:
    return x / jnp.maximum(slopes.sqrt(jnp.square(x).sum(-1, keepdims=True)), 1e-6)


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
    # A CPU adds floats as it reads the codes, and would first store integers. Both are exact.
    fits_float32 = isinstance(count, int) and count * integer_format(values.dtype).span <= 2**24
    sums = values.sum(axes, jnp.float32 if fits_float32 else jnp.int32, keepdims=keepdims)
    return sums.astype(jnp.int32), jnp.asarray(count, jnp.int32)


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
    rule = _MEAN_RULES.find(op, params, out)
    empty = jnp.asarray(params.zero_point)
    if isinstance(sums, Wide):
        sums = jax.tree.map(partial(jnp.where, count > 0), sums, wide.widen(empty))
    else:
        sums = jnp.where(count > 0, sums, empty)
    return rule(sums, jnp.maximum(count, 1), *lax.stop_gradient((params, out)))


def _mean_in_fixed_point(sums: Array | Wide, count: Array, params: QParams, out: QParams) -> Array:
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


def _affine_mean(sums: Array, count: Array, params: QParams, out: QParams) -> Array:
    ratio = jnp.minimum(exact_divide(params.scale, out.scale), 2.0**64)
    slope = exact_multiply(ratio, exact_divide(np.float32(1), count))
    return _affine(sums, count * params.zero_point, slope, out)


def _affine(sums: Array, zero_points: Array, slope: Array, out: QParams) -> Array:
    """XNNPACK's rule, in which the sum of the `zero_points` and the result's make one offset."""
    offset = out.zero_point.astype(np.float32) - exact_multiply(zero_points, slope)
    return nearest_even(exact_multiply(sums, slope) + offset)


def _mean_in_float32(sums: Array, count: Array, params: QParams, out: QParams) -> Array:
    """One float32 slope, and the zero point added after rounding."""
    power = moderating_power(out.scale)  # Or its product with the count may overflow.
    divisor = exact_multiply(exact_multiply(out.scale, power), count)
    slope = jnp.minimum(exact_divide(exact_multiply(params.scale, power), divisor), LIMIT)
    return nearest_even(exact_multiply(sums - count * params.zero_point, slope)) + out.zero_point


_MEAN_RULES: RuleTable[Callable[[Any, Array, QParams, QParams], Array]] = RuleTable(
    litert_reference=eight_bit(_mean_in_fixed_point),
    litert_xnnpack=eight_bit(_affine_mean),
    tflite_micro=int8_only(_mean_in_fixed_point),
    onnxruntime=eight_bit(_mean_in_float32),
    int16=sixteen_bit(_mean_in_fixed_point, onnxruntime=StandIn(_mean_in_fixed_point)),
)


def _inverse_norm(x: Operand) -> Multiplier:
    squares = jnp.square(x.steps).sum(-1, jnp.int32, keepdims=True)
    return Multiplier(*map(materialize, gemmlowp.inverse_root(squares)))


def _l2_of_int8(x: Operand, out: QParams) -> Array:
    mantissa, exponent = _inverse_norm(x)
    return round_twice(x.steps, Multiplier(mantissa, exponent + 7))


def _l2_of_uint8(x: Operand, out: QParams) -> Array:
    return round_twice(x.steps << 7, _inverse_norm(x)) + 128


_L2_RULES: RuleTable[Callable[[Operand, QParams], Array]] = RuleTable(
    litert_reference={"int8": _l2_of_int8, "uint8": _l2_of_uint8},
    litert_xnnpack={"int8": _l2_of_int8, "uint8": _l2_of_uint8},
    tflite_micro={"int8": _l2_of_int8, "uint8": StandIn(_l2_of_uint8)},
    onnxruntime={"int8": StandIn(_l2_of_int8), "uint8": StandIn(_l2_of_uint8)},
)


def _sum_in_fixed_point(sums: Array, count: Array, x: Operand, out: QParams) -> Array:
    by = multiplier(x.scale, 1.0, out.scale)
    return rescale(sums - count * x.zero_point, by) + out.zero_point


def _affine_sum(sums: Array, count: Array, x: Operand, out: QParams) -> Array:
    slope = jnp.minimum(exact_divide(x.scale, out.scale), 2.0**64)
    return _affine(sums, count * x.zero_point, slope, out)


def _sum_in_float32(sums: Array, count: Array, x: Operand, out: QParams) -> Array:
    """One float32 slope, and the result's zero point added after rounding."""
    slope = jnp.minimum(exact_divide(x.scale, out.scale), 2.0**64)
    offset = exact_multiply(exact_multiply(-x.zero_point, slope), count)
    return nearest_away(exact_multiply(sums, slope) + offset) + out.zero_point


_SUM_RULES: RuleTable[Callable[[Array, Array, Operand, QParams], Array]] = RuleTable(
    litert_reference=eight_bit(_sum_in_fixed_point),
    litert_xnnpack=eight_bit(_affine_sum),
    tflite_micro=int8_only(_sum_in_fixed_point),
    onnxruntime=no_kernel(_sum_in_fixed_point),
    int16=sixteen_bit(
        _sum_in_fixed_point,
        litert_xnnpack=_sum_in_float32,
        onnxruntime=StandIn(_sum_in_fixed_point),
    ),
)


@extend.classic_scan()
def _step_by_step(x: Operand, out: QParams) -> Array:
    """Multiply along the first axis, with an equal share of the rescaling after each factor.

    The share has 15 bits, and each product is rounded with ties up and kept in int32.
    """
    factors, scale = x.steps, float(x.scale.item())
    by = known_multiplier(np.asarray(scale / out.scale.item() ** (1 / len(factors))))
    short = min((int(by.mantissa) + 2**15) >> 16, 2**15 - 1)
    shift = max(15 - int(by.exponent), 1)

    def times(product: Array, factor: Array) -> Array:
        exact = wide.multiply(wide.widen(product), abs(factor) * short)
        halves = wide.shift_right(wide.negate_where(factor < 0, exact), shift - 1)
        return wide.narrow(wide.shift_right(wide.add(halves, wide.widen(jnp.int32(1))), 1))

    rest = jnp.concatenate([factors[1:], jnp.ones_like(factors[:1])])
    result, _ = lax.scan(lambda product, factor: (times(product, factor), None), factors[0], rest)
    return jnp.clip(result, -LIMIT, LIMIT) + out.zero_point


def _copying_one(x: Operand, out: QParams) -> Array:
    """LiteRT's default kernel copies the code of a single factor, whatever its parameters are."""
    return x.codes[0].astype(jnp.int32) if len(x.codes) == 1 else _step_by_step(x, out)


_PRODUCT_RULES: RuleTable[Callable[[Operand, QParams], Array]] = RuleTable(
    litert_reference=int8_only(_step_by_step),
    litert_xnnpack={"int8": _copying_one, "uint8": StandIn(_step_by_step)},
    tflite_micro=no_kernel(_step_by_step),
    onnxruntime=no_kernel(_step_by_step),
    int16=sixteen_bit(
        _step_by_step,
        litert_xnnpack=_copying_one,
        tflite_micro=StandIn(_step_by_step),
        onnxruntime=StandIn(_step_by_step),
    ),
)


@extend.classic_scan()
def _sum_in_order(x: Array, window: Window, unroll: int) -> Array:
    padded, inner = window.pad(x)
    term, count = partial(inner.read, padded), math.prod(window.shape)
    if count <= unroll:
        return sum(map(term, range(1, count)), term(0))
    return lax.fori_loop(jnp.int32(1), jnp.int32(count), lambda i, total: total + term(i), term(0))


@extend.op("ordered_sum")
def ordered_sum(x: Array, *, window: Window) -> Array:
    """Sum each window of `(*batch, *spatial, channels)` in row-major order.

    No parallel sum has the same roundings, so a window of more than 1024 cells takes a loop.
    """
    return _sum_in_order(x, window, unroll=1024)


@ordered_sum.def_lowering("cpu")
def _ordered_sum_on_cpu(x: Array, *, window: Window) -> Array:
    return _sum_in_order(x, window, thresholds.ORDERED_SUM_UNROLL)


ordered_sum.def_shape(lambda x, *, window: window.read(x, 0))
