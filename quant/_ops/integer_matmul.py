"""Exact matrix products of 8-bit codes.

Zero points stay out of the dot, which then runs on int8:
`(a - za) @ (b - zb) = a @ b - za * sum(b) - zb * sum(a - za)`. A term may wrap around in int32,
which leaves a total that fits unchanged.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from quant._ops.operands import on_host
from xops import extend

Dot = Callable[[Array, Array], Array]

# Up to this many rows, a dot on the CPU costs little more than reading the other operand.
_FEW_ROWS = 16
# Up to this many weights, a sum is as fast as a dot with ones, and XLA folds it if they are known.
_FEW_WEIGHTS = 2**17


def signed(codes: Any, zero_point: Any) -> tuple[Any, Any]:
    """int8 codes and a zero point with the same difference."""
    if codes.dtype == np.int8:
        return codes, zero_point
    return (codes ^ 128).view(np.int8), zero_point - 128


def is_zero(x: Any) -> bool:
    """Whether `x` is known to be all zeros."""
    return isinstance(x, np.ndarray) and not x.any()


def multiply(a: Any, a_zero: Any, b: Any, b_zero: Any) -> Array:
    """`(a - a_zero) @ (b - b_zero)` in int32. All four have one rank, of at least 2."""
    (a, a_zero), (b, b_zero) = signed(a, a_zero), signed(on_host(b), b_zero)
    if isinstance(b, np.ndarray):
        sums = b.sum(-2, np.int32, keepdims=True) - b.shape[-2] * b_zero
        total = _matmul(a, b, 0 * a_zero, b_zero, offset=(False, not is_zero(b_zero)))
        return total - a_zero * sums
    return _matmul(a, b, a_zero, b_zero, offset=(not is_zero(a_zero), not is_zero(b_zero)))


def dot(a: Array, b: Array) -> Array:
    """The int32 product of int8 matrices."""
    return jnp.matmul(a, b, preferred_element_type=jnp.int32)


def dot_on_cpu(a: Array, b: Array) -> Array:
    """`dot`, which has a fast kernel only from two rows and two columns."""
    if b.shape[-1] == 1:
        return dot_on_cpu(a, lax.optimization_barrier(jnp.concatenate([b, b], -1)))[..., :1]
    if _rows(a, b) == 1:
        return dot_on_cpu(lax.optimization_barrier(jnp.concatenate([a, a], -2)), b)[..., :1, :]
    if a.ndim == b.ndim == 2:  # Between plain matrices, XLA would copy a transposed `b`.
        return dot(a[None], b)[0]
    return dot(a, b)


def _rows(a: Array, b: Array) -> Any:
    """How many rows of `a` meet each matrix of `b`."""
    return prod(a.shape[:-1]) if prod(b.shape[:-2]) == 1 else a.shape[-2]


def _expand(dot: Dot, a: Array, b: Array, za: Array, zb: Array, *, offset: Sequence[bool]) -> Array:
    terms, rows = b.shape[-2], _rows(a, b)
    if not offset[0]:
        total = dot(a, b)
    elif isinstance(rows, int) and rows <= _FEW_ROWS:
        # One pass over `b` serves both terms. A new axis is never a split one.
        pair = jnp.stack(jnp.broadcast_arrays(a, za.astype(jnp.int8)))
        both = dot(lax.optimization_barrier(pair), b)
        total = both[0] - both[1]
    elif isinstance(b.size, int) and b.size <= _FEW_WEIGHTS:
        total = dot(a, b) - za * b.sum(-2, jnp.int32, keepdims=True)
    else:
        total = dot(a, b) - za * dot(jnp.ones((1, terms), jnp.int8), b)
    if offset[1]:
        total -= zb * (dot(a, jnp.ones((terms, 1), jnp.int8)) - terms * za)
    return total


_matmul = extend.Op("integer_matmul", partial(_expand, dot))
_matmul.def_lowering("cpu")(partial(_expand, dot_on_cpu))


@_matmul.def_shape
def _matmul_shape(a: Array, b: Array, *_: Array, **__: Any) -> Array:
    return dot(a, b)


@_matmul.def_batch
def _matmul_batch(operands: Sequence[Array], mapped: Sequence[bool], **params: Any) -> Array:
    a, b, za, zb = (x if m else x[None] for x, m in zip(operands, mapped, strict=True))
    if not any(mapped[:2]):
        a = jnp.broadcast_to(a, (*(za if mapped[2] else zb).shape[:1], *a.shape[1:]))
    return _matmul(a, b, za, zb, **params)


@_matmul.def_sharding
def _matmul_sharding(a: Any, b: Any, *_: Any, **__: Any) -> PartitionSpec:
    """Split like the axes that are not summed, with `a` first in a clash."""
    spec: list[Any] = [None] * a.ndim
    used: set[str] = set()
    for operand, summed in ((a, a.ndim - 1), (b, a.ndim - 2)):
        for axis, entry in enumerate(operand.sharding.spec):
            names = entry if isinstance(entry, tuple) else (entry,)
            if entry and axis != summed and spec[axis] is None and used.isdisjoint(names):
                spec[axis] = entry
                used.update(names)
    return PartitionSpec(*spec)
