"""The ways in which runtimes multiply a sum by a ratio of scales, and round it to int32.

`rescale` has the three for the int32 sums of 8-bit codes. Each `WideRule` is one of the four for
the sums of int16 codes, which are below `2**61`. All saturate at `LIMIT`.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic import wide
from quant._arithmetic.gemmlowp import high_multiply, rounding_shift
from quant._arithmetic.ratios import Float64, Multiplier, multiplier, ratio64
from quant._arithmetic.wide import Wide, wide_multiply
from quant._compiler import tricks
from quant._numerics import AnyArray, same_rank
from xops import extend

Factor: TypeAlias = Multiplier | Float64 | Array | np.ndarray

FactorRule: TypeAlias = Callable[[AnyArray, AnyArray, AnyArray], Factor]
"""Makes a factor from the scales in `a * b / c`: `multiplier`, `ratio64` or `ratio32`."""

LIMIT = 2**18
"""Where `rescale` may saturate, far outside any code, to leave room for adding a zero point."""


def rescale(x: Array, factor: Factor) -> Array:
    """Multiply int32 `x` by a factor, and round to int32 by the rule that made the factor.

    A `Multiplier` rounds twice. A `Float64` product is rounded with ties away from zero, and a
    float32 product with ties to even. An infinite or NaN factor saturates all but zero.
    """
    if isinstance(factor, Multiplier):
        y = round_twice(x, factor)
        return y if known_below(factor.exponent, 0) else jnp.clip(y, -LIMIT, LIMIT)
    if isinstance(factor, Float64):
        return _times_float64(*same_rank(x, *factor))
    return _times_float32(*same_rank(x, jnp.where(factor < LIMIT, factor, LIMIT)))


def nearest_even(x: Array) -> Array:
    """Round float32 to int32, saturating at `LIMIT`."""
    return jnp.rint(jnp.clip(x, -LIMIT, LIMIT)).astype(jnp.int32)


def nearest_away(x: Array) -> Array:
    """`nearest_even`, with ties away from zero."""
    return lax.round(jnp.clip(x, -LIMIT, LIMIT)).astype(jnp.int32)


def round_twice(x: Array, by: Multiplier) -> Array:
    """LiteRT's `MultiplyByQuantizedMultiplier`, except that its left shift cannot overflow."""
    if not known_below(by.exponent, 1):
        left = by.exponent.clip(0, 30)
        x = jnp.clip(x, -(2**31) >> left, (2**31 - 1) >> left) << left
    return shrink_twice(x, by)


def shrink_twice(x: Array, by: Multiplier) -> Array:
    """`round_twice` by a multiplier below 1, which needs no left shift."""
    return rounding_shift(high_multiply(x, by.mantissa), (-by.exponent).clip(0))


def known_below(exponent: AnyArray, bound: int) -> bool:
    """Whether the exponents are on the host, and all below `bound`."""
    return not isinstance(exponent, Array) and bool(np.all(exponent < bound))


@extend.op("times_float32")
def _times_float32(x: Array, factor: Array) -> Array:
    """Plain steps, which a GPU takes inside the matrix product that makes `x`."""
    return nearest_even(x.astype(jnp.float32) * factor)


@_times_float32.def_lowering("cpu")
def _times_float32_on_cpu(x: Array, factor: Array) -> Array:
    return tricks.round_by_adding(jnp.clip(x.astype(jnp.float32) * factor, -LIMIT, LIMIT))


@extend.op("times_float64")
def _times_float64(x: Array, high: Array, low: Array) -> Array:
    """The exact product in three words, rounded to 53 bits and then to an integer."""
    size = abs(x).astype(jnp.uint32)
    carried, bottom = wide_multiply(size, low)
    top, middle = wide_multiply(size, high & 0xFFFFF | 0x100000)

    # Rounding to 53 bits matters only where it reaches a tie, as adding half an ulp does too.
    middle += carried
    top += (middle < carried).astype(jnp.uint32)
    half_ulp = np.uint32(2**31) >> lax.clz(top << 11 | middle >> 21)
    carry = (bottom + half_ulp < bottom).astype(jnp.uint32)
    middle += carry
    top += (middle < carry).astype(jnp.uint32)

    # A shift by 32 or more gives zero, and so does one by a difference that wrapped around.
    shift = 1042 - jnp.minimum(high >> 20, 1042)
    halves = middle >> shift | top << (32 - shift) | top >> (shift - 32)
    huge = (shift < 32) & (top >> shift > 0)
    size = (jnp.where(huge, 2 * LIMIT, jnp.minimum(halves, 2 * LIMIT)) + 1) >> 1
    return jnp.sign(x) * size.astype(jnp.int32)


@_times_float64.def_lowering("cpu")
def _times_float64_in_hardware(x: Array, high: Array, low: Array) -> Array:
    with jax.enable_x64(True):
        return round_float64(x.astype(jnp.float64), high, low)


def round_float64(x: Array, high: Array, low: Array) -> Array:
    """Whole float64 `x` times the words of a `Float64`, rounded. It needs x64, and so a CPU."""
    finite = jnp.minimum(high, 1042 << 20)  # Twice `LIMIT`, which saturates anything.
    bits = finite.astype(jnp.uint64) << 32 | low.astype(jnp.uint64)
    product = x * lax.bitcast_convert_type(bits, jnp.float64)
    return tricks.round_by_adding(jnp.clip(product, -LIMIT, LIMIT), ties_away=True)


_times_float64.def_shape(lambda x, high, low: x + (high | low).astype(jnp.int32))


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
    return _shift_ties_up(_wide_high_multiply(x, by), (-by.exponent).clip(0))


def in_float64(x: Wide, a: AnyArray, b: AnyArray, c: AnyArray) -> Array:
    """A float64 product, rounded with ties away from zero."""
    return _wide_times_float64(*same_rank(*x, *ratio64(a, b, c)))


def round_wide_twice(x: Wide, by: Multiplier) -> Array:
    """`round_twice` of a sum that may have outgrown int32."""
    high, right = _wide_high_multiply(x, by), (-by.exponent).clip(0)
    nudge = jnp.where(right > 0, high.high >> 31, 0)  # Which sends a negative tie down.
    return _shift_ties_up(wide.add(high, wide.widen(nudge)), right)


def _wide_high_multiply(x: Wide, by: Multiplier) -> Wide:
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
def _wide_times_float64(x_high: Array, x_low: Array, high: Array, low: Array) -> Array:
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


@_wide_times_float64.def_lowering("cpu")
def _wide_times_float64_in_hardware(x_high: Array, x_low: Array, high: Array, low: Array) -> Array:
    with jax.enable_x64(True):
        x = x_high.astype(jnp.float64) * 2.0**32 + x_low.astype(jnp.float64)
        return round_float64(x, high, low)


_wide_times_float64.def_shape(lambda x, _, high, low: x + (high | low).astype(jnp.int32))
