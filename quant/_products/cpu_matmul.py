"""The integer matrix product on a CPU."""

from collections.abc import Sequence
from math import prod

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._compiler import thresholds, tricks
from quant._numerics import at_rank
from quant._products import streaming
from quant._products.integer_matmul import count_rows, dot, expand, matmul_op
from quant._products.matrices import Codes


def dot_on_cpu(a: Array, b: Array) -> Array:
    """`dot`, with a lone row or column padded, since that has a faster kernel."""
    rows = count_rows(a, b)
    if b.shape[-1] == 1 < thresholds.DOT_SIDE:
        return dot_on_cpu(a, _padded(b, -1))[..., :1]
    if rows == 1 < thresholds.DOT_SIDE:
        return dot_on_cpu(_padded(a, -2), b)[..., :1, :]
    if a.ndim == b.ndim == 2:
        return dot(tricks.as_batch_of_one(a), b).reshape(rows, b.shape[-1])
    return dot(a, b)


def column_sums(b: Array) -> Array:
    """One row of sums. A plain sum would store `b` in int32, and take three kernels to compile."""
    return dot_on_cpu(jnp.asarray(np.ones((thresholds.DOT_SIDE, len(b)), np.int8)), b)[:1]


def _padded(x: Array, axis: int) -> Array:
    """`x` with zeros along an axis, behind a barrier so that XLA does not undo it."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, thresholds.DOT_SIDE - 1
    return lax.optimization_barrier(jnp.pad(x, widths))


@matmul_op.def_lowering("cpu")
def _matmul_on_cpu(
    a: Array, b: Array, za: Array, zb: Array, *, offset: Sequence[bool], in_order: bool
) -> Array:
    """XLA's dot first copies all of `b` into another order, which a few rows cannot repay."""
    rows, (terms, columns) = prod(a.shape[:-1]), b.shape[-2:]
    sized = isinstance(rows * b.size, int) and b.size == terms * columns
    is_large = sized and b.size > thresholds.UNCACHED_WEIGHTS
    if not (in_order and is_large and 0 < rows <= thresholds.FEW_ROWS):
        return expand(dot_on_cpu, a, b, za, zb, offset=offset)
    steps, matrix = a.astype(jnp.int32) - za, b.reshape(terms, columns)
    one = jnp.ones((1, 1, 1), jnp.int32)
    codes, row = Codes(matrix[None].swapaxes(1, 2), one, one), steps.reshape(1, rows, terms)
    if rows == 1 and streaming.suits(row, codes, terms_last=False):
        total = streaming.multiply(row, codes, lambda c: c.values.astype(jnp.int32), False)
        total = total.reshape(*a.shape[:-1], columns)
    else:
        with_ones = jnp.pad(a.reshape(rows, terms), [(0, 1), (0, 0)], constant_values=1)
        both = _dot_by_blocks(with_ones, matrix)
        total = both[:-1].reshape(*a.shape[:-1], columns) - za * at_rank(both[-1], a.ndim)
    return total - zb * steps.sum(-1, jnp.int32, keepdims=True) if offset[1] else total


def _dot_by_blocks(a: Array, b: Array) -> Array:
    """A product of matrices, a few terms at a time, so that the copy of `b` stays in the cache."""
    size = thresholds.BLOCK_TERMS
    blocks, rest = divmod(len(b), size)

    def part(start: Array | int, length: int) -> Array:
        left = lax.dynamic_slice_in_dim(a, start, length, 1)
        return dot_on_cpu(left, lax.dynamic_slice_in_dim(b, start, length))

    if blocks <= 2:
        return dot_on_cpu(a, b)
    first = (
        part(blocks * size, rest) if rest else jnp.zeros_like(a, jnp.int32, (len(a), b.shape[1]))
    )
    return lax.fori_loop(
        np.int32(0), np.int32(blocks), lambda i, total: total + part(i * size, size), first
    )
