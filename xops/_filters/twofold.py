"""Arithmetic in twice the precision of a float, for devices that have no wider dtype."""

from collections.abc import Sequence
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Pair: TypeAlias = Array
"""Numbers that are each the sum of a high and a low part, which lie along the first axis."""


def exactly(x: Array) -> Pair:
    """Floats as pairs."""
    return jnp.stack([x, jnp.zeros_like(x)])


def add(u: Pair, v: Pair) -> Pair:
    """`u + v`, for operands of one shape."""
    return _sum(jnp.concatenate([u, v]), [0])


def divide(row: Pair, divisor: Pair) -> Pair:
    """`row / divisor`, from an estimate and the quotient of what that leaves."""
    estimate = exactly(row[0] / divisor[0])
    rest = add(row, dot(-estimate[..., None], divisor[..., None]))
    return add(estimate, exactly(rest[0] / divisor[0]))


def matmul(rows: Pair, matrix: Pair) -> Pair:
    """`rows @ matrix`, where `rows` may have any leading axes."""
    return dot(rows[..., None, :], jnp.expand_dims(matrix.mT, range(1, rows.ndim - 1)))


def dot(u: Pair, v: Pair) -> Pair:
    """The sum of products along the last axis. Products of halves are exact, even if fused."""
    # The summed axes are adjacent, or a GPU would sum in two stages and store the first.
    products = _halves(u)[..., None] * _halves(v)[..., None, :]
    return _sum(products, range(products.ndim - 3, products.ndim))


def _halves(x: Pair) -> Array:
    """Four parts along a last axis that add up to `x`, each with half the bits of a float."""
    unsigned, dropped = np.dtype(f"u{x.itemsize}").type, (jnp.finfo(x.dtype).nmant + 2) // 2
    bits = (x.view(unsigned) + unsigned(2 ** (dropped - 1))) & ~unsigned(2**dropped - 1)
    return jnp.stack([*bits.view(x.dtype), *(x - bits.view(x.dtype))], -1)


def _sum(terms: Array, axes: Sequence[int]) -> Pair:
    """A sum in three times the precision, since it may cancel, rounded to a pair."""

    def combine(u: Sequence[Array], v: Sequence[Array]) -> list[Array]:
        high, carry = _two_sum(u[0], v[0])
        middle, first = _two_sum(u[1], v[1])
        middle, second = _two_sum(middle, carry)
        return [high, middle, (u[2] + v[2]) + (first + second)]

    zeros, zero = jnp.zeros_like(terms), np.zeros((), terms.dtype)
    high, middle, low = lax.reduce([terms, zeros, zeros], [zero] * 3, combine, axes)
    high, middle = _two_sum(high, middle)
    return jnp.stack(_two_sum(high, middle + low))


def _two_sum(u: Array, v: Array) -> tuple[Array, Array]:
    """The rounded sum and its error, by Knuth's method."""
    total = u + v
    from_v = total - u
    return total, (u - (total - from_v)) + (v - from_v)
