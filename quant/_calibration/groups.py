"""Choosing parameters for the groups of elements that some `Runs` describe.

Unlike those of `calibrate`, a block may also be shared along other axes.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._calibration import ranges
from quant._tensor import blocks
from quant._tensor.gradient import without_gradient
from quant._tensor.groups import ALL, block_of
from quant._tensor.params import QParams, with_block, with_scale
from quant._tensor.validity import nan_where


def calibrate_groups(
    x: Array, runs: Sequence[int], dtype: np.dtype, runtime: str, symmetric: bool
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
