"""The search for few layers whose precision must rise for the outputs to reach an SQNR.

A step raises one layer to int16 or to float32. The steps are ranked by the noise that they would
take from the outputs. The fewest first ones that suffice are taken, and those that can be spared
are then dropped. Each trial is a simulation, and all trials share one compiled program.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._convert.accuracy import scores, simulation
from quant._convert.calibrate.grids import Grid
from quant._convert.calibrate.ranges import CalibratedModel
from quant._convert.quantize.dtypes import Plan, assign_dtypes
from quant._convert.quantize.quantization import quantize_tensors
from quant._convert.quantize.weights import real_values
from quant._graph import layers
from quant._graph.graph import Graph
from quant._model import execution

# Dropping steps ends after so many trials, or after trials with so many products in all.
_MOST_TRIALS = 200
_MOST_PRODUCTS = 2 * 10**12

# How many examples the outputs' gradients are taken on, one at a time.
_RANKING_EXAMPLES = 4


class _Step(NamedTuple):
    layer: str
    precision: str


class _Rounding(NamedTuple):
    """What a plan does to the probed model.

    Attributes:
        grids: Those of its inputs, its layers' results and its probes.
        constants: Their real values, once they are rounded.
        outputs: The grids that its outputs are last converted to.
    """

    grids: dict[str, Grid]
    constants: dict[str, np.ndarray]
    outputs: dict[str, Grid]


class Search:
    """Tries plans for a model on its sample. No layer gets less precision than at the `start`."""

    def __init__(self, calibrated: CalibratedModel, start: Plan):
        model, graph = calibrated.model, calibrated.model.graph
        self._calibrated, self._model, self._start = calibrated, model, start
        self._batches = calibrated.sample
        self._probed, self._probes = simulation.with_probes(model, graph.nodes)
        self._hybrids = {
            node.results[0]: node.layer
            for node in graph.nodes
            if isinstance(node.layer, layers.Weighted)
            and start.precisions[node.results[0]] == "dynamic"
        }
        # An index is as good as the values that it is chosen from.
        makers = {node.results[0]: node for node in self._probed.graph.nodes}
        self._judged: dict[str, str] = {}
        for output in graph.outputs:
            name = output
            while not self._probed.graph.tensors[name].is_real and name in makers:
                name = next(iter(makers[name].operands.values()))
            if self._probed.graph.tensors[name].is_real:
                self._judged[output] = name
        self._expected = self._simulate(_Rounding({}, model.constants, {}))
        self._parts: list[scores.Part] = []
        for y in graph.outputs:  # A part is judged as its join reads it, so by its probe.
            wholes = scores.parts(model, y, self._expected)
            self._parts += [part for part in wholes if part.tensor == y]
            self._parts += [scores.Part(x, x) for x in simulation.parts_of(self._probed.graph, y)]
        self._scores: dict[frozenset[_Step], float] = {}

    def start_suffices(self, least_db: float) -> bool:
        """Whether the plan at the start reaches an SQNR."""
        return self._score([]) >= least_db

    def plan_for(self, least_db: float) -> Plan:
        """A plan that reaches an SQNR, or else the most precise one."""
        steps = self._ranked_steps

        def suffice(some: Sequence[_Step]) -> bool:
            return self._score(some) >= least_db

        if not suffice(steps):
            return self._after(steps)
        kept = steps[: bisect_left(range(len(steps)), True, key=lambda n: suffice(steps[:n]))]
        size, last_trial = max(len(kept) // 2, 1), len(self._scores) + self._affordable_trials()
        while size:
            for start in reversed(range(0, len(kept), size)):
                fewer = kept[:start] + kept[start + size :]
                if len(self._scores) < last_trial and suffice(fewer):
                    kept = fewer
            size //= 2
        return self._after(kept)

    def _after(self, steps: Sequence[_Step]) -> Plan:
        return self._start.with_precisions(dict(steps))

    def _affordable_trials(self) -> int:
        graph = self._model.graph
        products = sum(node.layer.macs(graph.operand_shapes(node)) for node in graph.nodes)
        examples = sum(len(batch[0]) for batch in self._batches)
        # Rounding a weight costs about as much as a thousand products.
        weights = sum(value.size for value in self._model.constants.values())
        return min(_MOST_TRIALS, _MOST_PRODUCTS // (products * examples + 1000 * weights + 1))

    def _score(self, steps: Sequence[_Step]) -> float:
        """The least SQNR of the outputs after some steps, or `-inf` if a part is ruined."""
        if (key := frozenset(steps)) not in self._scores:
            actual, expected = self._simulate(self._rounding(self._after(steps))), self._expected
            ratios = [scores.sqnr_db(actual[y], expected[y]) for y in self._judged.values()]
            is_ruined = any(scores.describe_damage(part, actual, expected) for part in self._parts)
            self._scores[key] = -np.inf if is_ruined else min(ratios, default=np.inf)
        return self._scores[key]

    def _simulate(self, rounding: _Rounding) -> dict[str, np.ndarray]:
        hybrids = {self._probes[name, "x"]: layer for name, layer in self._hybrids.items()}
        model = self._probed._replace(constants=rounding.constants)
        also = list(self._judged.values())
        results = simulation.simulate(model, rounding.grids, self._batches, hybrids, also)
        for name, grid in rounding.outputs.items():
            results[name] = np.rint(results[name] / grid.scale).clip(*grid.steps) * grid.scale
        return results

    def _rounding(self, plan: Plan) -> _Rounding:
        typed = assign_dtypes(self._calibrated, plan)
        quantized = quantize_tensors(typed.calibrated)
        graph, of_typed = self._model.graph, quantized.grids
        reals = quantized.stored | real_values(quantized.graph, quantized.stored)
        places = dict(typed.written)
        constants = {}
        for node in graph.nodes:
            for role, name in node.operands.items():
                read = typed.read.get((node.results[0], role))
                if name in self._model.constants:
                    constants[name] = reals[typed.read[node.results[0], role]]
                elif (probe := self._probes.get((node.results[0], role))) and read:
                    places[probe] = read
        grids = {name: of_typed[x] for name, x in places.items() if x in of_typed}
        for name in self._hybrids:
            if plan.precisions[name] == "dynamic":
                grids[self._probes[name, "x"]] = simulation.BY_ROW
        outputs = {y: of_typed[y] for y in graph.outputs if y in of_typed}
        return _Rounding(grids, constants, outputs)

    @cached_property
    def _ranked_steps(self) -> list[_Step]:
        """Those to int16 and then those to float32, each with the noisiest layer first."""
        gains = self._gains()
        steps: list[_Step] = []
        for precision, lower in ("int16", ["int8"]), ("float32", ["int8", "int16", "dynamic"]):
            noise = self._noise(self._after(steps), gains, with_weights=precision == "float32")
            names = [name for name, asked in self._start.precisions.items() if asked in lower]
            steps += [_Step(name, precision) for name in sorted(names, key=lambda x: -noise[x])]
        return steps

    def _noise(
        self, plan: Plan, gains: Mapping[str, np.ndarray], with_weights: bool
    ) -> dict[str, float]:
        """To first order, the outputs' noise from rounding each layer's operands and results."""
        rounding, floats = self._rounding(plan), self._model.constants

        def of_tensor(name: str) -> float:
            if name in floats:
                errors = (rounding.constants[name] - floats[name]).astype(float)
                return float(np.sum(gains[name] * errors**2))
            grid = rounding.grids.get(name)
            return float(gains[name]) * grid.scale**2 / 12 if grid else 0.0

        noise = {}
        for node in self._model.graph.nodes:
            first = node.results[0]
            names = [self._probes.get((first, role), x) for role, x in node.operands.items()]
            if isinstance(node.layer, layers.Weighted) and not with_weights:
                names = [name for name in names if name not in floats]
            noise[first] = sum(map(of_tensor, (*names, *node.results)))
        return noise

    def _gains(self) -> dict[str, np.ndarray]:
        """The squared gradients of random mixes of the outputs, summed over each activation."""
        rng, model = np.random.default_rng(0), self._probed
        constants, gains = jax.device_put(model.constants), dict[str, np.ndarray]()
        inputs = [np.concatenate(column) for column in zip(*self._batches, strict=True)]
        judged = {name: self._expected[name] for name in self._judged.values()}
        for row in np.linspace(0, len(inputs[0]) - 1, _RANKING_EXAMPLES).astype(int):
            mix = {
                name: np.float32(rng.normal(size=y[:1].shape) / (np.linalg.norm(y) or 1))
                for name, y in judged.items()
            }
            example = [x[row : row + 1] for x in inputs]
            for name, gain in _squared_gradients(model.graph, constants, example, mix).items():
                gains[name] = gains.get(name, 0) + np.nan_to_num(np.asarray(gain))
        return gains


@partial(jax.jit, static_argnames="graph")
def _squared_gradients(
    graph: Graph, constants: Mapping[str, Array], inputs: Sequence[Array], mix: Mapping[str, Array]
) -> dict[str, Array]:
    def mixed(constants: Mapping[str, Array], nudges: Mapping[str, Array]) -> Array:
        def after(name: str, value: Array) -> Array:
            return value + nudges[name] if name in nudges else value

        results = execution.in_float(graph, constants, inputs, list(mix), after)
        return jnp.sum(jnp.array(list(map(jnp.vdot, results, mix.values()))))

    activations = (graph.tensors[name] for name in (*graph.inputs, *graph.computed))
    nudges = {x.name: jnp.zeros(x.shape, x.dtype) for x in activations if x.is_real}
    of_constants, of_nudges = jax.grad(mixed, (0, 1))(constants, nudges)
    squares = {name: g**2 for name, g in of_constants.items()}
    return squares | {name: jnp.sum(g**2) for name, g in of_nudges.items()}
