"""`max_unpool`, and the ops that move values to and from the cells that a pool's indices name."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from math import isqrt, prod
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops import extend
from xops._compiler import thresholds
from xops._indexing.indices import saturate
from xops._windows import geometry
from xops._windows.geometry import Axes, Axis
from xops.extend import ArrayLike
from xops.extend._precision import SINGLE_STAGE_SUM, widen
from xops.extend._window_axis import WindowAxis, pad

Index = TypeVar("Index", int, Array)


def max_unpool(
    x: ArrayLike, indices: ArrayLike, size: Sequence[int], *, channels_first: bool = False
) -> Array:
    """Put pooled values back where `max_pool` found them, with zeros elsewhere.

    Overlapping windows can name a cell twice. The last value wins, and it alone gets the cell's
    gradient. An index outside the result, such as -1, is dropped.

    Args:
        x: Real array of shape `(*batch, *windows, channels)`.
        indices: Integers of the same shape: row-major positions among the cells of `size`.
        size: The result's size along each of the 1 to 3 spatial axes.
        channels_first: Whether all three arrays are `(*batch, channels, *spatial)`.

    Returns:
        Array of shape `(*batch, *size, channels)` with the dtype of `x`.

    Examples:
        >>> y, indices = xops.max_pool([[1], [4], [3], [2]], (2,), return_indices=True)
        >>> xops.max_unpool(y, indices, (4,))[:, 0]
        Array([0, 4, 3, 0], dtype=int32)
    """
    return _max_unpool(x, saturate(indices), size, channels_first)


@extend.public("x", "indices")
def _max_unpool(
    x: ArrayLike, indices: ArrayLike, size: Sequence[int], channels_first: bool
) -> Array:
    x, indices = jnp.asarray(x), jnp.asarray(indices)
    extend.check_real("max_unpool", "x", x)
    dims = geometry.checked_dims("max_unpool", x, size, channels_first)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(
            f"max_unpool: `indices` must be integers, got dtype {indices.dtype}. Pass those of "
            "max_pool(..., return_indices=True)."
        )
    if indices.shape != x.shape:
        raise ValueError(
            f"max_unpool: `indices` must have the shape of `x`, got {indices.shape} and {x.shape}."
        )
    if jnp.issubdtype(x.dtype, jnp.floating) and float(jnp.finfo(x.dtype).min) > 0:
        raise TypeError(
            f"max_unpool: the dtype of `x` must have a zero, got {x.dtype}. Convert it to bfloat16."
        )
    geometry.check_int32("max_unpool", "an image", prod(x.shape[dim] for dim in dims))
    geometry.check_int32("max_unpool", "an image of the result", prod(size))
    sizes = dict(zip(dims, size, strict=True))
    shape = geometry.resized(x.shape, sizes)
    if any(x.shape[dim] == 0 for dim in dims):
        return jnp.zeros(shape, x.dtype)
    if indices.dtype.itemsize > 4:
        indices = jnp.where((indices >= 0) & (indices < prod(size)), indices, prod(size))
    indices = indices.astype(jnp.int32)
    fits_int32 = all(isinstance(n, int) and 0 < n < 2**31 for n in (x.size, prod(shape)))
    if fits_int32 and not extend.may_be_split(x, indices):
        # XLA would store the image and the channel beside every index.
        whole = geometry.AdaptiveAxis(-1, x.size, prod(shape))
        return _place(x.ravel(), _flat(indices, shape, dims), spatial=(whole,)).reshape(shape)
    spatial = tuple(geometry.AdaptiveAxis(dim, x.shape[dim], n) for dim, n in sizes.items())
    return _place(x, indices, spatial=spatial)


def _flat(indices: Array, shape: tuple[int, ...], dims: range) -> Array:
    """Positions within an image as positions in a whole array of this shape, or else -1."""
    cells, channels = prod(shape[dim] for dim in dims), prod(shape[len(shape) + dims[-1] + 1 :])
    indices = indices.reshape(prod(shape[: dims[0]]), -1, channels)
    image, _, channel = jnp.indices(indices.shape, jnp.int32, sparse=True)
    places = (image * cells + indices) * channels + channel
    return jnp.where((indices >= 0) & (indices < cells), places, -1).ravel()


@extend.op("max_unpool")
def _place(x: Array, indices: Array, *, spatial: tuple[geometry.AdaptiveAxis, ...]) -> Array:
    """Unpooling reads `x` as pooling reads its input, through the inverse of the indices."""
    return pick(x, _invert(indices, spatial=spatial), spatial=spatial)


@_place.def_lowering("cpu")
def _place_on_cpu(x: Array, indices: Array, *, spatial: tuple[geometry.AdaptiveAxis, ...]) -> Array:
    """A CPU applies a scatter in order, so the last value wins."""

    def plane(x: Array, indices: Array) -> Array:
        zeros = jnp.zeros(prod(axis.output for axis in spatial), x.dtype)
        return zeros.at[indices].set(x, mode="drop", wrap_negative_indices=False)

    return _by_plane(plane, spatial, geometry.output_shape(x, spatial), x, indices)


@_place.def_transpose(0)
def _place_transpose(
    y: Array, _: object, indices: Array, *, spatial: tuple[geometry.AdaptiveAxis, ...]
) -> Array:
    """Each value that was the last to name its cell reads that cell, so nothing large scatters."""
    back = tuple(axis.transposed() for axis in spatial)
    last = pick(_invert(indices, spatial=spatial), indices, spatial=back)
    cells = pick(y, indices, spatial=back)
    return jnp.where(last == positions(spatial, y.ndim), cells, jnp.zeros((), y.dtype))


def row_major(spatial: Sequence[Axis], coordinates: Sequence[Index]) -> Index:
    """The index of the cell of the input at these coordinates."""
    index = coordinates[0]
    for axis, coordinate in zip(spatial[1:], coordinates[1:], strict=True):
        index = index * axis.size + coordinate
    return index


def positions(spatial: Sequence[Axis], ndim: int) -> Array:
    """The index of each cell of the input, ready to broadcast against it."""
    ranges = [geometry.along(axis.dim, lax.iota(jnp.int32, axis.size), ndim) for axis in spatial]
    return row_major(spatial, ranges)


def _by_plane(
    f: Callable[..., Array], spatial: Axes, shape: tuple[int, ...], *arrays: Array
) -> Array:
    """Apply `f` to the flattened cells of each image and channel, for a result of `shape`."""
    batch, channels = shape[: spatial[0].dim], shape[len(shape) + spatial[-1].dim + 1 :]
    for _ in channels:
        f = jax.vmap(f, -1, -1)
    for _ in batch:
        f = jax.vmap(f)
    flat = [x.reshape(*batch, prod(x.shape[a.dim] for a in spatial), *channels) for x in arrays]
    return f(*flat).reshape(shape)


@extend.op("invert_indices")
def _invert(indices: Array, *, spatial: Axes) -> Array:
    """For each cell of the output, the last position in `indices` that names it, or -1."""

    def plane(indices: Array) -> Array:
        last = jnp.full(prod(axis.output for axis in spatial), -1, jnp.int32)
        order = lax.iota(jnp.int32, indices.size)
        return last.at[indices].max(order, mode="drop", wrap_negative_indices=False)

    return _by_plane(plane, spatial, geometry.output_shape(indices, spatial), indices)


@extend.op("pick")
def pick(x: Array, indices: Array, *, spatial: Axes) -> Array:
    """The cells of `x` at `indices`, or zero at -1. A sliding window names only its own cells."""

    def plane(x: Array, indices: Array) -> Array:
        return x.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    return _by_plane(plane, spatial, indices.shape, x, indices)


def _add_at_cells(y: Array, indices: Array, *, spatial: Axes) -> Array:
    """Add each value of `y` to the cell that its index names."""
    wide = widen(y)
    if geometry.has_few_lags(spatial):
        # Each cell asks the few windows that hold it, so nothing scatters.
        here, read = positions(spatial, y.ndim), geometry.read_lag
        terms = [
            jnp.where(read(indices, spatial, lag, -1) == here, read(wide, spatial, lag, 0), 0)
            for lag in geometry.lags(spatial)
        ]
        return reduce(lax.add, terms).astype(y.dtype)

    may_drift = prod(map(_most_holders, spatial)) > SINGLE_STAGE_SUM

    def plane(y: Array, indices: Array) -> Array:
        if may_drift:
            y, indices = _add_duplicates_in_blocks(y, indices)
        zeros = jnp.zeros(prod(axis.size for axis in spatial), y.dtype)
        return zeros.at[indices].add(y, mode="drop", wrap_negative_indices=False)

    x = _by_plane(plane, spatial, geometry.input_shape(y, spatial), wide, indices)
    return x.astype(y.dtype)


def _add_at_cells_on_cpu(y: Array, indices: Array, *, spatial: Axes) -> Array:
    """Where cells lie in many windows, add empty ones at the edges, so that no read is masked."""
    is_known = all(isinstance(axis.size * axis.output, int) for axis in spatial)
    if not is_known or not geometry.has_few_lags(spatial):
        return _add_at_cells(y, indices, spatial=spatial)
    widths, padded = {}, []
    for axis in spatial:
        first = max(axis.lags)
        end = max((axis.before + axis.size - 1) // axis.stride + 1, axis.output)
        widths[axis.dim] = first, end - axis.output, 0
        padded.append(replace(axis, before=axis.before + first * axis.stride, output=first + end))
    reads = prod(len(axis.lags) * axis.output for axis in spatial)
    if reads <= thresholds.FEW_TERMS * prod(axis.output for axis in padded):
        return _add_at_cells(y, indices, spatial=tuple(spatial))
    y, indices = extend.materialize(pad(y, 0, widths)), extend.materialize(pad(indices, -1, widths))
    return _add_at_cells(y, indices, spatial=tuple(padded))


def _most_holders(axis: Axis) -> int:
    """The most windows along an axis that hold the same cell."""
    if isinstance(axis, WindowAxis):
        return min(len(axis.lags), axis.output)
    return axis.transposed().width


def _add_duplicates_in_blocks(y: Array, indices: Array) -> tuple[Array, Array]:
    """Sort by index, and move the sum of each block of duplicates to its first, leaving zeros."""
    indices, y = lax.sort((indices, y), num_keys=1)
    places = lax.iota(jnp.int32, indices.size)
    starts_block = (places % isqrt(indices.size) == 0) | (indices != jnp.roll(indices, 1))
    firsts = lax.cummax(jnp.where(starts_block, places, 0))
    return jnp.zeros_like(y).at[firsts].add(y, indices_are_sorted=True), indices


_route = extend.Op("pick_transpose", _add_at_cells)
_route.def_lowering("cpu")(_add_at_cells_on_cpu)
_route.def_shape(lambda y, _, *, spatial: jnp.zeros(geometry.input_shape(y, spatial), y.dtype))
pick.def_transpose(0)(lambda y, _, indices, *, spatial: _route(y, indices, spatial=spatial))
_route.def_transpose(0)(lambda x, _, indices, *, spatial: pick(x, indices, spatial=spatial))
