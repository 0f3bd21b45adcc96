"""A float graph that rounds whichever tensors it is told to, all in one compiled program."""

from collections.abc import Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant import _ops
from quant._convert.building import FloatModel
from quant._convert.calibrating import Grid
from quant._graph import layers
from quant._graph.graph import Graph
from quant._model import runs
from quant._tensor.params import QParams

_JOINS = layers.Concatenate, layers.Pack
_REARRANGEMENTS = layers.Reshape, layers.Transpose, layers.Quantize


def simulate(
    model: FloatModel, grids: Mapping[str, Grid], batches: Sequence[Sequence[np.ndarray]]
) -> dict[str, np.ndarray]:
    """The outputs and their parts, where the activations that have `grids` are rounded to them."""
    graph = model.graph
    wanted = tuple(dict.fromkeys(x for y in graph.outputs for x in (y, *parts_of(graph, y))))
    table = np.array([grids.get(x, (0, 0)) for x in (*graph.inputs, *graph.computed)], np.float32)
    constants = jax.device_put(model.constants)
    results = [
        jax.device_get(_run(graph, constants, model.pinned, table, list(inputs), wanted))
        for inputs in batches
    ]
    return dict(zip(wanted, map(np.concatenate, zip(*results, strict=True)), strict=True))


def parts_of(graph: Graph, output: str) -> list[str]:
    """The activations that are joined into an output."""
    reached, parts = {output}, []
    for node in reversed(graph.nodes):
        if node.results[0] in reached and isinstance(node.layer, _JOINS + _REARRANGEMENTS):
            reached.update(node.operands.values())
            if isinstance(node.layer, _JOINS):
                parts += [x for x in node.operands.values() if graph.tensors[x].batched]
    return list(dict.fromkeys(parts))


@partial(jax.jit, static_argnames=["graph", "wanted"])
def _run(
    graph: Graph,
    constants: Mapping[str, Array],
    pinned: Mapping[str, QParams],
    table: Array,
    inputs: Sequence[Array],
    wanted: tuple[str, ...],
) -> list[Array]:
    """`table` has a scale and a zero point for each activation. A scale of 0 rounds nothing."""
    rows = {name: i for i, name in enumerate((*graph.inputs, *graph.computed))}
    # These only move values that are already rounded.
    moved = {
        n.results[0] for n in graph.nodes if isinstance(n.layer, layers.Reshape | layers.Transpose)
    }

    def after(name: str, value: Array) -> Array:
        if name in pinned:
            return _ops.fake_quantize(value, pinned[name])
        if name in moved or value.dtype != np.float32:
            return value
        return _round(value, table, np.int32(rows[name]))

    return runs.in_float(graph, constants, inputs, wanted, after)


@jax.jit
def _round(value: Array, table: Array, row: Array) -> Array:
    scale, zero_point = jax.lax.dynamic_index_in_dim(table, row, keepdims=False)
    steps = jax.lax.clamp(-128 - zero_point, jnp.rint(value / scale), 127 - zero_point)
    return jnp.where(scale > 0, steps * scale, value)
