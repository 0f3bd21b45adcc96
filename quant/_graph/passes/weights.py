"""The constants of weighted layers, and the rules that fold affine layers into them.

That is how biases, batch norm and the normalization of inputs cost no layer of their own.
"""

from dataclasses import dataclass
from math import prod

import numpy as np

from quant._graph import draft
from quant._graph.constant import Constant, compact
from quant._graph.draft import Operation, Value
from quant._graph.layers import (
    Add,
    Dense,
    DepthwiseConv,
    Multiply,
    Weighted,
)
from quant._graph.passes.affine import Affine, Terms, affine, broadcasts, is_padded, may_follow
from quant._graph.rewriter import ReadOnce, rule
from quant._graph.tensor import Shape
from xops.extend import Window


@dataclass(init=False)
class Weights:
    """The real constants of a weighted layer. Those that are given as plain arrays never train.

    Attributes:
        kernel: The weights, with the output channels first and the input channels last.
        bias: One for each output channel.
        learned_scale: Each output channel's scale, if the weights went through `fake_quantize`.
    """

    kernel: Constant
    bias: Constant
    learned_scale: np.ndarray | None

    def __init__(
        self,
        kernel: np.ndarray | Constant,
        bias: np.ndarray | Constant,
        learned_scale: np.ndarray | None = None,
    ):
        self.kernel, self.bias = Constant.of(kernel), Constant.of(bias)
        self.learned_scale = learned_scale


def weights_of(operation: Operation[Weighted]) -> Weights:
    """The constants of an operation that `weighted` built."""
    weights, bias = operation.operands["weights"], operation.operands["bias"]
    assert weights.constant is not None and bias.constant is not None
    kernel = weights.constant.map(lambda w: w.swapaxes(0, operation.layer.channel_axis))
    return Weights(kernel, bias.constant, weights.learned_scale)


def weighted(layer: Weighted, x: Value, weights: Weights) -> Value:
    """The result of a weighted layer with these constants."""
    swapped = weights.kernel.map(lambda w: w.swapaxes(0, layer.channel_axis))
    kernel = draft.constant(swapped, weights.learned_scale)
    return draft.apply(layer, x=x, weights=kernel, bias=draft.constant(weights.bias))


@rule(Affine)
def fold_into_earlier(operation: Operation[Affine], read_once: ReadOnce) -> Value | None:
    """Fold a bias or a batch norm into the weighted layer before it."""
    earlier, terms = operation.x.made_by(Weighted), _by_channel(operation)
    if earlier is None or terms is None or earlier.layer.activation or not read_once(operation.x):
        return None
    (scale, offset), weights = terms, weights_of(earlier)
    if scale.trains and not weights.kernel.trains:
        return None  # A fixed matrix would train.
    if not may_follow((weights.kernel, weights.bias), terms):
        return None
    by_output = scale.map(lambda a: a.reshape(-1, *[1] * (len(weights.kernel.shape) - 1)))
    kernel, bias = weights.kernel * by_output, weights.bias * scale + offset
    learned = weights.learned_scale
    learned = None if learned is None else learned * abs(scale.values)
    return weighted(earlier.layer, earlier.x, Weights(kernel, bias, learned))


@rule(Weighted)
def fold_into_later(operation: Operation[Weighted], read_once: ReadOnce) -> Value | None:
    """Fold the normalization of a weighted layer's input into that layer."""
    earlier = operation.x.made_by(Affine)
    if earlier is None or (terms := _by_input(operation.layer, earlier)) is None:
        return None
    (scale, offset), weights = terms, weights_of(operation)
    kernel, bias, learned_scale = weights.kernel, weights.bias, weights.learned_scale
    if any(x.is_rigid for x in (kernel, bias, *terms)) or (scale.trains and not kernel.trains):
        return None
    outputs, inputs = kernel.shape[0], kernel.shape[-1]
    if inputs > 1 and _has_outliers(scale.values):
        return None  # As batch norm gives a dead channel, whose weights would swamp the rest.

    x = earlier.x
    if is_padded(operation.layer) and not offset.is_zero:
        # Padding is zero after the offset, so that one addition has to stay.
        if scale.is_one or not scale.values.all() or _has_outliers(1 / scale.values):
            return None
        if not read_once(operation.x):
            return None
        x = affine(x, 1, offset.map(lambda a: a / scale.values))
        offset = Constant.of(np.zeros(offset.shape))

    def like_kernel(term: np.ndarray) -> np.ndarray:
        """The entries of a term that each output channel reads, shaped like the kernel."""
        groups = term.reshape(-1, inputs)
        by_output = groups.repeat(outputs // len(groups), 0)
        return by_output.reshape(outputs, *[1] * (len(kernel.shape) - 2), inputs)

    if learned_scale is not None:
        factors = compact(abs(like_kernel(scale.values)).reshape(outputs, inputs))
        if factors.shape[1] > 1:
            return None  # The learned grid would not survive.
        learned_scale = learned_scale * factors[:, 0]
    bias += (kernel * offset.map(like_kernel)).map(lambda a: a.reshape(outputs, -1).sum(1))
    kernel *= scale.map(like_kernel)
    return weighted(operation.layer, x, Weights(kernel, bias, learned_scale))


@rule(Affine)
def lower_affine(operation: Operation[Affine], _: ReadOnce) -> Value:
    """Compute what could not be folded, as a depthwise convolution or as a product and a sum.

    The convolution is one layer for two, and each of its channels has a scale of its own. The
    constant of a product has one scale for all, which outliers would swamp.
    """
    x, scale, offset = operation.x, operation.layer.scale, operation.layer.offset
    scales, shifts = not scale.is_one, not offset.is_zero
    by_channel = operation.layer.varies_only_by_channel
    if scales and not broadcasts(operation):
        if by_channel and len(x.shape) == 4 and (shifts or scale.values.size > 1):
            return _depthwise(x, scale, offset)
        if _has_outliers(scale.values):
            channels = x.shape[-1:] if by_channel else x.shape[1:]
            width = prod(x.shape[1:]) // prod(channels)
            images = draft.reshape(x, (x.shape[0], 1, width, prod(channels)))
            ones = Constant.of(np.ones(channels))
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
    return _vector(layer.scale, channels), _vector(layer.offset, channels)


def _by_input(reader: Weighted, operation: Operation[Affine]) -> Terms | None:
    """The terms as vectors over what a weighted layer sums, if they can be."""
    if not isinstance(reader, Dense) or reader.keep_num_dims:
        return _by_channel(operation)
    if broadcasts(operation):
        return None
    layer, shape = operation.layer, operation.result.shape
    scale, offset = (
        x.map(lambda a: np.broadcast_to(a, shape)) for x in (layer.scale, layer.offset)
    )
    return scale.map(np.ravel), offset.map(np.ravel)


def _vector(term: Constant, channels: Shape) -> Constant:
    return term.map(lambda a: np.broadcast_to(a.ravel(), channels))


def _has_outliers(values: np.ndarray) -> bool:
    """Whether the largest value is so large that a shared scale would leave the rest few bits."""
    sizes = abs(values[values != 0])
    return bool(sizes.size) and sizes.max() > 8 * np.quantile(sizes, 0.5, method="lower")


def _depthwise(images: Value, scale: Constant, offset: Constant) -> Value:
    channels = images.shape[3:]
    kernel = _vector(scale, channels).map(lambda a: a[:, None, None, None])
    bias = _vector(offset, channels)
    layer = DepthwiseConv(Window.over("convert", images.shape, (1, 1)))
    return weighted(layer, images, Weights(kernel, bias))
