"""Remainders of float32 values without a loop, for platforms whose own is slow or inexact.

With `|x| = a * 2**(e + gap)` and `|y| = m * 2**e` for 24-bit integers `a` and `m`, the result
is `(a * 2**gap mod m) * 2**e`, and `gap` is at most 253. Each function gives `x` itself if
`|x| < |y|`, and otherwise the remainder that has the sign of `like`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

_SIGN, _EXPONENT, _FRACTION = -(2**31), 0x7F800000, 0x7FFFFF


def by_float64(x: Array, y: Array, like: Array) -> Array:
    """Square and multiply in float64, which vectorizes on a CPU."""
    return _remainder(x, y, like, _residue_by_float64)


def by_int32(x: Array, y: Array, like: Array) -> Array:
    """Shift and reduce in 32-bit integers, which every platform has."""
    return _remainder(x, y, like, _residue_by_int32)


def _remainder(x: Array, y: Array, like: Array, residue: Callable[..., Array]) -> Array:
    """`residue(a, gap, m)` is congruent to `a * 2**gap`, of either sign, in units of `2**23`."""
    x_bits, y_bits = x.view(jnp.int32), y.view(jnp.int32)
    gap = ((x_bits & _EXPONENT) - (y_bits & _EXPONENT)) >> 23
    sign = like.view(jnp.int32) & _SIGN
    a, m = _with_exponent(x_bits ^ sign, 23), _with_exponent(y_bits & _FRACTION, 23)
    # The sign is settled before scaling, after which a small residue could flush to zero.
    rest = residue(a, gap, m)
    rest = jnp.where(rest < 0, rest + _with_exponent(y_bits & _FRACTION, 0), rest)
    rest = abs(rest) * (y_bits & _EXPONENT | sign).view(jnp.float32)
    return jnp.where(
        (abs(x) < jnp.inf) & (abs(y) > 0), jnp.where(abs(x) < abs(y), x, rest), jnp.nan
    )


def _with_exponent(bits: Array | int, exponent: Array | int) -> Array:
    return jnp.asarray(bits & ~_EXPONENT | (exponent + 127) << 23).view(jnp.float32)


def _residue_by_float64(a: Array, gap: Array, m: Array) -> Array:
    fifth = gap * 205 >> 10  # gap // 5
    power, factor = _with_exponent(0, fifth), a * _with_exponent(0, gap - 5 * fifth)
    with jax.enable_x64(True):
        modulus = m.astype(jnp.float64)
        inverse = 1 / modulus

        def reduce(n: Array) -> Array:
            """A residue of about half the modulus at most. Exact, since n is under 2**52."""
            return n - lax.round(n * inverse, lax.RoundingMethod.TO_NEAREST_EVEN) * modulus

        first = reduce(power.astype(jnp.float64))
        second = reduce(first * first)
        residue = reduce(reduce(second * second) * reduce(first * factor.astype(jnp.float64)))
        return (residue * 2.0**-23).astype(jnp.float32)


def _residue_by_int32(a: Array, gap: Array, m: Array) -> Array:
    residue, modulus = abs(a).astype(jnp.uint32), m.astype(jnp.uint32)
    for done in range(0, 256, 8):
        residue = lax.rem(residue << jnp.clip(gap - done, 0, 8).astype(jnp.uint32), modulus)
    return jnp.copysign(residue.astype(jnp.float32) * 2.0**-23, a)
