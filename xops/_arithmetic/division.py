"""Floored and truncated division, and their remainders."""

from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from xops import extend
from xops._arithmetic import float_modulo
from xops.extend import ArrayLike
from xops.extend._host import magnitude, never_wraps
from xops.extend._precision import widen

Binary = Callable[[Array, Array], Array]
Rem = Callable[[Array, Array, bool], Array]
"""The remainder of `x` by `y`, which has the sign of `y` if the flag is set and else of `x`."""


@never_wraps("x", "y")
@extend.public("x", "y")
def remainder(x: ArrayLike, y: ArrayLike) -> Array:
    """The remainder with the sign of the divisor: `x - floor_divide(x, y) * y`, as `%` in Python.

    Exact at any ratio of `x` to `y`. A zero divisor gives NaN for floats and 0 for integers.
    The derivative is 1 in `x` and `-floor_divide(x, y)` in `y`.

    Args:
        x: The dividend, a real array.
        y: The divisor, a real array that broadcasts with `x`.

    Examples:
        >>> xops.remainder([2.0, -4.0, 1e9], [-1.5, 2.0, np.pi])
        Array([-1.      ,  0.      ,  1.024195], dtype=float32)
    """
    return _remainder(*_operands("remainder", x, y))


@never_wraps("x", "y")
@extend.public("x", "y")
def fmod(x: ArrayLike, y: ArrayLike) -> Array:
    """The remainder with the sign of the dividend: `x - trunc(x / y) * y`, as `fmod` in C.

    Exact at any ratio of `x` to `y`. A zero divisor gives NaN for floats and 0 for integers.
    The derivative is 1 in `x` and minus the truncated quotient in `y`.

    Args:
        x: The dividend, a real array.
        y: The divisor, a real array that broadcasts with `x`.

    Examples:
        >>> xops.fmod([-7, 7, 7], [3, -3, 0])
        Array([-1,  1,  0], dtype=int32)
    """
    return _fmod(*_operands("fmod", x, y))


@never_wraps("x", "y", bound=lambda x, _: magnitude(x))
@extend.public("x", "y")
def floor_divide(x: ArrayLike, y: ArrayLike) -> Array:
    """The floor of the exact quotient, as `//` in Python.

    A zero divisor gives `x / y` for floats and 0 for integers. The derivative is zero.

    Args:
        x: The dividend, a real array.
        y: The divisor, a real array that broadcasts with `x`.

    Examples:
        >>> xops.floor_divide([1.0, -7.0], [0.1, 2.0])  # The float 0.1 is above a tenth.
        Array([ 9., -4.], dtype=float32)
    """
    return _floor_divide(*_operands("floor_divide", x, y))


@never_wraps("x", "y", bound=lambda x, _: magnitude(x))
@extend.public("x", "y")
def divmod(x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
    """The pair `floor_divide(x, y), remainder(x, y)`.

    Args:
        x: The dividend, a real array.
        y: The divisor, a real array that broadcasts with `x`.

    Examples:
        >>> xops.divmod([7, -7], 2)
        (Array([ 3, -4], dtype=int32), Array([1, 1], dtype=int32))
    """
    operands = _operands("divmod", x, y)
    return _floor_divide(*operands), _remainder(*operands)


def _operands(op: str, x: ArrayLike, y: ArrayLike) -> list[Array]:
    x, y = jnp.asarray(x), jnp.asarray(y)
    extend.check_real(op, "x", x)
    extend.check_real(op, "y", y)
    try:
        shape = jnp.broadcast_shapes(x.shape, y.shape)
    except ValueError:
        raise ValueError(
            f"{op}: `x` and `y` must broadcast together, got shapes {x.shape} and {y.shape}."
        ) from None
    if x.dtype == y.dtype == jnp.bool_:
        x = x.astype(jnp.int32)
    return [lax.broadcast_to_rank(v, len(shape)) for v in extend.promote(x, y)]


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _crosses_zero(rest: Array, y: Array) -> Array:
    """Where the floored quotient is one below the truncated one that left `rest`."""
    return (rest != 0) & ((rest < 0) != (y < 0))


def _native_rem(x: Array, y: Array, floored: bool) -> Array:
    rest = lax.rem(x, y) if _is_float(x) else jnp.where(y == 0, 0, lax.rem(x, y))
    if not floored:
        return rest
    rest = jnp.where(_crosses_zero(rest, y), rest + y, rest)
    return jnp.copysign(rest, y) if _is_float(x) else rest


def _floored_quotient(rem: Rem, x: Array, y: Array) -> Array:
    if _is_float(x):  # Under a tiny divisor, the remainder could flush to zero.
        tiny = (abs(y) < 2.0**54 * float(jnp.finfo(y.dtype).tiny)) & (abs(x) < 2.0**64)
        x, y = jnp.where(tiny, x * 2.0**54, x), jnp.where(tiny, y * 2.0**54, y)
    rest = rem(x, y, False)
    borrow = _crosses_zero(rest, y).astype(x.dtype)
    if not _is_float(x):
        return jnp.where(y == 0, 0, lax.div(x, y) - borrow)
    # The quotient of `x - rest` is an integer, but for the rounding of these two steps.
    quotient = extend.exact_divide(x - rest, y) - borrow
    whole = lax.floor(quotient)
    whole = jnp.where(quotient - whole > 0.5, whole + 1, whole)
    sign = jnp.copysign(1, x) * jnp.copysign(1, y)
    return jnp.where(y == 0, x * jnp.copysign(jnp.inf, y), jnp.copysign(whole, sign))


def _division(name: str, formula: Callable[[Rem, Array, Array], Array]) -> extend.Op:
    """An op that computes `formula` from the best remainder that each platform has."""

    def body(float32_rem: Rem, x: Array, y: Array) -> Array:
        if not _is_float(x) or x.itemsize > 4:
            return formula(_native_rem, *jnp.broadcast_arrays(x, y))
        wide = jnp.broadcast_arrays(x.astype(jnp.float32), y.astype(jnp.float32))
        return formula(float32_rem, *wide).astype(x.dtype)

    division = extend.Op(name, partial(body, float_modulo.by_int32))
    division.def_lowering("cpu")(partial(body, float_modulo.by_float64))
    division.def_lowering("cuda")(partial(body, _native_rem))
    division.def_shape(jnp.add)
    return division


_remainder = _division("remainder", lambda rem, x, y: rem(x, y, True))
_fmod = _division("fmod", lambda rem, x, y: rem(x, y, False))
_floor_divide = _division("floor_divide", _floored_quotient)


def _truncated_quotient(x: Array, y: Array) -> Array:
    return _floor_divide(abs(x), abs(y)) * lax.stop_gradient(jnp.sign(x) * jnp.sign(y))


def _rest_jvp(
    rest: Binary, quotient: Binary, operands: Sequence[Array], tangents: Sequence[Array | None]
) -> tuple[Array, Array | None]:
    (x, y), (dx, dy) = operands, tangents
    if dy is None:
        return rest(x, y), dx
    change = -quotient(widen(x), widen(y)) * widen(dy)
    return rest(x, y), change if dx is None else widen(dx) + change


_remainder.def_jvp(partial(_rest_jvp, _remainder, _floor_divide))
_fmod.def_jvp(partial(_rest_jvp, _fmod, _truncated_quotient))
_floor_divide.def_jvp(lambda operands, _: (_floor_divide(*operands), None))
