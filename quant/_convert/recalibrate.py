"""`Model.recalibrate`: a quantized model's float graph, calibrated and quantized again."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast, get_args

import jax
import numpy as np

from quant._calibration.ranges import Method
from quant._convert.accuracy.scores import Reference
from quant._convert.accuracy.warnings import AccuracyWarning, accuracy_warnings
from quant._convert.calibrate.calibration import observe
from quant._convert.calibrate.grids import Grid, free_groups
from quant._convert.calibrate.ranges import CalibratedModel, hull, own_ranges
from quant._convert.data import Batch, Stream
from quant._convert.float_model import FLOAT32, FloatModel
from quant._convert.options import Feedback, checked_feedback, feedback_indices
from quant._convert.quantize.quantization import quantize_tensors
from quant._convert.recognize.integers import pixel_params
from quant._graph import layers
from quant._graph.graph import Calibration, Graph
from quant._graph.target import Limits, Target
from quant._graph.tensor import Tensor
from quant._litert.target import LITERT
from quant._model import batches, weights
from xops import extend

_SAMPLE_BATCH = 8
_HIDDEN = np.float32(-1e9)


def recalibrate(
    graph: Graph,
    stored: weights.Arrays,
    calibration: Iterable[Any],
    given: Mapping[str, np.ndarray],
    feedback: Feedback | None,
    method: Method | None,
) -> tuple[Graph, dict[str, np.ndarray]]:
    """The same graph and its constants, with new scales for the `given` float weights."""
    target = LITERT
    if not any(tensor.scale for tensor in graph.tensors.values()):
        raise ValueError(
            "recalibrate: the model must have scales, got a float model. `with_weights` changes "
            "its weights, and `convert` quantizes it."
        )
    if obstacle := next(_obstacles(graph, stored, target.limits(graph.runtime)), None):
        raise ValueError(
            f"recalibrate: the model must compute in int8, int16 or float32 and have no state, "
            f"got {obstacle}. `with_weights` changes its weights at the scales that it has."
        )
    known = graph.calibration or Calibration()
    method = cast(Method, known.method) if method is None else method
    extend.check_choice("recalibrate", "method", method, get_args(Method))
    model = _float_model(graph, stored, given, replace(known, method=method), feedback, target)
    data = Stream("recalibrate", calibration, partial(batches.nest_of, graph))
    batch_size = _SAMPLE_BATCH if batches.is_resizable(graph) else batches.own_size(graph)
    calibrated = observe(model, _checked_inputs(graph, data), method, batch_size)
    calibrated = _widen_to_extremes(calibrated, set(known.unclipped))
    one_scale = {name for name in model.constants if len(graph.tensors[name].scale) == 1}
    quantized = quantize_tensors(calibrated, one_scale)
    for message in accuracy_warnings(Reference(calibrated, method).trial(quantized)):
        warnings.warn(f"recalibrate: {message}", AccuracyWarning, stacklevel=3)
    return quantized.graph, quantized.stored


def _float_model(
    graph: Graph,
    stored: weights.Arrays,
    given: Mapping[str, np.ndarray],
    known: Calibration,
    feedback: Feedback | None,
    target: Target,
) -> FloatModel:
    """A quantized graph in floats, with the `given` weights. It remembers each tensor's dtype."""
    old = jax.device_get(weights.decode(graph, stored, {}))
    new = weights.for_each_tensor(graph, stored, jax.device_put(dict(given)))
    constants = old | jax.device_get(new)
    for name in known.cut_masks:  # Larger logits will need a lower value to hide them.
        constants[name] = np.where(old[name] == old[name].min(), _HIDDEN, constants[name])
    tensors = {
        name: replace(tensor, dtype=FLOAT32, scale=(), zero_point=())
        for name, tensor in graph.tensors.items()
        if tensor.is_real
    }
    pixels = [name for name in graph.inputs if _is_pixels(graph.tensors[name])]
    readers = (node for node in graph.nodes if node.operands.get("x") in pixels)
    pinned = {node.results[0]: pixel_params() for node in readers}
    learned = [graph.tensors[name] for name in known.learned if graph.tensors[name].scale]
    pinned |= {x.name: graph.params(x.name) for x in learned if x.name not in stored}
    scales = {x.name: _learned_scale(x, constants[x.name]) for x in learned if x.name in stored}
    float_graph = replace(graph, tensors={**graph.tensors, **tensors}, calibration=known)
    if feedback is not None:
        float_graph = replace(float_graph, feedback=_feedback_names(graph, float_graph, feedback))
    dtypes = {name: graph.tensors[name].dtype for name in tensors}
    return FloatModel(float_graph, target, constants, pinned, scales, {}, dtypes)


def _learned_scale(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    """The scales that `fake_quantize` gave some weights, but for channels that outgrew theirs."""
    rows = np.moveaxis(values, tensor.axis, 0).reshape(len(tensor.scale), -1)
    scale, limits = np.array(tensor.scale, np.float32), np.iinfo(np.int8)
    codes = np.rint(rows / scale[:, None])
    fits = (codes.min(1) >= limits.min) & (codes.max(1) <= limits.max)
    return np.where(fits, scale, abs(rows).max(1) / limits.max)


def _widen_to_extremes(calibrated: CalibratedModel, names: set[str]) -> CalibratedModel:
    """Give some tensors, and those that share their grids, the range of all their values."""
    ranges, grids = own_ranges(calibrated), dict(calibrated.grids)
    for group in free_groups(calibrated.model):
        if not names.isdisjoint(group):
            grids |= dict.fromkeys(group, Grid.over(*hull(ranges[name] for name in group)))
    return calibrated._replace(grids=grids)


def _feedback_names(graph: Graph, floats: Graph, given: Feedback) -> tuple[tuple[str, str], ...]:
    """The argument `feedback`, by name."""
    ports = ([floats.tensors[name] for name in names] for names in (graph.inputs, graph.outputs))
    indices = feedback_indices("recalibrate", given, graph.inputs, graph.output_names)
    places = checked_feedback("recalibrate", indices, *ports)
    pairs = tuple((graph.inputs[i], graph.outputs[j]) for i, j in sorted(places.items()))
    for x, y in pairs:
        if graph.tensors[x].dtype != graph.tensors[y].dtype:
            raise ValueError(
                "recalibrate: an input and the output that is fed back to it must have one dtype, "
                f"got {graph.tensors[x].dtype} in {x!r} and {graph.tensors[y].dtype} in {y!r}."
            )
    return pairs


def _is_pixels(tensor: Tensor) -> bool:
    return (tensor.kind, tensor.scale, tensor.zero_point) == ("uint8", (1.0,), (0,))


def _checked_inputs(graph: Graph, stream: Iterable[Batch]) -> Iterator[Batch]:
    """The same batches, unless one does not fit the graph's inputs or holds codes."""
    for batch in stream:
        batches.check_inputs(graph, batch)
        for name, x in zip(graph.inputs, batch, strict=True):
            tensor = graph.tensors[name]
            if tensor.is_real and x.dtype != np.float32 and not _is_pixels(tensor):
                raise TypeError(
                    f"recalibrate: calibration data must be floats, got dtype {x.dtype} for "
                    f"{name!r}. Codes would mean other values at the new scales."
                )
        yield batch


def _obstacles(graph: Graph, constants: Mapping[str, object], limits: Limits) -> Iterator[str]:
    """Describe each part of a graph that `convert` would not write, so cannot find scales for."""
    yield from (f"the state {variable.name!r}" for variable in graph.state)
    tensors, biases = graph.tensors, set()
    for node in graph.nodes:
        layer = node.layer
        if isinstance(layer, layers.Gated | layers.Svdf | layers.Detect):
            yield f"a layer {layer.label}"
        read = [tensors[name] for name in (*node.operands.values(), *node.results)]
        if isinstance(layer, layers.Cast | layers.EmbeddingLookup) and any(x.scale for x in read):
            yield f"a layer {layer.label}"
        if isinstance(layer, layers.Weighted):
            held = {role: x for role, x in node.operands.items() if role != "x"}
            if not constants.keys() >= set(held.values()) or held.get("bias") in biases:
                yield f"a {layer.label} whose weights are computed, or whose bias is shared"
            biases |= {held["bias"]} if "bias" in held else set()
        converts = isinstance(layer, layers.Quantize | layers.Dequantize)
        for tensor in read:
            name, is_constant = tensor.name, tensor.name in constants
            if not tensor.is_real:
                continue
            if name in biases:
                x = tensors[node.operands["x"]]
                bias = {**limits.bias_dtypes, FLOAT32: FLOAT32}.get(x.dtype)
                kinds = [] if bias is None else [bias.name]
            elif isinstance(layer, layers.Weighted) and is_constant:
                kinds = ["int8", "float32"]
            else:
                kinds = ["int8", "int16", "float32", *["uint8"] * (converts and not is_constant)]
            if tensor.kind not in kinds:
                yield f"{tensor.kind} in {name!r}"
            if tensor.fixed or (len(tensor.scale) > 1 and not isinstance(layer, layers.Weighted)):
                yield f"the constant {name!r} of a {layer.label}"
