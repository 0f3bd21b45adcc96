"""Float division and multiplication that round as IEEE 754 says, whatever XLA would prefer.

XLA multiplies by the reciprocal of a constant divisor, regroups chains of products and
quotients, and contracts `a * b + c`. Accelerators also divide float32 only approximately.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from xops._compiler import tricks
from xops.extend._arguments import ArrayLike, promote, public
from xops.extend._long_division import divide_float32
from xops.extend._op import op
from xops.extend._precision import narrow, widen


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


@op("exact_multiply")
def _multiply(x: Array, y: Array) -> Array:
    product = tricks.opaque(widen(x)) * tricks.opaque(widen(y))
    return narrow(tricks.unfused(product), x.dtype)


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
    return narrow(divide_float32(*jnp.broadcast_arrays(widen(x), widen(y))), x.dtype)


@_divide.def_lowering("cpu")
def _divide_in_hardware(x: Array, y: Array) -> Array:
    return narrow(tricks.opaque(tricks.true_divide(widen(x), widen(y))), x.dtype)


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
