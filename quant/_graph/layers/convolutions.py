"""Convolutions of images."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from jax import Array, lax

import xops
from quant import _ops
from quant._graph.layers.base import AnyArray, Weighted, Windowed, require
from quant._graph.tensor import Shape
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


@dataclass(frozen=True)
class Conv(Windowed, Weighted):
    """A convolution with weights of shape `(out, height, width, in // groups)`."""

    label = "CONV_2D"

    def shape(self, x: Shape, weights: Shape, bias: Shape | None = None) -> Shape:
        _check_kernel(self, x, weights)
        groups, rest = divmod(x[3], weights[3])
        require(not rest and weights[0] % groups == 0, "the channels must match", x, weights)
        return (*self.positions(x), self.channels(weights, bias))

    def in_float(self, x: Array, weights: Array, bias: Array | None = None) -> Array:
        sums = lax.conv_general_dilated(
            x,
            weights.transpose(1, 2, 3, 0),
            self.window.strides,
            self.window.padding,
            rhs_dilation=self.window.dilation,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=x.shape[3] // weights.shape[3],
            precision=lax.Precision.HIGHEST,
        )
        return self.finish_in_float(sums, bias)

    def in_integers(
        self, x: QArray, weights: QArray, bias: Array | _ops.Bias | None = None, *, out: QParams
    ) -> QArray:
        return _ops.conv(
            x,
            weights.transpose(1, 2, 3, 0),
            bias,
            self.window.strides,
            self.window.padding,
            dilation=self.window.dilation,
            groups=x.shape[3] // weights.shape[3],
            activation=self.activation,
            out=out,
        )

    def scratch_bytes(self, shapes: Mapping[str, Shape]) -> int:
        """A patch of codes for each position of the window."""
        return prod(self.positions(shapes["x"])) * prod(shapes["weights"][1:])


@dataclass(frozen=True)
class DepthwiseConv(Windowed, Weighted):
    """A convolution of each channel alone, with weights of shape `(1, height, width, out)`."""

    label = "DEPTHWISE_CONV_2D"
    channel_axis = 3

    def shape(self, x: Shape, weights: Shape, bias: Shape | None = None) -> Shape:
        _check_kernel(self, x, weights)
        require(weights[0] == 1 and weights[3] % x[3] == 0, "the channels must match", x, weights)
        return (*self.positions(x), self.channels(weights, bias))

    def in_float(self, x: Array, weights: Array, bias: Array | None = None) -> Array:
        sums = xops.depthwise_conv(
            x,
            self._by_input_channel(weights, x.shape[3]),
            self.window.strides,
            self.window.padding,
            dilation=self.window.dilation,
        )
        return self.finish_in_float(sums, bias)

    def in_integers(
        self, x: QArray, weights: QArray, bias: Array | _ops.Bias | None = None, *, out: QParams
    ) -> QArray:
        return _ops.depthwise_conv(
            x,
            self._by_input_channel(weights, x.shape[3]),
            bias,
            self.window.strides,
            self.window.padding,
            dilation=self.window.dilation,
            activation=self.activation,
            out=out,
        )

    def _by_input_channel(self, weights: AnyArray, channels: int) -> AnyArray:
        """The weights as `(height, width, channels, multiplier)`."""
        return weights.reshape(*self.window.shape, channels, -1)


def _check_kernel(layer: Windowed, x: Shape, weights: Shape) -> None:
    require(len(x) == len(weights) == 4, "the input and weights must have 4 axes", x, weights)
    cells = layer.window.shape
    require(weights[1:3] == cells, f"the weights must fill a window of {cells}", weights)
