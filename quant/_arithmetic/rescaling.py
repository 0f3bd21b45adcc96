"""The three ways in which runtimes multiply an accumulator by a ratio of scales."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic.ratios import Float64, Multiplier
from quant._arithmetic.words import high_multiply, rounding_shift, same_rank, wide_multiply
from quant._compiler import tricks
from quant._numerics import AnyArray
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
    # A tie ends in a zero bit, so setting that bit moves it away from zero.
    nudged = jnp.clip(product, -LIMIT, LIMIT).view(jnp.int64) | 1
    return tricks.round_by_adding(nudged.view(jnp.float64))


_times_float64.def_shape(lambda x, high, low: x + (high | low).astype(jnp.int32))
