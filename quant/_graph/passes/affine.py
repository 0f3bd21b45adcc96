"""`x * scale + offset` for constants, while it looks for a layer to fold into."""

from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from quant._graph import draft
from quant._graph.draft import Operation, Value
from quant._graph.layers import Add, DepthwiseConv, Layer, Multiply
from quant._graph.passes.weights import Weights, weighted
from quant._graph.rewriter import ReadOnce, rule
from quant._graph.tensor import Shape
from xops.extend import Window


@dataclass(frozen=True, eq=False)
class Affine(Layer):
    """`x * scale + offset`. Only drafts have this layer: `lower` turns it into a model's.

    Both terms are float64 at the rank of `x`, with size 1 on each axis along which they are equal.
    """

    label = "AFFINE"

    scale: np.ndarray
    offset: np.ndarray

    def shape(self, x: Shape) -> Shape:
        return np.broadcast_shapes(x, self.scale.shape, self.offset.shape)

    @property
    def varies_only_by_channel(self) -> bool:
        """Whether both terms are equal along every axis but the last."""
        return prod(self.scale.shape[:-1]) == prod(self.offset.shape[:-1]) == 1


def affine(x: Value, scale: ArrayLike = 1.0, offset: ArrayLike = 0.0) -> Value:
    """`x * scale + offset`, for constants that broadcast against `x`."""
    scale = compact(np.array(scale, np.float64, ndmin=len(x.shape)))
    offset = compact(np.array(offset, np.float64, ndmin=len(x.shape)))
    return draft.apply(Affine(scale, offset), x=x)


def broadcasts(operation: Operation[Affine]) -> bool:
    """Whether the terms make the result larger than `x`."""
    return operation.result.shape != operation.x.shape


def compact(x: np.ndarray, rtol: float = 0.0) -> np.ndarray:
    """`x` with size 1 on each axis along which it does not change."""
    for axis in range(x.ndim):
        if x.shape[axis] > 1:
            first = x.take([0], axis)
            if np.allclose(x, first, rtol=rtol, atol=0, equal_nan=True):
                x = first
    return x


def is_one(scale: np.ndarray) -> bool:
    """Whether a scale is 1 everywhere, up to float32's rounding."""
    return np.allclose(scale, 1, rtol=0, atol=2e-7)


def has_outliers(values: np.ndarray) -> bool:
    """Whether the largest would leave most of the others few bits of a shared scale."""
    sizes = abs(values[values != 0])
    return bool(sizes.size) and sizes.max() > 8 * np.quantile(sizes, 0.5, method="lower")


@rule(Affine)
def lower(operation: Operation[Affine], _: ReadOnce) -> Value:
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
        if has_outliers(scale):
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


def _depthwise(images: Value, scale: np.ndarray, offset: np.ndarray) -> Value:
    channels = images.shape[3:]
    kernel = np.broadcast_to(scale.ravel(), channels)[:, None, None, None]
    bias = np.broadcast_to(offset.ravel(), channels)
    layer = DepthwiseConv(Window.over("convert", images.shape, (1, 1)))
    return weighted(layer, images, Weights(kernel, bias))
