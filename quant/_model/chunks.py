"""Taking many runs a few at a time, so that activations stay in a CPU's cache."""

from collections.abc import Callable
from math import ceil, prod
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from quant._compiler import thresholds, tricks
from quant._graph.graph import Graph, Node

Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")


def map_in_chunks(graph: Graph, run: Callable[[Inputs], Outputs], inputs: Inputs) -> Outputs:
    """`run(inputs)`, for pytrees whose arrays all start with an axis of runs of the graph.

    Float models are left whole, so that `convert` can read them, and so are runs on a mesh.
    """
    first = jax.tree.leaves(inputs)[0]
    largest = max((_working_bytes(graph, node) for node in graph.nodes), default=1)
    count, most = first.shape[0], max(thresholds.CHUNK_BYTES // max(largest, 1), 1)
    on_mesh = not (jax.sharding.get_abstract_mesh().empty and jax.typeof(first).sharding.mesh.empty)
    quantized = any(graph.tensors[name].is_quantized for name in (*graph.inputs, *graph.computed))
    if on_mesh or not quantized or not isinstance(count, int) or count <= most:
        return run(inputs)
    fewest = ceil(count / most)
    chunks = next((n for n in range(fewest, 2 * fewest) if count % n == 0), fewest)
    size = ceil(count / chunks)

    def split(x: Array) -> Array:
        if spare := chunks * size - count:  # Zeros could make a gradient NaN.
            x = jnp.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1), "edge")
        return tricks.as_flat_rows(x.reshape(chunks, size, *x.shape[1:]))

    def one_chunk(flat: Inputs) -> Outputs:
        return run(jax.tree.map(lambda x, like: x.reshape(size, *like.shape[1:]), flat, inputs))

    def chunked(inputs: Inputs) -> Outputs:
        results = lax.map(one_chunk, jax.tree.map(split, inputs))
        return jax.tree.map(lambda y: y.reshape(chunks * size, *y.shape[2:])[:count], results)

    return lax.platform_dependent(inputs, cpu=chunked, default=run)


def _working_bytes(graph: Graph, node: Node) -> int:
    """What one run of a node holds at once: its largest activation in int32, and its scratch."""
    operands = [name for role, name in node.operands.items() if role not in ("weights", "bias")]
    largest = max(prod(graph.tensors[name].shape) for name in (*operands, *node.results))
    return 4 * largest + node.layer.scratch_bytes(graph.operand_shapes(node))
