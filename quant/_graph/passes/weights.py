"""The constants of weighted layers, and the rules that fold affine layers into them.

That is how biases, batch norm and the normalization of inputs cost no layer of their own.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from quant._graph import draft
from quant._graph.draft import Operation, Value
from quant._graph.layers import (
    Add,
    Dense,
    DepthwiseConv,
    Multiply,
    Weighted,
)
from quant._graph.passes.affine import Affine, Terms, affine, broadcasts, compact, is_one, is_padded
from quant._graph.rewriter import ReadOnce, rule
from xops.extend import Window


class Weights(NamedTuple):
    """The real constants of a weighted layer.

    Attributes:
        kernel: The weights, with the output channels first and the input channels last.
        bias: One for each output channel.
        learned_scale: Each output channel's scale, if the weights went through `fake_quantize`.
    """

    kernel: np.ndarray
    bias: np.ndarray
    learned_scale: np.ndarray | None = None


def weights_of(operation: Operation[Weighted]) -> Weights:
    """The constants of an operation that `weighted` built."""
    weights, bias = operation.operands["weights"], operation.operands["bias"]
    assert weights.data is not None and bias.data is not None
    kernel = weights.data.swapaxes(0, operation.layer.channel_axis)
    return Weights(kernel, bias.data, weights.learned_scale)


def weighted(layer: Weighted, x: Value, weights: Weights) -> Value:
    """The result of a weighted layer with these constants."""
    kernel = draft.constant(weights.kernel.swapaxes(0, layer.channel_axis), weights.learned_scale)
    return draft.apply(layer, x=x, weights=kernel, bias=draft.constant(weights.bias))


@rule(Affine)
def fold_into_earlier(operation: Operation[Affine], read_once: ReadOnce) -> Value | None:
    """Fold a bias or a batch norm into the weighted layer before it."""
    earlier, terms = operation.x.made_by(Weighted), _by_channel(operation)
    if earlier is None or terms is None or earlier.layer.activation or not read_once(operation.x):
        return None
    scale, offset = terms
    kernel, bias, learned_scale = weights_of(earlier)
    kernel = kernel * scale.reshape(-1, *[1] * (kernel.ndim - 1))
    if learned_scale is not None:
        learned_scale = learned_scale * abs(scale)
    return weighted(earlier.layer, earlier.x, Weights(kernel, bias * scale + offset, learned_scale))


@rule(Weighted)
def fold_into_later(operation: Operation[Weighted], read_once: ReadOnce) -> Value | None:
    """Fold the normalization of a weighted layer's input into that layer."""
    earlier = operation.x.made_by(Affine)
    if earlier is None or (terms := _by_input(operation.layer, earlier)) is None:
        return None
    scale, offset = terms
    kernel, bias, learned_scale = weights_of(operation)
    outputs, inputs = kernel.shape[0], kernel.shape[-1]
    if inputs > 1 and _has_outliers(scale):
        return None  # As batch norm gives a dead channel, whose weights would swamp the rest.

    x = earlier.x
    if is_padded(operation.layer) and offset.any():
        # Padding is zero after the offset, so that one addition has to stay.
        if is_one(scale) or not scale.all() or _has_outliers(1 / scale):
            return None
        if not read_once(operation.x):
            return None
        x, offset = affine(x, 1, offset / scale), 0 * offset

    def like_kernel(term: np.ndarray) -> np.ndarray:
        """The entries of a term that each output channel reads, shaped like the kernel."""
        groups = term.reshape(-1, inputs)
        by_output = groups.repeat(outputs // len(groups), 0)
        return by_output.reshape(outputs, *[1] * (kernel.ndim - 2), inputs)

    if learned_scale is not None:
        factors = compact(abs(like_kernel(scale)).reshape(outputs, inputs))
        if factors.shape[1] > 1:
            return None  # The learned grid would not survive.
        learned_scale = learned_scale * factors[:, 0]
    bias = bias + (kernel * like_kernel(offset)).reshape(outputs, -1).sum(1)
    return weighted(operation.layer, x, Weights(kernel * like_kernel(scale), bias, learned_scale))


@rule(Affine)
def lower_affine(operation: Operation[Affine], _: ReadOnce) -> Value:
    """Compute what could not be folded, as a depthwise convolution or as a product and a sum.

    The convolution is one layer for two, and each of its channels has a scale of its own. The
    constant of a product has one scale for all, which outliers would swamp.
    """
    x, scale, offset = operation.x, operation.layer.scale, operation.layer.offset
    scales, shifts = not is_one(scale), offset.any()
    by_channel = operation.layer.varies_only_by_channel
    if scales and not broadcasts(operation):
        if by_channel and len(x.shape) == 4 and (shifts or scale.size > 1):
            return _depthwise(x, scale, offset)
        if _has_outliers(scale):
            channels = x.shape[-1:] if by_channel else x.shape[1:]
            width = prod(x.shape[1:]) // prod(channels)
            images = draft.reshape(x, (x.shape[0], 1, width, prod(channels)))
            ones = np.ones(channels)
            return draft.reshape(_depthwise(images, scale * ones, offset * ones), x.shape)
    if scales:
        x = draft.apply(Multiply(), a=x, b=draft.constant(scale))
    if shifts:
        x = draft.apply(Add(), a=x, b=draft.constant(offset))
    return x


def _by_channel(operation: Operation[Affine]) -> Terms | None:
    """The terms as vectors along the last axis, if they vary along no other."""
    layer, channels = operation.layer, operation.result.shape[-1:]
    if broadcasts(operation) or not layer.varies_only_by_channel:
        return None
    scale = np.broadcast_to(layer.scale.ravel(), channels)
    return scale, np.broadcast_to(layer.offset.ravel(), channels)


def _by_input(reader: Weighted, operation: Operation[Affine]) -> Terms | None:
    """The terms as vectors over what a weighted layer sums, if they can be."""
    if not isinstance(reader, Dense) or reader.keep_num_dims:
        return _by_channel(operation)
    if broadcasts(operation):
        return None
    layer, shape = operation.layer, operation.result.shape
    return np.broadcast_to(layer.scale, shape).ravel(), np.broadcast_to(layer.offset, shape).ravel()


def _has_outliers(values: np.ndarray) -> bool:
    """Whether the largest value is so large that a shared scale would leave the rest few bits."""
    sizes = abs(values[values != 0])
    return bool(sizes.size) and sizes.max() > 8 * np.quantile(sizes, 0.5, method="lower")


def _depthwise(images: Value, scale: np.ndarray, offset: np.ndarray) -> Value:
    channels = images.shape[3:]
    kernel = np.broadcast_to(scale.ravel(), channels)[:, None, None, None]
    bias = np.broadcast_to(offset.ravel(), channels)
    layer = DepthwiseConv(Window.over("convert", images.shape, (1, 1)))
    return weighted(layer, images, Weights(kernel, bias))
