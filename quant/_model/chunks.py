"""Running a large batch a few examples at a time, so that activations stay in a CPU's cache."""

from collections.abc import Callable, Mapping
from math import ceil, prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from quant._model.graph import Graph, Layer, is_8_bit
from quant._tensor.params import fit
from quant._tensor.qarray import QArray, assemble

_BYTES = 12 * 2**20
"""How much memory a layer may use on a chunk. Much less would leave threads idle."""


def run_in_chunks(
    graph: Graph, run: Callable[[Mapping[str, Any]], list[Any]], given: Mapping[str, Any]
) -> list[Any]:
    """`run(given)`, which gives the graph's outputs from its inputs.

    Float models are left whole, so that `convert` can read them, and so is a batch on a mesh.
    """
    arrays = {name: _arrays(x) for name, x in given.items()}
    first = arrays[graph.inputs[0]][0]
    flowing = [graph.tensors[name] for name in (*graph.inputs, *(x.output for x in graph.layers))]
    largest = max([1, *(_working_bytes(graph, layer) for layer in graph.layers)])
    count, most = first.shape[0], max(_BYTES // largest, 1)
    meshes = [jax.sharding.get_abstract_mesh(), jax.typeof(first).sharding.mesh]
    quantized = any(map(is_8_bit, flowing)) and all(graph.tensors[y].batched for y in graph.outputs)
    large = isinstance(count, int) and count > most
    alike = all(x.shape[0] == count for x in given.values())  # An input may have no batch axis.
    if not (quantized and large and alike and all(mesh.empty for mesh in meshes)):
        return run(given)
    fewest = ceil(count / most)
    steps = next((n for n in range(fewest, 2 * fewest) if count % n == 0), fewest)
    size = ceil(count / steps)

    def whole(arrays: Mapping[str, Any]) -> list[Any]:
        results = run({name: _value(graph, name, parts) for name, parts in arrays.items()})
        return [_arrays(y) for y in results]

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, steps * size - count)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(steps, -1)  # Flat, so that XLA cannot pick a layout that costs a copy.

    def one_chunk(flat: Mapping[str, Any]) -> list[Any]:
        return whole(jax.tree.map(lambda x, like: x.reshape(size, *like.shape[1:]), flat, arrays))

    def chunked(arrays: Mapping[str, Any]) -> list[Any]:
        results = lax.map(one_chunk, jax.tree.map(split, arrays))
        return jax.tree.map(lambda y: y.reshape(steps * size, *y.shape[2:])[:count], results)

    results = lax.platform_dependent(arrays, cpu=chunked, default=whole)
    return [_value(graph, name, parts) for name, parts in zip(graph.outputs, results, strict=True)]


def _working_bytes(graph: Graph, layer: Layer) -> int:
    """What one run of a layer holds at once: its input or output in int32, and any patches."""
    source, shape = (graph.tensors[name].shape for name in (layer.inputs[0], layer.output))
    patch = prod(graph.tensors[layer.inputs[1]].shape[1:]) if layer.kind == "CONV_2D" else 0
    return 4 * max(prod(source), prod(shape)) + patch * prod(shape[:-1])


def _arrays(value: Any) -> tuple[Array, Array | None]:
    """The parts of a value that have a row for each run. Parameters stay with the graph."""
    return (value.values, value._carrier) if isinstance(value, QArray) else (value, None)


def _value(graph: Graph, name: str, parts: tuple[Array, Array | None]) -> Any:
    values, carrier = parts
    if not is_8_bit(graph.tensors[name]):
        return values
    return assemble(values, fit("Model", graph.params(name), values.shape), carrier)
