"""Ops that run as they are written, whatever XLA would prefer.

XLA multiplies by the reciprocal of a constant divisor, regroups chains of products and
quotients, contracts `a * b + c`, and may compute a value again for everything that reads it.
Accelerators also divide float32 only approximately.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops._compiler import tricks
from xops.extend._arguments import ArrayLike, promote, public
from xops.extend._op import Op, op
from xops.extend._precision import narrow, widen
from xops.extend._sharding import in_even_shares, uneven_axis

_SIGN, _INFINITY, _NAN = -(2**31), 0x7F800000, 0x7FC00000


@public("x", "y")
def exact_divide(x: ArrayLike, y: ArrayLike) -> Array:
    """`x / y`, correctly rounded on every platform. A CPU takes subnormal floats for zero.

    Args:
        x: The dividend, a real array.
        y: The divisor, a real array that broadcasts with `x`.

    Examples:
        >>> jax.jit(lambda x: xops.extend.exact_divide(x, 7.0))(jnp.array([45.5]))
        Array([6.5], dtype=float32)
    """
    x, y, _ = promote(x, y, 1.0)
    return _divide(x, y)


@public("x", "y")
def exact_multiply(x: ArrayLike, y: ArrayLike) -> Array:
    """`x * y`, rounded once and never merged with the arithmetic around it.

    Args:
        x: Real array.
        y: Real array that broadcasts with `x`.

    Examples:
        >>> jax.jit(lambda x: xops.extend.exact_multiply(x, x) - 1)(1 + 2.0**-12) * 2**11
        Array(1., dtype=float32...)
    """
    x, y, _ = promote(x, y, 1.0)
    return _multiply(x, y)


def materialize(x: ArrayLike) -> Array:
    """Return `x`, computed once and kept in memory, and not again for each of its readers.

    Args:
        x: A table, or another array that is read often.

    Examples:
        >>> squares = xops.extend.materialize(jnp.arange(4) ** 2)
        >>> squares[jnp.array([3, 1, 3])]
        Array([9, 1, 9], dtype=int32)
    """
    return _materialize(x)


def evenly(x: ArrayLike) -> Array:
    """Return `x`, computed in passes that a CPU's threads share evenly.

    XLA may not vectorize a pass over an odd number of values or of short rows, so it then
    computes the last few apart. That costs a copy, and changes nothing for any other shape.

    Args:
        x: The result of elementwise steps that do much for each element.

    Examples:
        >>> xops.extend.evenly(jnp.arange(100_001) // 7)[-1]
        Array(14285, dtype=int32)
    """
    (x,) = promote(x)
    return x if uneven_axis(x) is None else _evenly(x)


def in_turn(f: Callable[..., Array], *operands: Array) -> Array:
    """Return `f(*operands)`, of which no part starts before all the operands are stored.

    XLA would otherwise do the work that depends only on weights for every layer at the start, and
    hold the results.

    Args:
        f: A function of arrays that returns one array.
        *operands: Its arguments.

    Examples:
        >>> xops.extend.in_turn(lambda w, x: (2 * w) @ x, jnp.eye(2), jnp.ones(2))
        Array([2., 2.], dtype=float32)
    """
    f = jax.jit(f)  # So that it is traced once.

    def behind_a_barrier(*operands: Array) -> Array:
        return f(*lax.optimization_barrier(operands))

    on_cpu = partial(tricks.in_a_branch, f)
    return lax.platform_dependent(*operands, cpu=on_cpu, default=behind_a_barrier)


@op("materialize")
def _materialize(x: Array) -> Array:
    return lax.optimization_barrier(x)


@_materialize.def_lowering("cpu")
def _materialize_on_cpu(x: Array) -> Array:
    return tricks.stored_on_cpu(x)


_materialize.def_transpose(0)(lambda cotangent, _: _materialize(cotangent))


_evenly = Op("evenly", lambda x: x)
_evenly.def_lowering("cpu")(partial(in_even_shares, lambda x: x))
_evenly.def_transpose(0)(lambda cotangent, _: _evenly(cotangent))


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
    return narrow(_divide_float32(*jnp.broadcast_arrays(widen(x), widen(y))), x.dtype)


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


def divide_wide(wrapped: Array, estimate: Array, divisor: Array) -> tuple[Array, Array]:
    """The nearest quotient of a wide integer, and a remainder of at most about half the divisor.

    Accelerators have no integer divider, and divide float32 to within a few units in the last
    place. An estimate of a quotient leaves a small remainder, though, which int32 holds exactly
    even where the dividend wraps around. That remainder then corrects the estimate.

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


def _divide_float32(x: Array, y: Array) -> Array:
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
