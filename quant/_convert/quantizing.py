"""From a float graph and its activations' parameters to an int8 model."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from quant._calibration import calibrate
from quant._convert.building import FloatModel
from quant._graph.graph import Node
from quant._graph.layers import Weighted
from quant._graph.tensor import Tensor, bias_scale
from quant._model.model import Model, new_model
from quant._model.weights import BIAS_LIMIT
from quant._tensor.params import QParams

_CODES = np.dtype(np.int8)
_TINY = np.finfo(np.float32).tiny


def quantize_model(model: FloatModel, activations: Mapping[str, QParams]) -> Model:
    """Give every tensor its parameters, and turn the constants into codes."""
    tensors = dict(model.graph.tensors)
    for name, params in activations.items():
        tensors[name] = _with_params(tensors[name], _CODES, params.scale, params.zero_point)
    for node in model.graph.nodes:
        if isinstance(node.layer, Weighted):
            chosen = _weights_and_bias(model, node, node.layer.channel_axis, tensors)
        else:
            names = [name for name in node.operands.values() if name in model.constants]
            chosen = [_constant(model, tensors[name], tensors[node.results[0]]) for name in names]
        tensors |= {tensor.name: tensor for tensor in chosen}
    stored = {name: _encode(tensors[name], real) for name, real in model.constants.items()}
    return new_model(replace(model.graph, tensors=tensors), stored)


def _weights_and_bias(
    model: FloatModel, node: Node, axis: int, tensors: Mapping[str, Tensor]
) -> list[Tensor]:
    """Symmetric weights, with a scale for each output channel that lets its bias fit int32."""
    x, weights, bias = (tensors[node.operands[role]] for role in ("x", "weights", "bias"))
    rows = np.moveaxis(model.constants[weights.name], axis, 0)
    largest = abs(rows).reshape(len(rows), -1).max(1)
    scale = model.learned_scales.get(weights.name, largest / np.iinfo(_CODES).max)
    live = scale >= _TINY
    # A channel of zeros takes a typical scale, which leaves it room to train.
    scale = np.where(live, scale, np.median(scale[live]) if live.any() else 2.0**-14)

    (x_scale,) = x.scale
    for_bias = abs(model.constants[bias.name].astype(np.float64)) / (x_scale * BIAS_LIMIT * 0.999)
    for_normal_product = _TINY / min(x_scale, 1) * 2
    scale = np.maximum(scale, np.maximum(for_bias, for_normal_product))
    weights = _with_params(replace(weights, axis=axis), _CODES, scale)
    return [weights, _with_params(bias, np.int32, bias_scale(x, weights))]


def _constant(model: FloatModel, tensor: Tensor, result: Tensor) -> Tensor:
    """A constant that is no weight is calibrated like an activation."""
    real = model.constants[tensor.name]
    params = calibrate(real)
    # Zeros would get a scale of 1, which would coarsen an addition.
    scale = params.scale if real.any() else result.scale
    return _with_params(tensor, _CODES, scale, params.zero_point)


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
