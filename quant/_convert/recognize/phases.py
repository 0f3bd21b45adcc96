"""A transposed convolution as a plain one, with channels for each phase of the stride.

LiteRT's TRANSPOSE_CONV is told its result's shape, which would fix the batch size.
"""

from math import ceil

import numpy as np

from quant._convert.recognize.rules.slices import cut
from quant._graph import draft, layers
from quant._graph.draft import Operation, Value
from quant._graph.passes.weights import Weights, weighted, weights_of
from quant._graph.rewriter import ReadOnce, rule
from xops.extend import Window


@rule(layers.TransposedConv)
def lower(operation: Operation[layers.TransposedConv], _: ReadOnce) -> Value:
    """Convolve, interleave the phases, and crop."""
    x, window = operation.x, operation.layer.window
    weights = _by_phase(weights_of(operation), *window.strides)
    taps, padding, crop = weights.kernel.shape[1:3], [], {}
    for axis, stride in enumerate(window.strides):
        # The result is the cells from `start` to `end` of the uncropped one, which has a block
        # of `stride` cells for each position of the plain convolution.
        start = window.padding[axis][0]
        end = start + window.size[axis]
        first_block = min(start // stride, taps[axis] - 1)
        blocks_after = max(ceil(end / stride) - x.shape[axis + 1], 0)
        padding.append((taps[axis] - 1 - first_block, blocks_after))
        crop[axis + 1] = range(start - first_block * stride, end - first_block * stride)
    plain = Window.over("convert", x.shape, taps, (1, 1), padding)
    phases = weighted(layers.Conv(plain, activation=operation.layer.activation), x, weights)
    return cut(_interleave(phases, *window.strides), crop)


def _by_phase(weights: Weights, down: int, across: int) -> Weights:
    """The weights of the convolution whose channels are `(down, across, out)`."""
    outputs, height, width, inputs = weights.kernel.shape
    whole = np.pad(weights.kernel, [(0, 0), (0, -height % down), (0, -width % across), (0, 0)])
    split = whole.reshape(outputs, -1, down, ceil(width / across), across, inputs)
    flipped = split[:, ::-1, :, ::-1].transpose(2, 4, 0, 1, 3, 5)
    count, learned = down * across, weights.learned_scale
    return Weights(
        flipped.reshape(count * outputs, *flipped.shape[3:]),
        np.tile(weights.bias, count),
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
