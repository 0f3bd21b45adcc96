"""The integer matrix product on a CPU."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from quant._compiler import thresholds, tricks
from quant._ops.integer_matmul import count_rows, dot, expand, matmul_op


def dot_on_cpu(a: Array, b: Array) -> Array:
    """`dot`, with a lone row or column repeated, since that has a faster kernel."""
    rows = count_rows(a, b)
    if b.shape[-1] == 1 < thresholds.DOT_SIDE:
        return dot_on_cpu(a, _repeated(b, -1))[..., :1]
    if rows == 1 < thresholds.DOT_SIDE:
        return dot_on_cpu(_repeated(a, -2), b)[..., :1, :]
    if a.ndim == b.ndim == 2:
        return dot(tricks.as_batch_of_one(a), b).reshape(rows, b.shape[-1])
    return dot(a, b)


def _repeated(x: Array, axis: int) -> Array:
    """`x` several times along an axis, behind a barrier so that XLA does not undo it."""
    return lax.optimization_barrier(jnp.concatenate([x] * thresholds.DOT_SIDE, axis))


matmul_op.def_lowering("cpu")(partial(expand, dot_on_cpu))
