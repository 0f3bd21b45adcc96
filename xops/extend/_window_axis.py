"""A `Window` one axis at a time: where its cells lie, and how to read them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

Tap: TypeAlias = Sequence[int] | int | np.integer | Array
"""A cell of a window: its index along each axis, or its row-major number, which may be traced."""

Ranges: TypeAlias = dict[int, tuple[int, int, int]]
"""The three numbers that `lax.pad` or `lax.slice` takes, for some negative axes."""


@dataclass(frozen=True)
class WindowAxis:
    """One entry of each field of a `Window`, and the axis `dim` of the array that it slides along.

    Window `o` holds the cells `o * stride + tap * dilation - before` for `tap < width`. `dim`
    counts from the last axis, so it holds for any number of batch axes.
    """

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
        """The distance from the first cell of a window to just past its last."""
        return (self.width - 1) * self.dilation + 1

    @property
    def extent(self) -> int:
        """The distance from the start of the first window to the end of the last."""
        return (self.output - 1) * self.stride + self.span if self.output != 0 else 0

    @property
    def reach(self) -> tuple[int, int]:
        """How far the windows extend before and after the input. Negative if they stop short."""
        return self.before, self.extent - self.before - self.size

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
        starts = np.arange(self.output) * self.stride - self.before

        def cells_below(edge: int) -> np.ndarray:
            return np.clip(-((starts - edge) // self.dilation), 0, self.width)

        if include_pad:
            return cells_below(self.size + self.after)
        return cells_below(self.size) - cells_below(0)

    def padded(self) -> "WindowAxis":
        """The same windows, over the result of `pad_to_reach`."""
        return replace(self, size=self.extent, before=0, after=0)

    def transposed(self) -> "WindowAxis":
        """The windows that take the output, with zeros where strides skipped, back to the input."""
        size = (self.output - 1) * self.stride + 1
        before, after = (self.span - 1 - overhang for overhang in self.reach)
        return replace(self, size=size, output=self.size, stride=1, before=before, after=after)


def pad(x: Array, fill: ArrayLike, widths: Ranges) -> Array:
    """`lax.pad` at some negative axes."""
    config = [widths.get(dim, (0, 0, 0)) for dim in range(-x.ndim, 0)]
    return lax.pad(x, _scalar_like(x, fill), config) if any(map(any, config)) else x


def cut(x: Array, ranges: Ranges) -> Array:
    """`lax.slice` at some negative axes."""
    bounds = [ranges.get(dim, (0, n, 1)) for dim, n in enumerate(x.shape, -x.ndim)]
    return lax.slice(x, *zip(*bounds, strict=True))


def pad_to_reach(x: Array, axes: Sequence[WindowAxis], fill: ArrayLike) -> Array:
    """`x`, padded or cropped to the cells from the first window's start to the last one's end."""
    return pad(x, fill, {axis.dim: (*axis.reach, 0) for axis in axes})


def read_tap(x: Array, axes: Sequence[WindowAxis], tap: Tap, fill: ArrayLike) -> Array:
    """The same cell of every window, or `fill` where it is outside `x`."""
    if isinstance(tap, int):
        tap = [int(i) for i in np.unravel_index(tap, [axis.width for axis in axes])]
    if isinstance(tap, Array | np.integer):
        return _read_numbered_tap(x, axes, tap, fill)
    return map_tap(lambda cells: cells, axes, tap, _scalar_like(x, fill), x)


def map_tap(
    f: Callable[..., Array],
    axes: Sequence[WindowAxis],
    tap: Sequence[int],
    fill: np.ndarray | Array,
    x: Array,
    *outputs: Array,
) -> Array:
    """`f(cells, *outputs)` for the same cell of every window, or `fill` where it is outside `x`.

    Padding comes last, because XLA copies a padded array that has several readers.
    """
    cells, windows, widths = {}, {}, {}
    for axis, index in zip(axes, tap, strict=True):
        offset = index * axis.dilation - axis.before
        first = max(0, -(offset // axis.stride))
        last = min(axis.output - 1, (axis.size - 1 - offset) // axis.stride)
        if first > last:
            return _filled_output(x, axes, fill)
        cells[axis.dim] = first * axis.stride + offset, last * axis.stride + offset + 1, axis.stride
        windows[axis.dim] = first, last + 1, 1
        widths[axis.dim] = first, axis.output - 1 - last, 0
    return pad(f(cut(x, cells), *[cut(y, windows) for y in outputs]), fill, widths)


def _read_numbered_tap(
    x: Array, axes: Sequence[WindowAxis], number: Array | np.integer, fill: ArrayLike
) -> Array:
    if any(axis.output == 0 for axis in axes):
        return _filled_output(x, axes, _scalar_like(x, fill))
    x = pad(x, fill, {axis.dim: (axis.before, max(axis.reach[1], 0), 0) for axis in axes})
    number = number.astype(np.int32)
    for axis in reversed(axes):
        width = np.int32(axis.width)
        number, index = lax.div(number, width), lax.rem(number, width)
        dim, length = x.ndim + axis.dim, (axis.output - 1) * axis.stride + 1
        # To allow for a negative start, JAX adds the size to it, and that must then fit int32.
        size_fits = x.shape[dim] < 2**31
        start = index * axis.dilation
        x = lax.dynamic_slice_in_dim(x, start, length, dim, allow_negative_indices=size_fits)
        x = lax.slice_in_dim(x, 0, length, axis.stride, dim)
    return x


def _filled_output(x: Array, axes: Sequence[WindowAxis], fill: np.ndarray | Array) -> Array:
    shape = list(x.shape)
    for axis in axes:
        shape[axis.dim] = axis.output
    return jnp.full(shape, fill)


def _scalar_like(x: Array, fill: ArrayLike) -> np.ndarray | Array:
    return fill.astype(x.dtype) if isinstance(fill, Array) else np.asarray(fill, x.dtype)
