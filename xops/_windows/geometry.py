"""Where the windows lie along one axis, and how to line their cells up with the output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from xops import extend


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
class Sliding:
    """Window `o` holds the cells `o * stride + tap * dilation - before` for `tap < width`."""

    dim: int
    size: int
    output: int
    width: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.width - 1) * self.dilation + 1

    @property
    def reach(self) -> tuple[int, int]:
        """How far the windows extend before and after the input. Negative if they stop short."""
        return self.before, (self.output - 1) * self.stride + self.span - self.before - self.size

    @property
    def tiled(self) -> bool:
        """Whether the windows lie side by side, so that a reshape separates them."""
        return self.span == self.width and (self.output == 1 or self.stride == self.width)

    @property
    def lags(self) -> list[int]:
        """Cell `i` can lie only in the windows `(i + before) // stride - lag`."""
        return np.unique(np.arange(self.width) * self.dilation // self.stride).tolist()

    def counts(self, include_pad: bool = False) -> np.ndarray:
        """The number of cells in each window. Those that overhang the padding never count."""
        low, high = (-self.before, self.size + self.after) if include_pad else (0, self.size)
        starts = np.arange(self.output) * self.stride - self.before
        first, stop = (
            np.clip(-((starts - e) // self.dilation), 0, self.width) for e in (low, high)
        )
        return stop - first

    def transposed(self) -> "Sliding":
        """The windows that take an `unstride`d output back to the input."""
        size, before = (self.output - 1) * self.stride + 1, self.span - 1 - self.before
        return Sliding(self.dim, size, self.size, self.width, 1, self.dilation, before)


@dataclass(frozen=True)
class Adaptive:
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

    def transposed(self) -> "Adaptive":
        """For each cell of the input, the windows that hold it."""
        return Adaptive(self.dim, self.output, self.size)


Axis = Sliding | Adaptive
Axes = tuple[Axis, ...]


def spatial_dims(rank: int, channels_first: bool) -> range:
    return range(-rank, 0) if channels_first else range(-rank - 1, -1)


def sliding(window: extend.Window, channels_first: bool) -> tuple[Sliding, ...]:
    """The axes of a checked window."""
    dims = spatial_dims(len(window.size), channels_first)
    columns = (dims, window.size, window.output, window.shape, window.strides, window.dilation)
    return tuple(
        Sliding(*row) for row in zip(*columns, *zip(*window.padding, strict=True), strict=True)
    )


def adaptive(op: str, x: Array, size: Any, channels_first: bool) -> Axes:
    """The axes of an adaptive pool. Where `size` divides the input, the windows simply slide."""
    dims = checked_dims(op, x, size, channels_first)
    check_filled(op, x, dims)
    return tuple(
        Adaptive(dim, n, m) if n % m else Sliding(dim, n, m, n // m, n // m)
        for dim, n, m in zip(dims, x.shape[dims[0] :], size, strict=False)
    )


def checked_dims(op: str, x: Array, size: Any, channels_first: bool) -> range:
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


def cells(spatial: Sequence[Axis]) -> int:
    """The number of cells in the largest window."""
    return prod(axis.width for axis in spatial)


def resized(shape: Sequence[int], sizes: dict[int, int]) -> tuple[int, ...]:
    """`shape` with new sizes at some negative axes."""
    return tuple(sizes.get(dim, n) for dim, n in enumerate(shape, -len(shape)))


def input_shape(y: Array, spatial: Sequence[Mapped]) -> tuple[int, ...]:
    return resized(y.shape, {axis.dim: axis.size for axis in spatial})


def output_shape(x: Array, spatial: Sequence[Mapped]) -> tuple[int, ...]:
    return resized(x.shape, {axis.dim: axis.output for axis in spatial})


def along(dim: int, values: Any, ndim: int) -> Array:
    """`values`, ready to broadcast against an array of rank `ndim`, with its last axis at `dim`."""
    shape = (*values.shape, *[1] * (-1 - dim))
    return jnp.asarray(values).reshape((1,) * (ndim - len(shape)) + shape)


def take(x: Array, indices: np.ndarray, dim: int) -> Array:
    """The cells of `x` at `indices`, which are in bounds, along a negative axis."""
    index = (..., indices.astype(np.int32), *[slice(None)] * (-1 - dim))
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def pad(x: Array, fill: Any, widths: dict[int, tuple[int, int, int]]) -> Array:
    """`lax.pad` at some negative axes."""
    config = [widths.get(dim, (0, 0, 0)) for dim in range(-x.ndim, 0)]
    return lax.pad(x, np.asarray(fill, x.dtype), config) if any(map(any, config)) else x


def pad_to_reach(x: Array, spatial: Sequence[Sliding], fill: Any) -> Array:
    """`x`, padded or cropped to the cells from the first window's start to the last one's end."""
    return pad(x, fill, {axis.dim: (*axis.reach, 0) for axis in spatial})


def unstride(y: Array, spatial: Sequence[Sliding]) -> Array:
    """An output with zeros for the windows that the strides skipped."""
    return pad(y, 0, {axis.dim: (0, 0, axis.stride - 1) for axis in spatial})


def map_tap(
    f: Callable[..., Array],
    spatial: Sequence[Sliding],
    taps: Sequence[int],
    fill: np.ndarray,
    x: Array,
    *outputs: Array,
) -> Array:
    """`f(cell, *outputs)` for the same cell of every window, or `fill` if it is outside `x`.

    Padding comes last, because XLA copies a padded array that has several readers.
    """
    cells, windows, widths = {}, {}, {}
    for axis, tap in zip(spatial, taps, strict=True):
        offset = tap * axis.dilation - axis.before
        first = max(0, -(offset // axis.stride))
        last = min(axis.output - 1, (axis.size - 1 - offset) // axis.stride)
        if first > last:
            return jnp.full(output_shape(x, spatial), fill)
        cells[axis.dim] = first * axis.stride + offset, last * axis.stride + offset + 1, axis.stride
        windows[axis.dim] = first, last + 1, 1
        widths[axis.dim] = first, axis.output - 1 - last, 0
    return pad(f(_slice(x, cells), *[_slice(y, windows) for y in outputs]), fill, widths)


def read_tap(x: Array, spatial: Sequence[Sliding], taps: Sequence[int], fill: Any) -> Array:
    """The same cell of every window, or `fill` if it is outside `x`."""
    return map_tap(lambda cell: cell, spatial, taps, np.asarray(fill, x.dtype), x)


def _slice(x: Array, ranges: dict[int, tuple[int, int, int]]) -> Array:
    bounds = [ranges.get(dim, (0, n, 1)) for dim, n in enumerate(x.shape, -x.ndim)]
    return lax.slice(x, *zip(*bounds, strict=True))


def read_lag(y: Array, spatial: Sequence[Sliding], lags: Sequence[int], fill: Any) -> Array:
    """For each cell `i` of the input, the output `(i + before) // stride - lag`, or `fill`."""
    blocks = [
        Sliding(axis.dim, axis.output, (axis.before + axis.size - 1) // axis.stride + 1, before=lag)
        for axis, lag in zip(spatial, lags, strict=True)
    ]
    y = read_tap(y, blocks, [0] * len(spatial), fill)
    for axis in spatial:
        y = repeat(y, axis.stride, axis.dim)
        y = _slice(y, {axis.dim: (axis.before, axis.before + axis.size, 1)})
    return y


def repeat(x: Array, times: int, dim: int) -> Array:
    """`jnp.repeat` along a negative axis, which may be split across devices."""
    if times == 1:
        return x
    column = jnp.expand_dims(x, dim)
    copies = jnp.broadcast_to(column, resized(column.shape, {dim: times}))
    return copies.reshape(resized(x.shape, {dim: x.shape[dim] * times}))


def widen(x: Array) -> Array:
    """A float array in the precision that its sums accumulate in."""
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x
