"""Running a large batch a few examples at a time, so that activations stay in a CPU's cache."""

from collections.abc import Callable, Mapping
from math import ceil, prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from quant._model.graph import Graph, is_8_bit
from quant._tensor.params import fit
from quant._tensor.qarray import QArray, assemble

_ELEMENTS = 2**20
"""How large a chunk's largest tensor may be."""


def run_in_chunks(
    graph: Graph, run: Callable[[Mapping[str, Any]], list[Any]], given: Mapping[str, Any]
) -> list[Any]:
    """`run(given)`, which gives the graph's outputs from its inputs.

    Float models are left whole, so that `convert` can read them, and so is a batch on a mesh.
    """
    arrays = {name: _arrays(x) for name, x in given.items()}
    first = arrays[graph.inputs[0]][0]
    flowing = [graph.tensors[name] for name in (*graph.inputs, *(x.output for x in graph.layers))]
    largest = max(prod(tensor.shape) for tensor in flowing)
    count, most = first.shape[0], max(_ELEMENTS // largest, 1)
    meshes = [jax.sharding.get_abstract_mesh(), jax.typeof(first).sharding.mesh]
    quantized = any(map(is_8_bit, flowing)) and all(graph.tensors[y].batched for y in graph.outputs)
    large = isinstance(count, int) and count >= 2 * most
    alike = all(x.shape[0] == count for x in given.values())  # An input may have no batch axis.
    if not (quantized and large and alike and all(mesh.empty for mesh in meshes)):
        return run(given)
    steps = next((n for n in range(count // most, 2 * count // most) if count % n == 0), None)
    steps = steps or ceil(count / most)
    size = ceil(count / steps)

    def whole(arrays: Mapping[str, Any]) -> list[Any]:
        results = run({name: _value(graph, name, parts) for name, parts in arrays.items()})
        return [_arrays(y) for y in results]

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, steps * size - count)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(steps, size, *x.shape[1:])

    def chunked(arrays: Mapping[str, Any]) -> list[Any]:
        results = lax.map(whole, jax.tree.map(split, arrays))
        return jax.tree.map(lambda y: y.reshape(steps * size, *y.shape[2:])[:count], results)

    results = lax.platform_dependent(arrays, cpu=chunked, default=whole)
    return [_value(graph, name, parts) for name, parts in zip(graph.outputs, results, strict=True)]


def _arrays(value: Any) -> tuple[Array, Array | None]:
    """The parts of a value that have a row for each run. Parameters stay with the graph."""
    return (value.values, value._carrier) if isinstance(value, QArray) else (value, None)


def _value(graph: Graph, name: str, parts: tuple[Array, Array | None]) -> Any:
    values, carrier = parts
    if not is_8_bit(graph.tensors[name]):
        return values
    return assemble(values, fit("Model", graph.params(name), values.shape), carrier)
