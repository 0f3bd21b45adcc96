"""Pools and resizes of images, and moves of their blocks into the channels or the batch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from jax import Array, lax

import xops
from quant._graph.layers.base import (
    Layer,
    Moving,
    Result,
    Windowed,
    relabel,
    require,
    require_sizes,
)
from quant._graph.layers.layout import Pad, Widths, padded_shape
from quant._graph.tensor import Shape
from quant._ops.core.results import activate, clamp
from quant._ops.pooling import avg_pool, max_pool
from quant._ops.resize import resize_bilinear, resize_nearest
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray
from xops.typing import Coordinates


class Pool(Windowed):
    """A layer that reduces each window of each channel to one value."""

    keeps_params = True

    def shape(self, x: Shape) -> Shape:
        require(self.window.dilation == (1, 1), "the window must not be dilated", self.window)
        return (*self.positions(x), x[3])

    @property
    def _layout(self) -> tuple[Shape, Shape, tuple[tuple[int, int], ...]]:
        """The `window`, `strides` and `padding` of the pooling ops."""
        return self.window.shape, self.window.strides, self.window.padding


@dataclass(frozen=True)
class AveragePool(Pool):
    """The mean of each window.

    Attributes:
        count_include_pad: Whether padding counts as cells of zero. Otherwise it is skipped.
    """

    label = "AVERAGE_POOL_2D"

    count_include_pad: bool = False

    def in_float(self, x: Array) -> Array:
        means = xops.avg_pool(x, *self._layout, count_include_pad=self.count_include_pad)
        return activate(means, self.activation)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        x = relabel(x, out)
        means = avg_pool(x, *self._layout, count_include_pad=self.count_include_pad)
        return clamp(means, self.activation)


class MaxPool(Pool):
    """The maximum of each window. Padding is skipped."""

    label = "MAX_POOL_2D"

    def in_float(self, x: Array) -> Array:
        return activate(xops.max_pool(x, *self._layout), self.activation)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return clamp(max_pool(relabel(x, out), *self._layout), self.activation)


@dataclass(frozen=True)
class Resize(Layer):
    """A layer that gives images `x` another height and width.

    Attributes:
        size: The new height and width.
        align_corners: Whether the corner cells of the two images lie on one another.
        half_pixel_centers: Whether a cell lies at its middle. Otherwise it lies at its start.
    """

    keeps_params = True

    size: tuple[int, ...]
    align_corners: bool = False
    half_pixel_centers: bool = False

    def shape(self, x: Shape) -> Shape:
        fits = len(x) == 4 and np.shape(self.size) == (2,)
        require(fits, "needs 4 axes and 2 sizes", x, self.size)
        return (x[0], *self.size, x[3])

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return True


class ResizeBilinear(Resize):
    """Interpolate between the four nearest cells."""

    label = "RESIZE_BILINEAR"

    def in_float(self, x: Array) -> Array:
        unaligned: Coordinates = "half_pixel" if self.half_pixel_centers else "asymmetric"
        coordinates = "align_corners" if self.align_corners else unaligned
        return xops.resize(x, self.size, coordinates=coordinates)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        x = relabel(x, out)
        return resize_bilinear(x, self.size, self.align_corners, self.half_pixel_centers)


class ResizeNearest(Resize):
    """Copy the nearest cell."""

    label = "RESIZE_NEAREST_NEIGHBOR"

    def in_float(self, x: Array) -> Array:
        return resize_nearest(x, self.size, self.align_corners, self.half_pixel_centers)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        x = relabel(x, out)
        return resize_nearest(x, self.size, self.align_corners, self.half_pixel_centers)


@dataclass(frozen=True)
class DepthShuffle(Moving):
    """A layer that moves squares of `block_size` cells of images `x` to or from the channels."""

    block_size: int

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return True

    def checked_block(self, x: Shape) -> int:
        """The block size, or a `ValueError` if it or the rank of `x` is wrong."""
        fits = len(x) == 4 and self.block_size >= 1
        require(fits, "needs 4 axes and a positive block size", x, self.block_size)
        return self.block_size


class DepthToSpace(DepthShuffle):
    """Spread the channels of each cell over a square."""

    label = "DEPTH_TO_SPACE"

    def shape(self, x: Shape) -> Shape:
        n = self.checked_block(x)
        require(x[3] % n**2 == 0, f"the channels must be a multiple of {n**2}", x)
        return x[0], x[1] * n, x[2] * n, x[3] // n**2

    def in_float(self, x: Array) -> Array:
        n, shape = self.block_size, self.shape(x.shape)
        return x.reshape(*x.shape[:3], n, n, shape[3]).swapaxes(2, 3).reshape(shape)


class SpaceToDepth(DepthShuffle):
    """Gather each square into the channels of one cell."""

    label = "SPACE_TO_DEPTH"

    def shape(self, x: Shape) -> Shape:
        n = self.checked_block(x)
        require(x[1] % n == x[2] % n == 0, f"the height and width must be multiples of {n}", x)
        return x[0], x[1] // n, x[2] // n, x[3] * n**2

    def in_float(self, x: Array) -> Array:
        n, shape = self.block_size, self.shape(x.shape)
        squares = x.reshape(x.shape[0], shape[1], n, shape[2], n, x.shape[3])
        return squares.swapaxes(2, 3).reshape(shape)


@dataclass(frozen=True)
class BatchShuffle(Moving):
    """A layer that moves each place within a `block` of cells to or from an example of its own.

    Attributes:
        block: A size for each axis between the batch and the channels.
        widths: The cells before and after those axes that only the interleaved form has.
    """

    block: Shape
    widths: Widths

    def check(self, x: Shape) -> None:
        """Raise a `ValueError` unless the options fit the rank of `x`."""
        require(len(x) >= 3, "the input must have 3 axes or more", x)
        require_sizes("the block", self.block, len(x) - 2, least=1)
        padded_shape(x[1:-1], self.widths)

    @property
    def order(self) -> list[int]:
        """From axes `(batch, cells, place, cells, place, ..., channels)` to the places first."""
        last = 2 * len(self.block) + 1
        return [*range(2, last, 2), 0, *range(1, last, 2), last]


class SpaceToBatch(BatchShuffle):
    """Pad with real zeros, and make an example of each place."""

    label = "SPACE_TO_BATCH_ND"

    def shape(self, x: Shape) -> Shape:
        self.check(x)
        cells, rest = np.divmod(padded_shape(x[1:-1], self.widths), self.block)
        require(not rest.any(), "the padded axes must be whole blocks", x, self.widths, self.block)
        return (x[0] * prod(self.block), *cells.tolist(), x[-1])

    def in_float(self, x: Array) -> Array:
        shape = self.shape(x.shape)
        split = [n for pair in zip(shape[1:-1], self.block, strict=True) for n in pair]
        padded = self._padding.in_float(x).reshape(x.shape[0], *split, x.shape[-1])
        return padded.transpose(self.order).reshape(shape)

    def in_integers(self, *, out: Any, **operands: Any) -> Result | list[Result]:
        padded = self._padding.in_integers(relabel(operands["x"], out), out=out)
        unpadded = replace(self, widths=((0, 0),) * len(self.block))
        return Moving.in_integers(unpadded, x=padded, out=out)

    @property
    def _padding(self) -> Pad:
        return Pad(((0, 0), *self.widths, (0, 0)))


class BatchToSpace(BatchShuffle):
    """Put the examples back in their places, and crop."""

    label = "BATCH_TO_SPACE_ND"

    def shape(self, x: Shape) -> Shape:
        self.check(x)
        batch, rest = divmod(x[0], prod(self.block))
        axes = zip(x[1:-1], self.block, self.widths, strict=True)
        cells = [n * block - sum(pair) for n, block, pair in axes]
        require(not rest and min(cells) >= 0, "the block and the crops must fit", x, self.block)
        return (batch, *cells, x[-1])

    def in_float(self, x: Array) -> Array:
        batch, *cells, channels = self.shape(x.shape)
        places = x.reshape(*self.block, batch, *x.shape[1:]).transpose(np.argsort(self.order))
        whole = places.reshape(batch, *np.multiply(x.shape[1:-1], self.block), channels)
        starts = [0, *(before for before, _ in self.widths), 0]
        return lax.slice(whole, starts, np.add(starts, [batch, *cells, channels]).tolist())
