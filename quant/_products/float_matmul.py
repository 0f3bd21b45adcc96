"""Float matrix products whose sums, and those of their gradients, do not drift on a CPU."""

from math import ceil, prod

import jax.numpy as jnp
from jax import Array, lax

from quant._numerics import at_rank

_THIN, _LONG = 3, 4096
"""Between matrices up to `_THIN` wide, XLA on a CPU adds products one after another in float32,
which drifts past `_LONG` terms."""

_VERY_LONG = 2**15
"""Past this many terms, the sums of wider matrices can drift by 1e-3 too."""


def float_matmul(a: Array, b: Array) -> Array:
    """`a @ b` at full precision, with gradients that do not drift where they sum a long axis."""
    if a.ndim and b.ndim and _has_thin_gradient(a.shape, b.shape):
        rank = max(a.ndim, b.ndim, 2)
        left, right = at_rank(a, rank), at_rank(b[:, None] if b.ndim == 1 else b, rank)
        total = jnp.sum(left[..., None] * right[..., None, :, :], -2)
        return total.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def is_thin_and_long(rows: int, terms: int, columns: int) -> bool:
    """Whether a gradient of a product of these sizes would drift."""
    if not isinstance(rows * terms * columns, int):
        return False
    return max(terms, min(rows, columns)) <= _THIN and max(rows, columns) > _LONG


def _has_thin_gradient(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    if not all(isinstance(n, int) for n in (*a, *b)) or a[-1] != b[max(len(b) - 2, 0)]:
        return False
    rows, columns = a[:-1], (*b[:-2], b[-1]) if len(b) > 1 else ()
    narrowest = min(prod(rows[-1:]), prod(columns[-1:]))
    return is_thin_and_long(max(prod(rows), prod(columns)), a[-1], narrowest)


def sum_in_blocks(a: Array, b: Array, axis: int, batch_rank: int) -> Array:
    """The product over the last axis of `a` and this `axis` of `b`, after their batch axes.

    A very long sum is taken as a sum of blocks.
    """
    terms, batch, highest = a.shape[-1], tuple(range(batch_rank)), lax.Precision.HIGHEST
    if not isinstance(terms, int) or terms <= _VERY_LONG:
        return lax.dot_general(a, b, (((a.ndim - 1,), (axis,)), (batch, batch)), highest)
    count = ceil(terms / _LONG)

    def in_blocks(x: Array, axis: int) -> Array:
        x = jnp.pad(x, [(0, -terms % count * (i == axis)) for i in range(x.ndim)])
        return x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :])

    numbers = ((a.ndim,), (axis + 1,)), ((a.ndim - 1, *batch), (axis, *batch))
    return lax.dot_general(in_blocks(a, a.ndim - 1), in_blocks(b, axis), numbers, highest).sum(0)
