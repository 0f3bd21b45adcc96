"""The four ways in which runtimes multiply a sum of int16 products by a ratio of scales.

Each gives int32, saturating at `LIMIT`, for a sum below `2**61`.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from quant._arithmetic import wide
from quant._arithmetic.ratios import Multiplier, multiplier, ratio64
from quant._arithmetic.rescaling import LIMIT, known_below, round_float64
from quant._arithmetic.wide import Wide
from quant._arithmetic.words import high_multiply, same_rank, wide_multiply
from quant._numerics import AnyArray
from xops import extend

WideRule: TypeAlias = Callable[[Wide, AnyArray, AnyArray, AnyArray], Array]
"""`rule(x, a, b, c)` rounds `x * a * b / c`, for float32 scales."""


def by_short_multiplier(x: Wide, a: AnyArray, b: AnyArray, c: AnyArray) -> Array:
    """LiteRT's `MultiplyByQuantizedMultiplier` of an int64: 15 bits, rounded once with ties up."""
    mantissa, exponent = multiplier(a, b, c)
    short = (((mantissa >> 15) + 1) >> 1).clip(None, 2**15 - 1)
    y = _shift_ties_up(wide.multiply(wide.clip(x, 49), short), (15 - exponent).clip(0))
    if known_below(exponent, 16):
        return y
    return jnp.clip(y << (exponent - 15).clip(0, 4), -LIMIT, LIMIT)


def rounded_twice(x: Wide, a: AnyArray, b: AnyArray, c: AnyArray) -> Array:
    """The rule of `round_twice`, which a kernel applies to a sum that it keeps in int32."""
    return round_wide_twice(x, multiplier(a, b, c))


def rounded_twice_up(x: Wide, a: AnyArray, b: AnyArray, c: AnyArray) -> Array:
    """`rounded_twice`, except that the shift sends ties up, as in LiteRT's optimized kernels."""
    by = multiplier(a, b, c)
    return _shift_ties_up(_high_multiply(x, by), (-by.exponent).clip(0))


def in_float64(x: Wide, a: AnyArray, b: AnyArray, c: AnyArray) -> Array:
    """A float64 product, rounded with ties away from zero."""
    return _times_float64(*same_rank(*x, *ratio64(a, b, c)))


def round_wide_twice(x: Wide, by: Multiplier) -> Array:
    """`round_twice` of a sum that may have outgrown int32."""
    high, right = _high_multiply(x, by), (-by.exponent).clip(0)
    nudge = jnp.where(right > 0, high.high >> 31, 0)  # Which sends a negative tie down.
    return _shift_ties_up(wide.add(high, wide.widen(nudge)), right)


def _high_multiply(x: Wide, by: Multiplier) -> Wide:
    """`high_multiply` of `x` by the mantissa, after the left shift of a positive exponent."""
    upper, lower = wide.shift_right(x, 31), (x.low & 2**31 - 1).astype(jnp.int32)
    if not known_below(by.exponent, 1):
        left = by.exponent.clip(0, 30)
        shifted = jnp.clip(wide.narrow(x), -(2**31) >> left, (2**31 - 1) >> left) << left
        upper = Wide(*(jnp.where(left > 0, 0, word) for word in upper))
        lower = jnp.where(left > 0, shifted, lower)
    rounded = wide.widen(high_multiply(lower, by.mantissa))
    return wide.add(wide.multiply(upper, by.mantissa), rounded)


def _shift_ties_up(x: Wide, n: AnyArray) -> Array:
    halves = jnp.clip(wide.narrow(wide.shift_right(x, (n - 1).clip(0))), -2 * LIMIT, 2 * LIMIT)
    return jnp.where(n > 0, (halves + 1) >> 1, jnp.clip(halves, -LIMIT, LIMIT))


@extend.op("wide_times_float64")
def _times_float64(x_high: Array, x_low: Array, high: Array, low: Array) -> Array:
    """The top half of the product of two 64-bit mantissas, rounded to 53 bits and to an integer."""
    size = wide.negate_where(x_high < 0, Wide(x_high, x_low))
    spare = wide.leading_zeros(size) - 1
    size = wide.shift_left(size, spare)
    a1, a0 = size.high.astype(jnp.uint32), size.low
    b1, b0 = (high | 0x100000) << 11 | low >> 21, low << 11

    def product(a: Array, b: Array) -> Wide:
        top, bottom = wide_multiply(a, b)
        return Wide(top.astype(jnp.int32), bottom)

    def word(x: Array) -> Wide:
        return Wide(jnp.zeros_like(x, jnp.int32), x.astype(jnp.uint32))

    first = wide.add(product(a1, b0), word(product(a0, b0).high))
    second = wide.add(product(a0, b1), word(first.low))
    top = wide.add(wide.add(product(a1, b1), word(first.high)), word(second.high))

    # Rounding to 53 bits matters only where it reaches a tie, as adding half an ulp does too.
    top = wide.add(top, word(256 << (top.high >> 30)))
    halves = top.high >> jnp.clip(989 + spare - (high >> 20).astype(jnp.int32), 0, 31)
    rounded = (jnp.minimum(halves, 2 * LIMIT) + 1) >> 1
    return jnp.where(x_high < 0, -rounded, rounded)


@_times_float64.def_lowering("cpu")
def _times_float64_in_hardware(x_high: Array, x_low: Array, high: Array, low: Array) -> Array:
    with jax.enable_x64(True):
        x = x_high.astype(jnp.float64) * 2.0**32 + x_low.astype(jnp.float64)
        return round_float64(x, high, low)


_times_float64.def_shape(lambda x, _, high, low: x + (high | low).astype(jnp.int32))
