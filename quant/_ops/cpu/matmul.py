"""The integer matrix product on a CPU."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from quant._ops.integer_matmul import count_rows, dot, expand, matmul_op


def dot_on_cpu(a: Array, b: Array) -> Array:
    """`dot`, which has a fast kernel only from two rows and two columns."""
    if b.shape[-1] == 1:
        return dot_on_cpu(a, lax.optimization_barrier(jnp.concatenate([b, b], -1)))[..., :1]
    if count_rows(a, b) == 1:
        return dot_on_cpu(lax.optimization_barrier(jnp.concatenate([a, a], -2)), b)[..., :1, :]
    if a.ndim == b.ndim == 2:  # Between plain matrices, XLA would copy a transposed `b`.
        return dot(a[None], b)[0]
    return dot(a, b)


matmul_op.def_lowering("cpu")(partial(expand, dot_on_cpu))
