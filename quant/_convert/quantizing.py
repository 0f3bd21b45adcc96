"""From a float graph and its activations' grids to an int8 model that its runtime can run."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from quant._calibration import calibrate
from quant._convert.building import FloatModel
from quant._convert.calibrating import Grid
from quant._convert.mending import free_groups
from quant._graph import layers
from quant._graph.graph import Graph, Node
from quant._graph.target import Target
from quant._graph.tensor import Tensor, bias_scale
from quant._model.weights import BIAS_LIMIT

_CODES = np.dtype(np.int8)
_TINY = np.finfo(np.float32).tiny

# From this ratio of scales on, a product of one step saturates the result. Kernels refuse 256.
_SATURATING_RATIO = 255

# A bias that outweighs all products by so many steps of the result is a mask.
_MASKING_STEPS = 2**16


def within_limits(model: FloatModel, grids: Mapping[str, Grid], target: Target) -> dict[str, Grid]:
    """The grids, with those widened that are too fine for a kernel. Given ones cannot be."""
    grids = dict(grids)
    group_of = {name: group for group in free_groups(model, target) for name in group}
    for _ in model.graph.nodes:  # A wider grid may be shared with an earlier layer's operand.
        before = dict(grids)
        for _, name, least in too_fine(model, grids, target):
            wider = grids[name]._replace(scale=float(np.float32(least * 1.001)))
            grids |= dict.fromkeys(group_of.get(name, ()), wider)
        if grids == before:
            break
    return grids


def too_fine(
    model: FloatModel, grids: Mapping[str, Grid], target: Target
) -> Iterator[tuple[Node, str, float]]:
    """Each node whose kernel cannot take a tensor's scale, with that tensor and the least scale."""
    limits = target.limits(model.graph.runtime)

    def step(name: str) -> float:
        if name in grids:
            return grids[name].scale
        values = model.constants.get(name, np.zeros(0))  # A float input has no step.
        return (float(values.max(initial=0)) - float(values.min(initial=0))) / 255

    for node in model.graph.nodes:
        name, least = node.results[0], 0.0
        if isinstance(node.layer, layers.Softmax):
            name, least = node.operands["x"], limits.logit_scale
        elif (ratio := limits.ratios.get(type(node.layer))) and not _factor(model, node):
            steps = [step(x) for x in node.operands.values()]
            multiplies = isinstance(node.layer, layers.Multiply | layers.BatchMatMul)
            least = (prod(steps) if multiplies else max(steps)) / ratio
        if name in grids and grids[name].scale < least:
            yield node, name, least


def quantize_model(
    model: FloatModel,
    grids: Mapping[str, Grid],
    dtypes: Mapping[str, np.dtype],
    one_scale: Container[str],
) -> tuple[Graph, dict[str, np.ndarray]]:
    """The graph with every tensor's parameters, and the constants as codes.

    A tensor that has a grid is int8, unless it is among `dtypes`. Weights have a scale for each
    channel, unless they are among `one_scale`.
    """
    tensors, stored = dict(model.graph.tensors), dict(model.constants)
    for name, (scale, zero_point) in grids.items():
        dtype = dtypes.get(name, _CODES)
        shift = np.iinfo(dtype).min - np.iinfo(_CODES).min
        tensors[name] = _with_params(tensors[name], dtype, scale, zero_point + shift)
    readers = defaultdict(list)
    for node in model.graph.nodes:
        for role, name in node.operands.items():
            is_bias = role == "bias" and isinstance(node.layer, layers.Weighted)
            if name in stored and tensors[name].is_real and not is_bias:
                readers[name].append(node)
    for name, nodes in readers.items():
        if nodes[0].operands.get("weights") == name:
            chosen = _weights_and_biases(model, nodes, tensors, name not in one_scale)
        else:
            chosen = [_constant(model, nodes, name, tensors)]
        for tensor, codes in chosen:
            tensors[tensor.name], stored[tensor.name] = tensor, codes
    return replace(model.graph, tensors=tensors), stored


def real_values(graph: Graph, stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """What the codes of the quantized constants stand for."""

    def decode(tensor: Tensor) -> np.ndarray:
        steps = stored[tensor.name] - tensor.along_channels(tensor.zero_point)
        return (steps * tensor.along_channels(tensor.scale)).astype(np.float32)

    with np.errstate(over="ignore"):
        return {name: decode(graph.tensors[name]) for name in stored if graph.tensors[name].scale}


def _weights_and_biases(
    model: FloatModel, nodes: Sequence[Node], tensors: Mapping[str, Tensor], by_channel: bool
) -> list[tuple[Tensor, np.ndarray]]:
    """The symmetric weights that some nodes share, at scales that let each one's bias fit int32."""
    layer, weights = nodes[0].layer, tensors[nodes[0].operands["weights"]]
    assert isinstance(layer, layers.Weighted)
    rows = np.moveaxis(model.constants[weights.name], layer.channel_axis, 0)
    sizes = abs(rows).reshape(len(rows), -1)
    scale = model.learned_scales.get(weights.name, sizes.max(1) / np.iinfo(_CODES).max)
    live = scale >= _TINY
    # A channel of zeros takes a typical scale, which leaves it room to train.
    scale = np.where(live, scale, np.median(scale[live]) if live.any() else 2.0**-14)

    biases, most_ratio = [], 0.0
    for node in nodes:
        x, (y_scale,) = tensors[node.operands["x"]], tensors[node.results[0]].scale
        (x_scale,) = x.scale
        most_ratio = max(most_ratio, y_scale / x_scale)
        scale = np.maximum(scale, np.float64(_TINY / min(x_scale, 1) * 2))  # No subnormal product.
        if bias := node.operands.get("bias"):
            reach = sizes.sum(1, np.float64) * 255 * x_scale + _MASKING_STEPS * y_scale
            offsets = model.constants[bias].ravel().astype(np.float64).clip(-reach, reach)
            scale = np.maximum(scale, abs(offsets) / (x_scale * BIAS_LIMIT * 0.999))
            biases.append((x, tensors[bias], offsets))
    weights = replace(weights, axis=layer.channel_axis)
    weights = _with_params(weights, _CODES, scale if by_channel else scale.max())

    saturating = _saturating(weights, most_ratio)
    chosen = [(saturating, _encode(weights, model.constants[weights.name]))]
    for x, tensor, offsets in biases:
        exact_scale = np.multiply(x.scale, weights.scale)  # That of a mask is beyond `bias_scale`.
        sum_scale = np.where(exact_scale > 1e29, exact_scale, bias_scale(x, weights))
        codes = np.rint(offsets / sum_scale).astype(np.int32).reshape(tensor.shape)
        chosen.append((_with_params(tensor, np.int32, bias_scale(x, saturating)), codes))
    return chosen


def _constant(
    model: FloatModel, nodes: Sequence[Node], name: str, tensors: Mapping[str, Tensor]
) -> tuple[Tensor, np.ndarray]:
    """A constant that is no weight is calibrated like an activation, unless it has a grid."""
    tensor, result, real = tensors[name], tensors[nodes[0].results[0]], model.constants[name]
    if tensor.scale:
        return tensor, _encode(tensor, real)
    params = calibrate(real)
    # Zeros would get a scale of 1, which would coarsen an addition.
    scale = params.scale if real.any() or not result.scale else result.scale
    tensor = _with_params(tensor, _CODES, scale, params.zero_point)
    codes = _encode(tensor, real)
    if all(_factor(model, node) == name for node in nodes):
        pairs = [(n.results[0], x) for n in nodes for x in n.operands.values() if x != name]
        tensor = _saturating(
            tensor, max(tensors[y].scale[0] / tensors[x].scale[0] for y, x in pairs)
        )
    return tensor, codes


def _factor(model: FloatModel, node: Node) -> str | None:
    """The constant that a node multiplies by, if it does."""
    names = [name for name in node.operands.values() if name in model.constants]
    return names[0] if isinstance(node.layer, layers.Multiply) and len(names) == 1 else None


def _saturating(factor: Tensor, ratio: float) -> Tensor:
    """A factor with no larger scale than it takes to saturate, which changes no result.

    `ratio` is the scale of the result over that of the other operand.
    """
    scale = np.minimum(factor.scale, max(_SATURATING_RATIO * ratio, float(_TINY)))
    return _with_params(factor, _CODES, scale, factor.zero_point)


def _with_params(
    tensor: Tensor, dtype: DTypeLike, scale: ArrayLike, zero_point: ArrayLike = 0
) -> Tensor:
    scales, zero_points = np.broadcast_arrays(np.asarray(scale, np.float32).ravel(), zero_point)
    return replace(
        tensor,
        dtype=np.dtype(dtype),
        scale=tuple(scales.tolist()),
        zero_point=tuple(zero_points.tolist()),
    )


def _encode(tensor: Tensor, real: np.ndarray) -> np.ndarray:
    steps = np.rint(real.astype(np.float64) / tensor.along_channels(tensor.scale))
    codes, limits = steps + tensor.along_channels(tensor.zero_point), np.iinfo(tensor.dtype)
    return codes.clip(limits.min, limits.max).astype(tensor.dtype)
