"""From a float graph and its activations' parameters to an int8 model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from quant._calibration.arrays import calibrate
from quant._convert.building import FloatModel
from quant._model.graph import along_channels
from quant._model.layers import LAYER_TYPES
from quant._model.model import Model, assemble_model
from quant._model.weights import BIAS_LIMIT, bias_scale
from quant._tensor.params import QParams

_TINY = np.finfo(np.float32).tiny


def quantize_model(model: FloatModel, activations: Mapping[str, QParams]) -> Model:
    tensors, stored = dict(model.graph.tensors), {}

    def declare(name: str, dtype: Any, scale: Any, zero_point: Any = 0, axis: int = 0) -> None:
        scale, zero_point = np.broadcast_arrays(np.float32(scale).ravel(), zero_point)
        params = {"scale": tuple(scale.tolist()), "zero_point": tuple(zero_point.tolist())}
        tensor = tensors[name] = replace(tensors[name], dtype=np.dtype(dtype), axis=axis, **params)  # type: ignore[arg-type]
        if name in model.constants:
            steps = model.constants[name].astype(np.float64) / along_channels(tensor, scale)
            codes = np.rint(steps) + along_channels(tensor, zero_point)
            stored[name] = codes.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)

    for name, params in activations.items():
        declare(name, np.int8, params.scale, params.zero_point)
    for layer in model.graph.layers:
        layer_type = LAYER_TYPES[layer.kind]
        if layer_type.weighted:
            x, weights, bias = layer.inputs
            scale = _weight_scale(
                model, weights, bias, layer_type.channel_axis, tensors[x].scale[0]
            )
            declare(weights, np.int8, scale, axis=layer_type.channel_axis)
            declare(bias, np.int32, bias_scale(tensors[x], tensors[weights]))
            continue
        for name in model.constants.keys() & layer.inputs:
            params = calibrate(model.constants[name])
            blank = not model.constants[name].any()  # Its scale of 1 would coarsen an addition.
            declare(
                name,
                np.int8,
                tensors[layer.output].scale if blank else params.scale,
                params.zero_point,
            )
    return assemble_model(replace(model.graph, tensors=tensors), jax.device_put(stored))


def _weight_scale(model: FloatModel, weights: str, bias: str, axis: int, x_scale: float) -> Any:
    """One scale for each output channel, wide enough for its bias to fit int32."""
    rows = np.moveaxis(model.constants[weights], axis, 0)
    scale = model.weight_scales.get(weights, abs(rows).reshape(len(rows), -1).max(1) / 127)
    live = scale >= _TINY
    # A channel of zeros takes a typical scale, which leaves it room to train.
    scale = np.where(live, scale, np.median(scale[live]) if live.any() else 2.0**-14)
    least = abs(model.constants[bias].astype(np.float64)) / (x_scale * BIAS_LIMIT * 0.999)
    return np.maximum(scale, np.maximum(least, _TINY / min(x_scale, 1) * 2))
