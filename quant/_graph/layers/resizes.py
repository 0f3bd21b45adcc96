"""Resizes of images."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jax import Array

import xops
from quant._graph.layers.base import Layer, relabel, require
from quant._graph.tensor import Shape
from quant._ops.resize import resize_bilinear, resize_nearest
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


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
        require(
            len(x) == 4 and np.shape(self.size) == (2,), "needs 4 axes and 2 sizes", x, self.size
        )
        return (x[0], *self.size, x[3])

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return True


@dataclass(frozen=True)
class ResizeBilinear(Resize):
    """Interpolate between the four nearest cells."""

    label = "RESIZE_BILINEAR"

    def in_float(self, x: Array) -> Array:
        unaligned = "half_pixel" if self.half_pixel_centers else "asymmetric"
        coordinates = "align_corners" if self.align_corners else unaligned
        return xops.resize(x, self.size, coordinates=coordinates)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        x = relabel(x, out)
        return resize_bilinear(x, self.size, self.align_corners, self.half_pixel_centers)


@dataclass(frozen=True)
class ResizeNearest(Resize):
    """Copy the nearest cell."""

    label = "RESIZE_NEAREST_NEIGHBOR"

    def in_float(self, x: Array) -> Array:
        return resize_nearest(x, self.size, self.align_corners, self.half_pixel_centers)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        x = relabel(x, out)
        return resize_nearest(x, self.size, self.align_corners, self.half_pixel_centers)
