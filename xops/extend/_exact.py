"""Float division and multiplication that round as IEEE 754 says, whatever XLA would prefer.

XLA multiplies by the reciprocal of a constant divisor, regroups chains of products and
quotients, and contracts `a * b + c`. Accelerators also divide float32 only approximately.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from xops._compiler import tricks
from xops.extend._arguments import ArrayLike, promote, public
from xops.extend._op import op
from xops.extend._precision import widen


@public("x", "y")
def exact_divide(x: ArrayLike, y: ArrayLike) -> Array:
    """`x / y`, correctly rounded on every platform.

    Examples:
        >>> jax.jit(lambda x: xops.extend.exact_divide(x, 7.0))(jnp.array([45.5]))
        Array([6.5], dtype=float32)
    """
    x, y, _ = promote(x, y, 1.0)
    return _divide(x, y)


@public("x", "y")
def exact_multiply(x: ArrayLike, y: ArrayLike) -> Array:
    """`x * y`, rounded once and never merged with the arithmetic around it.

    Examples:
        >>> jax.jit(lambda x: xops.extend.exact_multiply(x, x) - 1)(1 + 2.0**-12) * 2**11
        Array(1., dtype=float32...)
    """
    x, y, _ = promote(x, y, 1.0)
    return _multiply(x, y)


def _narrow(x: Array, dtype: DTypeLike) -> Array:
    return x if x.dtype == dtype else tricks.opaque(x.astype(dtype))


@op("exact_multiply")
def _multiply(x: Array, y: Array) -> Array:
    product = tricks.opaque(widen(x)) * tricks.opaque(widen(y))
    return _narrow(tricks.unfused(product), x.dtype)


@_multiply.def_jvp
def _multiply_jvp(
    operands: Sequence[Array], tangents: Sequence[Array | None]
) -> tuple[Array, Array]:
    (x, y), (dx, dy) = operands, tangents
    terms = [widen(t) * widen(other) for t, other in ((dx, y), (dy, x)) if t is not None]
    return _multiply(x, y), sum(terms[1:], terms[0])


@op("exact_divide")
def _divide(x: Array, y: Array) -> Array:
    if x.dtype.itemsize > 4:
        return _divide_in_hardware(x, y)
    return _narrow(_long_division(*jnp.broadcast_arrays(widen(x), widen(y))), x.dtype)


@_divide.def_lowering("cpu")
def _divide_in_hardware(x: Array, y: Array) -> Array:
    return _narrow(tricks.opaque(tricks.true_divide(widen(x), widen(y))), x.dtype)


def _long_division(x: Array, y: Array) -> Array:
    """The float32 quotient, from the integer quotient of the two mantissas."""
    x_bits, y_bits = (lax.bitcast_convert_type(v, jnp.int32) for v in (x, y))
    x_exponent, y_exponent = (bits >> 23 & 0xFF for bits in (x_bits, y_bits))
    rest, divisor = (bits & 0x7FFFFF | 0x800000 for bits in (x_bits, y_bits))

    smaller = (rest < divisor).astype(jnp.int32)
    rest, quotient = rest << smaller, jnp.zeros_like(rest)
    for _ in range(4):
        rest <<= 6
        digit = lax.div(rest, divisor)
        rest, quotient = rest - digit * divisor, (quotient << 6) + digit

    # The quotient has one bit to spare, and is never a tie. Rounding may carry into the exponent.
    mantissa = (quotient + 1) >> 1
    exponent = x_exponent - y_exponent - smaller + 126 + (mantissa >> 23)
    bits = jnp.where(exponent < 255, exponent << 23 | mantissa & 0x7FFFFF, 0x7F800000)
    bits = jnp.where(exponent > 0, bits, 0) | (x_bits ^ y_bits) & -(2**31)
    normal = (x_exponent > 0) & (x_exponent < 255) & (y_exponent > 0) & (y_exponent < 255)
    return jnp.where(normal, lax.bitcast_convert_type(bits, jnp.float32), x / y)


@_divide.def_jvp
def _divide_jvp(operands: Sequence[Array], tangents: Sequence[Array | None]) -> tuple[Array, Array]:
    (x, y), (dx, dy) = operands, tangents
    quotient = _divide(x, y)
    x, y = widen(x), widen(y)
    terms = [] if dx is None else [widen(dx)]
    if dy is not None:
        unrounded = quotient if quotient.dtype == x.dtype else _divide(x, y)
        terms.append(-unrounded * widen(dy))
    return quotient, sum(terms[1:], terms[0]) / y


_divide.def_shape(jnp.divide)
_multiply.def_shape(jnp.multiply)
