"""The constants of a weighted layer, in one layout for every type of layer."""

from typing import NamedTuple

import numpy as np

from quant._graph import draft
from quant._graph.draft import Operation, Value
from quant._graph.layers import Weighted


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
