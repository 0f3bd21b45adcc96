"""Adaptive windows, and the shapes and shifts that the window ops share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Protocol, TypeAlias, TypeGuard

import jax.numpy as jnp
import numpy as np
from jax import Array, export
from jax.typing import ArrayLike

from xops._compiler import thresholds, tricks
from xops.extend import Window, mesh_of
from xops.extend._window import axes_of, spatial_dims, window_of
from xops.extend._window_axis import WindowAxis, cut, pad, pad_to_reach, read_tap


class Mapped(Protocol):
    """An axis that an op takes from `size` cells to `output`.

    `dim` counts from the last axis of the array, so it holds for any number of batch axes.
    """

    @property
    def dim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def output(self) -> int: ...


@dataclass(frozen=True)
class AdaptiveAxis:
    """Window `o` runs from `floor(o * size / output)` up to `ceil((o + 1) * size / output)`."""

    dim: int
    size: int
    output: int

    @property
    def starts(self) -> np.ndarray:
        return np.arange(self.output) * self.size // self.output

    @property
    def width(self) -> int:
        return int(self.counts().max())

    def counts(self, include_pad: bool = False) -> np.ndarray:
        """The number of cells in each window."""
        return -(np.arange(1, self.output + 1) * -self.size // self.output) - self.starts

    def transposed(self) -> "AdaptiveAxis":
        """For each cell of the input, the windows that hold it."""
        return AdaptiveAxis(self.dim, self.output, self.size)


@dataclass(frozen=True)
class AdaptiveWindow:
    """The windows of a pool from `size` to `output`, where that does not divide it."""

    size: tuple[int, ...]
    output: tuple[int, ...]


Axis: TypeAlias = WindowAxis | AdaptiveAxis
Axes: TypeAlias = tuple[Axis, ...]
PoolWindow: TypeAlias = Window | AdaptiveWindow
ShapeRule: TypeAlias = Callable[[Array, Sequence[Mapped]], tuple[int, ...]]


def pool_axes(window: PoolWindow, channels_first: bool) -> Axes:
    """The windows of a pool, one axis at a time."""
    if isinstance(window, Window):
        return axes_of(window, channels_first)
    dims = spatial_dims(len(window.size), channels_first)
    return tuple(map(_adaptive_axis, dims, window.size, window.output))


def adaptive_window(op: str, x: Array, size: Sequence[int], channels_first: bool) -> PoolWindow:
    """Check the arguments of an adaptive pool. Where `size` divides the input, windows slide."""
    dims = checked_dims(op, x, size, channels_first)
    check_filled(op, x, dims)
    axes = [_adaptive_axis(dim, x.shape[dim], n) for dim, n in zip(dims, size, strict=True)]
    sliding = [axis for axis in axes if isinstance(axis, WindowAxis)]
    if len(sliding) == len(axes):
        return window_of(sliding)
    check_gatherable(op, [axis for axis in axes if isinstance(axis, AdaptiveAxis)])
    return AdaptiveWindow(tuple(x.shape[dim] for dim in dims), tuple(size))


def _adaptive_axis(dim: int, size: int, output: int) -> Axis:
    if size % output:
        return AdaptiveAxis(dim, size, output)
    return WindowAxis(dim, size, output, width=size // output, stride=size // output)


def checked_dims(op: str, x: Array, size: Sequence[int], channels_first: bool) -> range:
    """The spatial axes of `x`, given a `size` that a user passed."""
    sized = isinstance(size, tuple) and 1 <= len(size) <= 3
    if not sized or not all(export.is_symbolic_dim(n) or (type(n) is int and n > 0) for n in size):
        raise ValueError(
            f"{op}: `size` must be a tuple of 1 to 3 positive integers, one for each spatial "
            f"axis, got {size!r}. Write (7, 7) for a 7x7 result."
        )
    check_rank(op, x, len(size))
    return spatial_dims(len(size), channels_first)


def check_rank(op: str, x: Array, rank: int) -> None:
    if x.ndim <= rank:
        raise ValueError(
            f"{op}: `x` must have {rank} spatial axes and a channel axis, got "
            f"x.shape={x.shape}. Add a channel axis of size 1."
        )


def check_filled(op: str, x: Array, dims: range) -> None:
    if any(x.shape[dim] == 0 for dim in dims):
        raise ValueError(f"{op}: the spatial axes of `x` must not be empty, got x.shape={x.shape}.")


def check_gatherable(op: str, spatial: Iterable[Mapped]) -> None:
    """Raise unless int32 indices reach along each of these axes, in both directions."""
    for axis in spatial:
        check_int32(op, "an axis", axis.size)
        check_int32(op, "an axis of the result", axis.output)


def check_padded(op: str, window: Window) -> None:
    """Raise unless int32 indices reach along each axis and its padding."""
    for axis in axes_of(window):
        check_int32(op, "a padded axis", axis.before + axis.size + axis.after)


def check_int32(op: str, subject: str, count: int) -> None:
    """Raise if `subject` has more cells than int32 indices reach. An unknown count passes."""
    if isinstance(count, int) and count >= 2**31:
        raise ValueError(
            f"{op}: {subject} must have fewer than 2**31 cells for int32 indices to reach them, "
            f"got {count}. Split the array along a spatial axis."
        )


def cells(spatial: Sequence[Axis]) -> int:
    """The number of cells in the largest window."""
    return prod(axis.width for axis in spatial)


def slides(spatial: Sequence[Axis]) -> TypeGuard[Sequence[WindowAxis]]:
    """Whether no axis is adaptive."""
    return all(isinstance(axis, WindowAxis) for axis in spatial)


def has_few_taps(spatial: Sequence[Axis]) -> TypeGuard[Sequence[WindowAxis]]:
    """Whether a window has few enough cells to unroll."""
    return slides(spatial) and cells(spatial) <= thresholds.POOL_UNROLL


def pays_to_pad(spatial: Sequence[WindowAxis]) -> bool:
    """Whether a CPU reads each cell so often that a padded copy beats testing for edges."""
    sizes = [n for axis in spatial for n in (axis.size, axis.output)]
    if any(map(export.is_symbolic_dim, sizes)) or all(max(axis.reach) <= 0 for axis in spatial):
        return False
    reads = prod(axis.width * axis.output for axis in spatial)
    return reads > thresholds.FEW_TERMS * prod(axis.extent for axis in spatial)


def has_few_lags(spatial: Sequence[Axis]) -> TypeGuard[Sequence[WindowAxis]]:
    """Whether a cell lies in few enough windows to unroll."""
    return slides(spatial) and prod(len(axis.lags) for axis in spatial) <= thresholds.POOL_UNROLL


def lags(spatial: Sequence[WindowAxis]) -> list[tuple[int, ...]]:
    """Every combination of the lags of the axes."""
    return list(product(*(axis.lags for axis in spatial)))


def channel_dim(spatial: Sequence[Mapped]) -> int:
    """The negative axis of the channels, which come just after or just before the spatial axes."""
    return -1 if spatial[-1].dim == -2 else spatial[0].dim - 1


def resized(shape: Sequence[int], sizes: dict[int, int]) -> tuple[int, ...]:
    """`shape` with new sizes at some negative axes."""
    return tuple(sizes.get(dim, n) for dim, n in enumerate(shape, -len(shape)))


def input_shape(y: Array, spatial: Sequence[Mapped]) -> tuple[int, ...]:
    return resized(y.shape, {axis.dim: axis.size for axis in spatial})


def output_shape(x: Array, spatial: Sequence[Mapped]) -> tuple[int, ...]:
    return resized(x.shape, {axis.dim: axis.output for axis in spatial})


def zeros_after_pool(
    shape: ShapeRule, x: Array, *, window: PoolWindow, channels_first: bool, **_: object
) -> Array:
    """The shape rule of a pool's primitive, given `output_shape`, or of its transpose's."""
    return jnp.zeros(shape(x, pool_axes(window, channels_first)), x.dtype)


def from_stored(lowering: Callable[..., Array], x: Array, *others: Array) -> Array:
    """`lowering(x, *others)` on a CPU, which would compute an activation `x` anew for each tap."""
    is_large = isinstance(x.size, int) and x.size * x.itemsize > thresholds.CHEAP_COPY
    if is_large and jnp.issubdtype(x.dtype, jnp.floating) and mesh_of(x, *others).empty:
        return tricks.in_a_branch(lowering, x, *others)
    return lowering(x, *others)


def along(dim: int, values: np.ndarray | Array, ndim: int) -> Array:
    """`values`, ready to broadcast against an array of rank `ndim`, with its last axis at `dim`."""
    shape = (*values.shape, *[1] * (-1 - dim))
    return jnp.asarray(values).reshape((1,) * (ndim - len(shape)) + shape)


def take(x: Array, indices: np.ndarray | Array, dim: int) -> Array:
    """The cells of `x` at `indices`, which are in bounds, along a negative axis."""
    index = (..., indices.astype(np.int32), *[slice(None)] * (-1 - dim))
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def unstride(y: Array, spatial: Sequence[WindowAxis]) -> Array:
    """An output with zeros for the windows that the strides skipped."""
    return pad(y, 0, {axis.dim: (0, 0, axis.stride - 1) for axis in spatial})


def read_lag(y: Array, spatial: Sequence[WindowAxis], lags: Sequence[int], fill: int) -> Array:
    """For each cell `i` of the input, the output `(i + before) // stride - lag`, or `fill`."""
    blocks = [
        WindowAxis(
            axis.dim, axis.output, (axis.before + axis.size - 1) // axis.stride + 1, before=lag
        )
        for axis, lag in zip(spatial, lags, strict=True)
    ]
    y = read_tap(y, blocks, [0] * len(spatial), fill)
    for axis in spatial:
        y = repeat(y, axis.stride, axis.dim)
        y = cut(y, {axis.dim: (axis.before, axis.before + axis.size, 1)})
    return y


def repeat(x: Array, times: int, dim: int) -> Array:
    """`jnp.repeat` along a negative axis, which may be split across devices."""
    if times == 1:
        return x
    column = jnp.expand_dims(x, dim)
    copies = jnp.broadcast_to(column, resized(column.shape, {dim: times}))
    return copies.reshape(resized(x.shape, {dim: x.shape[dim] * times}))


def split(axis: Axis, x: Array, fill: ArrayLike) -> Array:
    """`x` with an axis of windows before `axis.dim`, which then runs over the cells of each."""
    if isinstance(axis, WindowAxis):
        dim = x.ndim + axis.dim
        shape = (*x.shape[:dim], axis.output, axis.width, *x.shape[dim + 1 :])
        return pad_to_reach(x, [axis], fill).reshape(shape)
    offsets = np.arange(axis.width)
    x = take(x, np.minimum(axis.starts[:, None] + offsets, axis.size - 1), axis.dim)
    return jnp.where(along(axis.dim, offsets < axis.counts()[:, None], x.ndim), x, fill)
