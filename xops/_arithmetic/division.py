"""Floored and truncated division, and their remainders."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops import extend
from xops._arithmetic import float_modulo
from xops.extend import ArrayLike
from xops.extend._host import magnitude, never_wraps
from xops.extend._precision import widen
from xops.extend._sharding import in_even_shares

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

    A result that a float dtype cannot hold is rounded. A zero divisor gives `x / y` for floats and
    0 for integers. The derivative is zero.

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
    if not _is_float(x):
        borrow = _crosses_zero(rem(x, y, False), y).astype(x.dtype)
        return jnp.where(y == 0, 0, lax.div(x, y) - borrow)
    # Under a tiny divisor, the remainder could flush to zero.
    tiny = (abs(y) < 2.0**54 * float(jnp.finfo(y.dtype).tiny)) & (abs(x) < 2.0**64)
    x, y = jnp.where(tiny, x * 2.0**54, x), jnp.where(tiny, y * 2.0**54, y)
    quotient, rest = extend.exact_divide(x, y), rem(x, y, False)
    whole = lax.floor(quotient)
    # A quotient that was rounded up to a whole number is over half way there from its floor.
    past_half = jnp.where(_crosses_zero(rest, y), abs(rest) < abs(y) / 2, abs(rest) > abs(y) / 2)
    is_above = past_half & (whole == quotient) & (abs(whole) < 2 / float(jnp.finfo(x.dtype).eps))
    return jnp.where(jnp.isinf(x) & (y != 0), jnp.nan, jnp.where(is_above, whole - 1, whole))


def _floored_quotient_by_float64(x: Array, y: Array) -> Array:
    """`_floored_quotient` of float32, without a remainder.

    A quotient is never within `2**-49` of its size from a number of 25 bits that it does not equal.
    So a smaller margin moves it past none, and makes up for the roundings, even of a reciprocal.
    """
    with jax.enable_x64(True):
        divisor = jnp.clip(y.astype(jnp.float64), -(2.0**200), 2.0**200)  # -1 // inf is -1.
        quotient = x.astype(jnp.float64) / divisor
        quotient *= jnp.where(quotient < 0, 1 - 2.0**-50, 1 + 2.0**-50)
        whole = jnp.where(abs(quotient) < 2.0**24, lax.floor(quotient), quotient)
        whole = whole.astype(jnp.float32)
    return jnp.where(jnp.isinf(x) & (y != 0), jnp.nan, whole)


def _division(
    name: str, formula: Callable[[Rem, Array, Array], Array], on_cpu: Binary | None = None
) -> extend.Op:
    """An op that computes `formula` from the best remainder that each platform has.

    `on_cpu` takes its place there for floats of up to 32 bits.
    """

    def body(in_float32: Binary, x: Array, y: Array) -> Array:
        if not _is_float(x) or x.itemsize > 4:
            return formula(_native_rem, *jnp.broadcast_arrays(x, y))
        wide = jnp.broadcast_arrays(x.astype(jnp.float32), y.astype(jnp.float32))
        return in_float32(*wide).astype(x.dtype)

    def cpu_lowering(x: Array, y: Array) -> Array:
        in_float32 = on_cpu or partial(formula, float_modulo.by_float64)
        if not _is_float(x):  # A CPU has no vector division of integers.
            return body(in_float32, x, y)
        return in_even_shares(partial(body, in_float32), *jnp.broadcast_arrays(x, y))

    division = extend.Op(name, partial(body, partial(formula, float_modulo.by_int32)))
    division.def_lowering("cpu")(cpu_lowering)
    division.def_lowering("cuda")(partial(body, partial(formula, _native_rem)))
    division.def_shape(jnp.add)
    return division


_remainder = _division("remainder", lambda rem, x, y: rem(x, y, True))
_fmod = _division("fmod", lambda rem, x, y: rem(x, y, False))
_floor_divide = _division("floor_divide", _floored_quotient, _floored_quotient_by_float64)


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
