"""Functions that are differentiated as the identity."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import xops
from xops import extend
from xops.extend import ArrayLike
from xops.typing import RoundMode
from xops_grad._surrogate import (
    Arguments,
    Result,
    broadcasts_to,
    call_frozen,
    graft,
    same_structure,
)

PyTree: TypeAlias = Any


def straight_through(f: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`f`, differentiated as if it returned its first argument unchanged.

    `f` may return any pytree. Its float results get the derivative of the first argument, and
    the others, such as indices and masks, pass with none. A lone float result may be a broadcast
    of that argument; several must each have its shape. If the argument is a pytree, a part of the
    result that has its structure is matched to it leaf by leaf.

    Args:
        f: The function. Its first argument is an array or a pytree.

    Examples:
        >>> jax.value_and_grad(xops_grad.straight_through(jnp.sign))(jnp.float32(-3))
        (Array(-1., dtype=float32), Array(1., dtype=float32))
        >>> levels = jnp.array([0.0, 0.5, 2.0])
        >>> def nearest(x):
        ...     index = abs(x - levels).argmin()
        ...     return levels[index], index
        >>> jax.grad(xops_grad.straight_through(nearest), has_aux=True)(jnp.float32(0.7))
        (Array(1., dtype=float32), Array(1, dtype=int32))
    """

    @functools.wraps(f)
    def combined(*args: Any, **kwargs: Any) -> PyTree:
        if not args and "x" not in kwargs:
            raise TypeError(
                "straight_through: the first argument must be passed by position, got only "
                f"the keywords {list(kwargs)}."
            )
        args, kwargs = jax.tree.map(extend.unwrap, (args, kwargs))
        x = args[0] if args else kwargs["x"]
        for leaf in jax.tree.leaves(x):
            extend.check_fits("straight_through", "x", leaf)
        results = call_frozen("straight_through", f, args, kwargs)
        x = _unwrap_if_read_as_array(x, results)
        if _floats(x) and not _floats(results):
            raise TypeError(
                "straight_through: `f` must return floats to carry a derivative, got "
                f"{jax.tree.map(_describe, results)}. Convert a result with `astype(x.dtype)`."
            )
        return _pass_derivative(_stack_if_read_as_array(x, results), results)

    return combined


@extend.public("x")
def round(x: ArrayLike, *, mode: RoundMode = "half_even") -> Array:
    """`xops.round(x, mode=mode)`, with derivative 1.

    Args:
        x: Real array.
        mode: Where a tie goes: `"half_even"`, `"half_away"` or `"half_up"`.

    Examples:
        >>> jax.value_and_grad(xops_grad.round)(jnp.float32(2.5))
        (Array(2., dtype=float32), Array(1., dtype=float32))
    """
    return straight_through(xops.round)(x, mode=mode)


@extend.public("x")
def floor(x: ArrayLike) -> Array:
    """`xops.floor(x)`, with derivative 1.

    Args:
        x: Real array.

    Examples:
        >>> jax.value_and_grad(xops_grad.floor)(jnp.float32(2.5))
        (Array(2., dtype=float32), Array(1., dtype=float32))
    """
    return straight_through(xops.floor)(x)


@extend.public("x")
def ceil(x: ArrayLike) -> Array:
    """`xops.ceil(x)`, with derivative 1.

    Args:
        x: Real array.

    Examples:
        >>> jax.value_and_grad(xops_grad.ceil)(jnp.float32(2.5))
        (Array(3., dtype=float32), Array(1., dtype=float32))
    """
    return straight_through(xops.ceil)(x)


@extend.public("x", "low", "high")
def clip(x: ArrayLike, low: ArrayLike | None, high: ArrayLike | None) -> Array:
    """`jnp.clip(x, low, high)`, with derivative 1 in `x` even where it clips.

    The bounds get no gradient. One that lies beyond the range of the result's dtype counts as the
    end of that range.

    Args:
        x: Real array.
        low: The lower bound, which broadcasts with `x`, or `None`.
        high: The upper bound, likewise.

    Examples:
        >>> jax.value_and_grad(xops_grad.clip)(jnp.float32(1e10), -128, 127)
        (Array(127., dtype=float32), Array(1., dtype=float32))
    """
    for name, value in [("x", x), ("low", low), ("high", high)]:
        if value is not None:
            extend.check_real("clip", name, jnp.asarray(value))
    shapes = [jnp.asarray(v).shape for v in (x, low, high) if v is not None]
    try:
        jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"clip: `x`, `low` and `high` must broadcast together, got shapes {shapes}."
        ) from None
    dtype = jnp.result_type(*[v for v in (x, low, high) if v is not None])
    lowest, highest = (v if v is None else saturate(jnp.asarray(v), dtype) for v in (low, high))
    return straight_through(jnp.clip)(jnp.asarray(x), lowest, highest)


def saturate(bound: Array, dtype: DTypeLike) -> Array:
    """`bound`, held within the range of `dtype` if converting it could wrap or give NaN."""
    if jnp.issubdtype(dtype, jnp.integer) and jnp.issubdtype(bound.dtype, jnp.integer):
        own, other = jnp.iinfo(bound.dtype), jnp.iinfo(dtype)
        if other.min > own.min or other.max < own.max:
            return jnp.clip(bound, max(own.min, other.min), min(own.max, other.max))
    if jnp.issubdtype(dtype, jnp.floating) and not np.isinf(np.float32(np.inf).astype(dtype)):
        info = jnp.finfo(dtype)
        return jnp.clip(bound.astype(jnp.float32), float(info.min), float(info.max)).astype(dtype)
    return bound


def _pass_derivative(x: PyTree, results: PyTree) -> PyTree:
    """Give each float in `results` the derivative of the leaf of `x` that it stands for."""
    floats = _floats(x)

    def one_part(part: PyTree) -> PyTree:
        if _mirrors(part, x):
            may_broadcast = len(_floats(part)) == len(_floats(results))
            return jax.tree.map(functools.partial(_pass_to_leaf, may_broadcast), part, x)
        if len(floats) > 1 and _is_float(part):
            raise ValueError(
                "straight_through: the float results of `f` must have the structure of its first "
                f"argument, got {jax.tree.map(_describe, results)} for "
                f"{jax.tree.map(_describe, x)}. Pass the array that they stand for first, alone."
            )
        return _pass_to_leaf(len(_floats(results)) == 1, part, floats[0] if floats else None)

    return jax.tree.map(one_part, results, is_leaf=lambda part: _mirrors(part, x))


def _mirrors(part: PyTree, x: PyTree) -> bool:
    """Whether `part` has the structure of `x`, without its floats having changed places."""
    if not same_structure(part, x):
        return False
    leaves = zip(jax.tree.leaves(part), jax.tree.leaves(x), strict=True)
    kinds = {(_is_float(result), _is_float(source)) for result, source in leaves}
    return not {(True, False), (False, True)} <= kinds


def _pass_to_leaf(may_broadcast: bool, result: Any, source: Any) -> Any:
    if not _is_float(result):
        return jnp.asarray(result) if isinstance(result, int | np.ndarray | np.number) else result
    result, source = jnp.asarray(result), jnp.asarray(source if _is_float(source) else 0)
    if not _is_float(source):
        return graft(result, source)
    if may_broadcast and not broadcasts_to(source, result):
        raise ValueError(
            "straight_through: the first argument must broadcast to the result of `f`, got shapes "
            f"{source.shape} and {result.shape}."
        )
    if not may_broadcast and source.shape != result.shape:
        raise ValueError(
            "straight_through: each of several float results of `f` must have the shape of its "
            f"first argument, got {result.shape} for {source.shape}. Compute that result outside "
            "`f`, where it has its own derivative."
        )
    return graft(result, source)


def _unwrap_if_read_as_array(x: PyTree, results: PyTree) -> PyTree:
    """`x`, with arrays for its variables and `QArray`s, unless `f` has returned their like."""

    def is_wrapper(part: PyTree) -> bool:
        return hasattr(part, "__jax_array__")

    returned = {type(part) for part in jax.tree.leaves(results, is_leaf=is_wrapper)}
    return jax.tree.map(
        lambda part: part if type(part) in returned else extend.unwrap(part), x, is_leaf=is_wrapper
    )


def _stack_if_read_as_array(x: PyTree, results: PyTree) -> PyTree:
    """A list or tuple of numbers as one array, unless `f` has treated it as a pytree."""
    if type(x) not in (list, tuple):
        return x
    parts = jax.tree.leaves(results, is_leaf=lambda part: same_structure(part, x))
    if any(jax.tree.map(_is_float, part) == jax.tree.map(_is_float, x) for part in parts):
        return x
    try:
        stacked = jnp.asarray(x)
    except (TypeError, ValueError):  # It is ragged, or holds more than numbers.
        return x
    return stacked if all(np.ndim(y) >= stacked.ndim for y in _floats(results)) else x


def _is_float(leaf: object) -> bool:
    """Whether `leaf` is a real or complex float, or an array of them."""
    if hasattr(leaf, "dtype"):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def _floats(tree: PyTree) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if _is_float(leaf)]


def _describe(leaf: object) -> str:
    if isinstance(leaf, Array | np.ndarray):
        return f"{leaf.dtype}{list(leaf.shape)}"
    return type(leaf).__name__
