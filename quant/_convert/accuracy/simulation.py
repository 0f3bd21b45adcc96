"""A float graph that rounds whichever tensors it is told to, all in one compiled program."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arrays.quantize import fake_quantize
from quant._convert.calibrate.grids import Grid
from quant._convert.float_model import FloatModel
from quant._graph import layers
from quant._graph.graph import Graph, Node
from quant._model import execution
from quant._tensor.params import QParams

_JOINS = layers.Concatenate, layers.Pack
_REARRANGEMENTS = layers.Reshape, layers.Transpose, layers.Quantize, layers.Dequantize

BY_ROW = Grid(1.0, 0)
"""The grid of what a hybrid layer reads. It finds its own scales, so only having one counts."""


def simulate(
    model: FloatModel,
    grids: Mapping[str, Grid],
    batches: Sequence[Sequence[np.ndarray]],
    hybrids: Mapping[str, layers.Layer] = MappingProxyType({}),
    also: Sequence[str] = (),
) -> dict[str, np.ndarray]:
    """The outputs and their parts, where the activations that have `grids` are rounded to them.

    `hybrids` has the layers with hybrid weights, each under the probe that it reads. `also` names
    more tensors to return.
    """
    graph = model.graph
    parts = (x for y in graph.outputs for x in (y, *parts_of(graph, y)))
    wanted = tuple(dict.fromkeys((*parts, *also)))
    names = (*graph.inputs, *graph.computed)
    table = np.array(
        [(grids[x].scale, *grids[x].steps) if x in grids else (0, 0, 0) for x in names], np.float32
    )
    by_row = tuple((name, isinstance(layer, layers.Dense)) for name, layer in hybrids.items())
    constants = jax.device_put(model.constants)
    results = [
        jax.device_get(_run(graph, constants, model.pinned, table, list(inputs), wanted, by_row))
        for inputs in batches
    ]
    return dict(zip(wanted, map(np.concatenate, zip(*results, strict=True)), strict=True))


def with_probes(
    model: FloatModel, nodes: Iterable[Node]
) -> tuple[FloatModel, dict[tuple[str, str], str]]:
    """A model in which these nodes read probes: copies that can be rounded for them alone.

    The probes' names come with it, under each node's first result and the operand's role.
    """
    graph, chosen = model.graph, {node.results[0] for node in nodes}
    tensors, all_nodes, probes = dict(graph.tensors), [], {}
    for node in graph.nodes:
        first, operands = node.results[0], dict(node.operands)
        for role, name in node.operands.items():
            if first in chosen and name not in model.constants and tensors[name].is_real:
                probe = probes[first, role] = operands[role] = f"{first} reads {role}"
                tensors[probe] = replace(tensors[name], name=probe)
                all_nodes.append(Node(layers.Quantize(), {"x": name}, (probe,)))
        all_nodes.append(replace(node, operands=operands))
    return model._replace(graph=replace(graph, tensors=tensors, nodes=tuple(all_nodes))), probes


def parts_of(graph: Graph, output: str) -> list[str]:
    """The activations that are joined into an output."""
    reached, parts = {output}, []
    for node in reversed(graph.nodes):
        if node.results[0] in reached and isinstance(node.layer, _JOINS + _REARRANGEMENTS):
            reached.update(node.operands.values())
            if isinstance(node.layer, _JOINS):
                parts += [x for x in node.operands.values() if graph.tensors[x].batched]
    return list(dict.fromkeys(parts))


@partial(jax.jit, static_argnames=["graph", "wanted", "by_row"])
def _run(
    graph: Graph,
    constants: Mapping[str, Array],
    pinned: Mapping[str, QParams],
    table: Array,
    inputs: Sequence[Array],
    wanted: tuple[str, ...],
    by_row: tuple[tuple[str, bool], ...],
) -> list[Array]:
    """`table` has each activation's scale and its ends in steps. A scale of 0 rounds nothing."""
    rows = {name: i for i, name in enumerate((*graph.inputs, *graph.computed))}
    # These only move values that are already rounded.
    moved = {
        n.results[0] for n in graph.nodes if isinstance(n.layer, layers.Reshape | layers.Transpose)
    }

    is_dense = dict(by_row)

    def after(name: str, value: Array) -> Array:
        if name in pinned:
            return fake_quantize(value, pinned[name])
        if name in moved or value.dtype != np.float32:
            return value
        if name in is_dense:
            return jnp.where(table[rows[name], 0] > 0, _round_by_row(value, is_dense[name]), value)
        return _round(value, table, np.int32(rows[name]))

    return execution.in_float(graph, constants, inputs, wanted, after)


@jax.jit
def _round(value: Array, table: Array, row: Array) -> Array:
    scale, low, high = jax.lax.dynamic_index_in_dim(table, row, keepdims=False)
    return jnp.where(scale > 0, jax.lax.clamp(low, jnp.rint(value / scale), high) * scale, value)


def _round_by_row(value: Array, is_dense: bool) -> Array:
    """To 8 bits, with a scale for each row of a dense layer or for each image of a convolution."""
    axes = -1 if is_dense else tuple(range(1, value.ndim))
    width = value.max(axes, keepdims=True, initial=0) - value.min(axes, keepdims=True, initial=0)
    scale = jnp.where(width > 0, width / 255, 1)
    return jnp.rint(value / scale) * scale
