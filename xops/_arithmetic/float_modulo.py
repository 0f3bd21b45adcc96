"""C's `fmod` of float32 values without a loop, for platforms whose own is slow or inexact.

With `|x| = a * 2**(e + gap)` and `|y| = m * 2**e` for 24-bit integers `a` and `m`, the result
is `(a * 2**gap mod m) * 2**e`, and `gap` is at most 253.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops import extend


def by_float64(x: Array, y: Array) -> Array:
    """Square and multiply in float64, which vectorizes on a CPU."""
    return _fmod(x, y, _shift_modulo_float64)


def by_int32(x: Array, y: Array) -> Array:
    """Shift and reduce in 32-bit integers, which every platform has."""
    return _fmod(x, y, _shift_modulo_int32)


def _fmod(x: Array, y: Array, shift_modulo: Callable[[Array, Array, Array], Array]) -> Array:
    x, y = jnp.broadcast_arrays(x, y)
    x_bits, y_bits = (lax.bitcast_convert_type(abs(v), jnp.int32) for v in (x, y))
    a, m = (bits & 0x7FFFFF | 0x800000 for bits in (x_bits, y_bits))
    gap = jnp.maximum((x_bits >> 23) - (y_bits >> 23), 0)
    fraction = extend.exact_multiply(shift_modulo(a, gap, m), 2.0**-23)
    magnitude = fraction * lax.bitcast_convert_type(y_bits & 0x7F800000, jnp.float32)
    result = jnp.where(abs(x) < abs(y), x, jnp.copysign(magnitude, x))
    return jnp.where((abs(x) < jnp.inf) & (abs(y) > 0), result, jnp.nan)


def _shift_modulo_float64(a: Array, gap: Array, m: Array) -> Array:
    def power_of_two(exponent: Array) -> Array:
        return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)

    fifth = gap * 205 >> 10  # gap // 5
    power, factor = power_of_two(fifth), a.astype(jnp.float32) * power_of_two(gap - 5 * fifth)
    with jax.enable_x64(True):
        modulus = m.astype(jnp.float64)
        inverse = 1 / modulus

        def reduce(n: Array) -> Array:
            """A residue of about half the modulus at most. Exact, since n is under 2**52."""
            return n - lax.round(n * inverse, lax.RoundingMethod.TO_NEAREST_EVEN) * modulus

        first = reduce(power.astype(jnp.float64))
        second = reduce(first * first)
        residue = reduce(reduce(second * second) * reduce(first * factor.astype(jnp.float64)))
        residue = residue.astype(jnp.float32)
    return jnp.where(residue < 0, residue + m.astype(jnp.float32), residue)


def _shift_modulo_int32(a: Array, gap: Array, m: Array) -> Array:
    residue, modulus = a.astype(jnp.uint32), m.astype(jnp.uint32)
    for done in range(0, 256, 8):
        residue = lax.rem(residue << jnp.clip(gap - done, 0, 8).astype(jnp.uint32), modulus)
    return residue.astype(jnp.float32)
