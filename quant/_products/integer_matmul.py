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
from quant._numerics import AnyArray, on_host
from quant._tensor.formats import integer_format
from xops import extend
from xops.extend import materialize

Dot = Callable[[Array, Array], Array]


def signed(codes: AnyArray, zero_point: AnyArray) -> tuple[AnyArray, AnyArray]:
    """int8 codes and a zero point with the same difference."""
    middle = integer_format(codes.dtype).middle
    if middle == 0:
        return codes, zero_point
    return (codes ^ middle).view(np.int8), zero_point - middle


def as_bytes(codes: AnyArray, zero_point: AnyArray) -> list[tuple[AnyArray, AnyArray]]:
    """The high and the low bytes of int16 codes, as 8-bit codes with their zero points."""
    high, low = (codes >> 8).astype(np.int8), codes.astype(np.uint8)
    return [(high, zero_point >> 8), (low, zero_point & 0xFF)]


def is_zero(x: AnyArray) -> bool:
    """Whether `x` is known to be all zeros."""
    return isinstance(x, np.ndarray) and not x.any()


def multiply(a: AnyArray, a_zero: AnyArray, b: AnyArray, b_zero: AnyArray) -> Array:
    """`(a - a_zero) @ (b - b_zero)` in int32. All four have one rank, of at least 2."""
    (a, a_zero), (b, b_zero) = signed(a, a_zero), signed(on_host(b), b_zero)
    if isinstance(b, np.ndarray):
        sums = b.sum(-2, np.int32, keepdims=True) - b.shape[-2] * b_zero
        total = matmul_op(a, b, 0 * a_zero, b_zero, offset=(False, not is_zero(b_zero)))
        return total - a_zero * sums
    return matmul_op(a, b, a_zero, b_zero, offset=(not is_zero(a_zero), not is_zero(b_zero)))


def dot(a: Array, b: Array) -> Array:
    """The int32 product of int8 matrices."""
    return jnp.matmul(a, b, preferred_element_type=jnp.int32)


def count_rows(a: Array, b: Array) -> int:
    """How many rows of `a` meet each matrix of `b`."""
    return prod(a.shape[:-1]) if prod(b.shape[:-2]) == 1 else a.shape[-2]


def expand(dot: Dot, a: Array, b: Array, za: Array, zb: Array, *, offset: Sequence[bool]) -> Array:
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
        batch = b.shape[:-2] if prod(b.shape[:-2]) != 1 else ()
        total = dot(a, b) - za * dot(jnp.ones((*batch, 1, terms), jnp.int8), b)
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
    if a.shape[:-2] == b.shape[:-2] and prod(b.shape[:-2]) != 1:
        # Stored, since older XLA has no fast kernel for a transposed left operand.
        a, b = tricks.as_batch_of_one(materialize(a)), tricks.as_batch_of_one(b)
        batch = tuple(range(a.ndim - 2))
        numbers = ((a.ndim - 1,), (b.ndim - 2,)), (batch, batch)
        return lax.dot_general(a, b, numbers, preferred_element_type=jnp.int32)[0]
    return dot(a, b)


def column_sums(b: Array) -> Array:
    """One row of sums. A plain sum would store `b` in int32, and take three kernels to compile."""
    return dot_on_cpu(jnp.asarray(np.ones((thresholds.DOT_SIDE, len(b)), np.int8)), b)[:1]


def _padded(x: Array, axis: int) -> Array:
    """`x` with zeros along an axis, behind a barrier so that XLA does not undo it."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, thresholds.DOT_SIDE - 1
    return lax.optimization_barrier(jnp.pad(x, widths))


matmul_op.def_lowering("cpu")(partial(expand, dot_on_cpu))


@matmul_op.def_lowering("cuda")
def _matmul_on_gpu(a: Array, b: Array, za: Array, zb: Array, *, offset: Sequence[bool]) -> Array:
    if offset[0] and not offset[1] and za.shape[-2] == 1:
        # XLA applies a stored vector inside the product's kernel, but not one that it must compute.
        return dot(a, b) - materialize(za * b.sum(-2, jnp.int32, keepdims=True))
    return expand(dot, a, b, za, zb, offset=offset)
