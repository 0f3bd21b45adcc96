"""Running a graph a layer at a time, in float or with its runtime's kernels.

A conversion runs many graphs that differ only in their scales and in some dtypes. As one program,
each would have to be compiled. Here, layers of one type and shape share a program, so neither
depth nor another trial adds to what is compiled.

An activation is an array with a leading axis of runs, as in `execution.for_each`. It holds codes
if its tensor is quantized.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arrays.quantize import fake_quantize, quantize
from quant._convert.float_model import FloatModel
from quant._graph.graph import Graph, Node
from quant._graph.layers import Layer
from quant._model import execution, weights
from quant._tensor.qarray import QArray

Activations: TypeAlias = Mapping[str, Array]
Batches: TypeAlias = Iterable[Sequence[np.ndarray]]
Results: TypeAlias = Mapping[str, np.ndarray]
"""The real values of some tensors, with a row for each example."""


class Runner:
    """Runs a graph on batches. A subclass says how it holds tensors and computes a layer."""

    graph: Graph

    def encode(self, name: str, x: Array) -> Array:
        """A tensor as it is held, from its real values."""
        return x

    def decode(self, name: str, x: Array) -> Array:
        """The real values of a tensor."""
        return x

    def apply(self, node: Node, activations: Activations) -> list[Array]:
        """The results of a node."""
        raise NotImplementedError

    def results(self, some: Batches, wanted: Sequence[str]) -> dict[str, np.ndarray]:
        """The real values of some tensors, for all the examples of some batches."""
        columns: dict[str, list[np.ndarray]] = {name: [] for name in wanted}
        for batch in some:
            for name, x in self.activations(batch, wanted).items():
                runs = np.asarray(self.decode(name, x))
                columns[name].append(runs.reshape(len(batch[0]), *runs.shape[2:]))
        return {name: np.concatenate(column) for name, column in columns.items()}

    def activations(self, batch: Sequence[np.ndarray], wanted: Sequence[str]) -> dict[str, Array]:
        """Some tensors for one batch. The others are dropped as soon as they have been read."""
        graph, kept = self.graph, set(wanted)
        last_readers = {name: node for node in graph.nodes for name in node.operands.values()}
        held = {}
        for name, x in zip(graph.inputs, batch, strict=True):
            tensor = graph.tensors[name]
            runs = x.reshape(-1, *tensor.shape).astype(np.float32 if tensor.is_real else x.dtype)
            held[name] = self.encode(name, jnp.asarray(runs))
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
        results = _in_float(node.layer, *_operands(node, activations, self.constants))
        return list(map(self.encode, node.results, results))

    def pull_back(
        self, node: Node, activations: Activations, cotangents: Sequence[Array]
    ) -> dict[str, Array]:
        """The cotangents of a node's real activations by role, from those of its results."""
        operands = _operands(node, activations, self.constants)
        return _pull_back(node.layer, *operands, list(cotangents))


class KernelRunner(Runner):
    """Runs a quantized graph, to the bits that its runtime gives."""

    def __init__(self, graph: Graph, stored: Mapping[str, np.ndarray]):
        self.graph, self._stored = graph, stored

    def encode(self, name: str, x: Array) -> Array:
        is_quantized = self.graph.tensors[name].is_quantized
        return quantize(x, self.graph.params(name)).values if is_quantized else x

    def decode(self, name: str, x: Array) -> Array:
        is_quantized = self.graph.tensors[name].is_quantized
        return QArray(x, self.graph.params(name)).dequantize() if is_quantized else x

    def apply(self, node: Node, activations: Activations) -> list[Array]:
        graph = self.graph
        names = set(node.operands.values())
        leaves = {
            name: jnp.asarray(weights.to_leaf(graph.tensors[name], self._stored[name]))
            for name in names & self._stored.keys()
        }
        if not any(graph.tensors[name].is_quantized for name in (*names, *node.results)):
            return _in_float(node.layer, *_operands(node, activations, leaves))
        constants = weights.operands(graph, leaves, {})

        def one_run(own: Activations) -> list[Array]:
            operands = {
                name: weights.with_params(graph, name, x, None)
                if graph.tensors[name].is_quantized
                else x
                for name, x in own.items()
            }
            values = execution.run(replace(graph, nodes=(node,)), constants | operands)
            results = (values[name] for name in node.results)
            return [y.values if isinstance(y, QArray) else jnp.asarray(y) for y in results]

        own = {name: activations[name] for name in names - leaves.keys()}
        return _for_each_run(one_run, own)

    def apply_to_reals(self, node: Node, reals: Activations) -> list[Array]:
        """The real values of a node's results, from those of its operands."""
        names = set(node.operands.values()) - self._stored.keys()
        results = self.apply(node, {name: self.encode(name, reals[name]) for name in names})
        return list(map(self.decode, node.results, results))


def _operands(
    node: Node, activations: Activations, constants: Mapping[str, Array]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """A node's activations and its constants, each by role."""
    operands = node.operands.items()
    return (
        {role: activations[name] for role, name in operands if name not in constants},
        {role: constants[name] for role, name in operands if name in constants},
    )


def _for_each_run(one_run: Callable[[Activations], list[Array]], own: Activations) -> list[Array]:
    """Map over the runs. What has only one, since it comes from constants, serves them all."""
    count = max(map(len, own.values()), default=1)
    alike = {name: x if len(x) == count else x.repeat(count, 0) for name, x in own.items()}
    return jax.vmap(one_run, axis_size=count)(alike)


@partial(jax.jit, static_argnames="layer")
def _in_float(layer: Layer, own: Activations, constants: Mapping[str, Array]) -> list[Array]:
    return _for_each_run(lambda own: jax.tree.leaves(layer.in_float(**own, **constants)), own)


@partial(jax.jit, static_argnames="layer")
def _pull_back(
    layer: Layer, own: Activations, constants: Mapping[str, Array], cotangents: list[Array]
) -> dict[str, Array]:
    def of_reals(reals: Activations) -> list[Array]:
        results = _in_float(layer, {**own, **reals}, constants)
        return [y.astype(jnp.float32) for y in results]

    reals = {role: x for role, x in own.items() if x.dtype == jnp.float32}
    return jax.vjp(of_reals, reals)[1](cotangents)[0]
