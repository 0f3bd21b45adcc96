"""Float matrix products whose sums, and those of their gradients, do not drift on a CPU."""

from math import ceil, prod

import jax.numpy as jnp
from jax import Array, lax

from quant._compiler import thresholds
from quant._numerics import AnyArray, at_rank


def float_matmul(a: Array, b: Array) -> Array:
    """`a @ b` at full precision, with gradients that do not drift where they sum a long axis."""
    if a.ndim and b.ndim and _has_thin_gradient(a.shape, b.shape):
        rank = max(a.ndim, b.ndim, 2)
        left, right = at_rank(a, rank), at_rank(b[:, None] if b.ndim == 1 else b, rank)
        total = multiply_and_sum(left, right, axis=rank - 2, batch_rank=rank - 2)
        return total.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def is_thin_and_long(rows: int, terms: int, columns: int) -> bool:
    """Whether a gradient of a product of these sizes would drift."""
    if not isinstance(rows * terms * columns, int):
        return False
    is_thin = max(terms, min(rows, columns)) <= thresholds.THIN_MATRIX
    return is_thin and max(rows, columns) > thresholds.LONG_FLOAT_SUM


def _has_thin_gradient(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    if not all(isinstance(n, int) for n in (*a, *b)) or a[-1] != b[max(len(b) - 2, 0)]:
        return False
    rows, columns = a[:-1], (*b[:-2], b[-1]) if len(b) > 1 else ()
    narrowest = min(prod(rows[-1:]), prod(columns[-1:]))
    return is_thin_and_long(max(prod(rows), prod(columns)), a[-1], narrowest)


def multiply_and_sum(a: AnyArray, b: AnyArray, axis: int, batch_rank: int) -> Array:
    """The product over the last axis of `a` and this `axis` of `b`, after their batch axes.

    It takes no dot, so each gradient is a plain sum, which XLA adds up as a tree.
    """
    rows = range(batch_rank, a.ndim - 1)
    right, summed = jnp.expand_dims(b, rows), axis + len(rows)
    left = jnp.expand_dims(a, [i for i in range(a.ndim - 1, right.ndim) if i != summed])
    return (left * right).sum(summed)


def sum_in_blocks(a: Array, b: Array, axis: int, batch_rank: int) -> Array:
    """`multiply_and_sum` as a dot for a CPU, which takes a very long sum as a sum of blocks."""
    terms, batch, plain = a.shape[-1], tuple(range(batch_rank)), lax.Precision.DEFAULT
    if not isinstance(terms, int) or terms <= thresholds.VERY_LONG_FLOAT_SUM:
        return lax.dot_general(a, b, (((a.ndim - 1,), (axis,)), (batch, batch)), plain)
    count = ceil(terms / thresholds.LONG_FLOAT_SUM)

    def in_blocks(x: Array, axis: int) -> Array:
        x = jnp.pad(x, [(0, -terms % count * (i == axis)) for i in range(x.ndim)])
        return x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :])

    numbers = ((a.ndim,), (axis + 1,)), ((a.ndim - 1, *batch), (axis, *batch))
    return lax.dot_general(in_blocks(a, a.ndim - 1), in_blocks(b, axis), numbers, plain).sum(0)
