"""Choosing the parameters of each activation from a stream of batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import ceil, prod

import jax
import numpy as np
from jax import Array

from quant import _ops
from quant._calibration import Observer
from quant._convert.building import FloatModel
from quant._convert.stream import Batch
from quant._graph.graph import Graph
from quant._graph.target import Target
from quant._model import runs
from quant._tensor.params import QParams

# Larger batches are run in parts, so that a deep network's activations stay within about 1 GB.
_ACTIVATIONS_AT_ONCE = 2**28 // 4


@partial(jax.jit, static_argnames=["graph", "wanted"])
def run(
    graph: Graph,
    constants: Mapping[str, Array],
    pinned: Mapping[str, QParams],
    inputs: Sequence[Array],
    wanted: tuple[str, ...],
) -> list[Array]:
    """Some tensors of a float model, each rounded where training rounded it."""

    def after(name: str, value: Array) -> Array:
        return _ops.fake_quantize(value, pinned[name]) if name in pinned else value

    return runs.in_float(graph, constants, inputs, wanted, after)


def calibrate_activations(
    model: FloatModel, stream: Iterable[Batch], method: str, target: Target
) -> dict[str, QParams]:
    """The parameters of each float input and each float result of a layer."""
    graph = model.graph
    leaders = _leaders(graph, target)
    chosen = {leaders[name]: params for name, params in model.pinned.items()}
    # A layer that keeps its operands' parameters gives nothing outside their range.
    sources = list(graph.inputs)
    for node in graph.nodes:
        if fixed := target.fixed_params.get(type(node.layer)):
            chosen |= {leaders[name]: QParams(*fixed) for name in node.results}
        elif not target.shares_params(node.layer):
            sources += [name for name in node.results if name in leaders]
    watched = tuple((name, leaders[name]) for name in sources if leaders[name] not in chosen)

    observers = {leader: Observer(method=method) for _, leader in watched}
    constants = jax.device_put(model.constants)
    for inputs in _in_parts(graph, stream):
        observers = _observe(graph, watched, observers, constants, model.pinned, inputs)
        jax.block_until_ready(observers)  # Or batches would pile up in the queue.
    chosen |= {leader: observer.params() for leader, observer in observers.items()}
    return {name: chosen[leader] for name, leader in leaders.items()}


@partial(jax.jit, static_argnames=["graph", "watched"])
def _observe(
    graph: Graph,
    watched: tuple[tuple[str, str], ...],
    observers: Mapping[str, Observer],
    constants: Mapping[str, Array],
    pinned: Mapping[str, QParams],
    inputs: Sequence[Array],
) -> dict[str, Observer]:
    """Show each watched tensor to the observer of its leader."""
    values = run(graph, constants, pinned, inputs, tuple(name for name, _ in watched))
    updated = dict(observers)
    for (_, leader), value in zip(watched, values, strict=True):
        updated[leader] = updated[leader].update(value)
    return updated


def _leaders(graph: Graph, target: Target) -> dict[str, str]:
    """For each float activation, one name for all that must share its parameters."""
    activations = (*graph.inputs, *graph.computed)
    parents = {name: name for name in activations if graph.tensors[name].dtype == np.float32}

    def leader(name: str) -> str:
        while parents[name] != name:
            parents[name] = parents[parents[name]]  # Halve the way for the next time.
            name = parents[name]
        return name

    for node in graph.nodes:
        if target.shares_params(node.layer) and node.results[0] in parents:
            for name in (*node.operands.values(), *node.results):
                parents[leader(name)] = leader(node.results[0])
    return {name: leader(name) for name in parents}


def _in_parts(graph: Graph, stream: Iterable[Batch]) -> Iterator[Batch]:
    each = sum(prod(tensor.shape) for tensor in graph.tensors.values() if tensor.batched)
    most = max(_ACTIVATIONS_AT_ONCE // each, 1)
    for inputs in stream:
        count = len(inputs[0])
        if count <= most or any(map(_is_split, inputs)):
            yield inputs
            continue
        size = ceil(count / ceil(count / most))  # Even parts compile fewer shapes.
        yield from ([x[i : i + size] for x in inputs] for i in range(0, count, size))


def _is_split(x: Array | np.ndarray) -> bool:
    return isinstance(x, Array) and not x.is_fully_replicated
