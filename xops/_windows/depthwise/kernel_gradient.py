"""The gradient of a depthwise kernel on a CPU, in one pass over both operands.

XLA stores whatever it sums. So one loop gathers a row of cells for every tap, while that row is in
the cache, and adds the products of several rows before it stores them.
"""

from collections.abc import Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops import extend
from xops._compiler import thresholds
from xops._windows import geometry
from xops.extend._window_axis import WindowAxis


def by_rows(x: Array, y: Array, spatial: Sequence[WindowAxis]) -> Array:
    """For each tap and channel, the inner product of `y` with those cells of an unpadded window."""
    taps = jnp.indices([axis.width for axis in spatial], jnp.int32).reshape(len(spatial), -1).T
    correlate = partial(_correlate, extend.materialize(x), y, spatial)
    if len(taps) <= thresholds.DEPTHWISE_UNROLL:
        return correlate(taps)
    return lax.map(correlate, taps[:, None]).squeeze(1)


def _correlate(x: Array, y: Array, spatial: Sequence[WindowAxis], taps: Array) -> Array:
    most = thresholds.FOLDED_ROWS
    down = max(spatial, key=lambda axis: min(axis.output, most))

    def products(first: int, count: int) -> Array:
        """Those of some rows, with an axis of taps after that of the rows."""
        read = jax.vmap(partial(_read_row, x, spatial, down), (None, 0), down.dim)
        rows = first + lax.iota(jnp.int32, count)
        cells = jax.vmap(read, (0, None), down.dim - 1)(rows, taps)
        part = lax.slice_in_dim(y, first, first + count, axis=down.dim)
        return cells * jnp.expand_dims(part, down.dim)

    def total(firsts: range, count: int) -> Array:
        folded = extend.materialize(reduce(lax.add, [products(i, count) for i in firsts]))
        return _sum_by_tap_and_channel(folded, spatial, down)

    folds = min(range(most, most // 2, -1), key=lambda n: down.output % n)
    count, rest = divmod(down.output, folds)
    totals = [total(range(0, folds * count, count), count)] if count else []
    totals += [total(range(folds * count, down.output), 1)] if rest else []
    return reduce(lax.add, totals)


def _read_row(
    x: Array, spatial: Sequence[WindowAxis], down: WindowAxis, row: Array, tap: Array
) -> Array:
    """The cells at one tap of the windows in one row, without the axis `down`."""
    starts, sizes, strides = [jnp.int32(0)] * x.ndim, list(x.shape), [1] * x.ndim
    for i, axis in enumerate(spatial):
        starts[axis.dim] = tap[i] * axis.dilation
        sizes[axis.dim], strides[axis.dim] = (axis.output - 1) * axis.stride + 1, axis.stride
    starts[down.dim], sizes[down.dim] = starts[down.dim] + row * down.stride, 1
    block = lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
    return lax.slice(block, [0] * x.ndim, sizes, strides).squeeze(down.dim)


def _sum_by_tap_and_channel(
    folded: Array, spatial: Sequence[WindowAxis], down: WindowAxis
) -> Array:
    """The axes before the taps are summed first, which reads long runs."""
    channels_first = geometry.channel_dim(spatial) != -1
    channel = geometry.channel_dim(spatial) - channels_first
    outer = [dim for dim in range(-folded.ndim, down.dim) if dim != channel]
    inner = [dim for dim in range(down.dim + 1, 0) if dim != channel]
    sums = folded.sum(outer, folded.dtype, keepdims=True).sum(inner, folded.dtype, keepdims=True)
    sums = sums.squeeze((*outer, *inner))
    return sums.T if channels_first else sums
