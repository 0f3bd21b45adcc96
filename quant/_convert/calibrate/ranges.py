"""The range of values that each tensor took, and the range that its readers can tell apart."""

from collections.abc import Iterable, Iterator, Mapping
from math import inf, log
from typing import NamedTuple

import numpy as np

from quant._convert.calibrate.grids import Grid, free_groups, given_grids
from quant._convert.float_model import INT8, FloatModel
from quant._graph import layers
from quant._graph.graph import Node
from quant._graph.layers.base import Moving

# The least factor that is taken for that of a mask.
MASK_FACTOR = 1e4

# A tensor whose range is so many times narrower than the one it shares is worth a layer.
CROWDED = 8


class Course(NamedTuple):
    """How the states of a model went when they were fed back.

    Attributes:
        batch: The inputs that they were followed from.
        calls: How many calls they took to settle, or how many their ranges cover if some did not.
        unbounded: The inputs whose states never stopped growing.
    """

    batch: list[np.ndarray]
    calls: int
    unbounded: frozenset[str]


class CalibratedModel(NamedTuple):
    """A float model, and what it did on the calibration data.

    Attributes:
        model: The float model.
        grids: Of each float activation, and of each constant that must share an activation's.
        extremes: For each float tensor that has no other's values, the least and the greatest of
            zero and its values: two rows, with a column for each index of its last axis.
        least_peaks: For the result of each softmax, the least of its rows' greatest logits.
        sample: A few batches from all over the data, on which accuracy is judged.
        course: That of its states, if it has `feedback`.
    """

    model: FloatModel
    grids: dict[str, Grid]
    extremes: dict[str, np.ndarray]
    least_peaks: dict[str, float]
    sample: list[list[np.ndarray]]
    course: Course | None


class Range(NamedTuple):
    """An interval of real values that holds zero."""

    low: float
    high: float

    @property
    def width(self) -> float:
        return self.high - self.low


class Need(NamedTuple):
    """Values beyond `low` and `high` give a tensor's readers what those two give.

    A range is cut down to them only if that makes it `gain` times narrower.
    """

    low: float = -inf
    high: float = inf
    gain: float = 32

    def cut(self, whole: Range) -> Range:
        """The part of a range that is worth codes."""
        part = Range(max(whole.low, self.low), min(whole.high, self.high))
        return part if 0 < part.width * self.gain < whole.width else whole


# Clamping before one of these layers gives what clamping after it does.
_COMMUTE_WITH_CLAMPING = (
    Moving,
    layers.Concatenate,
    layers.Dequantize,
    layers.MaxPool,
    layers.Maximum,
    layers.Minimum,
    layers.Quantize,
)
_CLIPS = {"relu6": Need(0, 6, gain=1.5), "relu_n1_to_1": Need(-1, 1, gain=1.5)}
_SATURATING: dict[type[layers.Layer], Need] = {
    layers.Logistic: Need(-8, 8),
    layers.Tanh: Need(-4, 4),
    layers.Relu: Need(0, inf),
    layers.Relu6: _CLIPS["relu6"],
}


def hull(ranges: Iterable[Range]) -> Range:
    """The least range that holds all of these."""
    lows, highs = zip(Range(0, 0), *ranges, strict=True)
    return Range(min(lows), max(highs))


def own_ranges(calibrated: CalibratedModel) -> dict[str, Range]:
    """The range that each float tensor needs, were it to share parameters with no later one."""
    model = calibrated.model
    ranges = {name: Range(*grid.ends) for name, grid in calibrated.grids.items()}
    for name, values in (model.constants | calibrated.extremes).items():
        if values.dtype.kind == "f":
            ranges[name] = Range(float(values.min(initial=0)), float(values.max(initial=0)))
    given = given_grids(model).items()
    ranges |= {name: Range(*grid.ends) for name, grid in given if model.dtype(name) == INT8}
    for node in model.graph.nodes:
        if model.shares_params(node):
            joined = hull(ranges[name] for name in node.operands.values() if name in ranges)
            ranges |= {name: joined for name in node.results if name in ranges}
    return ranges


def widen(calibrated: CalibratedModel, reaches: Mapping[str, Range]) -> CalibratedModel:
    """Give some tensors room for these ranges too."""
    seen = own_ranges(calibrated)
    extremes, grids = dict(calibrated.extremes), dict(calibrated.grids)
    for name, (low, high) in reaches.items():
        lows, highs = extremes[name]
        extremes[name] = np.array([np.minimum(lows, low), np.maximum(highs, high)])
    for group in free_groups(calibrated.model):
        if wider := [reaches[name] for name in group if name in reaches]:
            chosen = [Range(*grids[group[0]].ends)] if any(seen[x].width for x in group) else []
            grids |= dict.fromkeys(group, Grid.over(*hull(wider + chosen)))
    return calibrated._replace(extremes=extremes, grids=grids)


def needs(calibrated: CalibratedModel, ranges: Mapping[str, Range]) -> dict[str, Need]:
    """What the readers of each tensor need of it, worked out from the outputs back."""
    graph = calibrated.model.graph
    found = dict.fromkeys(graph.outputs, Need())
    for node in reversed(graph.nodes):
        after = _either(found[name] for name in node.results if name in found)
        by_role = dict(_of_operands(calibrated, node, after, ranges))
        for role, name in node.operands.items():
            need = by_role.get(role, Need())
            found[name] = _either([need, found.get(name, need)])
    return found


def _either(some: Iterable[Need]) -> Need:
    lows, highs, gains = zip(*(list(some) or [Need()]), strict=True)
    return Need(min(lows), max(highs), min(gains))


def _of_operands(
    calibrated: CalibratedModel, node: Node, after: Need, ranges: Mapping[str, Range]
) -> Iterator[tuple[str, Need]]:
    """What a node needs of its operands, by role, given the need `after` it."""
    model, peaks = calibrated.model, calibrated.least_peaks
    layer, (result, *_) = node.layer, node.results
    if result not in ranges:
        return
    if isinstance(layer, layers.Fusing) and layer.activation in ("relu", "relu6"):
        after = after._replace(low=0)
    if type(layer) in _SATURATING:
        yield "x", _SATURATING[type(layer)]
    elif isinstance(layer, layers.Softmax) and np.isfinite(peaks[result]):
        # All the logits below this together get less than a quarter of the result's step.
        floor = peaks[result] - log(1024 * model.graph.tensors[result].shape[-1])
        yield "x", Need(min(floor, 0), inf, gain=4)
    elif isinstance(layer, _COMMUTE_WITH_CLAMPING):
        yield from ((role, after) for role in node.operands)
    elif isinstance(layer, layers.Multiply):
        factor = model.constants.get(node.operands["b"], np.zeros(0))
        after = _CLIPS.get(layer.activation or "", after)
        # Such as a temperature, or what brings a clip's bound to that of a relu.
        if (
            factor.size == 1
            and factor.item()
            and (layer.activation or 0 < factor.item() < MASK_FACTOR)
        ):
            low, high = sorted(end / factor.item() for end in (after.low, after.high))
            yield "a", Need(low, high, after.gain)
    elif isinstance(layer, layers.Add | layers.Subtract):
        a, b = ranges[node.operands["a"]], ranges[node.operands["b"]]
        if isinstance(layer, layers.Add):
            yield from [("a", _of_term(after, b)), ("b", _of_term(after, a))]
        else:
            negated = _of_term(after, a)
            yield "a", _of_term(after, Range(-b.high, -b.low))
            yield "b", Need(-negated.high, -negated.low, negated.gain)


def _of_term(of_sum: Need, other: Range) -> Need:
    """What a sum needs of one term, with room for the rounding of both."""
    low, high = of_sum.low - other.high, of_sum.high - other.low
    return Need(1.1 * low, 1.1 * high, max(of_sum.gain, 4))
