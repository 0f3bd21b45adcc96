"""Layers that slice a tensor, write a slice of it, or split it."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._graph.layers.base import Moving, Result, positive_axes, require, require_sizes
from quant._graph.tensor import Shape


@dataclass(frozen=True)
class StridedSlice(Moving):
    """The cells in `range(start, stop, step)` along each axis, as a tensor of `new_shape`.

    That shape has the numbers of cells, with axes of size 1 dropped or added.
    """

    label = "STRIDED_SLICE"

    ranges: tuple[tuple[int, int, int], ...]
    new_shape: Shape

    def shape(self, x: Shape) -> Shape:
        return self.new_shape

    def in_float(self, x: Array) -> Array:
        cells = [range(*bounds) for bounds in self.ranges]
        rising = [(axis if axis.step > 0 else axis[::-1]) or range(0) for axis in cells]
        starts, steps = [axis.start for axis in rising], [axis.step for axis in rising]
        taken = lax.slice(x, starts, [axis[-1] + 1 if axis else 0 for axis in rising], steps)
        backwards = [i for i, axis in enumerate(cells) if axis.step < 0]
        return lax.rev(taken, backwards).reshape(self.new_shape)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        rows = shapes["x"][:1]
        return self.ranges[:1] == ((0, *rows, 1),) and self.new_shape[:1] == rows


@dataclass(frozen=True)
class Slice(Moving):
    """The block of `size` cells from `begin`. A size of -1 takes the rest of its axis."""

    label = "SLICE"

    begin: Shape
    size: Shape

    def shape(self, x: Shape) -> Shape:
        require_sizes("the start", self.begin, len(x))
        require_sizes("the size", self.size, len(x), least=-1)
        rest = [length - start for length, start in zip(x, self.begin, strict=True)]
        shape = tuple(left if n == -1 else n for n, left in zip(self.size, rest, strict=True))
        fits = all(0 <= n <= left for n, left in zip(shape, rest, strict=True))
        require(fits, "the slice must lie in the input", x, self.begin, self.size)
        return shape

    def in_float(self, x: Array) -> Array:
        ends = [start + n for start, n in zip(self.begin, self.shape(x.shape), strict=True)]
        return lax.slice(x, self.begin, ends)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return self.shape(**shapes)[:1] == shapes["x"][:1]


class UpdateSlice(Moving):
    """`x` with `update` written over the block that begins at `starts`, one index for each axis.

    A start is clamped so that the block lies in `x`. A negative one means 0.
    """

    label = "DYNAMIC_UPDATE_SLICE"

    def shape(self, x: Shape, update: Shape, starts: Shape) -> Shape:
        fits = len(update) == len(x) and np.less_equal(update, x).all()
        require(fits, "the update must fit in the input", update, x)
        require(starts == (len(x),), f"needs a vector of {len(x)} starts", starts)
        return x

    def in_float(self, x: Array, update: Array, starts: Array) -> Array:
        return lax.dynamic_update_slice(x, update, list(starts), allow_negative_indices=False)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return operand != "starts" and shapes["update"][:1] == shapes["x"][:1]


@dataclass(frozen=True)
class Splitting(Moving):
    """A layer that cuts `x` into `count` parts along `axis`."""

    multiple_results = True

    axis: int
    count: int

    def shape(self, x: Shape) -> list[Shape]:
        (axis,) = positive_axes([self.axis], len(x))
        return [(*x[:axis], n, *x[axis + 1 :]) for n in self.lengths(x[axis])]

    def in_float(self, x: Array) -> list[Result]:
        return list(lax.split(x, self.lengths(x.shape[self.axis]), self.axis % x.ndim))

    def lengths(self, length: int) -> list[int]:
        """The length of each part."""
        require(length % self.count == 0, f"the axis must have {self.count} equal parts", length)
        return [length // self.count] * self.count

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return self.axis % len(shapes["x"]) != 0


class Split(Splitting):
    """Cut into equal parts."""

    label = "SPLIT"


@dataclass(frozen=True)
class SplitUnevenly(Splitting):
    """Cut into parts of `sizes`, of which one may be -1 to take the rest."""

    label = "SPLIT_V"

    sizes: Shape

    def lengths(self, length: int) -> list[int]:
        require_sizes("the sizes", self.sizes, self.count, least=-1)
        rest = length - sum(n for n in self.sizes if n != -1)
        fits = rest == 0 if -1 not in self.sizes else rest >= 0 and self.sizes.count(-1) == 1
        require(fits, "the sizes must add up to the axis", self.sizes, length)
        return [rest if n == -1 else n for n in self.sizes]


class Unpack(Splitting):
    """Take each index of `axis`, which the results lack."""

    label = "UNPACK"

    def shape(self, x: Shape) -> list[Shape]:
        (axis,) = positive_axes([self.axis], len(x))
        require(x[axis] == self.count, f"the axis must have size {self.count}", x)
        return [x[:axis] + x[axis + 1 :]] * self.count

    def in_float(self, x: Array) -> list[Result]:
        return list(jnp.unstack(x, axis=self.axis))
