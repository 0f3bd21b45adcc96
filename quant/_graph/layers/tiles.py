"""Layers that move blocks of an image into its channels or into the batch, and back."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from jax import Array, lax

from quant._graph.layers.base import Result, relabel, require
from quant._graph.layers.moving import Moving, require_sizes
from quant._graph.layers.padding import Pad, Widths, padded_shape
from quant._graph.tensor import Shape


@dataclass(frozen=True)
class Shuffling(Moving):
    """A layer that trades squares of `block_size` cells of images `x` against channels."""

    block_size: int

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return True

    def checked_block(self, x: Shape) -> int:
        """The block size, once it and the rank of `x` are known to make sense."""
        fits = len(x) == 4 and self.block_size >= 1
        require(fits, "needs 4 axes and a positive block size", x, self.block_size)
        return self.block_size


@dataclass(frozen=True)
class DepthToSpace(Shuffling):
    """Spread the channels of each cell over a square."""

    label = "DEPTH_TO_SPACE"

    def shape(self, x: Shape) -> Shape:
        n = self.checked_block(x)
        require(x[3] % n**2 == 0, f"the channels must be a multiple of {n**2}", x)
        return x[0], x[1] * n, x[2] * n, x[3] // n**2

    def in_float(self, x: Array) -> Array:
        n, shape = self.block_size, self.shape(x.shape)
        return x.reshape(*x.shape[:3], n, n, shape[3]).swapaxes(2, 3).reshape(shape)


@dataclass(frozen=True)
class SpaceToDepth(Shuffling):
    """Gather each square into the channels of one cell."""

    label = "SPACE_TO_DEPTH"

    def shape(self, x: Shape) -> Shape:
        n = self.checked_block(x)
        require(x[1] % n == x[2] % n == 0, f"the height and width must be multiples of {n}", x)
        return x[0], x[1] // n, x[2] // n, x[3] * n**2

    def in_float(self, x: Array) -> Array:
        n, shape = self.block_size, self.shape(x.shape)
        return (
            x.reshape(x.shape[0], shape[1], n, shape[2], n, x.shape[3])
            .swapaxes(2, 3)
            .reshape(shape)
        )


@dataclass(frozen=True)
class Interleaving(Moving):
    """A layer that trades each place within a `block` of cells against an example of its own.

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


@dataclass(frozen=True)
class SpaceToBatch(Interleaving):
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


@dataclass(frozen=True)
class BatchToSpace(Interleaving):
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
