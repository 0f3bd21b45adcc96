"""Where the error in a quantized model's outputs comes from.

Each layer's kernel is run alone, on the float model's activations. Its error, times the gradient
of the outputs there, is to first order what the layer adds to theirs. The rounding of an activation
counts both for the layer that writes it and for each that reads it, as all must change to mend it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._convert.accuracy import layerwise
from quant._convert.accuracy.layerwise import Activations, FloatRunner, KernelRunner
from quant._convert.accuracy.scores import Part, Trial
from quant._convert.quantize.weights import real_values
from quant._graph import layers
from quant._graph.graph import Node

_MOST_BATCHES = 2

# These have no slope, but on average they pass an error on whole.
_STAIRS = layers.Ceil, layers.Floor, layers.Round, layers.Sign


class _Site(NamedTuple):
    """A `node`, the float model's `activations`, and the `gradients` at the node's results."""

    node: Node
    activations: Activations
    gradients: list[np.ndarray]

    def noise(self, results: Iterable[Array | np.ndarray]) -> float:
        """The outputs' noise, were the node to give these results."""
        total = 0.0
        for name, y, gradient in zip(self.node.results, results, self.gradients, strict=True):
            with np.errstate(all="ignore"):
                errors = np.asarray(y, np.float32) - np.asarray(self.activations[name], np.float32)
                terms = np.where(gradient == 0, 0, gradient * errors).reshape(len(errors), -1)
                # The first sum suits errors that are independent, and the second those that agree.
                total += float(np.sum(terms**2) + np.sum(terms.sum(1) ** 2))
        return np.inf if np.isnan(total) else total


class Noise:
    """Traces the error in some parts of a trial's outputs, each taken relative to its size."""

    def __init__(self, trial: Trial, parts: Sequence[Part]):
        quantized = trial.quantized
        self._reference, self._parts, self._stored = trial.reference, parts, quantized.stored
        self._floats = FloatRunner(quantized.source.model)
        self._kernels = KernelRunner(quantized.graph, quantized.stored)

    def by_layer(self) -> dict[str, float]:
        """What each layer that rounds adds, under the name of its first result."""
        kernels, noise = self._kernels, defaultdict[str, float](float)
        for site in self._sites():
            if kernels.rounds(node := site.node):
                codes = kernels.apply(node, kernels.encoded_operands(node, site.activations))
                noise[node.results[0]] += site.noise(map(kernels.decode, node.results, codes))
        return dict(noise)

    def by_tensor(self, node: Node) -> dict[str, float]:
        """What rounding each tensor of one node adds, were all else in the layer exact."""
        kernels, constants = self._kernels, self._floats.constants
        noise = defaultdict[str, float](float)
        own = {name: self._stored[name] for name in node.operands.values() if name in constants}
        rounded_constants = real_values(kernels.graph, own)

        def rounded(name: str, activations: Activations) -> Array:
            return jnp.asarray(kernels.decode(name, kernels.encode(name, activations[name])))

        for site in self._sites():
            if site.node.results != node.results:
                continue
            exact = site.activations
            noise[node.results[0]] += site.noise(rounded(y, exact) for y in node.results)
            for name in set(node.operands.values()) - constants.keys():
                changed = {**exact, name: rounded(name, exact)}
                noise[name] += site.noise(layerwise.in_float(node, changed, constants))
            for name, x in rounded_constants.items():
                noise[name] += site.noise(layerwise.in_float(node, exact, constants | {name: x}))
        return dict(noise)

    def _sites(self) -> Iterator[_Site]:
        """The nodes that the parts depend on, from the last to the first, for a few batches."""
        graph, rng = self._floats.graph, np.random.default_rng(0)
        for batch in islice(layerwise.in_batches(graph, self._reference.examples), _MOST_BATCHES):
            activations = self._floats.activations(batch, (*graph.inputs, *graph.computed))
            gradients = self._random_mix(activations, rng)
            for node in reversed(graph.nodes):
                if gradients.keys().isdisjoint(node.results):
                    continue
                zeros = (np.zeros(activations[y].shape, np.float32) for y in node.results)
                after = list(map(gradients.pop, node.results, zeros))
                yield (site := _Site(node, activations, after))
                for role, gradient in self._before(site).items():
                    name = node.operands[role]
                    finite = np.nan_to_num(np.asarray(gradient), posinf=0, neginf=0)
                    gradients[name] = gradients.get(name, 0) + finite

    def _before(self, site: _Site) -> Mapping[str, Array | np.ndarray]:
        """The gradients at a node's operands, by role."""
        if isinstance(site.node.layer, _STAIRS):
            return {"x": site.gradients[0]}
        constants = self._floats.constants
        return layerwise.pull_back(site.node, site.activations, constants, site.gradients)

    def _random_mix(
        self, activations: Activations, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """The gradient of a random sum of the parts, at the tensors that they are read from."""
        gradients: dict[str, np.ndarray] = {}
        for part in self._parts:
            if part.kind != "integers":
                name, *_ = part.tensors(self._floats.graph)
                expected = self._reference.expected[part].astype(float)
                size = np.linalg.norm(expected[np.isfinite(expected)]) or 1
                mix = rng.normal(size=activations[name].shape) / size
                mix = mix if part.elements is None else mix * part.elements
                gradients[name] = gradients.get(name, 0) + mix.astype(np.float32)
        return gradients
