"""Algorithms that reduce each window to a value, and that spread values back over windows.

A CPU reduces `by_slices`. An accelerator has window reductions of its own, and reduces `at_once`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import gcd, prod
from typing import TypeAlias, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from xops import extend
from xops._compiler import loops, thresholds, tricks
from xops._windows import geometry
from xops._windows.geometry import (
    AdaptiveAxis,
    Axes,
    Axis,
    has_few_lags,
    has_few_taps,
    lags,
    slides,
    split,
)
from xops.extend._precision import LONG_SUM
from xops.extend._window import window_of
from xops.extend._window_axis import WindowAxis, pad, pad_to_reach, read_tap

Cells = TypeVar("Cells", Array, tuple[Array, Array])
"""What is reduced: an array, or values with their positions."""

Identity: TypeAlias = ArrayLike | tuple[ArrayLike, ArrayLike]
Combine: TypeAlias = Callable[[Cells, Cells], Cells]
Reduction: TypeAlias = Callable[[Array, Axes, ArrayLike, Combine[Array]], Array]


def by_reduction(x: Array, spatial: Axes, identity: ArrayLike, combine: Combine[Array]) -> Array:
    """Reduce with XLA's reductions: a small window at once, a large one an axis at a time."""
    if combine is lax.max:
        combine = tricks.max_or_nan
    drifts = combine is lax.add and jnp.issubdtype(x.dtype, jnp.floating)
    if not drifts or not any(map(_is_long_slide, spatial)):
        return reduce_cells(x, spatial, identity, combine)
    for axis in spatial:
        if _is_long_slide(axis):
            x = _in_blocks(x, axis, identity, combine, by_reduction)
        else:
            x = reduce_cells(x, (axis,), identity, combine)
    return x


def reduce_cells(x: Cells, spatial: Axes, identity: Identity, combine: Combine[Cells]) -> Cells:
    """Hand each window to an XLA reduction, which may take its cells in any order."""
    if has_few_taps(spatial):
        return reduce_window(x, spatial, identity, combine)
    for axis in spatial:
        if isinstance(axis, WindowAxis) and not axis.tiled:
            x = reduce_window(x, [axis], identity, combine)
        else:
            x = jax.tree.map(partial(split, axis), x, identity)
            x = lax.reduce(x, identity, combine, [jax.tree.leaves(x)[0].ndim + axis.dim])
    return x


def _is_long_slide(axis: Axis) -> TypeGuard[WindowAxis]:
    """Whether a sum could drift. XLA adds up a whole axis as a tree, but a window in order."""
    return isinstance(axis, WindowAxis) and not axis.tiled and axis.width > LONG_SUM


def _in_blocks(
    x: Array, axis: WindowAxis, identity: ArrayLike, combine: Combine[Array], then: Reduction
) -> Array:
    """Reduce blocks of cells, `then` each window as a shorter one over those, and the rest."""
    x, axis = extend.materialize(pad_to_reach(x, [axis], identity)), axis.padded()
    count, rest = divmod(axis.width, thresholds.BRANCHES)
    pitch = thresholds.BRANCHES * axis.dilation
    step = gcd(axis.stride, pitch)  # Every block starts at a multiple of this.
    blocks = replace(axis, width=thresholds.BRANCHES, stride=step)
    blocks = replace(blocks, output=(axis.size - blocks.span) // step + 1)
    windows = replace(
        axis, size=blocks.output, width=count, stride=axis.stride // step, dilation=pitch // step
    )
    partials = extend.materialize(by_slices(x, (blocks,), identity, combine))
    total = then(partials, (windows,), identity, combine)
    if not rest:
        return total
    last = replace(axis, width=rest, before=-count * pitch)
    return combine(total, by_slices(x, (last,), identity, combine))


def by_slices(x: Array, spatial: Axes, identity: ArrayLike, combine: Combine[Array]) -> Array:
    """Reduce shifted slices, which a CPU vectorizes across channels as it does no reduction."""
    if has_few_taps(spatial) and not _pays_to_separate(spatial):
        axes: Sequence[WindowAxis] = spatial
        if geometry.pays_to_pad(axes):
            x = extend.materialize(pad_to_reach(x, axes, identity))
            axes = [axis.padded() for axis in axes]
        return reduce(combine, [read_tap(x, axes, tap, identity) for tap in window_of(axes).taps])
    if stages := _in_tiles(spatial, x.shape[-1]):
        blocks = extend.materialize(by_slices(x, stages[0], identity, combine))
        return by_slices(blocks, stages[1], identity, combine)
    if len(spatial) > 1:
        first = extend.materialize(by_slices(x, spatial[:1], identity, combine))
        return by_slices(first, spatial[1:], identity, combine)
    (axis,) = spatial
    if isinstance(axis, WindowAxis) and not axis.tiled:
        if axis.width > thresholds.BRANCHES * axis.stride:  # Many windows share each block.
            return _in_blocks(x, axis, identity, combine, by_slices)
        return by_reduction(x, spatial, identity, combine)
    if isinstance(axis, AdaptiveAxis):
        results = prod(geometry.output_shape(x, spatial))
        if not isinstance(results, int) or results >= thresholds.MANY_WINDOWS:
            return _tap_by_tap(x, axis, identity, combine)
    x = split(axis, x, identity)
    while x.shape[axis.dim] > 1:
        x = shorten(x, axis.dim, identity, combine)
    return x.squeeze(axis.dim)


def _pays_to_separate(spatial: Sequence[WindowAxis]) -> bool:
    """Whether a window of several axes overlaps its neighbours, and has more than a few cells."""
    is_large = geometry.cells(spatial) > thresholds.OVERLAPPING_CELLS
    return is_large and len(spatial) > 1 and any(axis.span > axis.stride for axis in spatial)


def _tap_by_tap(
    x: Array, axis: AdaptiveAxis, identity: ArrayLike, combine: Combine[Array]
) -> Array:
    """Gather one cell of every window at a time. XLA would store a gather of them all."""
    starts, counts = (jnp.asarray(n, jnp.int32) for n in (axis.starts, axis.counts()))

    def term(tap: loops.Index) -> Array:
        cells = geometry.take(x, starts + jnp.minimum(tap, counts - 1), axis.dim)
        return jnp.where(geometry.along(axis.dim, tap < counts, x.ndim), cells, identity)

    return loops.reduce_terms(combine, identity, term, axis.width)


def fills_vectors(spatial: Sequence[Axis], last: int) -> bool:
    """Whether the last axis, of this size, holds channels, and enough for a CPU's vectors."""
    return spatial[-1].dim != -1 and isinstance(last, int) and last >= thresholds.TILED_CHANNELS


def _in_tiles(spatial: Axes, channels: int) -> tuple[Axes, Axes] | None:
    """Large tiles of an image as small tiles, and tiles of those, if that divides them."""
    if len(spatial) != 2 or not slides(spatial) or not all(axis.tiled for axis in spatial):
        return None
    if not fills_vectors(spatial, channels):
        return None
    fine, coarse = [], []
    for axis in spatial:
        block = next((n for n in (4, 5) if axis.width % n == 0), None)
        if block is None:
            return None
        rest = axis.width // block
        fine.append(
            WindowAxis(axis.dim, axis.size, axis.output * rest, block, block, 1, axis.before)
        )
        coarse.append(WindowAxis(axis.dim, axis.output * rest, axis.output, rest, rest))
    return tuple(fine), tuple(coarse)


def shorten(x: Array, dim: int, identity: ArrayLike, combine: Combine[Array]) -> Array:
    """One level of a tree: cut an axis into equal parts, and combine those onto one another."""
    size = x.shape[dim]
    length = -(-size // thresholds.BRANCHES)
    parts = WindowAxis(dim, size, length, width=-(-size // length), dilation=length)
    return by_slices(x, (parts,), identity, combine)


def spread(y: Array, spatial: Axes, reduction: Reduction) -> Array:
    """The transpose of a sum: each cell of the input adds up the windows that hold it."""
    zero = np.zeros((), y.dtype)
    is_dense = slides(spatial) and all(axis.stride == 1 for axis in spatial)
    if is_dense and reduction is by_slices:
        return by_slices(y, tuple(axis.transposed() for axis in spatial), zero, lax.add)
    if has_few_lags(spatial):
        return reduce(lax.add, [share(y, spatial, lag) for lag in lags(spatial)])
    if len(spatial) > 1:
        return reduce(lambda y, axis: spread(y, (axis,), reduction), reversed(spatial), y)
    (axis,) = spatial
    if isinstance(axis, WindowAxis):
        y = geometry.unstride(y, [axis])
    return reduction(y, (axis.transposed(),), zero, lax.add)


def share(y: Array, spatial: Sequence[WindowAxis], lags: Sequence[int]) -> Array:
    """What each cell of the input gets from the window at these lags."""
    cells = geometry.read_lag(y, spatial, lags, 0)
    for axis, lag in zip(spatial, lags, strict=True):
        if axis.dilation > 1 or (lag + 1) * axis.stride > axis.span:
            offset = (np.arange(axis.size) + axis.before) % axis.stride + lag * axis.stride
            held = (offset < axis.span) & (offset % axis.dilation == 0)
            cells = jnp.where(geometry.along(axis.dim, held, y.ndim), cells, 0)
    return cells


def reduce_window(
    x: Cells, spatial: Sequence[WindowAxis], identity: Identity, combine: Combine[Cells]
) -> Cells:
    """Reduce with one of XLA's window reductions."""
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
    x = jax.tree.map(lambda v: pad(v, 0, crops), x)
    return lax.reduce_window(x, identity, combine, shape, strides, padding, None, dilation)


def at_once(x: Array, spatial: Axes, identity: ArrayLike, combine: Combine[Array]) -> Array:
    """Reduce all axes together, wherever that does no more work than an axis at a time."""
    if _is_small(spatial):
        return reduce_window(x, spatial, identity, combine)
    if _are_tiles(spatial):
        combine = tricks.max_or_nan if combine is lax.max else combine
        return reduce_cells_at_once(x, spatial, identity, combine)
    return by_reduction(x, spatial, identity, combine)


def reduce_cells_at_once(
    x: Cells, spatial: Axes, identity: Identity, combine: Combine[Cells]
) -> Cells:
    """`reduce_cells`, with nothing stored between one axis and the next if possible."""
    if _is_small(spatial):
        return reduce_window(x, spatial, identity, combine)
    if not _are_tiles(spatial):
        return reduce_cells(x, spatial, identity, combine)
    for axis in spatial:  # An axis counts from the end, so a split moves only those before it.
        x = jax.tree.map(partial(split, axis), x, identity)
    last = jax.tree.leaves(x)[0].ndim + spatial[-1].dim
    return lax.reduce(x, identity, combine, [last - 2 * i for i in reversed(range(len(spatial)))])


def spread_at_once(y: Array, spatial: Axes) -> Array:
    """`spread` as one window reduction, over `y` with zeros for the skipped windows."""
    if not _is_small(spatial):
        return spread(y, spatial, at_once)

    def total(x: Array) -> Array:
        return reduce_window(x, spatial, np.zeros((), y.dtype), lax.add)

    x = jax.ShapeDtypeStruct(geometry.input_shape(y, spatial), y.dtype)
    return jax.linear_transpose(total, x)(y)[0]


def _is_small(spatial: Axes) -> TypeGuard[tuple[WindowAxis, ...]]:
    return slides(spatial) and geometry.cells(spatial) <= thresholds.NATIVE_WINDOW


def _are_tiles(spatial: Axes) -> bool:
    return all(isinstance(axis, WindowAxis) and axis.tiled for axis in spatial)
