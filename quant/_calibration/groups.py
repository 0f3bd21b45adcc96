"""Choosing parameters for the groups that some `Runs` describe, and widening them for new values.

Unlike those of `calibrate`, a block may also be shared along other axes.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._calibration import ranges
from quant._numerics import HUGE
from quant._tensor import blocks
from quant._tensor.blocks import ALL, EACH, block_of, runs_of, storable, subdivide
from quant._tensor.gradient import frozen, without_gradient
from quant._tensor.layout import for_each_element
from quant._tensor.params import (
    QParams,
    Runtime,
    decode,
    encode,
    with_block,
    with_leaves,
    with_scale,
)
from quant._tensor.qarray import QArray, faults
from quant._tensor.validity import nan_where, spoil


def calibrate_groups(
    x: Array, runs: Sequence[int], dtype: np.dtype, runtime: Runtime, symmetric: bool
) -> QParams:
    """Parameters that cover the finite values of each group.

    No code stands for NaN, so a group that holds one gets a NaN scale.
    """
    x = without_gradient(x)
    low, high = group_extremes(abs(x) if symmetric else x, runs)
    options = ranges.Options(None, symmetric, dtype, runtime, "minmax", 100.0)
    params = with_block(ranges.cover(low, high, options), block_of(runs))
    return with_scale(params, nan_where(group_any(jnp.isnan(x), runs), params.scale))


def group_extremes(x: Array, runs: Sequence[int]) -> tuple[Array, Array]:
    """The least and greatest of zero and the finite values of each group."""
    own = tuple(axis for axis, run in enumerate(runs) if run != ALL)
    if (block := block_of(runs)) is None:
        return ranges.extremes(x, own)
    along = x.ndim + blocks.axis_of(block)
    split = ranges.split_axis(x, along, max(block))
    low, high = ranges.extremes(split, tuple(axis + (axis > along) for axis in own))
    return low.squeeze(along + 1), high.squeeze(along + 1)


def group_any(mask: Array, runs: Sequence[int]) -> Array:
    """Whether `mask` holds anywhere in each group."""
    return group_extremes(mask.astype(jnp.float32), runs)[1] > 0


def holding(real: Array, params: QParams) -> QParams:
    """`params` without blocks, calibrated again where they would clip a finite value of `real`."""
    real, runs = without_gradient(real), [ALL if n == 1 else EACH for n in params.scale.shape]
    tight = calibrate_groups(real, runs, params.dtype, params.runtime, params.narrow)
    changes = _overflows(real, runs, frozen(params)) | jnp.isnan(tight.scale)
    scale = jnp.where(changes, tight.scale, params.scale)
    return with_leaves(params, scale, jnp.where(changes, tight.zero_point, params.zero_point))


@jax.jit
def widen(q: QArray, staying: Array, written: Array) -> tuple[Array, QParams]:
    """The codes of `q` and their parameters, changed in each group that cannot hold `written`.

    A scale that must grow at least doubles. So however many writes there are, the roundings of an
    old value add up to less than one step.

    Args:
        q: The array before the write.
        staying: Its real values, with zeros in the region.
        written: The new values in the region, and zeros elsewhere.
    """
    old, runs = frozen(q._params), storable(runs_of(q))
    each = for_each_element("set", old, q.values)
    tight = calibrate_groups(staying + written, runs, old.dtype, old.runtime, old.narrow)

    overflows = _overflows(written, runs, old) | jnp.isnan(tight.scale)
    # The scale of a group of zeros says nothing, unless the new values lie on its very steps.
    rounds = group_any(decode(encode(written, each), each) != written, runs)
    restarts = ~group_any(staying != 0, runs) & (rounds | overflows)

    grown = jnp.maximum(tight.scale, jnp.minimum(2 * old.scale, HUGE))
    wider = jnp.where(tight.scale <= old.scale, old.scale, grown)  # Or only the zero point moves.
    scale = jnp.where(restarts, tight.scale, jnp.where(overflows, wider, old.scale))
    changes = restarts | overflows
    zero_point = jnp.where(changes, tight.zero_point, old.zero_point)
    new = with_leaves(old, spoil(scale, [faults(q)]), zero_point)

    codes = jnp.clip(encode(staying, for_each_element("set", new, q.values)), new.qmin, new.qmax)
    changed = subdivide(changes, old, q.shape, [ALL if run == ALL else EACH for run in runs])
    return jnp.where(changed, codes.astype(new.dtype), q.values), new


def _overflows(real: Array, runs: Sequence[int], params: QParams) -> Array:
    low, high = (encode(end, params) for end in group_extremes(real, runs))
    return (low < params.qmin) | (high > params.qmax)
