"""Max pooling."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from typing import Literal, TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from xops import extend
from xops._binning import order
from xops._compiler import thresholds, tricks
from xops._windows import geometry
from xops._windows.geometry import Axes, PoolWindow
from xops._windows.pooling import reductions, unpool
from xops.extend import ArrayLike
from xops.extend._precision import is_narrow_float, widen
from xops.extend._window import window_of
from xops.extend._window_axis import WindowAxis, map_tap
from xops.typing import Padding, PerAxis

_HALF, _LOSES = np.uint32(2**31), np.zeros((), np.uint32)

Pair: TypeAlias = tuple[Array, Array]
"""Cells, and their positions."""


@overload
def max_pool(
    x: ArrayLike,
    window: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "valid",
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: Literal[False] = False,
    channels_first: bool = False,
) -> Array: ...
@overload
def max_pool(
    x: ArrayLike,
    window: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "valid",
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: Literal[True],
    channels_first: bool = False,
) -> tuple[Array, Array]: ...
@overload
def max_pool(
    x: ArrayLike,
    window: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "valid",
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool,
    channels_first: bool = False,
) -> Array | tuple[Array, Array]: ...
@extend.public("x")
def max_pool(
    x: ArrayLike,
    window: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "valid",
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    channels_first: bool = False,
) -> Array | tuple[Array, Array]:
    """The maximum of each window, which is NaN if any of its cells is.

    The index and the whole gradient go to the first maximum in row-major order, or to the last
    NaN, as in PyTorch. Padding never wins: a window that holds nothing else gives the dtype's
    lowest value and the index -1.

    Args:
        x: Real array of shape `(*batch, *spatial, channels)`.
        window: A size for each of the 1 to 3 spatial axes.
        strides: The step between windows, for all axes or for each. By default, `window`.
        padding: `"valid"`, `"same"`, an int, or an int or `(before, after)` pair for each axis.
        dilation: The step between the cells of a window, for all axes or for each.
        ceil_mode: Whether to keep a last window that overhangs the padding, as PyTorch does.
        return_indices: Whether to return the winners' positions too.
        channels_first: Whether `x` and the results are `(*batch, channels, *spatial)`.

    Returns:
        Array of shape `(*batch, *windows, channels)` with the dtype of `x`. With
        `return_indices`, also int32 row-major positions among the spatial cells of `x`.

    Examples:
        >>> xops.max_pool([[1, 7, 7, 2, 3]], (3,), 2, return_indices=True, channels_first=True)
        (Array([[7, 7]], dtype=int32), Array([[1, 2]], dtype=int32))
    """
    x = jnp.asarray(x)
    layout = extend.Window.over(
        "max_pool", x.shape, window, strides, padding, dilation,
        ceil_mode=ceil_mode, channels_first=channels_first,
    )  # fmt: skip
    return _maximum("max_pool", x, layout, bool(channels_first), return_indices)


@overload
def adaptive_max_pool(
    x: ArrayLike,
    size: Sequence[int],
    *,
    return_indices: Literal[False] = False,
    channels_first: bool = False,
) -> Array: ...
@overload
def adaptive_max_pool(
    x: ArrayLike,
    size: Sequence[int],
    *,
    return_indices: Literal[True],
    channels_first: bool = False,
) -> tuple[Array, Array]: ...
@overload
def adaptive_max_pool(
    x: ArrayLike, size: Sequence[int], *, return_indices: bool, channels_first: bool = False
) -> Array | tuple[Array, Array]: ...
@extend.public("x")
def adaptive_max_pool(
    x: ArrayLike, size: Sequence[int], *, return_indices: bool = False, channels_first: bool = False
) -> Array | tuple[Array, Array]:
    """The maximum of each window of `adaptive_avg_pool`.

    Ties, NaN, indices and gradients are those of `max_pool`.

    Args:
        x: Real array of shape `(*batch, *spatial, channels)`.
        size: The result's size along each of the 1 to 3 spatial axes. All ones pools globally.
        return_indices: Whether to return the winners' positions too.
        channels_first: Whether `x` and the results are `(*batch, channels, *spatial)`.

    Returns:
        Array of shape `(*batch, *size, channels)`, and with `return_indices` its int32 indices.

    Examples:
        >>> xops.adaptive_max_pool(jnp.arange(1, 6)[:, None], (3,))[:, 0]
        Array([2, 4, 5], dtype=int32)
    """
    x = jnp.asarray(x)
    window = geometry.adaptive_window("adaptive_max_pool", x, size, channels_first)
    return _maximum("adaptive_max_pool", x, window, bool(channels_first), return_indices)


def _maximum(
    op: str, x: Array, window: PoolWindow, channels_first: bool, return_indices: bool
) -> Array | tuple[Array, Array]:
    extend.check_real(op, "x", x)
    geometry.check_int32(op, "an image", prod(window.size))
    spatial = geometry.pool_axes(window, channels_first)
    if any(axis.size == 0 for axis in spatial):
        y = jnp.zeros(geometry.output_shape(x, spatial), x.dtype)
        return (y, y.astype(jnp.int32)) if return_indices else y
    numbers = x.astype(jnp.uint8) if x.dtype == jnp.bool_ else x
    y = _pool(numbers, window, channels_first)
    values = y.astype(jnp.bool_) if x.dtype == jnp.bool_ else y
    return (values, _argmax_pool(numbers, y, spatial=spatial)) if return_indices else values


def _lowest(dtype: DTypeLike) -> np.ndarray:
    if jnp.issubdtype(dtype, jnp.integer):
        return np.asarray(jnp.iinfo(dtype).min, dtype)
    infinity = np.asarray(-np.inf).astype(dtype)  # Some 8-bit floats have none.
    return infinity if infinity == -np.inf else np.asarray(jnp.finfo(dtype).min, dtype)


def _largest(
    reduction: reductions.Reduction, x: Array, *, window: PoolWindow, channels_first: bool
) -> Array:
    return reduction(x, geometry.pool_axes(window, channels_first), _lowest(x.dtype), lax.max)


def _largest_on_cpu(x: Array, *, window: PoolWindow, channels_first: bool) -> Array:
    """In float32, since a CPU would round after each comparison of narrower floats."""
    wide, spatial = widen(x), geometry.pool_axes(window, channels_first)
    lowest = _lowest(x.dtype).astype(wide.dtype)
    y = reductions.by_slices(wide, spatial, lowest, lax.max).astype(x.dtype)
    # Stored, or whatever spreads it over the cells, as its gradient does, would find it for each.
    return y if geometry.cells(spatial) <= thresholds.FEW_TERMS else extend.materialize(y)


def _largest_jvp(
    operands: Sequence[Array],
    tangents: Sequence[Array | None],
    *,
    window: PoolWindow,
    channels_first: bool,
) -> tuple[Array, Array | None]:
    (x,), (dx,) = operands, tangents
    y = _pool(x, window, channels_first)
    if dx is None:
        return y, None
    spatial = geometry.pool_axes(window, channels_first)
    return y, unpool.pick(dx, _argmax_pool(x, y, spatial=spatial), spatial=spatial)


def _pooling(name: str) -> extend.Op:
    pooling = extend.Op(name, partial(_largest, reductions.at_once))
    pooling.def_lowering("cpu")(_largest_on_cpu)
    pooling.def_shape(partial(geometry.zeros_after_pool, geometry.output_shape))
    pooling.def_jvp(_largest_jvp)
    return pooling


def _pool(x: Array, window: PoolWindow, channels_first: bool) -> Array:
    pool = _max_pool if isinstance(window, extend.Window) else _adaptive_max_pool
    return pool(x, window=window, channels_first=channels_first)


def _argmax(reduce_cells: Callable[..., Pair], x: Array, y: Array, *, spatial: Axes) -> Array:
    """The position in `x` of each maximum `y`."""
    if geometry.has_few_taps(spatial) and _offsets_fit(spatial):
        # Stored, or each cell of the gradient would search the windows that hold it again.
        return extend.materialize(_search_taps(tricks.rounded(x), tricks.rounded(y), spatial))
    positions = jnp.broadcast_to(unpool.positions(spatial, x.ndim), x.shape)
    nothing = _lowest(x.dtype), np.int32(-1)
    return reduce_cells((x, positions), spatial, nothing, _better)[1]


def _argmax_on_cpu(x: Array, y: Array, *, spatial: Axes) -> Array:
    """A large window takes the maximum of integers, which vectorizes as one of pairs does not.

    A cell that lies in one window is scored against that window's maximum. Otherwise it becomes 64
    bits: its rank above its position.
    """
    if is_narrow_float(x.dtype):  # XLA must not skip the rounding that decides which cells tie.
        x, y = widen(tricks.opaque(x)), widen(tricks.opaque(y))
    if x.itemsize > 4 or (geometry.has_few_taps(spatial) and not geometry.pays_to_pad(spatial)):
        return _argmax(reductions.reduce_cells, x, y, spatial=spatial)
    positions = unpool.positions(spatial, x.ndim)
    if geometry.slides(spatial) and all(axis.tiled for axis in spatial):
        peaks = geometry.read_lag(y, spatial, [0] * len(spatial), 0)
        scores = _score(positions.view(np.uint32), x, peaks)
        top = reductions.by_slices(scores, tuple(spatial), _LOSES, lax.max)
        return extend.materialize(_winner(top))
    keys = order.key(x)
    ranks = keys if keys.dtype == np.uint32 else keys.view(np.uint32) ^ np.uint32(2**31)
    claims = jnp.where(x == x, ~positions, positions)  # The first maximum wins, or the last NaN.
    with jax.enable_x64(True):
        cells = ranks.astype(np.uint64) << np.uint64(32) | claims.view(np.uint32).astype(np.uint64)
        best = reductions.by_slices(cells, spatial, np.uint64(0), lax.max).astype(np.int32)
    return extend.materialize(jnp.where(y == y, ~best, best))


def _better(a: Pair, b: Pair) -> Pair:
    """The winner of two cells with their positions, whichever order they come in."""
    (u, i), (v, j) = a, b
    earlier = i.astype(jnp.uint32) < j.astype(jnp.uint32)  # Padding, at -1, comes last.
    wins = (u > v) | (u == v) & earlier | (u != u) & ((v == v) | ~earlier)
    return lax.select(wins, u, v), lax.select(wins, i, j)


def _offsets_fit(spatial: Sequence[WindowAxis]) -> bool:
    """Whether int32 holds what `_search_taps` adds up, which padding can make exceed the image."""
    farthest = [max(axis.extent, axis.stride, axis.before) for axis in spatial]
    return unpool.row_major(spatial, farthest) < 2**31


def _score(offset: Array | np.uint32, cell: Array, y: Array) -> Array:
    """The top score among the cells of a window is that of its last NaN, or its first maximum."""
    matched = jnp.where(cell == y, _HALF - np.uint32(1) - offset, _LOSES)
    return jnp.where(cell != cell, _HALF + offset, matched)


def _winner(top: Array) -> Array:
    """The offset that has this `_score`, or -1 if the window is all padding."""
    offsets = jnp.where(top >= _HALF, top, ~top) & (_HALF - np.uint32(1))
    return jnp.where(top == _LOSES, -1, offsets.astype(jnp.int32))


def _search_taps(x: Array, y: Array, spatial: Sequence[WindowAxis]) -> Array:
    """Compare each cell of a small window with the maximum, in one elementwise pass."""
    scores = []
    for taps in window_of(spatial).taps:
        steps = [tap * axis.dilation for axis, tap in zip(spatial, taps, strict=True)]
        offset = unpool.row_major(spatial, steps)
        scores.append(map_tap(partial(_score, np.uint32(offset)), spatial, taps, _LOSES, x, y))
    offsets = _winner(reduce(lax.max, scores))
    starts = [
        geometry.along(a.dim, lax.iota(jnp.int32, a.output) * a.stride - a.before, x.ndim)
        for a in spatial
    ]
    return jnp.where(offsets < 0, -1, unpool.row_major(spatial, starts) + offsets)


_max_pool = _pooling("max_pool")
_adaptive_max_pool = _pooling("adaptive_max_pool")
_argmax_pool = extend.Op("argmax_pool", partial(_argmax, reductions.reduce_cells_at_once))
_argmax_pool.def_lowering("cpu")(_argmax_on_cpu)
_argmax_pool.def_shape(lambda x, y, *, spatial: jnp.zeros(y.shape, jnp.int32))
