"""`Model.recalibrate`: an int8 model's float graph, calibrated and quantized again."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from quant._convert.building import FloatModel
from quant._convert.calibrating import calibrate_activations
from quant._convert.finishing import finish
from quant._convert.integers import pixel_params
from quant._convert.judging import AccuracyWarning
from quant._convert.sampling import Sample
from quant._convert.stream import Batch, Stream
from quant._graph import layers
from quant._graph.graph import Graph
from quant._graph.tensor import Tensor
from quant._model import batches, weights
from quant._model.model import Model
from quant.tflite._target import LITERT

_SAMPLE_BATCH = 8


def recalibrate(model: Model, calibration: Iterable[Any], given: Mapping[str, np.ndarray]) -> Model:
    """A model with the same layers and tensors, and new scales for the `given` float weights."""
    graph = model._graph
    if obstacle := next(_obstacles(graph, model._stored), None):
        raise ValueError(
            f"recalibrate: the model must compute in int8 and have no state, got {obstacle}. "
            "`with_weights` changes its weights at the scales that it has."
        )
    constants = jax.device_get(weights.decode(graph, model._stored, {})) | dict(given)
    tensors = {
        name: replace(tensor, dtype=np.dtype(np.float32), scale=(), zero_point=())
        for name, tensor in graph.tensors.items()
        if tensor.is_real
    }
    pixels = [name for name in graph.inputs if _is_pixels(graph.tensors[name])]
    readers = (node for node in graph.nodes if node.operands.get("x") in pixels)
    pinned = {node.results[0]: pixel_params() for node in readers}
    float_graph = replace(graph, tensors={**graph.tensors, **tensors})
    floats = FloatModel(float_graph, constants, pinned, {}, {})
    activations = (graph.tensors[name] for name in (*graph.inputs, *graph.computed))
    dtypes = {x.name: x.dtype for x in activations if x.is_real and x.dtype != np.int8}
    one_scale = {name for name in constants if len(graph.tensors[name].scale) == 1}

    sample = Sample(_SAMPLE_BATCH if batches.is_resizable(graph) else batches.own_size(graph))
    stream = _fitting(graph, Stream("recalibrate", calibration, graph.inputs))
    calibrated = calibrate_activations(floats, sample.drawn_from(stream), "minmax", LITERT)
    result, complaints = finish(floats, calibrated, sample, LITERT, dtypes, one_scale)
    for complaint in complaints:
        warnings.warn(f"recalibrate: {complaint}", AccuracyWarning, stacklevel=3)
    return result


def _is_pixels(tensor: Tensor) -> bool:
    return (tensor.kind, tensor.scale, tensor.zero_point) == ("uint8", (1.0,), (0,))


def _fitting(graph: Graph, stream: Iterable[Batch]) -> Iterator[Batch]:
    for batch in stream:
        batches.check_inputs(graph, batch)
        for name, x in zip(graph.inputs, batch, strict=True):
            if x.dtype != np.float32 and not _is_pixels(graph.tensors[name]):
                raise TypeError(
                    f"recalibrate: calibration data must be floats, got dtype {x.dtype} for "
                    f"{name!r}. Codes would mean other values at the new scales."
                )
        yield batch


def _obstacles(graph: Graph, constants: Mapping[str, object]) -> Iterator[str]:
    """All that `convert` would not have written, and that so has no rule for its scales."""
    yield from (f"the state {variable.name!r}" for variable in graph.state)
    tensors, biases = graph.tensors, set()
    yield from (
        f"the input {x!r} of {tensors[x].kind}" for x in graph.inputs if not tensors[x].is_real
    )
    for node in graph.nodes:
        layer = node.layer
        if isinstance(layer, layers.Gated | layers.Svdf | layers.Detect | layers.Cast):
            yield f"a layer {layer.label}"
        if isinstance(layer, layers.Weighted):
            held = {role: x for role, x in node.operands.items() if role != "x"}
            if not constants.keys() >= set(held.values()) or held.get("bias") in biases:
                yield f"a {layer.label} whose weights are computed, or whose bias is shared"
            biases |= {held["bias"]} if "bias" in held else set()
        converts = isinstance(layer, layers.Quantize | layers.Dequantize)
        for name in (*node.operands.values(), *node.results):
            tensor, is_constant = tensors[name], name in constants
            if not tensor.is_real or (name in biases and tensor.dtype == np.int32):
                continue
            moves_floats = layer.keeps_params and tensor.kind == "float32"
            at_an_end = (converts and tensor.kind in ("float32", "uint8")) or moves_floats
            if tensor.kind != "int8" and (is_constant or not at_an_end):
                yield f"{tensor.kind} in {name!r}"
            if tensor.fixed or (len(tensor.scale) > 1 and not isinstance(layer, layers.Weighted)):
                yield f"the constant {name!r} of a {layer.label}"
    if not any(tensor.scale for tensor in tensors.values()):
        yield "a float model, which `convert` takes"


Model._recalibrate = staticmethod(recalibrate)
