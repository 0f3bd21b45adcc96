"""`a * b / c` for float32 scales, in each form that a runtime keeps it in.

Each function gives NumPy arrays if the scales are known. Otherwise its result is stored, so that
XLA computes it once a channel and not once an element.
"""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic.pairs import multiply_add
from quant._arithmetic.wide import wide_multiply
from quant._numerics import TINY, AnyArray, same_rank
from xops import extend
from xops.extend import ArrayLike, materialize


class Multiplier(NamedTuple):
    """`mantissa * 2**(exponent - 31)`, both int32. The mantissa is 0 or in [2**30, 2**31)."""

    mantissa: AnyArray
    exponent: AnyArray


class Float64(NamedTuple):
    """The bits of a float64, as two uint32."""

    high: AnyArray
    low: AnyArray


def ratio32(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> AnyArray:
    """`(a * b) / c`, with both operations rounded to float32. `b` is a scale or a Python number."""
    xp, (x, y, z) = _scales(a, b, c)
    if xp is np:
        with np.errstate(over="ignore", under="ignore"):
            return np.asarray(x * y / z)
    product = extend.exact_multiply(x, y)
    if not isinstance(b, int | float):
        # Two scales can have a subnormal product, which runtimes keep and XLA flushes to zero.
        subnormal = product < TINY
        product = jnp.where(subnormal, _subnormal_product(x, y) * 2.0**-85, product)
        z = jnp.where(subnormal, z * 2.0**64, z)
    return lax.optimization_barrier(extend.exact_divide(product, z))


def _subnormal_product(a: Array, b: Array) -> Array:
    """A subnormal `a * b` as a whole number of `2**-149`. Adding `2**23` rounds it to one."""
    return multiply_add(a * 2.0**75, b * 2.0**74, 2.0**23) - 2.0**23


def ratio64(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Float64:
    """`a * b / c` in float64."""
    xp, scales = _scales(a, b, c)
    return _on_host(*scales) if xp is np else Float64(*map(materialize, _ratio(*scales)))


def multiplier(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Multiplier:
    """`a * b / c` in float64, then rounded to 31 bits as by LiteRT's `QuantizeMultiplier`.

    A ratio below `2**-32` gives zero. Pass a power of two as `b` to scale a plain quotient.
    """
    xp, scales = _scales(a, b, c)
    if xp is np:
        return _round_to_31_bits(np, *_on_host(*scales))
    return Multiplier(*map(materialize, _round_to_31_bits(jnp, *_ratio(*scales))))


def known_multiplier(real: np.ndarray) -> Multiplier:
    """The multiplier of any positive float64 that is on the host."""
    one = np.ones((), np.float64)
    return _round_to_31_bits(np, *_on_host(np.asarray(real), one, one))


def _round_to_31_bits(xp: ModuleType, high: AnyArray, low: AnyArray) -> Multiplier:
    fraction = (high & 0xFFFFF) << 11 | low >> 21
    mantissa = ((fraction + 1) >> 1) + 2**30
    carry = mantissa >> 31
    exponent = ((high >> 20) + carry).astype(np.int32) - 1022
    parts = (mantissa >> carry).astype(np.int32), exponent
    return Multiplier(*(xp.where(exponent < -31, 0, part) for part in parts))


def nearest_power(scale: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The int32 exponent of the nearest power of two, and whether LiteRT takes `scale` for that."""
    xp, (value,) = _scales(scale)
    fraction, exponent = xp.frexp(value)
    below = fraction < 0.75
    is_power = xp.where(below, fraction < 2**-0.999, fraction > 2**-0.001)
    return exponent.astype(np.int32) - below.astype(np.int32), is_power


def _scales(*scales: ArrayLike) -> tuple[ModuleType, list[Any]]:
    """The scales in float32, and the array module to go on with."""
    values = [extend.known(scale) for scale in scales]
    if all(value is not None for value in values):
        return np, [np.asarray(value, np.float32) for value in values]
    return jnp, same_rank(*(lax.stop_gradient(jnp.asarray(s, jnp.float32)) for s in scales))


def _on_host(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> Float64:
    bits = np.asarray(a.astype(np.float64) * b / c).view(np.uint64)
    return Float64((bits >> 32).astype(np.uint32), bits.astype(np.uint32))


@extend.op("ratio", multiple_results=True)
def _ratio(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """Long division of the 48-bit product of two mantissas, a byte at a time."""
    bits = [lax.bitcast_convert_type(x, jnp.uint32) for x in jnp.broadcast_arrays(a, b, c)]
    first, second, divisor = (x & 0x7FFFFF | 0x800000 for x in bits)
    top, bottom = wide_multiply(first, second)

    rest, digits = top << 16 | bottom >> 16, []
    for byte in (bottom >> 8 & 0xFF, bottom & 0xFF, 0, 0, 0, 0, 0):
        digits.append(lax.div(rest, divisor))
        rest = (rest - digits[-1] * divisor) << 8 | byte
    high = digits[0] << 16 | digits[1] << 8 | digits[2]
    low = digits[3] << 24 | digits[4] << 16 | digits[5] << 8 | digits[6]

    # The quotient has 2 to 4 bits to spare, and is never a tie.
    spare = 11 - lax.clz(high)
    rounded = low + (1 << (spare - 1))
    high += (rounded < low).astype(jnp.uint32)
    exponent = (bits[0] >> 23) + (bits[1] >> 23) + spare + 892 - (bits[2] >> 23)
    return (exponent << 20) + (high >> spare), high << (32 - spare) | rounded >> spare


@_ratio.def_lowering("cpu")
def _ratio_in_float64(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    with jax.enable_x64(True):
        # `exact_divide` would be lowered once x64 is off again, so its remedy is repeated here.
        product = lax.optimization_barrier(a.astype(jnp.float64) * b.astype(jnp.float64))
        divisor = lax.optimization_barrier(jnp.where(product == product, c.astype(jnp.float64), 1))
        bits = lax.bitcast_convert_type(product / divisor, jnp.uint64)
        return (bits >> 32).astype(jnp.uint32), bits.astype(jnp.uint32)


_ratio.def_shape(lambda a, b, c: ((a * b * c).astype(jnp.uint32),) * 2)
