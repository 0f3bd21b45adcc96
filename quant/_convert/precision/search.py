"""The search for few layers whose precision must rise for the outputs to be accurate.

A step raises one layer to int16 or to float32. The steps are ranked by the noise that their layers
send to the outputs. The fewest first ones that suffice are taken, and those that can be spared are
then dropped. Each trial runs the runtime's kernels, and a large model gets fewer trials.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple

from quant._convert.accuracy.noise import Noise
from quant._convert.accuracy.scores import Part, Reference, Trial, products
from quant._convert.calibrate.ranges import CalibratedModel
from quant._convert.float_model import FloatModel
from quant._convert.precision import kernels
from quant._convert.quantize.dtypes import Plan, assign_dtypes
from quant._convert.quantize.quantization import quantize_model
from quant._graph import layers
from quant._graph.graph import Node

# Once some steps are known to suffice, the trials that make them fewer may take so many products
# in all. Calling a layer costs as much as a few million.
_MOST_PRODUCTS = 10**11
_PRODUCTS_PER_CALL = 2**23
_FEWEST_TRIALS, _MOST_TRIALS = 5, 64


class Goal(NamedTuple):
    """The `least` score that each part must have, and by how many dB to `exceed` that if raising.

    The excess leaves room for the inputs that are not in the sample.
    """

    least: Mapping[Part, float]
    excess: float

    def missed(self, trial: Trial) -> list[Part]:
        """The parts that fall short in a trial."""
        return [part for part, least in self.least.items() if trial.scores[part] < least]

    def aims(self, best: Trial | None = None) -> "Goal":
        """The scores to search for. They keep below those of the `best` trial, if one is given."""
        aims = {}
        for part, least in self.least.items():
            most = best.scores[part] if best else inf
            if part.kind == "integers":
                aims[part] = min(least, most)
            elif most >= least:
                aims[part] = min(least + self.excess, (least + most) / 2)
            else:
                aims[part] = most - 1
        return Goal(aims, 0)


class _Step(NamedTuple):
    layer: str
    precision: str


class Search:
    """Tries plans that give some layers more bits than they have at the `start`."""

    def __init__(
        self, calibrated: CalibratedModel, reference: Reference, start: Plan, names: Collection[str]
    ):
        self._calibrated, self._reference, self._start = calibrated, reference, start
        nodes = calibrated.model.graph.nodes
        self._nodes = {node.results[0]: node for node in nodes if node.results[0] in names}
        self._coarse: list[str] = []

    def plan_for(self, goal: Goal, first: Trial) -> tuple[Plan, Trial]:
        """A plan that reaches a goal or else comes near the best, given the trial of the start."""
        steps, trial = self._enough_steps(goal, first)
        aims = goal.aims(trial)
        if not aims.missed(first):
            return self._start, first
        trials = iter(range(self._affordable_trials()))

        too_few = 0
        while too_few + 1 < len(steps) and next(trials, None) is not None:
            middle = (too_few + len(steps)) // 2
            if aims.missed(tried := self._trial(steps[:middle])):
                too_few = middle
            else:
                steps, trial = steps[:middle], tried

        size = len(steps) // 2
        while size:
            for start in reversed(range(0, len(steps), size)):
                fewer = steps[:start] + steps[start + size :]
                if next(trials, None) is not None and not aims.missed(tried := self._trial(fewer)):
                    steps, trial = fewer, tried
            size //= 2
        return self._after(steps), trial

    def _enough_steps(self, goal: Goal, first: Trial) -> tuple[list[_Step], Trial]:
        """Ranked steps that reach a goal, or else all of them, and their trial.

        int16 comes first. Weights in float32 come last, since they make the file larger.
        """
        model, precisions = self._calibrated.model, self._start.precisions
        narrow = [name for name in self._nodes if precisions[name] == "int8"]
        steps, trial = [_Step(name, "int16") for name in self._ranked(narrow, [], first)], first
        if steps:
            examples = self._reference.examples
            wide = self._after(steps)
            self._coarse = kernels.coarse_in_int16(self._calibrated, wide, narrow, examples)
            trial = self._trial(steps)
            if not goal.aims().missed(trial):
                return steps, trial

        rounding = [name for name in self._nodes if precisions[name] != "float32"]
        floats = [_Step(name, "float32") for name in self._ranked(rounding, steps, trial)]
        light = [step for step in floats if not holds_weights(model, self._nodes[step.layer])]
        trial = self._trial(steps + light) if light else trial
        if not goal.missed(trial) or light == floats:
            return steps + light, trial
        return steps + floats, self._trial(steps + floats)

    def _ranked(self, names: Sequence[str], steps: Sequence[_Step], trial: Trial) -> list[str]:
        """Some layers, with the noisiest in the `trial` of some `steps` first."""
        if not names:
            return []
        noise = Noise(trial, self._reference.parts).by_layer()
        written = assign_dtypes(self._calibrated, self._after(steps)).written
        return sorted(names, key=lambda name: -noise.get(written[name], 0))

    def _after(self, steps: Sequence[_Step]) -> Plan:
        changes = dict(steps)
        changes |= {name: "float32" for name in self._coarse if name in changes}
        return raised(self._calibrated.model, self._start, changes, self._nodes)

    def _trial(self, steps: Sequence[_Step]) -> Trial:
        return self._reference.trial(quantize_model(self._calibrated, self._after(steps)))

    def _affordable_trials(self) -> int:
        graph = self._calibrated.model.graph
        examples = len(self._reference.examples[0])
        cost = products(graph) * examples + _PRODUCTS_PER_CALL * len(graph.nodes)
        return min(max(_MOST_PRODUCTS // cost, _FEWEST_TRIALS), _MOST_TRIALS)


def raised(
    model: FloatModel, plan: Plan, changes: Mapping[str, str], names: Collection[str]
) -> Plan:
    """A plan with some `changes`, in which no layer that they put in float32 gets a false zero.

    To that end the layers before it may rise too, if they are among `names`.
    """
    plan = plan.with_precisions(changes)
    return plan.with_precisions(dict(_guards(model, plan, changes, names)))


def holds_weights(model: FloatModel, node: Node) -> bool:
    """Whether a node has weights or a table, which are int8 in any precision but float32."""
    is_lookup = isinstance(node.layer, layers.Gather) and node.operands["x"] in model.constants
    return is_lookup or isinstance(node.layer, layers.Weighted)


def _guards(
    model: FloatModel, plan: Plan, changes: Mapping[str, str], names: Collection[str]
) -> Iterator[_Step]:
    without_int16 = {
        node.results[0]
        for node in model.graph.nodes
        if isinstance(node.layer, model.limits.without_int16)
    }
    floats = {x for x, precision in changes.items() if precision == "float32" or x in without_int16}
    for node in kernels.before_poles(model.graph, floats):
        if (name := node.results[0]) not in names:
            continue
        if not holds_weights(model, node):
            yield _Step(name, "float32")
        elif plan.precisions[name] == "int8":
            yield _Step(name, "int16")
