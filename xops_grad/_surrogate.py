"""The value of one function with the derivative of another."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import xops
from xops import extend
from xops.extend import ArrayLike


def surrogate(f: Callable[..., Any], g: Callable[..., Any]) -> Callable[..., Any]:
    """A function with the exact value of `f` and, to every order, the derivative of `g`.

    Unlike `g(x) + stop_gradient(f(x) - g(x))`, the value is not rounded, even where `g` is
    huge or NaN. `f` is never differentiated, and `jit` drops `g` when nothing is.

    Args:
        f: Gives the value, a pytree of arrays.
        g: Takes the same arguments, and returns arrays that broadcast to those of `f`. It may
            close over values that are being differentiated.

    Examples:
        >>> step = xops_grad.surrogate(lambda x: (x > 0).astype(x.dtype), jax.nn.sigmoid)
        >>> jax.value_and_grad(step)(jnp.float32(0))
        (Array(0., dtype=float32), Array(0.25, dtype=float32))
    """

    @functools.wraps(f)
    def combined(*args: Any, **kwargs: Any) -> Any:
        frozen_args, frozen_kwargs = jax.tree.map(_freeze, (args, kwargs))
        values, sources = f(*frozen_args, **frozen_kwargs), g(*args, **kwargs)
        if isinstance(values, Array) and isinstance(sources, list):
            sources = jnp.asarray(sources)  # A list of numbers that `g` passed through.
        structures: list[Any] = [jax.tree.structure(values), jax.tree.structure(sources)]
        if structures[0] != structures[1]:
            raise ValueError(
                f"surrogate: `f` and `g` must return the same structure, got {structures}."
            )
        return jax.tree.map(_graft_leaf, values, sources)

    return combined


def straight_through(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, differentiated as if it returned its first argument unchanged.

    Examples:
        >>> jax.value_and_grad(xops_grad.straight_through(jnp.sign))(jnp.float32(-3))
        (Array(-1., dtype=float32), Array(1., dtype=float32))
    """
    return surrogate(f, lambda x, *_, **__: x)


@extend.public("x")
def round(x: ArrayLike, *, mode: str = "half_even") -> Array:
    """`xops.round(x, mode=mode)`, with derivative 1.

    Examples:
        >>> jax.value_and_grad(xops_grad.round)(jnp.float32(2.5))
        (Array(2., dtype=float32), Array(1., dtype=float32))
    """
    return straight_through(xops.round)(x, mode=mode)


@extend.public("x")
def floor(x: ArrayLike) -> Array:
    """`xops.floor(x)`, with derivative 1."""
    return straight_through(xops.floor)(x)


@extend.public("x")
def ceil(x: ArrayLike) -> Array:
    """`xops.ceil(x)`, with derivative 1."""
    return straight_through(xops.ceil)(x)


@extend.public("x", "low", "high")
def clip(x: ArrayLike, low: ArrayLike | None, high: ArrayLike | None) -> Array:
    """`jnp.clip(x, low, high)`, with derivative 1 in `x` even where it clips.

    The bounds get no gradient, and either may be `None`.

    Examples:
        >>> jax.value_and_grad(xops_grad.clip)(jnp.float32(1e10), -128, 127)
        (Array(127., dtype=float32), Array(1., dtype=float32))
    """
    extend.check_real("clip", "x", jnp.asarray(x))
    shapes = [jnp.asarray(v).shape for v in (x, low, high) if v is not None]
    try:
        jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"clip: `x`, `low` and `high` must broadcast together, got shapes {shapes}."
        ) from None
    return straight_through(jnp.clip)(x, low, high)


def _freeze(x: Any) -> Any:
    return lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x


def _graft_leaf(value: ArrayLike, source: ArrayLike) -> Array:
    value, source = jnp.asarray(value), jnp.asarray(source)
    if source.ndim > value.ndim or any(
        m != 1 and m != n for m, n in zip(source.shape[::-1], value.shape[::-1], strict=False)
    ):
        raise ValueError(
            f"surrogate: the result of `g` must broadcast to that of `f`, got shapes "
            f"{source.shape} and {value.shape}."
        )
    if jnp.issubdtype(source.dtype, jnp.inexact) and not jnp.issubdtype(value.dtype, jnp.inexact):
        raise TypeError(
            f"surrogate: `f` must return floats to carry a derivative, got dtype {value.dtype}. "
            "Convert its result with `astype(x.dtype)`."
        )
    return _graft(_freeze(value), source)


@extend.op("surrogate")
def _graft(value: Array, source: Array) -> Array:
    return value


@_graft.def_jvp
def _graft_jvp(operands: Sequence[Array], tangents: Sequence[Any]) -> Any:
    return _graft(*operands), tangents[1]
