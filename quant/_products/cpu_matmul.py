"""The integer matrix product on a CPU."""

from functools import partial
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


matmul_op.def_lowering("cpu")(partial(expand, dot_on_cpu))
