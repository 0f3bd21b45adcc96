"""The value of one function with the derivative of another."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops import extend
from xops.extend import ArrayLike

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def surrogate(f: Callable[Arguments, Result], g: Callable[..., Any]) -> Callable[Arguments, Result]:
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
        args, kwargs = jax.tree.map(extend.unwrap, (args, kwargs))
        values, sources = call_frozen("surrogate", f, args, kwargs), g(*args, **kwargs)
        if not same_structure(values, sources):  # One may have passed a variable through.
            values, sources = extend.unwrap((values, sources))
        if isinstance(values, Array) and isinstance(sources, list):
            sources = jnp.asarray(sources)  # A list of numbers that `g` passed through.
        if not same_structure(values, sources):
            structures = [jax.tree.structure(values), jax.tree.structure(sources)]
            raise ValueError(
                f"surrogate: `f` and `g` must return the same structure, got {structures}."
            )
        return jax.tree.map(_graft_leaf, values, sources)

    return combined


def call_frozen(
    op: str, f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Call `f` without differentiating it.

    NumPy integers that JAX would wrap are refused in the first argument and in the results. The
    other arguments are left to `f`, which may use them on the host, as it would a seed.
    """
    for path, leaf in jax.tree.leaves_with_path(args[:1]):
        if isinstance(leaf, np.ndarray | np.integer):
            extend.check_fits(op, "args" + jax.tree_util.keystr(path), leaf)
    args, kwargs = jax.tree.map(_freeze, (args, kwargs))
    results = f(*args, **kwargs)
    for leaf in jax.tree.leaves(results):
        extend.check_fits(op, "f(...)", leaf)
    return results


def graft(value: Array, source: Array) -> Array:
    """`value`, with the derivative of `source`, which broadcasts to it."""
    return _graft(_freeze(value), source)


def broadcasts_to(source: Array, value: Array) -> bool:
    """Whether `source` broadcasts to the shape of `value`."""
    sizes = zip(source.shape[::-1], value.shape[::-1], strict=False)
    return source.ndim <= value.ndim and all(m == 1 or m == n for m, n in sizes)


def same_structure(a: Any, b: Any) -> bool:
    """Whether two pytrees differ in their leaves alone."""
    structures: list[object] = [jax.tree.structure(a), jax.tree.structure(b)]
    return structures[0] == structures[1]


def _freeze(x: Any) -> Any:
    return lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x


def _graft_leaf(value: ArrayLike, source: ArrayLike) -> Array:
    value, source = jnp.asarray(value), jnp.asarray(source)
    if not broadcasts_to(source, value):
        raise ValueError(
            f"surrogate: the result of `g` must broadcast to that of `f`, got shapes "
            f"{source.shape} and {value.shape}."
        )
    if jnp.issubdtype(source.dtype, jnp.inexact) and not jnp.issubdtype(value.dtype, jnp.inexact):
        raise TypeError(
            f"surrogate: `f` must return floats to carry a derivative, got dtype {value.dtype}. "
            "Convert its result with `astype(x.dtype)`."
        )
    return graft(value, source)


@extend.op("surrogate")
def _graft(value: Array, source: Array) -> Array:
    return value


@_graft.def_jvp
def _graft_jvp(operands: Sequence[Array], tangents: Sequence[Any]) -> Any:
    return _graft(*operands), tangents[1]
