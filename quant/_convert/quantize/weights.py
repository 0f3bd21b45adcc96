"""From a float graph and its activations' grids to a quantized one that its runtime can run."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from quant._calibration.calibrate import calibrate
from quant._convert.calibrate.grids import PEAK_CODE, Grid, free_groups
from quant._convert.float_model import FLOAT32, INT8, INT16, UINT8, FloatModel
from quant._graph import layers
from quant._graph.graph import Graph, Node
from quant._graph.target import Target
from quant._graph.tensor import Tensor, bias_scale
from quant._model.weights import BIAS_LIMIT

_TINY = np.finfo(np.float32).tiny

# From this ratio of scales on, a product of one step saturates the result. Kernels refuse 256.
_SATURATING_RATIO = 255

# The same for int16 codes times a code of 1. At 2**16 the kernel's shift would overflow.
_SATURATING_INT16_RATIO = 3 * 2**14


class _Sums(NamedTuple):
    """How a weighted layer holds its bias, for one width of activations.

    Attributes:
        dtype: That of the bias.
        limit: Its codes stay below this.
        masking_steps: A bias that outweighs all products by so many steps of the result is a mask.
    """

    dtype: type
    limit: int
    masking_steps: int


_SUMS = {INT8: _Sums(np.int32, BIAS_LIMIT, 2**16), INT16: _Sums(np.int64, 2**40, 2**20)}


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
        values = model.constants[name]
        return Grid.over(values.min(initial=0), values.max(initial=0), model.dtype(name)).scale

    for node in model.graph.nodes:
        layer, name, least = node.layer, node.results[0], 0.0
        operands = [x for role, x in node.operands.items() if role != "bias"]
        dtypes = {model.dtype(x) for x in (*operands, name)}
        ratio = (limits.int16_ratios if INT16 in dtypes else limits.ratios).get(type(layer))
        if FLOAT32 in dtypes:
            continue
        if isinstance(layer, layers.Softmax):
            name, least = node.operands["x"], limits.logit_scale
        elif ratio and not _factor(model, node):
            steps = list(map(step, operands))
            multiplies = isinstance(layer, layers.Multiply | layers.BatchMatMul | layers.Weighted)
            least = (prod(steps) if multiplies else max(steps)) / ratio
        if name in grids and grids[name].scale < least:
            yield node, name, least


def quantize_model(
    model: FloatModel,
    grids: Mapping[str, Grid],
    one_scale: Container[str],
) -> tuple[Graph, dict[str, np.ndarray]]:
    """The graph with every tensor's parameters, and the constants as codes.

    Weights have a scale for each channel, unless they are among `one_scale`.
    """
    tensors, stored = dict(model.graph.tensors), dict(model.constants)
    for name, grid in grids.items():
        zero_point = grid.zero_point + (128 if model.dtype(name) == UINT8 else 0)
        tensors[name] = _with_params(tensors[name], model.dtype(name), grid.scale, zero_point)
    readers = defaultdict(list)
    for node in model.graph.nodes:
        for role, name in node.operands.items():
            is_bias = role == "bias" and isinstance(node.layer, layers.Weighted)
            is_rounded = tensors[name].is_real and model.dtype(name) != FLOAT32
            if name in stored and is_rounded and not is_bias:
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
    """The symmetric weights that some nodes share, at scales that let each one's bias fit."""
    layer, weights = nodes[0].layer, tensors[nodes[0].operands["weights"]]
    assert isinstance(layer, layers.Weighted)
    rows = np.moveaxis(model.constants[weights.name], layer.channel_axis, 0)
    sizes = abs(rows).reshape(len(rows), -1)
    scale = model.learned_scales.get(weights.name, sizes.max(1) / np.iinfo(INT8).max)
    live = scale >= _TINY
    # A channel of zeros takes a typical scale, which leaves it room to train.
    scale = np.where(live, scale, np.median(scale[live]) if live.any() else 2.0**-14)

    biases, most_ratio = [], 0.0
    for node in nodes:
        x, y = tensors[node.operands["x"]], tensors[node.results[0]]
        # Only the kernels of 8-bit codes limit the ratio. Floats keep their bias in float.
        most_ratio = max(most_ratio, y.scale[0] / x.scale[0] if x.dtype == INT8 else np.inf)
        if not x.scale:
            continue
        (x_scale,), (y_scale,), sums = x.scale, y.scale, _SUMS[x.dtype]
        scale = np.maximum(scale, np.float64(_TINY / min(x_scale, 1) * 2))  # No subnormal product.
        if bias := node.operands.get("bias"):
            x_width = (2 ** (8 * x.dtype.itemsize) - 1) * x_scale
            reach = sizes.sum(1, np.float64) * x_width + sums.masking_steps * y_scale
            offsets = model.constants[bias].ravel().astype(np.float64).clip(-reach, reach)
            scale = np.maximum(scale, abs(offsets) / (x_scale * sums.limit * 0.999))
            biases.append((x, tensors[bias], offsets))
    weights = replace(weights, axis=layer.channel_axis)
    weights = _with_params(weights, INT8, scale if by_channel else scale.max())

    saturating = _saturating(weights, _SATURATING_RATIO * most_ratio)
    chosen = [(saturating, _encode(weights, model.constants[weights.name]))]
    for x, tensor, offsets in biases:
        exact_scale = np.multiply(x.scale, weights.scale)  # That of a mask is beyond `bias_scale`.
        sum_scale = np.where(exact_scale > 1e29, exact_scale, bias_scale(x, weights))
        codes = np.rint(offsets / sum_scale).astype(_SUMS[x.dtype].dtype).reshape(tensor.shape)
        chosen.append((_with_params(tensor, codes.dtype, bias_scale(x, saturating)), codes))
    return chosen


def _constant(
    model: FloatModel, nodes: Sequence[Node], name: str, tensors: Mapping[str, Tensor]
) -> tuple[Tensor, np.ndarray]:
    """A constant that is no weight is calibrated like an activation, unless it has a grid."""
    tensor, result, real = tensors[name], tensors[nodes[0].results[0]], model.constants[name]
    if tensor.scale:
        return tensor, _encode(tensor, real)
    dtype, is_factor = model.dtype(name), all(_factor(model, node) == name for node in nodes)
    if dtype == INT16:  # A single factor is one code, so that its product can be shifted far.
        scale, zero_point = abs(real).max() / (1 if is_factor else PEAK_CODE), 0
        scale = max(float(scale), float(_TINY))
    else:
        params = calibrate(real)
        scale, zero_point = float(params.scale), int(params.zero_point)
    # Zeros have no scale of their own, and a large one would coarsen an addition.
    tensor = _with_params(tensor, dtype, scale if real.any() else result.scale or 1, zero_point)
    codes = _encode(tensor, real)
    if is_factor:
        pairs = [(n.results[0], x) for n in nodes for x in n.operands.values() if x != name]
        ratio = max(tensors[y].scale[0] / tensors[x].scale[0] for y, x in pairs)
        most = _SATURATING_INT16_RATIO if dtype == INT16 else _SATURATING_RATIO
        tensor = _saturating(tensor, most * ratio)
    return tensor, codes


def _factor(model: FloatModel, node: Node) -> str | None:
    """The constant that a node multiplies by, if it has one whose scale may be lowered."""
    names = [name for name in node.operands.values() if name in model.constants]
    if not isinstance(node.layer, layers.Multiply) or len(names) != 1:
        return None
    return (
        None if model.dtype(names[0]) == INT16 and model.constants[names[0]].size > 1 else names[0]
    )


def _saturating(factor: Tensor, enough: float) -> Tensor:
    """A factor with no larger scale than is `enough` to saturate, which changes no result."""
    scale = np.minimum(factor.scale, max(enough, float(_TINY)))
    return _with_params(factor, factor.dtype, scale, factor.zero_point)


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
