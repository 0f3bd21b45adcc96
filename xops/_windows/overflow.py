"""Weighted sums that stay finite where their result is, though a partial sum may overflow."""

from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from xops import extend
from xops._compiler import tricks

Linear: TypeAlias = Callable[[Array], Array]
Guard: TypeAlias = Callable[[Linear, Array, float], Array]


def sum_twice(linear: Linear, x: Array, gain: float) -> Array:
    """`linear(x)`, and where that is not finite, the same from a smaller `x`, scaled back.

    To scale every sum down would flush the smallest floats to zero.

    Args:
        linear: The weighted sums.
        x: Their terms.
        gain: The most by which a partial sum can exceed the largest of `x`.
    """
    return _mend(linear(x), linear, x, gain, tricks.hidden_weights(jnp.array(True)))


def sum_again_if_needed(linear: Linear, x: Array, gain: float) -> Array:
    """`sum_twice` for a CPU, where it costs little to look at the first sums and then branch."""
    if extend.mesh_of(x).auto_axes:  # To agree on the branch, devices would communicate.
        return sum_twice(linear, x, gain)

    def is_needed(state: tuple[Array, Array]) -> Array:
        is_first, y = state
        return is_first & ~jnp.isfinite(y.sum())

    def again(state: tuple[Array, Array]) -> tuple[Array, Array]:
        is_first, y = state
        return ~is_first, _mend(y, linear, x, gain, is_first)

    # Unlike `cond`, a loop neither copies its result nor runs regardless under `vmap`.
    return lax.while_loop(is_needed, again, (jnp.array(True), linear(x)))[1]


def scale_back(y: Array, headroom: float) -> Array:
    """`y * headroom`, or the largest float where only rounding takes it past that."""
    limit = float(jnp.finfo(y.dtype).max) / headroom
    barely_over = (abs(y) > limit) & (abs(y) < limit * (1 + 64 * float(jnp.finfo(y.dtype).eps)))
    return jnp.where(barely_over, jnp.copysign(limit, y), y) * headroom


def _mend(y: Array, linear: Linear, x: Array, gain: float, true: Array) -> Array:
    """XLA must not know that `true` is. It would move the factor out of the sum, or of a loop."""
    headroom = 2.0 ** (int(gain).bit_length() + 1)
    smaller = x * jnp.where(true, 1 / headroom, 1).astype(x.dtype)
    return jnp.where(jnp.isfinite(y), y, scale_back(linear(smaller), headroom))
