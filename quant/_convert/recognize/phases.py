"""A transposed convolution as a plain one, with channels for each phase of the stride.

LiteRT's TRANSPOSE_CONV is told its result's shape, which would fix the batch size.
"""

from math import prod

import numpy as np

from quant._convert.recognize.rules.slices import cut
from quant._graph import draft, layers
from quant._graph.draft import Operation, Value
from quant._graph.passes.weights import Weights, weighted, weights_of
from quant._graph.rewriter import ReadOnce, rule
from quant._ops.linear.transposed_conv import Phases


@rule(layers.TransposedConv)
def lower(operation: Operation[layers.TransposedConv], _: ReadOnce) -> Value:
    """Convolve, interleave the phases, and crop."""
    layer = operation.layer
    phases = Phases(layer.window, keeps_all=True)
    plain = layers.Conv(phases.window, activation=layer.activation)
    by_phase = weighted(plain, operation.x, _by_phase(weights_of(operation), phases))
    crop = {i: range(axis.kept.start, axis.kept.stop) for i, axis in enumerate(phases.axes, 1)}
    return cut(_interleave(by_phase, *layer.window.strides), crop)


def _by_phase(weights: Weights, phases: Phases) -> Weights:
    """The weights of the convolution whose channels are `(down, across, out)`."""

    def sort(w: np.ndarray) -> np.ndarray:
        kernel = np.asarray(phases.sort(np.moveaxis(w, 0, -1), np.zeros(1)))
        return np.ascontiguousarray(np.moveaxis(kernel, -1, 0))

    count, learned = prod(phases.forward.strides), weights.learned_scale
    return Weights(
        weights.kernel.map(sort),
        weights.bias.map(lambda b: np.tile(b, count)),
        None if learned is None else np.tile(learned, count),
    )


def _interleave(phases: Value, down: int, across: int) -> Value:
    batch, height, width, channels = phases.shape
    if down == across > 1:
        return draft.apply(layers.DepthToSpace(down), x=phases)
    if down > 1 and width > 1:
        rows = draft.reshape(phases, (batch * height, width, down, channels // down))
        phases = draft.apply(layers.Transpose((0, 2, 1, 3)), x=rows)
    shape = batch, height * down, width * across, channels // (down * across)
    return draft.reshape(phases, shape)
