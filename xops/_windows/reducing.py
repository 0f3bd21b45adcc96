"""Folds for accelerators, which have window reductions of their own."""

from functools import partial
from typing import TypeGuard

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from xops._compiler import thresholds, tricks
from xops._windows import folding, geometry
from xops._windows.folding import Cells, Combine, Identity
from xops._windows.geometry import Axes
from xops.extend._window_axis import WindowAxis


def at_once(x: Array, spatial: Axes, identity: ArrayLike, combine: Combine[Array]) -> Array:
    """A `Fold` by a single reduction wherever that does no more work than one for each axis."""
    if _is_small(spatial):
        return folding.reduce_window(x, spatial, identity, combine)
    if _are_tiles(spatial):
        combine = tricks.max_or_nan if combine is lax.max else combine
        return reduce_cells(x, spatial, identity, combine)
    return folding.by_reduction(x, spatial, identity, combine)


def reduce_cells(x: Cells, spatial: Axes, identity: Identity, combine: Combine[Cells]) -> Cells:
    """`folding.reduce_cells`, with nothing stored between one axis and the next if possible."""
    if _is_small(spatial):
        return folding.reduce_window(x, spatial, identity, combine)
    if not _are_tiles(spatial):
        return folding.reduce_cells(x, spatial, identity, combine)
    for axis in spatial:  # An axis counts from the end, so a split moves only those before it.
        x = jax.tree.map(partial(folding.split, axis), x, identity)
    last = jax.tree.leaves(x)[0].ndim + spatial[-1].dim
    return lax.reduce(x, identity, combine, [last - 2 * i for i in reversed(range(len(spatial)))])


def spread_at_once(y: Array, spatial: Axes) -> Array:
    """`folding.spread` as one window reduction, over `y` with zeros for the skipped windows."""
    if not _is_small(spatial):
        return folding.spread(y, spatial, at_once)

    def total(x: Array) -> Array:
        return folding.reduce_window(x, spatial, np.zeros((), y.dtype), lax.add)

    x = jax.ShapeDtypeStruct(geometry.input_shape(y, spatial), y.dtype)
    return jax.linear_transpose(total, x)(y)[0]


def _is_small(spatial: Axes) -> TypeGuard[tuple[WindowAxis, ...]]:
    return folding.slides(spatial) and geometry.cells(spatial) <= thresholds.NATIVE_WINDOW


def _are_tiles(spatial: Axes) -> bool:
    return all(isinstance(axis, WindowAxis) and axis.tiled for axis in spatial)
