"""Algorithms that reduce each window to a value, and that spread values back over windows."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops import extend
from xops._windows import geometry
from xops._windows.geometry import Adaptive, Axes, Axis, Sliding

UNROLL = 27
"""The most terms that one fused loop spells out. Compile time grows with it."""

BRANCHES = 8
"""The most terms in each level of a tree. At most `UNROLL`."""

Combine = Callable[[Any, Any], Any]
Fold = Callable[[Array, Axes, Any, Combine], Array]


def slides(spatial: Sequence[Axis]) -> TypeGuard[Sequence[Sliding]]:
    return all(isinstance(axis, Sliding) for axis in spatial)


def has_few_taps(spatial: Sequence[Axis]) -> TypeGuard[Sequence[Sliding]]:
    """Whether a window has few enough cells to unroll."""
    return slides(spatial) and geometry.cells(spatial) <= UNROLL


def has_few_lags(spatial: Sequence[Axis]) -> TypeGuard[Sequence[Sliding]]:
    """Whether a cell lies in few enough windows to unroll."""
    return slides(spatial) and prod(len(axis.lags) for axis in spatial) <= UNROLL


def taps(spatial: Sequence[Sliding]) -> list[tuple[int, ...]]:
    """The cells of a window, in row-major order."""
    return list(product(*(range(axis.width) for axis in spatial)))


def lags(spatial: Sequence[Sliding]) -> list[tuple[int, ...]]:
    return list(product(*(axis.lags for axis in spatial)))


def by_reduction(x: Any, spatial: Axes, identity: Any, combine: Combine) -> Any:
    """Fold with XLA's reductions: a small window at once, a large one an axis at a time.

    `x` and `identity` may be tuples, which `combine` then takes and returns.
    """
    if combine is lax.max:
        combine = _max_or_nan
    if has_few_taps(spatial):
        return _reduce_window(x, spatial, identity, combine)
    for axis in spatial:
        if isinstance(axis, Sliding) and not axis.tiled:
            x = _reduce_window(x, [axis], identity, combine)
        else:
            x = jax.tree.map(lambda v, fill, axis=axis: _split(v, axis, fill), x, identity)
            x = lax.reduce(x, identity, combine, [jax.tree.leaves(x)[0].ndim + axis.dim])
    return x


def by_slices(x: Array, spatial: Axes, identity: Any, combine: Combine) -> Array:
    """Fold shifted slices, which a CPU vectorizes across channels as it does no reduction."""
    if has_few_taps(spatial):
        return reduce(
            combine, [geometry.read_tap(x, spatial, tap, identity) for tap in taps(spatial)]
        )
    if stages := _in_blocks(spatial, x.shape[-1]):
        blocks = extend.materialize(by_slices(x, stages[0], identity, combine))
        return by_slices(blocks, stages[1], identity, combine)
    if len(spatial) > 1:
        return reduce(lambda x, axis: by_slices(x, (axis,), identity, combine), spatial, x)
    (axis,) = spatial
    if isinstance(axis, Sliding) and not axis.tiled:
        return by_reduction(x, spatial, identity, combine)
    x = _split(x, axis, identity)
    while x.shape[axis.dim] > 1:
        x = shorten(x, axis.dim, identity, combine)
    return x.squeeze(axis.dim)


def _in_blocks(spatial: Axes, channels: Any) -> tuple[Axes, Axes] | None:
    """Large tiles of an image as small tiles, and tiles of those, if that divides them.

    A CPU then reads only a few rows at a time, which is faster if the channels fill its vectors.
    """
    if len(spatial) != 2 or not slides(spatial) or not all(axis.tiled for axis in spatial):
        return None
    if spatial[-1].dim == -1 or not isinstance(channels, int) or channels < 16:
        return None
    fine, coarse = [], []
    for axis in spatial:
        block = next((n for n in (4, 5) if axis.width % n == 0), None)
        if block is None:
            return None
        rest = axis.width // block
        fine.append(Sliding(axis.dim, axis.size, axis.output * rest, block, block, 1, axis.before))
        coarse.append(Sliding(axis.dim, axis.output * rest, axis.output, rest, rest))
    return tuple(fine), tuple(coarse)


def shorten(x: Array, dim: int, identity: Any, combine: Combine) -> Array:
    """One level of a tree: cut an axis into equal parts, and fold those onto one another."""
    size = x.shape[dim]
    length = -(-size // BRANCHES)
    parts = Sliding(dim, size, length, width=-(-size // length), dilation=length)
    return by_slices(x, (parts,), identity, combine)


def spread(y: Array, spatial: Axes, fold: Fold) -> Array:
    """The transpose of a sum: each cell of the input adds up the windows that hold it."""
    zero = np.zeros((), y.dtype)
    if has_few_lags(spatial):
        return reduce(lax.add, [_share(y, spatial, lag) for lag in lags(spatial)])
    if len(spatial) > 1:
        return reduce(lambda y, axis: spread(y, (axis,), fold), reversed(spatial), y)
    (axis,) = spatial
    if isinstance(axis, Sliding):
        y = geometry.unstride(y, [axis])
    return fold(y, (axis.transposed(),), zero, lax.add)


def _max_or_nan(a: Array, b: Array) -> Array:
    """`lax.max`, in a form that XLA does not hand to a CPU library that skips NaNs."""
    return lax.select(a != a, a, lax.max(a, b))


def _share(y: Array, spatial: Sequence[Sliding], lags: Sequence[int]) -> Array:
    """What each cell of the input gets from the window at these lags."""
    share = geometry.read_lag(y, spatial, lags, 0)
    for axis, lag in zip(spatial, lags, strict=True):
        if axis.dilation > 1 or (lag + 1) * axis.stride > axis.span:
            offset = (np.arange(axis.size) + axis.before) % axis.stride + lag * axis.stride
            held = (offset < axis.span) & (offset % axis.dilation == 0)
            share = jnp.where(geometry.along(axis.dim, held, y.ndim), share, 0)
    return share


def _reduce_window(x: Any, spatial: Sequence[Sliding], identity: Any, combine: Combine) -> Any:
    ndim = jax.tree.leaves(x)[0].ndim
    shape, strides, dilation, padding = [1] * ndim, [1] * ndim, [1] * ndim, [(0, 0)] * ndim
    for axis in spatial:
        shape[axis.dim], strides[axis.dim] = axis.width, axis.stride
        dilation[axis.dim] = axis.dilation
        padding[axis.dim] = (max(axis.reach[0], 0), max(axis.reach[1], 0))
    # Not every backend crops by negative padding. Cells short of a stride need no cropping.
    crops = {
        axis.dim: (min(axis.reach[0], 0), axis.reach[1] * (axis.reach[1] <= -axis.stride), 0)
        for axis in spatial
    }
    x = jax.tree.map(lambda v: geometry.pad(v, 0, crops), x)
    return lax.reduce_window(x, identity, combine, shape, strides, padding, None, dilation)


def _split(x: Array, axis: Sliding | Adaptive, fill: Any) -> Array:
    """`x` with an axis of windows before `axis.dim`, which then runs over the cells of each."""
    if isinstance(axis, Sliding):
        dim = x.ndim + axis.dim
        shape = (*x.shape[:dim], axis.output, axis.width, *x.shape[dim + 1 :])
        return geometry.pad_to_reach(x, [axis], fill).reshape(shape)
    offsets = np.arange(axis.width)
    x = geometry.take(x, np.minimum(axis.starts[:, None] + offsets, axis.size - 1), axis.dim)
    return jnp.where(geometry.along(axis.dim, offsets < axis.counts()[:, None], x.ndim), x, fill)
