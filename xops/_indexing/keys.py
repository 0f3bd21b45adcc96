"""Moving PRNG keys, which have no arithmetic, as the words that they are made of."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def is_key(x: object) -> bool:
    """Whether `x` is an array of PRNG keys."""
    return isinstance(x, Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def check_not_keys(op: str, name: str, x: Array) -> None:
    """Raise a `TypeError` if the argument `name` of `op`, which it computes with, holds keys."""
    if is_key(x):
        raise TypeError(
            f"{op}: `{name}` must hold numbers, got dtype {x.dtype}. Keys can only be gathered, "
            "or written with reduce='set'."
        )


def check_alike(op: str, x: Array, name: str, other: Array) -> None:
    """Raise a `TypeError` if one of `x` and the argument `name` holds keys unlike the other."""
    if (is_key(x) or is_key(other)) and x.dtype != other.dtype:
        raise TypeError(
            f"{op}: `x` and `{name}` must have the same dtype if one holds keys, got {x.dtype} "
            f"and {other.dtype}."
        )


def word_by_word(move: Callable[..., Array]) -> Callable[..., Array]:
    """`move`, which only copies elements of its operands, extended to operands that are keys."""

    def move_keys(*operands: Array | None) -> Array:
        keys = [x for x in operands if x is not None and is_key(x)]
        if not keys:
            return move(*operands)
        words = [jax.random.key_data(x) if x is not None and is_key(x) else x for x in operands]
        axes = tuple(-1 if is_key(x) else None for x in operands)
        moved = jax.vmap(move, axes, -1)(*words)
        return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(keys[0]))

    return move_keys
