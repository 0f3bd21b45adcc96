"""Choosing the parameters of each activation from a stream of batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import ceil
from typing import Any

import jax
import numpy as np
from jax import Array

from quant._calibration.observer import Observer
from quant._convert.building import FloatModel
from quant._model import batches, execution
from quant._model.graph import Graph
from quant._model.layers import LAYER_TYPES
from quant._ops.quantization import fake_quantize
from quant._tensor.params import QParams

# Larger batches are run in parts, so that a deep network's activations stay within about 1 GB.
_ACTIVATIONS_AT_ONCE = 2**28 // 4


def run(graph: Graph, constants: Any, pinned: Any, inputs: Sequence[Any]) -> dict[str, Array]:
    """Every tensor of a float model, rounded where training rounded it."""

    def after(name: str, value: Array) -> Array:
        return fake_quantize(value, pinned[name]) if name in pinned else value

    given = {name: after(name, x) for name, x in batches.split_real(graph, inputs).items()}
    return execution.run_in_float(graph, given | {k: v[None] for k, v in constants.items()}, after)


def calibrate_activations(
    model: FloatModel, stream: Iterable[Sequence[Any]], method: str
) -> dict[str, QParams]:
    """The parameters of each float input and layer output."""
    graph, leaders, fixed = model.graph, _leaders(model.graph), dict(model.pinned)
    for layer in graph.layers:
        if isinstance(rule := LAYER_TYPES[layer.kind].output, tuple):
            fixed[layer.output] = QParams(*rule)
    chosen = {leaders[name]: params for name, params in fixed.items()}

    # A layer that keeps its input's parameters gives nothing outside that input's range.
    made = [layer.output for layer in graph.layers if LAYER_TYPES[layer.kind].output == "own"]
    watched = tuple(
        (name, leaders[name])
        for name in (*graph.inputs, *made)
        if name in leaders and leaders[name] not in chosen
    )
    observers = {leader: Observer(method=method) for _, leader in watched}
    constants = jax.device_put(model.constants)
    for inputs in _in_parts(graph, stream):
        observers = _observe(graph, watched, observers, constants, model.pinned, inputs)
        jax.block_until_ready(observers)  # Or batches would pile up in the queue.
    chosen |= {leader: observer.params() for leader, observer in observers.items()}
    return {name: chosen[leader] for name, leader in leaders.items()}


@partial(jax.jit, static_argnames=["graph", "watched"])
def _observe(
    graph: Graph, watched: Any, observers: Mapping[str, Observer], *operands: Any
) -> dict[str, Observer]:
    values, updated = run(graph, *operands), dict(observers)
    for name, leader in watched:
        updated[leader] = updated[leader].update(values[name])
    return updated


def _leaders(graph: Graph) -> dict[str, str]:
    """For each float activation, one name for all that must share its parameters."""
    leaders = {name: name for name in graph.inputs}
    for layer in graph.layers:
        if graph.tensors[layer.output].dtype != np.float32:
            continue
        leaders[layer.output] = layer.output
        if LAYER_TYPES[layer.kind].output in ("input's", "shared"):
            merged = {leaders[name] for name in layer.inputs}
            leaders = {k: layer.output if v in merged else v for k, v in leaders.items()}
    return leaders


def _in_parts(graph: Graph, stream: Iterable[Sequence[Any]]) -> Iterator[Sequence[Any]]:
    each = sum(int(np.prod(t.shape)) for t in graph.tensors.values() if t.batched)
    most = max(_ACTIVATIONS_AT_ONCE // each, 1)
    for inputs in stream:
        count = len(inputs[0])
        if count <= most or any(_is_split(x) for x in inputs):
            yield inputs
            continue
        size = ceil(count / ceil(count / most))  # Even parts compile fewer shapes.
        yield from ([x[i : i + size] for x in inputs] for i in range(0, count, size))


def _is_split(x: Any) -> bool:
    return isinstance(x, Array) and not x.is_fully_replicated
