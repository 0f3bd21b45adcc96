"""Equalization: the sizes of channels that differ widely move into the next layer's weights.

A tensor has one scale, so a channel that is far smaller than the others gets few codes. Between
two weighted layers, a channel may be divided by any positive number that the later layer
multiplies back.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from quant._convert.calibrate.grids import Grid, leaders_of
from quant._convert.calibrate.ranges import CalibratedModel
from quant._graph import layers
from quant._graph.graph import Graph, Node

# Channels are equalized if that would make the noise in the next layer so many times smaller.
_LEAST_GAIN = 12


class _Span(NamedTuple):
    """The `tensors` that hold a layer's channels, and the weighted `readers` that end them."""

    tensors: list[str]
    readers: list[Node]


def equalize(calibrated: CalibratedModel) -> CalibratedModel:
    """The same function, with channels of like ranges."""
    model = calibrated.model
    graph, constants, extremes = model.graph, dict(model.constants), dict(calibrated.extremes)
    grids, leaders = dict(calibrated.grids), leaders_of(model)
    readers = defaultdict(list)
    for node in graph.nodes:
        for name in node.operands.values():
            readers[name].append(node)
    untouchable = {*graph.outputs, *model.pinned, *model.learned_scales, *graph.shared}
    untouchable |= {name for name in constants if len(readers[name]) > 1}

    # Backwards, so that a depthwise reader's weights say how much each channel matters.
    for node in reversed(graph.nodes):
        layer, result = node.layer, node.results[0]
        if not isinstance(layer, layers.Weighted) or layer.activation not in (None, "relu"):
            continue
        if result not in extremes or (span := _span(graph, result, readers)) is None:
            continue
        touched = [x for n in (node, *span.readers) for x in n.operands.values() if x in constants]
        if not untouchable.isdisjoint([*span.tensors, *touched]):
            continue
        sizes = abs(extremes[result]).max(0)
        kernels = [
            _by_channel(n, constants[n.operands["weights"]], len(sizes)) for n in span.readers
        ]
        gains = np.sqrt(sum(np.sum(kernel.astype(float) ** 2, (0, 2)) for kernel in kernels))
        if (factors := _factors(sizes, gains)) is None:
            continue

        weights, bias = node.operands["weights"], node.operands["bias"]
        swapped = constants[weights].swapaxes(layer.channel_axis, -1) / factors
        constants[weights] = swapped.swapaxes(layer.channel_axis, -1)
        constants[bias] = constants[bias] / factors
        for reader, kernel in zip(span.readers, kernels, strict=True):
            name = reader.operands["weights"]
            constants[name] = (kernel * factors[:, None]).reshape(constants[name].shape)
        for name in extremes.keys() & span.tensors:
            extremes[name] = extremes[name] / np.resize(factors, extremes[name].shape[1])
            grid = Grid.over(extremes[name].min(), extremes[name].max())
            grids |= {x: grid for x in span.tensors if leaders[x] == leaders[name]}
    return calibrated._replace(
        model=model._replace(constants=constants), grids=grids, extremes=extremes
    )


def _factors(sizes: np.ndarray, gains: np.ndarray) -> np.ndarray | None:
    """What to divide channels of these sizes by, given how strongly each is read."""
    live = (sizes > 0) & (gains > 0)
    noise, least_noise = sizes.max() * np.linalg.norm(gains[live]), np.linalg.norm(sizes * gains)
    if not noise > _LEAST_GAIN * least_noise:
        return None
    # Afterwards each size is in proportion to its gain, which shares the burden with the weights.
    factors = np.ones_like(sizes)
    factors[live] = np.sqrt(sizes[live] / gains[live])
    factors[live] *= (sizes[live] / factors[live]).max() / sizes.max()  # The range stays.
    return factors.astype(np.float32)


def _span(graph: Graph, start: str, readers: Mapping[str, Sequence[Node]]) -> _Span | None:
    """Where a layer's channels go, if nothing on the way minds their scale."""
    span, channels = _Span([start], []), graph.tensors[start].shape[-1]
    for name in span.tensors:
        for node in readers.get(name, ()):
            if _reads_channels(graph, node, channels):
                span.readers.append(node)
            elif _passes_channels(graph, node, channels):
                span.tensors.append(node.results[0])
            else:
                return None
    return span


def _reads_channels(graph: Graph, node: Node, channels: int) -> bool:
    """Whether a node has weights that run over all the channels, perhaps repeatedly."""
    if not isinstance(node.layer, layers.Weighted):
        return False
    shapes = graph.operand_shapes(node)
    if isinstance(node.layer, layers.DepthwiseConv):
        return shapes["x"][-1] == channels
    is_dense = isinstance(node.layer, layers.Dense)
    is_grouped = shapes["weights"][-1] != shapes["x"][-1] and not is_dense
    return not is_grouped and shapes["weights"][-1] % channels == 0


def _passes_channels(graph: Graph, node: Node, channels: int) -> bool:
    """Whether scaling the channels of a node's operand scales those of its result."""
    layer, shape = node.layer, graph.tensors[node.results[0]].shape
    if isinstance(layer, layers.Reshape):
        return len(shape) > 1 and shape[-1] % channels == 0
    if isinstance(layer, layers.Pad):
        return not any(layer.widths[-1])
    if isinstance(layer, layers.Mean):
        rank = len(graph.tensors[node.operands["x"]].shape)
        return all(axis % rank != rank - 1 for axis in layer.axes)
    if isinstance(layer, layers.MaxPool | layers.AveragePool):
        return layer.activation in (None, "relu")
    return isinstance(
        layer, layers.Relu | layers.LeakyRelu | layers.ResizeBilinear | layers.ResizeNearest
    )


def _by_channel(reader: Node, weights: np.ndarray, channels: int) -> np.ndarray:
    """A reader's weights on three axes, of which the second runs over the channels."""
    is_depthwise = isinstance(reader.layer, layers.DepthwiseConv)
    return weights.reshape(-1, channels, weights.shape[-1] // channels if is_depthwise else 1)
