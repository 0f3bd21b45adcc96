"""Running a graph a layer at a time, in float or with its runtime's kernels.

A conversion runs many graphs that differ only in their scales and in some dtypes. As one program,
each would have to be compiled. Here, layers of one type and shape share a program, so neither
depth nor another trial adds to what is compiled.

An activation is an array with a leading axis of runs, as in `execution.for_each`. It holds codes
if its tensor is quantized.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import ceil, prod
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arrays.quantize import fake_quantize, quantize
from quant._convert.float_model import FloatModel
from quant._graph.graph import Graph, Node
from quant._graph.layers import Layer
from quant._model import batches, execution, weights
from quant._tensor.qarray import QArray

Activations: TypeAlias = Mapping[str, Array]
Examples: TypeAlias = Sequence[np.ndarray]
"""An array for each input of a graph, with a row for each example."""

# How many elements all the activations of a batch may have, since a gradient needs them at once.
_MOST_ELEMENTS = 2**26


class Runner:
    """Runs a graph. A subclass says how it holds tensors and how it computes a layer."""

    graph: Graph

    def encode(self, name: str, x: Array) -> Array:
        """A tensor as it is held, from its real values."""
        raise NotImplementedError

    def apply(self, node: Node, activations: Activations) -> list[Array]:
        """The results of a node."""
        raise NotImplementedError

    def decode(self, name: str, x: Array) -> np.ndarray:
        """The real values of a tensor."""
        tensor, held = self.graph.tensors[name], np.asarray(x)
        if not tensor.is_quantized:
            return held
        return (held.astype(np.float32) - tensor.zero_point[0]) * np.float32(tensor.scale[0])

    def results(self, examples: Examples, wanted: Sequence[str]) -> dict[str, np.ndarray]:
        """The real values of some tensors, each after an axis of runs."""
        columns: dict[str, list[np.ndarray]] = {name: [] for name in wanted}
        for batch in in_batches(self.graph, examples):
            for name, x in self.activations(batch, wanted).items():
                columns[name].append(self.decode(name, x))
        runs = len(examples[0]) // batches.own_size(self.graph)
        return {name: np.concatenate(column)[:runs] for name, column in columns.items()}

    def activations(self, batch: Examples, wanted: Sequence[str]) -> dict[str, Array]:
        """Some tensors for one batch. The others are dropped as soon as they have been read."""
        graph, kept = self.graph, set(wanted)
        last_readers = {name: node for node in graph.nodes for name in node.operands.values()}
        held = {}
        for name, x in zip(graph.inputs, batch, strict=True):
            tensor = graph.tensors[name]
            runs = x.reshape(-1, *tensor.shape).astype(np.float32 if tensor.is_real else x.dtype)
            held[name] = self.encode(name, jax.device_put(runs))
        for node in graph.nodes:
            # Without waiting, the results of many layers would pile up in the queue.
            results = jax.block_until_ready(self.apply(node, held))
            held.update(zip(node.results, results, strict=True))
            for name in node.operands.values():
                if last_readers[name] is node and name not in kept:
                    held.pop(name, None)
        return {name: held[name] for name in wanted}


class FloatRunner(Runner):
    """Runs a float model. Only what went through `fake_quantize` is rounded."""

    def __init__(self, model: FloatModel):
        self.graph, self._pinned = model.graph, model.pinned
        self.constants = jax.device_put(model.constants)

    def encode(self, name: str, x: Array) -> Array:
        return fake_quantize(x, self._pinned[name]) if name in self._pinned else x

    def apply(self, node: Node, activations: Activations) -> list[Array]:
        results = in_float(node, activations, self.constants)
        return list(map(self.encode, node.results, results))


class KernelRunner(Runner):
    """Runs a quantized graph, to the bits that its runtime gives."""

    def __init__(self, graph: Graph, stored: Mapping[str, np.ndarray]):
        leaves = {name: weights.to_leaf(graph.tensors[name], x) for name, x in stored.items()}
        self.graph, self._leaves = graph, jax.device_put(leaves)
        self._constants = weights.operands(graph, self._leaves, {})

    def encode(self, name: str, x: Array) -> Array:
        is_quantized = self.graph.tensors[name].is_quantized
        return quantize(x, self.graph.params(name)).values if is_quantized else x

    def apply(self, node: Node, activations: Activations) -> list[Array]:
        graph, names = self.graph, node.operands.values()
        if not self.rounds(node):
            return in_float(node, activations, self._leaves)

        def one_run(own: Activations) -> list[Array]:
            given = {name: self._constants[name] for name in names if name not in own}
            for name, x in own.items():
                is_quantized = graph.tensors[name].is_quantized
                given[name] = weights.with_params(graph, name, x, None) if is_quantized else x
            values = execution.run(replace(graph, nodes=(node,)), given)
            results = (values[name] for name in node.results)
            return [y.values if isinstance(y, QArray) else jnp.asarray(y) for y in results]

        return _for_each_run(one_run, {x: activations[x] for x in names if x not in self._leaves})

    def rounds(self, node: Node) -> bool:
        """Whether an operand or a result of a node is quantized."""
        names = *node.operands.values(), *node.results
        return any(self.graph.tensors[name].is_quantized for name in names)

    def encoded_operands(self, node: Node, reals: Activations) -> dict[str, Array]:
        """The activations that a node reads, from their real values."""
        names = (name for name in node.operands.values() if name not in self._leaves)
        return {name: self.encode(name, reals[name]) for name in names}


def in_batches(graph: Graph, examples: Examples) -> Iterator[list[np.ndarray]]:
    """Batches of one size, which fit in memory. The last is filled up with the first examples."""
    own = batches.own_size(graph)
    each = sum(prod(graph.tensors[name].shape) for name in graph.computed)
    # A power of two is less likely to change with a few more layers, which would compile them all.
    most = 2 ** (max(_MOST_ELEMENTS // (each or 1), 1).bit_length() - 1)
    count = len(examples[0])
    size = own * min(most, ceil(count / own))
    for start in range(0, count, size):
        yield [x.take(range(start, start + size), 0, mode="wrap") for x in examples]


def in_float(node: Node, activations: Activations, constants: Activations) -> list[Array]:
    """The results of a node's layer on real values."""
    return _in_float(node.layer, tuple(node.operands), *_by_role(node, activations, constants))


def pull_back(
    node: Node, activations: Activations, constants: Activations, cotangents: Sequence[np.ndarray]
) -> dict[str, Array]:
    """The cotangents of the real activations that a node reads by role, from its results'."""
    operands = _by_role(node, activations, constants)
    return _pull_back(node.layer, tuple(node.operands), *operands, list(cotangents))


def _by_role(
    node: Node, activations: Activations, constants: Activations
) -> tuple[Activations, Activations]:
    operands = node.operands.items()
    return (
        {role: activations[name] for role, name in operands if name not in constants},
        {role: constants[name] for role, name in operands if name in constants},
    )


@partial(jax.jit, static_argnames=["layer", "roles"])
def _in_float(
    layer: Layer, roles: tuple[str, ...], activations: Activations, constants: Activations
) -> list[Array]:
    """`roles` gives the order of the operands, which a dict loses on its way into `jit`."""

    def one_run(own: Activations) -> list[Array]:
        operands = {**own, **constants}
        return jax.tree.leaves(layer.in_float(**{role: operands[role] for role in roles}))

    return _for_each_run(one_run, activations)


@partial(jax.jit, static_argnames=["layer", "roles"])
def _pull_back(
    layer: Layer,
    roles: tuple[str, ...],
    activations: Activations,
    constants: Activations,
    cotangents: list[Array],
) -> dict[str, Array]:
    def of_reals(reals: Activations) -> list[Array]:
        results = _in_float(layer, roles, {**activations, **reals}, constants)
        return [y.astype(jnp.float32) for y in results]

    reals = {role: x for role, x in activations.items() if x.dtype == jnp.float32}
    return jax.vjp(of_reals, reals)[1](cotangents)[0]


def _for_each_run(one_run: Callable[[Activations], list[Array]], own: Activations) -> list[Array]:
    """Map over the runs. What has only one, since it comes from constants, serves them all."""
    count = max(map(len, own.values()), default=1)
    alike = {name: x if len(x) == count else x.repeat(count, 0) for name, x in own.items()}
    return jax.vmap(one_run, axis_size=count)(alike)
