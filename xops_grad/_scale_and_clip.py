"""Identity functions that change the gradient passing through them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops import extend
from xops.extend import ArrayLike
from xops_grad._probe import is_key
from xops_grad._straight_through import saturate
from xops_grad._surrogate import broadcasts_to, graft, surrogate

PyTree: TypeAlias = Any


@overload
def scale_gradient(x: jax.typing.ArrayLike, factor: ArrayLike) -> Array: ...
@overload
def scale_gradient(x: PyTree, factor: ArrayLike) -> PyTree: ...
def scale_gradient(x: PyTree, factor: ArrayLike) -> PyTree:
    """`x` itself, with derivative `factor`. A negative factor reverses the gradient.

    Args:
        x: A real array, or a pytree of those and of random keys. A list of numbers is an array.
        factor: Broadcasts to the shape of each array. It may be traced, and gets no gradient.

    Examples:
        >>> jax.value_and_grad(xops_grad.scale_gradient)(jnp.float32(3), -0.5)
        (Array(3., dtype=float32), Array(-0.5, dtype=float32))
        >>> jax.grad(lambda p: xops_grad.scale_gradient(p, 2)["w"])({"w": jnp.float32(3)})
        {'w': Array(2., dtype=float32)}
    """
    return _map_arrays(lambda array: _scale_gradient(array, factor), x)


@extend.public("x", "factor")
def _scale_gradient(x: ArrayLike, factor: ArrayLike) -> Array:
    x, factor = _operands("scale_gradient", x, "factor", factor)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return surrogate(lambda x, _: x, _wide_product)(x, factor)


def _wide_product(x: Array, factor: Array) -> Array:
    """The product in float32 or wider, since a narrow dtype may hold it and not the factor."""
    x, factor = (v.astype(jnp.float32) if v.dtype.itemsize < 4 else v for v in (x, factor))
    return x * factor


@overload
def clip_gradient(x: jax.typing.ArrayLike, limit: ArrayLike) -> Array: ...
@overload
def clip_gradient(x: PyTree, limit: ArrayLike) -> PyTree: ...
def clip_gradient(x: PyTree, limit: ArrayLike) -> PyTree:
    """`x` itself, with each element of its cotangent clipped to `[-limit, limit]`.

    Clipping is not linear, so there is no forward mode. A NaN cotangent stays NaN.

    Args:
        x: A real array, or a pytree of those and of random keys. A list of numbers is an array.
        limit: Not negative, and broadcasts to the shape of each array. It may be traced, and gets
            no gradient.

    Examples:
        >>> jax.grad(lambda x: (xops_grad.clip_gradient(x, 1) ** 2).sum())(jnp.array([0.25, -4]))
        Array([ 0.5, -1. ], dtype=float32)
    """
    result = _map_arrays(lambda array: _clip_gradient(array, limit), x)
    if (known := extend.known(limit)) is not None and not (known >= 0).all():
        raise ValueError(f"clip_gradient: `limit` must be zero or more, got {known.min()}.")
    return result


@extend.public("x", "limit")
def _clip_gradient(x: ArrayLike, limit: ArrayLike) -> Array:
    x, limit = _operands("clip_gradient", x, "limit", limit)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    limit = saturate(limit, x.dtype).astype(x.dtype)
    # Tied to its limit, `x` is mapped whenever the limit is, so each cotangent is clipped alone.
    tied = surrogate(lambda x, _: x, jnp.add)(x, limit)
    return _clip_cotangent(tied, _gradient_limit(limit, lifted=False))


@extend.op("gradient_limit")
def _gradient_limit(limit: Array, *, lifted: bool) -> Array:
    """Mark the limit, which `check_op` lifts in order to check the derivatives around it."""
    return jnp.full_like(limit, jnp.finfo(limit.dtype).max) if lifted else limit


@_gradient_limit.def_jvp
def _gradient_limit_jvp(
    operands: Sequence[Array], _: object, *, lifted: bool
) -> tuple[Array, None]:
    return _gradient_limit(*operands, lifted=lifted), None


@jax.custom_vjp
def _clip_cotangent(x: Array, limit: Array) -> Array:
    return x


_clip_cotangent.defvjp(
    lambda x, limit: (_clip_cotangent(x, limit), limit),
    lambda limit, cotangent: (jnp.clip(cotangent, -limit, limit), None),
)


def _map_arrays(f: Callable[[ArrayLike], Array], x: PyTree) -> PyTree:
    """`f(x)` if `x` stands for one array, and otherwise `f` of each leaf that is not a key."""
    is_list = type(x) in (list, tuple)
    if hasattr(x, "__jax_array__") or (is_list and _holds_only_numbers(x)):
        return f(x)
    return jax.tree.map(lambda leaf: leaf if is_key(leaf) else f(leaf), x)


def _holds_only_numbers(x: object) -> bool:
    if type(x) is list or type(x) is tuple:
        return all(map(_holds_only_numbers, x))
    return isinstance(x, int | float | complex | np.generic)


def _operands(op: str, x: ArrayLike, name: str, setting: ArrayLike) -> tuple[Array, Array]:
    x, setting = jnp.asarray(x), jnp.asarray(setting)
    extend.check_real(op, "x", x)
    extend.check_real(op, name, setting)
    if not broadcasts_to(setting, x):
        raise ValueError(
            f"{op}: `{name}` must broadcast to the shape of `x`, got {setting.shape} and {x.shape}."
        )
    # Unlike `stop_gradient`, this tells `check_op` that the zero derivative is chosen.
    return x, graft(lax.broadcast_to_rank(setting, x.ndim), jnp.asarray(0))
