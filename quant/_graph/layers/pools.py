"""Pools over images."""

from dataclasses import dataclass

from jax import Array

import xops
from quant._graph.layers.base import Windowed, relabel, require
from quant._graph.tensor import Shape
from quant._ops.core.results import activate, clamp
from quant._ops.pooling import avg_pool, max_pool
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class MaxPool(Pool):
    """The maximum of each window. Padding is skipped."""

    label = "MAX_POOL_2D"

    def in_float(self, x: Array) -> Array:
        return activate(xops.max_pool(x, *self._layout), self.activation)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return clamp(max_pool(relabel(x, out), *self._layout), self.activation)
