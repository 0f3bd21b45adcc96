"""The SVDF: a dense layer whose last few results each pass through a filter over time.

`weights` has shape `(filters, inputs)` and `time_weights` has `(filters, steps)`. The `memory` has
a row for each example, with the last `steps` results of one filter after another, oldest first.
Each output sums `rank` neighbouring filters.
"""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arithmetic.ratios import multiplier
from quant._arithmetic.rescaling import rescale
from quant._ops.core.operands import frozen_params
from quant._ops.linear.bias import Bias, split_bias
from quant._ops.recurrent.lstm import float_dense
from quant._products.integer_matmul import multiply
from quant._tensor.arguments import reals
from quant._tensor.gradient import finish
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray, assemble


def float_svdf(
    x: Array,
    weights: Array | QArray,
    time_weights: Array | QArray,
    bias: Array | None,
    memory: Array,
    rank: int,
    asymmetric: bool,
) -> tuple[Array, Array]:
    """The outputs before any activation, and the new memory. The weights may be hybrid."""
    memory = _push(memory, float_dense(x, weights, asymmetric))
    return _filter(memory, reals(time_weights), bias, rank), memory


def integer_svdf(
    x: QArray,
    weights: QArray,
    time_weights: QArray,
    bias: Array | Bias | None,
    memory: QArray,
    rank: int,
    out: Sequence[QParams],
) -> list[QArray]:
    """The outputs and the new memory, with the parameters `out`. No weight has a zero point.

    The runtimes that have this kernel all round alike.
    """
    bias = split_bias("svdf", bias)
    of_x, of_weights, of_time_weights = (
        frozen_params("svdf", q) for q in (x, weights, time_weights)
    )
    output, kept = out

    sums = multiply(x.values, of_x.zero_point, weights.values.T, np.zeros((1, 1), np.int32))
    steps = rescale(sums, multiplier(of_x.scale, of_weights.scale, kept.scale))
    newest = _remember(steps, kept, x, weights)
    codes = _push(memory.values, newest.values).astype(jnp.int32)
    memory = finish(codes, kept, _push, memory, newest)

    steps = memory.values.astype(jnp.int32) - kept.zero_point
    sums = _filter(steps, time_weights.values.astype(jnp.int32), bias.codes, rank)
    codes = rescale(sums, multiplier(kept.scale, of_time_weights.scale, output.scale))
    twin = partial(_filter, rank=rank)
    return [
        finish(codes + output.zero_point, output, twin, memory, time_weights, bias.real),
        memory,
    ]


def _remember(steps: Array, kept: QParams, x: QArray, weights: QArray) -> QArray:
    """The dense layer's results as the memory holds them.

    TFLite Micro clamps them before it adds the zero point, so the largest wrap around. Those have
    no derivative.
    """
    zero_point = np.asarray(kept.zero_point).item()
    low, high = kept.qmin + max(zero_point, 0), kept.qmax + min(zero_point, 0)
    twin = partial(float_dense, asymmetric=False)
    clamped = finish(steps + zero_point, kept, twin, x, weights, low=low, high=high)
    codes = (jnp.clip(steps, kept.qmin, kept.qmax) + zero_point).astype(kept.dtype)
    return assemble(codes, clamped._params, clamped._carrier)


def _push(memory: Array, newest: Array) -> Array:
    """The memory without each filter's oldest value, and with its newest."""
    by_filter = memory.reshape(*newest.shape, -1)
    return jnp.concatenate([by_filter[..., 1:], newest[..., None]], -1).reshape(memory.shape)


def _filter(
    memory: Array, time_weights: Array, bias: Array | np.ndarray | None, rank: int
) -> Array:
    products = memory * time_weights.reshape(1, -1)
    sums = products.reshape(len(memory), len(time_weights) // rank, -1).sum(-1, products.dtype)
    return sums if bias is None else sums + bias[None]
