"""What the two checkers share: a function over flat lists of arrays, and comparing results."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xops import extend

Flat = Callable[..., list[Array]]


def flatten(
    op: str, f: Callable[..., Any], args: Sequence[Any]
) -> tuple[Flat, list[Array], list[str]]:
    """`f` from arrays to a list of arrays, with those arguments and their names.

    Arrays and Python floats are the arguments. Integers, strings and the like stay static.
    Random keys go in and out as their data, which NumPy can hold.
    """
    entries, structure = jax.tree.flatten_with_path(tuple(args))
    leaves = [extend.unwrap(leaf) for _, leaf in entries]
    slots = [
        i
        for i, leaf in enumerate(leaves)
        if isinstance(leaf, Array | np.ndarray | np.floating | float)
    ]

    @extend.classic_scan()
    def flat(*arrays: Array) -> list[Array]:
        given = {i: _wrap_like(x, leaves[i]) for i, x in zip(slots, arrays, strict=True)}
        filled = [given.get(i, leaf) for i, leaf in enumerate(leaves)]
        return [_unwrap(y) for y in jax.tree.leaves(f(*jax.tree.unflatten(structure, filled)))]

    names = [f"args{jax.tree_util.keystr(entries[i][0])}" for i in slots]
    for i, name in zip(slots, names, strict=True):
        extend.check_fits(op, name, leaves[i])
    return flat, [_unwrap(leaves[i]) for i in slots], names


def is_key(x: Any) -> bool:
    return isinstance(x, Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _unwrap(x: Any) -> Array:
    return jax.random.key_data(x) if is_key(x) else jnp.asarray(x)


def _wrap_like(x: Array, like: Any) -> Array:
    return jax.random.wrap_key_data(x, impl=jax.random.key_impl(like)) if is_key(like) else x


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def float_part(f: Flat, args: Sequence[Array]) -> tuple[Flat, list[Array]]:
    """The float results of `f` as a function of its float arguments, and those arguments.

    A complex result counts as its real and its imaginary part.
    """

    def part(*floats: Array) -> list[Array]:
        remaining = iter(floats)
        results = f(*[next(remaining) if is_float(x) else x for x in args])
        parts = [p for y in results for p in ([y.real, y.imag] if jnp.iscomplexobj(y) else [y])]
        return [y for y in parts if is_float(y)]

    return part, [x for x in args if is_float(x)]


def zeroed(f: Flat, masks: Sequence[np.ndarray]) -> Flat:
    """`f`, with zero for the elements of its results that `masks` select."""
    if not any(mask.any() for mask in masks):
        return f
    return lambda *xs: [jnp.where(mask, 0, y) for mask, y in zip(masks, f(*xs), strict=True)]


def random_like(rng: np.random.Generator, arrays: Sequence[Any]) -> list[Any]:
    """Directions whose entries all matter: of either sign, and between 0.5 and 1 in size."""
    return [
        np.asarray(rng.uniform(0.5, 1, x.shape) * rng.choice([-1, 1], x.shape)).astype(x.dtype)
        for x in arrays
    ]


def inner(xs: Sequence[Any], ys: Sequence[Any]) -> tuple[float, float]:
    """The inner product of two lists of arrays, and the size of its terms."""
    terms = [
        np.asarray(x, np.float64) * np.asarray(y, np.float64) for x, y in zip(xs, ys, strict=True)
    ]
    return sum(float(t.sum()) for t in terms), sum(float(abs(t).sum()) for t in terms)


def rounding_error(*arrays: Any) -> float:
    """The relative error that a reordered sum may show in the coarsest of these float arrays."""
    eps = max((float(jnp.finfo(x.dtype).eps) for x in arrays if is_float(x)), default=0.0)
    return eps * (4 if eps > 1e-4 else 64)


def worst_element(actual: Any, expected: Any, allowed: Any) -> str | None:
    """Describe the element furthest from `expected`, if any is further than `allowed`."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    with np.errstate(invalid="ignore"):
        same = (actual == expected) | (actual != actual) & (expected != expected)
        error = abs(actual.astype(np.complex128) - expected.astype(np.complex128))
        wrong = ~same & ~((error <= allowed) & (error > 0))
    if not wrong.any():
        return None
    ranked = np.where(wrong, np.nan_to_num(error, nan=np.inf), -1)
    index = tuple(map(int, np.unravel_index(ranked.argmax(), ranked.shape)))
    return f"element {list(index)} is {actual[index]!s}, expected {expected[index]!s}"
