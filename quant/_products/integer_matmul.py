"""Exact matrix products of 8-bit codes.

Zero points stay out of the dot, which then runs on int8:
`(a - za) @ (b - zb) = a @ b - za * sum(b) - zb * sum(a - za)`. A term may wrap around in int32,
which leaves a total that fits unchanged.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import PartitionSpec

from quant._compiler import thresholds, tricks
from quant._numerics import AnyArray, at_rank, on_host
from quant._products import matrix_vector
from quant._products.matrices import Codes
from quant._tensor.formats import code_type
from xops import extend
from xops.extend import materialize

Dot = Callable[[Array, Array], Array]


def signed(codes: AnyArray, zero_point: AnyArray) -> tuple[AnyArray, AnyArray]:
    """int8 codes and a zero point with the same difference."""
    if codes.dtype == np.int8:
        return codes, zero_point
    half = code_type(codes.dtype).levels // 2
    return (codes ^ half).view(np.int8), zero_point - half


def is_zero(x: AnyArray) -> bool:
    """Whether `x` is known to be all zeros."""
    return isinstance(x, np.ndarray) and not x.any()


def multiply(
    a: AnyArray, a_zero: AnyArray, b: AnyArray, b_zero: AnyArray, *, in_order: bool = False
) -> Array:
    """`(a - a_zero) @ (b - b_zero)` in int32. All four have one rank, of at least 2.

    `in_order` is a hint for speed: that `b` lies on one device, a row after another.
    """
    (a, a_zero), (b, b_zero) = signed(a, a_zero), signed(on_host(b), b_zero)
    product = partial(matmul_op, in_order=in_order)
    if isinstance(b, np.ndarray):
        sums = b.sum(-2, np.int32, keepdims=True) - b.shape[-2] * b_zero
        total = product(a, b, 0 * a_zero, b_zero, offset=(False, not is_zero(b_zero)))
        return total - a_zero * sums
    return product(a, b, a_zero, b_zero, offset=(not is_zero(a_zero), not is_zero(b_zero)))


def dot(a: Array, b: Array) -> Array:
    """The int32 product of int8 matrices."""
    return jnp.matmul(a, b, preferred_element_type=jnp.int32)


def count_rows(a: Array, b: Array) -> int:
    """How many rows of `a` meet each matrix of `b`."""
    return prod(a.shape[:-1]) if prod(b.shape[:-2]) == 1 else a.shape[-2]


def expand(
    dot: Dot, a: Array, b: Array, za: Array, zb: Array, *, offset: Sequence[bool], **_: bool
) -> Array:
    """`(a - za) @ (b - zb)` from int8 dots. `offset` says which zero points may be nonzero."""
    terms, rows = b.shape[-2], count_rows(a, b)
    if not offset[0]:
        total = dot(a, b)
    elif isinstance(rows, int) and rows <= thresholds.FEW_ROWS:
        # One pass over `b` serves both terms. A new axis is never a split one.
        pair = jnp.stack(jnp.broadcast_arrays(a, za.astype(jnp.int8)))
        both = dot(lax.optimization_barrier(pair), b)
        total = both[0] - both[1]
    elif isinstance(b.size, int) and b.size <= thresholds.FEW_WEIGHTS:
        total = dot(a, b) - za * b.sum(-2, jnp.int32, keepdims=True)
    else:
        total = dot(a, b) - za * dot(jnp.ones((1, terms), jnp.int8), b)
    if offset[1]:
        total -= zb * (dot(a, jnp.ones((terms, 1), jnp.int8)) - terms * za)
    return total


matmul_op = extend.Op("integer_matmul", partial(expand, dot))


@matmul_op.def_shape
def _matmul_shape(a: Array, b: Array, *_: Array, **__: object) -> Array:
    return dot(a, b)


@matmul_op.def_batch
def _matmul_batch(operands: Sequence[Array], mapped: Sequence[bool], **params: object) -> Array:
    a, b, za, zb = (x if m else x[None] for x, m in zip(operands, mapped, strict=True))
    if not any(mapped[:2]):
        a = jnp.broadcast_to(a, (*(za if mapped[2] else zb).shape[:1], *a.shape[1:]))
    return matmul_op(a, b, za, zb, **params)


@matmul_op.def_sharding
def _matmul_sharding(
    a: ShapedArray, b: ShapedArray, *_: ShapedArray, **__: object
) -> PartitionSpec:
    """Split like the axes that are not summed, with `a` first in a clash."""
    spec: list[str | tuple[str, ...] | None] = [None] * a.ndim
    used: set[str] = set()
    for operand, summed in ((a, a.ndim - 1), (b, a.ndim - 2)):
        for axis, entry in enumerate(operand.sharding.spec):
            names = entry if isinstance(entry, tuple) else (entry,)
            if entry and axis != summed and spec[axis] is None and used.isdisjoint(names):
                spec[axis] = entry
                used.update(names)
    return PartitionSpec(*spec)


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
    if rows == 1 and matrix_vector.suits(row, codes, terms_last=False):
        total = matrix_vector.multiply(row, codes, lambda c: c.values.astype(jnp.int32), False)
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


@matmul_op.def_lowering("cuda")
def _matmul_on_gpu(
    a: Array, b: Array, za: Array, zb: Array, *, offset: Sequence[bool], **_: bool
) -> Array:
    if offset[0] and not offset[1] and za.shape[-2] == 1:
        # XLA applies a stored vector inside the product's kernel, but not one that it must compute.
        return dot(a, b) - materialize(za * b.sum(-2, jnp.int32, keepdims=True))
    return expand(dot, a, b, za, zb, offset=offset)
