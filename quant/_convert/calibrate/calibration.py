"""Choosing the parameters of each activation from a stream of batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import ceil, prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arrays.quantize import fake_quantize
from quant._calibration.observer import Observer
from quant._convert.calibrate.grids import Grid, given_grids, leaders_of
from quant._convert.data import Batch
from quant._convert.float_model import FloatModel
from quant._graph import layers
from quant._graph.graph import Graph
from quant._graph.target import Target
from quant._model import execution
from quant._tensor.params import QParams

# Larger batches are run in parts, so that a deep network's activations stay within about 1 GB.
_ACTIVATIONS_AT_ONCE = 2**28 // 4

# A row of logits that all lie below this is masked as a whole, so nobody reads its softmax.
_MASKED = -5e3


class Calibration(NamedTuple):
    """What a float model did on the calibration data.

    Attributes:
        grids: Of each float activation, and of each constant that must share an activation's.
        extremes: For each float tensor that has no other's values, the least and the greatest of
            zero and its values: two rows, with a column for each index of its last axis.
        least_peaks: For the result of each softmax, the least of its rows' greatest logits.
        largest_sums: For the result of each softmax, the largest sum of a row's exponentials,
            where the greatest counts as 1.
    """

    grids: dict[str, Grid]
    extremes: dict[str, np.ndarray]
    least_peaks: dict[str, float]
    largest_sums: dict[str, float]


def calibrate_activations(
    model: FloatModel, stream: Iterable[Batch], method: str, target: Target
) -> Calibration:
    """Run a model on all the data."""
    graph = model.graph
    leaders = leaders_of(model, target)
    chosen = {leaders[name]: grid for name, grid in given_grids(model, target).items()}
    # A layer that keeps its operands' parameters gives nothing outside their range.
    kept = {y for node in graph.nodes if target.shares_params(node.layer) for y in node.results}
    watched = tuple((x, leaders[x]) for x in leaders if x not in kept)

    observers = {leader: Observer(method=method) for _, leader in watched if leader not in chosen}
    constants = jax.device_put(model.constants)
    extremes: dict[str, np.ndarray] = {}
    peaks: dict[str, float] = {}
    sums: dict[str, float] = {}
    for inputs in in_parts(graph, stream):
        observers, *seen = _observe(graph, watched, observers, constants, model.pinned, inputs)
        ends, rows = jax.device_get(seen)  # This waits, or batches would pile up in the queue.
        for name, (low, high) in ends.items():
            lowest, highest = extremes.get(name, (low, high))
            extremes[name] = np.array([np.minimum(low, lowest), np.maximum(high, highest)], float)
        for name, (peak, total) in rows.items():
            peaks[name] = min(float(peak), peaks.get(name, np.inf))
            sums[name] = max(float(total), sums.get(name, 0))
    chosen |= {leader: Grid.of(observer.params()) for leader, observer in observers.items()}
    return Calibration({x: chosen[leader] for x, leader in leaders.items()}, extremes, peaks, sums)


@partial(jax.jit, static_argnames=["graph", "watched"])
def _observe(
    graph: Graph,
    watched: tuple[tuple[str, str], ...],
    observers: Mapping[str, Observer],
    constants: Mapping[str, Array],
    pinned: Mapping[str, QParams],
    inputs: Sequence[Array],
) -> tuple[dict[str, Observer], dict[str, tuple[Array, Array]], dict[str, tuple[Array, Array]]]:
    """Show each watched tensor to the observer of its leader, and measure it and all logits."""

    def after(name: str, value: Array) -> Array:
        return fake_quantize(value, pinned[name]) if name in pinned else value

    softmaxes = [node for node in graph.nodes if isinstance(node.layer, layers.Softmax)]
    wanted = [name for name, _ in watched if name not in constants]
    wanted += [node.operands["x"] for node in softmaxes]
    values = dict(
        zip(wanted, execution.in_float(graph, constants, inputs, wanted, after), strict=True)
    )
    values |= constants
    updated, ends = dict(observers), {}
    for name, leader in watched:
        ends[name] = _ends(values[name])
        if leader not in updated:
            continue
        # The extremes are all that "minmax" needs, which spares it a pass over the tensor.
        is_minmax = updated[leader]._options.method == "minmax"
        updated[leader] = updated[leader].update(
            jnp.stack(ends[name]) if is_minmax else values[name]
        )
    rows = {node.results[0]: _rows(values[node.operands["x"]]) for node in softmaxes}
    return updated, ends, rows


@jax.jit
def _ends(x: Array) -> tuple[Array, Array]:
    """The least and the greatest of zero and the finite values, along the last axis."""
    x = jnp.where(jnp.isfinite(x), x, 0)
    x = x if x.ndim > 1 else x[..., None]
    axes = range(x.ndim - 1)
    return x.min(axes, initial=0), x.max(axes, initial=0)


def _rows(logits: Array) -> tuple[Array, Array]:
    """The least peak of the rows that are not masked as a whole, and the largest sum."""
    peaks = logits.max(-1, keepdims=True)
    return jnp.where(peaks > _MASKED, peaks, np.inf).min(), jnp.exp(logits - peaks).sum(-1).max()


def in_parts(graph: Graph, stream: Iterable[Batch]) -> Iterator[Batch]:
    """The batches, split where they are too large to run at once."""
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
