"""Convolutions of images."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from jax import Array

import xops
from quant._graph.layers.base import AnyArray, AnyBias, Weighted, Windowed, require
from quant._graph.tensor import Shape
from quant._ops.linear.conv import conv_layer, depthwise_conv_layer
from quant._ops.linear.hybrid import hybrid_conv, hybrid_depthwise_conv, hybrid_transposed_conv
from quant._ops.linear.transposed_conv import Phases, transposed_conv
from quant._products.float_conv import float_conv_layer
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray
from xops.extend import Window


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
        sums = float_conv_layer(x, weights.transpose(1, 2, 3, 0), self.window)
        return self.finish_in_float(sums, bias)

    def on_codes(
        self, x: QArray, weights: QArray, bias: AnyBias, out: QParams, fallback: bool
    ) -> QArray:
        # Transposed as a matrix, which XLA's dot reads as it lies.
        kernel = weights.reshape(len(weights), -1).T.reshape(*weights.shape[1:], len(weights))
        return conv_layer(x, kernel, bias, self.window, self.activation, out, not fallback)

    def hybrid(self, x: Array, weights: QArray, bias: Array | None, fallback: bool) -> Array:
        kernel = weights.transpose(1, 2, 3, 0)
        return hybrid_conv(x, kernel, bias, self.window, delegated=not fallback)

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

    def on_codes(
        self, x: QArray, weights: QArray, bias: AnyBias, out: QParams, fallback: bool
    ) -> QArray:
        kernel = self._by_input_channel(weights, x.shape[3])
        return depthwise_conv_layer(
            x, kernel, bias, self.window, self.activation, out, not fallback
        )

    def hybrid(self, x: Array, weights: QArray, bias: Array | None, fallback: bool) -> Array:
        kernel = weights.reshape(*self.window.shape, 1, -1)
        return hybrid_depthwise_conv(x, kernel, bias, self.window)

    def _by_input_channel(self, weights: AnyArray, channels: int) -> AnyArray:
        """The weights as `(height, width, channels, multiplier)`."""
        return weights.reshape(*self.window.shape, channels, -1)


@dataclass(frozen=True)
class TransposedConv(Weighted):
    """The transpose of a convolution, with weights of shape `(out, height, width, in)`.

    Attributes:
        window: That of the convolution, so it slides over the result. It is not dilated.
    """

    label = "TRANSPOSE_CONV"

    window: Window

    def shape(self, x: Shape, weights: Shape, bias: Shape | None = None) -> Shape:
        _check_kernel(self, x, weights)
        require(x[3] == weights[3], "the channels must match", x, weights)
        size = self.window.output
        require(x[1:3] == size, f"its output's size needs images of size {size}", x)
        return (x[0], *self.window.size, self.channels(weights, bias))

    def in_float(self, x: Array, weights: Array, bias: Array | None = None) -> Array:
        sums = Phases(self.window).of_floats(x, weights.transpose(1, 2, 3, 0))
        return self.finish_in_float(sums, bias)

    def on_codes(
        self, x: QArray, weights: QArray, bias: AnyBias, out: QParams, fallback: bool
    ) -> QArray:
        kernel = weights.transpose(1, 2, 3, 0)
        return transposed_conv(x, kernel, bias, self.window, self.activation, out, not fallback)

    def hybrid(self, x: Array, weights: QArray, bias: Array | None, fallback: bool) -> Array:
        kernel = weights.transpose(1, 2, 3, 0)
        return hybrid_transposed_conv(x, kernel, bias, self.window, delegated=not fallback)

    def macs(self, shapes: Mapping[str, Shape]) -> int:
        return prod(shapes["x"][:3]) * prod(shapes["weights"])

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return operand == "x"


def _check_kernel(layer: Windowed | TransposedConv, x: Shape, weights: Shape) -> None:
    require(len(x) == len(weights) == 4, "the input and weights must have 4 axes", x, weights)
    cells = layer.window.shape
    require(weights[1:3] == cells, f"the weights must fill a window of {cells}", weights)
