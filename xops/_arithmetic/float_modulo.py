"""Remainders of float32 values without a loop, for platforms whose own is slow or inexact.

With `|x| = a * 2**(e + gap)` and `|y| = m * 2**e` for 24-bit integers `a` and `m`, the result
is `(a * 2**gap mod m) * 2**e`, and `gap` is at most 253. It takes the sign of `y` if `floored`,
and otherwise that of `x`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops.extend._exact import divide_wide

_SIGN, _EXPONENT, _FRACTION = -(2**31), 0x7F800000, 0x7FFFFF


def by_float64(x: Array, y: Array, floored: bool) -> Array:
    """Square and multiply in float64, which vectorizes on a CPU."""
    return _remainder(x, y, floored, _residue_by_float64)


def by_int32(x: Array, y: Array, floored: bool) -> Array:
    """Square and multiply in 32-bit words, which every platform has."""
    return _remainder(x, y, floored, _residue_by_int32)


def _remainder(x: Array, y: Array, floored: bool, residue: Callable[..., Array]) -> Array:
    """`residue(a, gap, m)` is `a * 2**gap mod m` for `a` of either sign, in units of `2**23`."""
    x_bits, y_bits = x.view(jnp.int32), y.view(jnp.int32)
    gap = ((x_bits & _EXPONENT) - (y_bits & _EXPONENT)) >> 23
    sign = (y_bits if floored else x_bits) & _SIGN
    rest = residue(_with_exponent(x_bits ^ sign, 23), gap, _with_exponent(y_bits & _FRACTION, 23))
    rest *= (y_bits & _EXPONENT | sign).view(jnp.float32)
    rest = jnp.where((abs(x) < jnp.inf) & (abs(y) > 0), rest, jnp.nan)
    if not floored:
        return jnp.where(abs(x) < abs(y), x, rest)

    small = (x_bits ^ sign).view(jnp.float32)
    small = abs(jnp.where(small < 0, small + abs(y), small)).view(jnp.int32) | sign
    return jnp.where(abs(x) < abs(y), small.view(jnp.float32), rest)


def _with_exponent(bits: Array | int, exponent: Array | int) -> Array:
    return jnp.asarray(bits & ~_EXPONENT | (exponent + 127) << 23).view(jnp.float32)


def _residue_by_float64(a: Array, gap: Array, m: Array) -> Array:
    """Every product fits 53 bits, so it does not matter which of them XLA fuses into a sum."""
    operands = _with_exponent(0, gap >> 2), _with_exponent(a.view(jnp.int32), 23 + (gap & 3)), m
    with jax.enable_x64(True):
        power, factor, modulus = (v.astype(jnp.float64) for v in operands)
        inverse = 1 / modulus

        def quotient(n: Array) -> Array:
            return lax.round(n * inverse, lax.RoundingMethod.TO_NEAREST_EVEN)

        # The first quotient has up to 41 bits, so it meets the modulus 12 bits at a time.
        top = (modulus.view(jnp.int64) & -(2**41)).view(jnp.float64)
        first = quotient(power)
        power = power - first * top - first * (modulus - top)
        for _ in range(2):
            square = power * power
            power = square - quotient(square) * modulus
        # The margin is more than the error of this quotient, and less than `1 / modulus`.
        n = power * factor
        residue = n - lax.floor(n * inverse + 2.0**-25) * modulus
        return abs((residue * 2.0**-23).astype(jnp.float32))  # A zero may be negative.


def _residue_by_int32(a: Array, gap: Array, m: Array) -> Array:
    """Five reductions: of the power for the top bits of `gap`, three squares, and the product."""
    modulus, gap = m.astype(jnp.int32), jnp.maximum(gap, 0)

    def times(u: Array, v: Array) -> Array:
        estimate = u.astype(jnp.float32) * v.astype(jnp.float32)
        return divide_wide(u * v, estimate, modulus)[1]

    power = divide_wide(1 << (gap >> 3), _with_exponent(0, gap >> 3), modulus)[1]
    for bit in (2, 1, 0):
        power = times(power, power << (gap >> bit & 1))
    residue = times(power, a.astype(jnp.int32))
    return jnp.where(residue < 0, residue + modulus, residue).astype(jnp.float32) * 2.0**-23
