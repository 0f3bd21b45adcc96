"""Which cells a position between cells reads, and with what weights.

Cell `i` has its center at position `i`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Taps(NamedTuple):
    """The cells that some points read, and their weights. Both have shape `(taps, *points)`.

    A cell of -1 reads zero.
    """

    cells: Array
    weights: Array


def clamp(position: Array, low: int, high: int) -> Array:
    """`jnp.clip`, but NaN counts as `low`, and the derivative is zero on the bounds too."""
    return jnp.where(position > low, jnp.where(position < high, position, high), low)


def nearest(position: Array) -> Taps:
    """The nearest cell, or the even one of two."""
    cells = lax.round(position, lax.RoundingMethod.TO_NEAREST_EVEN).astype(jnp.int32)[None]
    return Taps(cells, jnp.ones_like(position)[None])


def linear(position: Array) -> Taps:
    """The cells on either side."""
    cell, t, step = _split(position, range(2))
    return Taps(cell + step, jnp.where(step == 0, 1 - t, t))


def cubic(position: Array) -> Taps:
    """Two cells on either side, under Keys's kernel with PyTorch's slope of -0.75."""
    cell, t, step = _split(position, range(-1, 3))
    t = jnp.where(step <= 0, t, 1 - t)  # The distance to the nearest cell on a tap's side.
    inner, outer = (1.25 * t - 2.25) * t * t + 1, -0.75 * t * (1 - t) * (1 - t)
    return Taps(cell + step, jnp.where((step == 0) | (step == 1), inner, outer))


def _split(position: Array, steps: range) -> tuple[Array, Array, Array]:
    """The cell before a position, the distance from it, and steps along a new axis of taps."""
    whole = lax.floor(position)[None]
    step = steps.start + lax.broadcasted_iota(jnp.int32, (len(steps), *[1] * position.ndim), 0)
    return whole.astype(jnp.int32), position[None] - whole, step


def within(cells: Array, size: int) -> Array:
    """The cells, with -1 for those outside an axis of this size."""
    return jnp.where((cells >= 0) & (cells < size), cells, -1)


def combine(axes: Sequence[Taps], sizes: Sequence[int]) -> Taps:
    """Every choice of one tap along each axis, with cells numbered in row-major order.

    The points of the axes broadcast against each other.
    """
    cells, weights = axes[0]
    for axis, size in zip(axes[1:], sizes[1:], strict=True):
        outer, inner = cells[:, None], axis.cells[None]
        cells = lax.collapse(jnp.where((outer < 0) | (inner < 0), -1, outer * size + inner), 0, 2)
        weights = lax.collapse(weights[:, None] * axis.weights[None], 0, 2)
    return Taps(cells, weights)
