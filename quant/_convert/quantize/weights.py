"""The scales and codes of weights, biases and other constants."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from quant._calibration.calibrate import calibrate
from quant._convert.calibrate.grids import PEAK_CODE, Grid
from quant._convert.float_model import FLOAT32, INT8, INT16, UINT8, FloatModel
from quant._graph import layers
from quant._graph.graph import Graph, Node
from quant._graph.tensor import Tensor, bias_scale

_TINY = np.finfo(np.float32).tiny


# A bias that outweighs all products by so many steps of an int8 or int16 result is a mask.
_MASKING_STEPS = {INT8: 2**16, INT16: 2**20}


def quantize_constants(
    model: FloatModel, grids: Mapping[str, Grid], one_scale: Container[str]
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
    for name, nodes in _with_copies(model, readers).items():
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


def _with_copies(model: FloatModel, readers: Mapping[str, list[Node]]) -> dict[str, list[Node]]:
    """The readers of each constant. Equal copies of a kernel count as one, to get equal codes."""
    shared = model.graph.shared
    joined: dict[str, list[Node]] = defaultdict(list)
    firsts: dict[object, str] = {}
    for name, nodes in readers.items():
        first = name
        if name in shared and nodes[0].operands.get("weights") == name:
            layout = model.constants[name].shape, shared[name].holders[name]._replace(name="")
            first = firsts.setdefault((shared[name].name, type(nodes[0].layer), layout), name)
        joined[first] += nodes
    return joined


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

    limits, biases, most_ratio = model.limits, [], 0.0
    for node in nodes:
        x, y = tensors[node.operands["x"]], tensors[node.results[0]]
        # Only the kernels of 8-bit codes limit the ratio. Floats keep their bias in float.
        most_ratio = max(most_ratio, y.scale[0] / x.scale[0] if x.dtype == INT8 else np.inf)
        if not x.scale:
            continue
        (x_scale,), (y_scale,) = x.scale, y.scale
        scale = np.maximum(scale, np.float64(_TINY / min(x_scale, 1) * 2))  # No subnormal product.
        if bias := node.operands.get("bias"):
            x_width = (2 ** (8 * x.dtype.itemsize) - 1) * x_scale
            reach = sizes.sum(1, np.float64) * x_width + _MASKING_STEPS[x.dtype] * y_scale
            offsets = model.constants[bias].ravel().astype(np.float64).clip(-reach, reach)
            scale = np.maximum(
                scale, abs(offsets) / (x_scale * limits.bias_limits[x.dtype] * 0.999)
            )
            biases.append((x, tensors[bias], offsets))
    weights = replace(weights, axis=layer.channel_axis)
    weights = _with_params(weights, INT8, scale if by_channel else scale.max())

    saturating = _saturating(weights, limits.saturating_ratios[INT8] * most_ratio)
    codes = _encode(weights, model.constants[weights.name])
    chosen = [(replace(saturating, name=node.operands["weights"]), codes) for node in nodes]
    for x, tensor, offsets in biases:
        exact_scale = np.multiply(x.scale, weights.scale)  # That of a mask is beyond `bias_scale`.
        sum_scale = np.where(exact_scale > 1e29, exact_scale, bias_scale(x, weights))
        codes = (
            np.rint(offsets / sum_scale).astype(limits.bias_dtypes[x.dtype]).reshape(tensor.shape)
        )
        chosen.append((_with_params(tensor, codes.dtype, bias_scale(x, saturating)), codes))
    return chosen


def _constant(
    model: FloatModel, nodes: Sequence[Node], name: str, tensors: Mapping[str, Tensor]
) -> tuple[Tensor, np.ndarray]:
    """A constant that is no weight is calibrated like an activation, unless it has a grid."""
    tensor, result, real = tensors[name], tensors[nodes[0].results[0]], model.constants[name]
    if tensor.scale:
        return tensor, _encode(tensor, real)
    dtype, is_factor = (
        model.dtype(name),
        all(constant_factor(model, node) == name for node in nodes),
    )
    if dtype == INT16:  # A single factor is one code, so that its product can be shifted far.
        scale, zero_point = abs(real).max() / (1 if is_factor else PEAK_CODE), 0
        scale = max(float(scale), float(_TINY))
    else:
        params = calibrate(real)
        scale, zero_point = float(params.scale), int(params.zero_point)
        if not real.any() and any(name in weight.holders for weight in model.graph.weights or ()):
            zero_point = 0  # A bias that is still zero may train either way.
    # Zeros have no scale of their own, and a large one would coarsen an addition.
    tensor = _with_params(tensor, dtype, scale if real.any() else result.scale or 1, zero_point)
    codes = _encode(tensor, real)
    if is_factor:
        pairs = [(n.results[0], x) for n in nodes for x in n.operands.values() if x != name]
        ratio = max(tensors[y].scale[0] / tensors[x].scale[0] for y, x in pairs)
        tensor = _saturating(tensor, model.limits.saturating_ratios[dtype] * ratio)
    return tensor, codes


def constant_factor(model: FloatModel, node: Node) -> str | None:
    """The constant that a node multiplies by, if it has one whose scale may be lowered."""
    names = [name for name in node.operands.values() if name in model.constants]
    if not isinstance(node.layer, layers.Multiply) or len(names) != 1:
        return None
    (name,) = names
    return None if model.dtype(name) == INT16 and model.constants[name].size > 1 else name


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
