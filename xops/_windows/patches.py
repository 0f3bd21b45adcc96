"""`unfold` and `fold`: cutting an image into its windows, and adding windows back into an image.

Each is the other's transpose. An image has shape `(*batch, *size, channels)`, and its patches
`(*batch, *output, *window, channels)`. Along one axis, a *strip* has that axis of the image
replaced by two: the windows, and then their cells.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from xops import extend
from xops._compiler import thresholds, tricks
from xops._windows import geometry
from xops.extend import ArrayLike, Window
from xops.extend._host import magnitude, never_wraps
from xops.extend._precision import widen
from xops.extend._window import axes_of
from xops.extend._window_axis import WindowAxis, pad, pad_to_reach, read_tap
from xops.typing import Padding, PerAxis


@extend.public("x")
def unfold(
    x: ArrayLike,
    window: Sequence[int],
    strides: PerAxis = 1,
    padding: Padding = "valid",
    *,
    dilation: PerAxis = 1,
    channels_first: bool = False,
) -> Array:
    """Each window of `x`: `out[*o, *k] = x[o * strides + k * dilation - padding]`.

    Padding is zero. The gradient is `fold` of the cotangent.

    Args:
        x: Array of shape `(*batch, *spatial, channels)`.
        window: A size for each of the 1 to 3 spatial axes.
        strides: The step between windows, for all axes or for each.
        padding: `"valid"`, `"same"`, an int, or an int or `(before, after)` pair for each axis.
        dilation: The step between the cells of a window, for all axes or for each.
        channels_first: Whether `x` is `(*batch, channels, *spatial)`, and the result
            `(*batch, channels, *windows, *window)`.

    Returns:
        Array of shape `(*batch, *windows, *window, channels)` with the dtype of `x`.

    Examples:
        >>> xops.unfold(jnp.arange(1, 5)[:, None], (3,), 2, 1)[..., 0]
        Array([[0, 1, 2],
               [2, 3, 4]], dtype=int32)
    """
    x = jnp.asarray(x)
    layout = Window.over(
        "unfold", x.shape, window, strides, padding, dilation, channels_first=channels_first
    )
    geometry.check_padded("unfold", layout)
    if channels_first:  # Channels then count as a batch axis.
        return unfold_op(x[..., None], window=layout)[..., 0]
    return unfold_op(x, window=layout)


@never_wraps("patches", bound=lambda patches: patches.size * magnitude(patches))
@extend.public("patches")
def fold(
    patches: ArrayLike,
    size: Sequence[int],
    strides: PerAxis = 1,
    padding: Padding = "valid",
    *,
    dilation: PerAxis = 1,
    channels_first: bool = False,
) -> Array:
    """Add each patch into its window of an image of zeros. This is the transpose of `unfold`.

    It undoes `unfold` only where each cell lies in one window. For the mean of overlapping
    patches, divide by the `fold` of ones. Half precision accumulates in float32, integers wrap
    if a sum does not fit their dtype, and bools are combined by "or".

    Args:
        patches: Array of shape `(*batch, *windows, *window, channels)`.
        size: The image's size along each of the 1 to 3 spatial axes.
        strides: The step between windows, for all axes or for each.
        padding: As for `unfold`. What falls on the padding is dropped.
        dilation: The step between the cells of a window, for all axes or for each.
        channels_first: Whether `patches` is `(*batch, channels, *windows, *window)`, and the
            result `(*batch, channels, *size)`.

    Returns:
        Array of shape `(*batch, *size, channels)` with the dtype of `patches`.

    Examples:
        >>> xops.fold(jnp.array([[1, 2, 3], [10, 20, 30]])[..., None], (4,))[:, 0]
        Array([ 1, 12, 23, 30], dtype=int32)
    """
    op, patches = "fold", jnp.asarray(patches)
    is_sized = isinstance(size, tuple) and all(type(n) is int and n >= 0 for n in size)
    if not is_sized or not 1 <= len(size) <= 3:
        raise ValueError(
            f"{op}: `size` must be a tuple of 1 to 3 sizes, one for each spatial axis, got "
            f"{size!r}. Write (28, 28) for a 28x28 image."
        )
    rank = len(size)
    if patches.ndim <= 2 * rank:
        raise ValueError(
            f"{op}: `patches` must have {rank} axes of windows, {rank} of their cells and a "
            f"channel axis, got patches.shape={patches.shape}. Reshape them as `unfold` gives them."
        )
    inner = (patches.shape if channels_first else patches.shape[:-1])[-2 * rank :]
    layout = Window.over(op, (*size, 1), inner[rank:], strides, padding, dilation)
    geometry.check_padded(op, layout)
    if inner[:rank] != layout.output:
        raise ValueError(
            f"{op}: `patches` must hold {layout.output} windows, as `unfold` gives for size={size} "
            f"and a window of {layout.shape}, got {inner[:rank]} in patches.shape={patches.shape}. "
            "Check `strides`, `padding` and `channels_first`."
        )
    if channels_first:
        return fold_op(patches[..., None], window=layout)[..., 0]
    return fold_op(patches, window=layout)


def _zero_patches(x: Array, *, window: Window) -> Array:
    batch = x.shape[: -len(window.size) - 1]
    return jnp.zeros((*batch, *window.output, *window.shape, x.shape[-1]), x.dtype)


def _zero_image(patches: Array, *, window: Window) -> Array:
    batch = patches.shape[: -2 * len(window.size) - 1]
    return jnp.zeros((*batch, *window.size, patches.shape[-1]), patches.dtype)


def _unfold_by_slices(x: Array, *, window: Window) -> Array:
    if 0 in x.shape:
        return _zero_patches(x, window=window)
    axes = axes_of(window)
    if geometry.has_few_taps(axes) and not all(axis.tiled for axis in axes):
        cells = jnp.stack([read_tap(x, axes, tap, 0) for tap in window.taps], -2)
        return cells.reshape(*cells.shape[:-2], *window.shape, x.shape[-1])
    for done, axis in enumerate(reversed(axes)):  # The cells of those done lie after this axis.
        axis = replace(axis, dim=axis.dim - done)
        x = jnp.moveaxis(_cut_strip(x, axis), axis.dim, -2 - done)
    return x


unfold_op = extend.Op("unfold", _unfold_by_slices)


@unfold_op.def_lowering("cpu")
def _unfold_on_cpu(x: Array, *, window: Window) -> Array:
    """One gather of rows, which writes the patches in order."""
    if 0 in x.shape or prod(window.size) >= 2**31:
        return _unfold_by_slices(x, window=window)
    rank, shape = len(window.size), window.output + window.shape
    cells, inside = jnp.zeros(shape, jnp.int32), jnp.ones(shape, bool)
    for i, axis in enumerate(axes_of(window)):
        start, tap = (lax.broadcasted_iota(jnp.int32, shape, dim) for dim in (i, rank + i))
        cell = start * axis.stride + tap * axis.dilation - axis.before
        cells, inside = cells * axis.size + cell, inside & (cell >= 0) & (cell < axis.size)
    cells = extend.materialize(jnp.where(inside, cells, -1))
    rows = lax.collapse(x, x.ndim - 1 - rank, x.ndim - 1)
    rows = tricks.stored_for_gather(rows, prod((*rows.shape[:-2], *shape, rows.shape[-1])))
    patches = jnp.take(rows, cells, -2, mode="clip")
    return jnp.where(geometry.along(-2, cells >= 0, patches.ndim), patches, np.zeros((), x.dtype))


def _exchanged(axis: WindowAxis) -> WindowAxis:
    """The windows that hold the same cell of each of these. Their strip is the transposed one."""
    return replace(
        axis, output=axis.width, width=axis.output, stride=axis.dilation, dilation=axis.stride
    )


def _cut_strip(x: Array, axis: WindowAxis) -> Array:
    if axis.tiled:
        return geometry.split(axis, x, 0)
    if axis.output < axis.width:
        return _cut_strip(x, _exchanged(axis)).swapaxes(axis.dim - 1, axis.dim)
    if axis.width <= thresholds.POOL_UNROLL:
        return jnp.stack([read_tap(x, [axis], tap, 0) for tap in range(axis.width)], axis.dim)
    starts, taps = (lax.broadcasted_iota(jnp.int32, (axis.output, axis.width), i) for i in (0, 1))
    cells = starts * axis.stride + taps * axis.dilation
    return jnp.take(pad_to_reach(x, [axis], 0), cells, axis.dim, mode="clip")


@extend.op("fold")
def fold_op(patches: Array, *, window: Window) -> Array:
    """The sum of the patches, each in its place."""
    if 0 in patches.shape:
        return _zero_image(patches, window=window)
    x, axes = widen(patches), axes_of(window)
    if geometry.has_few_taps(axes) and not all(axis.tiled for axis in axes):
        shares = [_place(x[..., *tap, :], axes, tap) for tap in window.taps]
        return reduce(jnp.add, shares).astype(patches.dtype)
    for i, axis in enumerate(axes):
        left = len(axes) - 1 - i  # The cells of the axes that are left lie after this one.
        axis = replace(axis, dim=axis.dim - left)
        x = _add_strip(jnp.moveaxis(x, -2 - left, axis.dim), axis)
    return x.astype(patches.dtype)


def _place(cells: Array, axes: Sequence[WindowAxis], tap: Sequence[int]) -> Array:
    """The transpose of `read_tap`: the same cell of every window, in an image of zeros."""
    widths = {}
    for axis, index in zip(axes, tap, strict=True):
        first = index * axis.dilation - axis.before
        last = first + (axis.output - 1) * axis.stride
        widths[axis.dim] = first, axis.size - 1 - last, axis.stride - 1
    return pad(cells, 0, widths)


def _add_strip(strip: Array, axis: WindowAxis) -> Array:
    dim = strip.ndim + axis.dim
    if axis.tiled:
        before, after = axis.reach
        return pad(lax.collapse(strip, dim - 1, dim + 1), 0, {axis.dim: (-before, -after, 0)})
    if axis.output < axis.width:
        return _add_strip(strip.swapaxes(dim - 1, dim), _exchanged(axis))
    if axis.width <= thresholds.POOL_UNROLL:
        cells = enumerate(jnp.unstack(strip, axis=dim))
        return reduce(jnp.add, [_place(cell, [axis], [tap]) for tap, cell in cells])
    # Each cell gathers from the windows that hold it, since a scatter would add in any order.
    cell = jnp.arange(axis.size, dtype=jnp.int32)[:, None] + axis.before
    window = cell // axis.stride - np.array([axis.lags], np.int32)
    tap, between = jnp.divmod(cell - window * axis.stride, axis.dilation)
    held = (window >= 0) & (window < axis.output) & (tap < axis.width) & (between == 0)
    shares = strip.at[(slice(None),) * (dim - 1) + (window, tap)].get(mode="clip")
    shares = jnp.where(
        geometry.along(axis.dim, held, strip.ndim), shares, np.zeros((), strip.dtype)
    )
    return shares.sum(dim, dtype=strip.dtype)


unfold_op.def_shape(_zero_patches)
unfold_op.def_transpose(0)(lambda patches, _, *, window: fold_op(patches, window=window))
fold_op.def_shape(_zero_image)
fold_op.def_transpose(0)(lambda x, _, *, window: unfold_op(x, window=window))


@unfold_op.def_sharding
def _unfold_sharding(x: Any, *, window: Window) -> PartitionSpec:
    return _with_whole_axes(x, len(window.size), 2 * len(window.size))


@fold_op.def_sharding
def _fold_sharding(patches: Any, *, window: Window) -> PartitionSpec:
    return _with_whole_axes(patches, 2 * len(window.size), len(window.size))


def _with_whole_axes(x: Any, old: int, new: int) -> PartitionSpec:
    """The batch and the channels split as in `x`, with `new` whole axes for the `old` between."""
    *batch, channels = (*x.sharding.spec, *[None] * x.ndim)[: x.ndim]
    return PartitionSpec(*batch[:-old], *[None] * new, channels)
