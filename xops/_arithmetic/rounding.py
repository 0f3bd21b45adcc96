"""Rounding to integers and to decimal places."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops import extend
from xops.extend import ArrayLike
from xops.extend._host import magnitude, never_wraps
from xops.extend._precision import narrow, widen
from xops.typing import RoundMode


@never_wraps("x", bound=lambda x: 2 * magnitude(x))
@extend.public("x")
def round(x: ArrayLike, decimals: int = 0, *, mode: RoundMode = "half_even") -> Array:
    """Round to `decimals` places: `nearest(x * 10**decimals) / 10**decimals`.

    The bits are NumPy's, except that a finite float stays finite where NumPy's scaling
    overflows. Integers are rounded exactly, and wrap as in NumPy if the result does not fit
    their own dtype. The derivative is zero; `xops_grad.round` has a straight-through one.

    Args:
        x: Real array.
        decimals: Static number of places. A negative one rounds to tens, hundreds and so on.
        mode: Where a tie goes: `"half_even"`, `"half_away"` from zero, or `"half_up"`,
            toward positive infinity.

    Examples:
        >>> xops.round([-2.5, 0.5, 1.5])
        Array([-2.,  0.,  2.], dtype=float32)
        >>> xops.round([-25, 25], -1, mode="half_up")
        Array([-20,  30], dtype=int32)
    """
    extend.check_choice("round", "mode", mode, get_args(RoundMode))
    if type(decimals) is not int:
        raise TypeError(f"round: `decimals` must be an integer, got {decimals!r}.")
    return _round(_real("round", x), decimals=decimals, mode=mode)


@extend.public("x")
def floor(x: ArrayLike) -> Array:
    """Round toward negative infinity, keeping the dtype. The derivative is zero.

    Args:
        x: Real array.

    Examples:
        >>> xops.floor([-1.5, 1.5])
        Array([-2.,  1.], dtype=float32)
    """
    return _floor(_real("floor", x))


@extend.public("x")
def ceil(x: ArrayLike) -> Array:
    """Round toward positive infinity, keeping the dtype. The derivative is zero.

    Args:
        x: Real array.

    Examples:
        >>> xops.ceil([-0.5, 1.5])
        Array([-0.,  2.], dtype=float32)
    """
    return _ceil(_real("ceil", x))


@extend.public("x")
def trunc(x: ArrayLike) -> Array:
    """Round toward zero, keeping the dtype. The derivative is zero.

    Args:
        x: Real array.

    Examples:
        >>> xops.trunc([-1.5, 1.5])
        Array([-1.,  1.], dtype=float32)
    """
    return _trunc(_real("trunc", x))


def _real(op: str, x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    extend.check_real(op, "x", x)
    return x


def _step_function(name: str, body: Callable[..., Array]) -> extend.Op:
    """An elementwise op whose derivative is zero."""
    step = extend.Op(name, body)
    step.def_shape(lambda x, **_: x)
    step.def_jvp(lambda operands, _, **params: (step(*operands, **params), None))
    return step


def _toward_zero(x: Array) -> Array:
    wide = widen(x)  # XLA would round to the narrow dtype after each step.
    return jnp.copysign(lax.floor(abs(wide)), wide).astype(x.dtype)


def _half_away(x: Array) -> Array:
    whole = lax.floor(abs(x))
    return jnp.copysign(jnp.where(abs(x) - whole >= 0.5, whole + 1, whole), x)


def _half_up(x: Array) -> Array:
    whole = lax.floor(x)
    return jnp.copysign(jnp.where(x - whole >= 0.5, whole + 1, whole), x)


_NEAREST: dict[RoundMode, Callable[[Array], Array]] = {
    "half_even": partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
    "half_away": _half_away,
    "half_up": _half_up,
}


def _on_floats(f: Callable[[Array], Array], x: Array) -> Array:
    return f(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


def _round_places(x: Array, *, decimals: int, mode: RoundMode) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x if decimals >= 0 else _round_integer(x, 10 ** min(-decimals, 21), mode)
    wide = widen(x)
    if decimals == 0:
        return _NEAREST[mode](wide).astype(x.dtype)
    rounded = narrow(_round_scaled(wide, decimals, mode), x.dtype)
    rounded = jnp.where(jnp.isfinite(rounded), rounded, x)
    if x.dtype == jnp.float16 and abs(decimals) <= 4:
        stepwise = _round_scaled(x, decimals, mode)  # NumPy rounds each step to float16.
        return jnp.where(jnp.isfinite(stepwise), stepwise, rounded)
    return rounded


def _round_scaled(x: Array, decimals: int, mode: RoundMode) -> Array:
    power = 1.0
    for _ in range(min(abs(decimals), 309)):
        power *= 10  # Past 1e22 this differs from 10.0**n, and is what NumPy does.
    if power > float(jnp.finfo(x.dtype).max):
        return x if decimals > 0 else x * 0
    factor = np.asarray(power, x.dtype)
    scale, unscale = extend.exact_multiply, extend.exact_divide
    if decimals < 0:
        scale, unscale = unscale, scale
    return unscale(_round_places(scale(x, factor), decimals=0, mode=mode), factor)


def _round_integer(x: Array, unit: int, mode: RoundMode) -> Array:
    if x.dtype == jnp.bool_ or unit // 2 > jnp.iinfo(x.dtype).max:
        return jnp.zeros_like(x)
    if jnp.iinfo(x.dtype).bits < 8:
        return _round_integer(x.astype(jnp.int8), unit, mode).astype(x.dtype)
    # In the unsigned type, the magnitude of the lowest integer and half a unit both fit.
    constant: Any = np.dtype(f"uint{8 * x.itemsize}").type
    size = abs(x).astype(constant)
    half, rest = constant(unit // 2), size
    units = jnp.zeros_like(size)
    if unit <= np.iinfo(constant).max:
        units, rest = divmod(size, constant(unit))
    tie_grows = {"half_even": units % 2 == 1, "half_away": True, "half_up": x > 0}[mode]
    units += ((rest > half) | (rest == half) & tie_grows).astype(constant)
    rounded = (units * constant(unit % 2 ** (8 * x.itemsize))).astype(x.dtype)
    return jnp.where(x < 0, -rounded, rounded)


_round = _step_function("round", _round_places)
_floor = _step_function("floor", partial(_on_floats, lax.floor))
_ceil = _step_function("ceil", partial(_on_floats, lax.ceil))
_trunc = _step_function("trunc", partial(_on_floats, _toward_zero))
