"""Exact quotients from an accelerator's approximate ones.

Accelerators have no integer divider, and divide float32 to within a few units in the last place.
An estimate of a quotient leaves a small remainder, though, which int32 holds exactly even where
the dividend wraps around. That remainder then corrects the estimate.
"""

import jax.numpy as jnp
from jax import Array, lax

_SIGN, _INFINITY, _NAN = -(2**31), 0x7F800000, 0x7FC00000


def divide_wide(wrapped: Array, estimate: Array, divisor: Array) -> tuple[Array, Array]:
    """The nearest quotient of a wide integer, and a remainder of at most about half the divisor.

    Args:
        wrapped: The low 32 bits of the dividend, as int32.
        estimate: The dividend in float32, to within 16 units in the last place.
        divisor: A positive int32 below `2**24`, for which the quotient is at most `2**25`.
    """
    inverse = 1 / divisor.astype(jnp.float32)
    quotient = (estimate * inverse).astype(jnp.int32)
    rest = wrapped - quotient * divisor
    missed = jnp.rint(rest.astype(jnp.float32) * inverse).astype(jnp.int32)
    return quotient + missed, rest - missed * divisor


def divide_float32(x: Array, y: Array) -> Array:
    """`x / y` as IEEE 754 defines it, subnormals included, for operands of one shape."""
    x_bits, y_bits = x.view(jnp.int32), y.view(jnp.int32)
    x_size, y_size = x_bits & ~_SIGN, y_bits & ~_SIGN
    infinite = (x_size == _INFINITY) | (y_size == 0)
    zero = (x_size == 0) | (y_size == _INFINITY)
    undefined = infinite & zero | (x_size > _INFINITY) | (y_size > _INFINITY)

    size = jnp.where(infinite, _INFINITY, jnp.where(zero, 0, _divide_sizes(x_size, y_size)))
    return jnp.where(undefined, _NAN, size | (x_bits ^ y_bits) & _SIGN).view(jnp.float32)


def _divide_sizes(x: Array, y: Array) -> Array:
    """The bits of the quotient, from those of two positive, finite floats."""
    (top, x_exponent), (divisor, y_exponent) = _unpack(x), _unpack(y)
    smaller = (top < divisor).astype(jnp.int32)
    top, exponent = top << smaller, x_exponent - y_exponent - smaller + 127
    quotient, rest = divide_wide(top << 24, top.astype(jnp.float32) * 2.0**24, divisor)
    quotient -= (rest < 0).astype(jnp.int32)

    # One of the quotient's 25 bits is rounded off, and more if it is subnormal.
    extra = jnp.clip(1 - exponent, 0, 25)
    halves = quotient >> extra
    past_tie = (rest != 0) | (halves << extra != quotient)
    mantissa = (halves + (past_tie | (halves & 2 != 0)).astype(jnp.int32)) >> 1
    # The mantissa's leading bit adds one to the exponent, and so does a carry.
    return jnp.where(exponent < 255, (jnp.maximum(exponent - 1, 0) << 23) + mantissa, _INFINITY)


def _unpack(bits: Array) -> tuple[Array, Array]:
    """The mantissa as an integer whose leading bit is bit 23, and the biased exponent."""
    shift = jnp.maximum(lax.clz(bits) - 8, 0)
    return (bits << shift) & 0x7FFFFF | 0x800000, jnp.maximum(bits >> 23, 1) - shift
