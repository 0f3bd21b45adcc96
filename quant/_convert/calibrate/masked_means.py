"""Sums that are divided by a count, which must be right whatever counts calibration saw.

No grid suits a sum of one cell and of a whole axis alike, so the sum is float32, like the division.
A mean of few cells reaches further than one of many, so its range is measured on few cells too.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._convert.calibrate.grids import Grid, free_groups
from quant._convert.calibrate.ranges import CalibratedModel, Range, hull
from quant._convert.float_model import FloatModel
from quant._convert.recognize import integers
from quant._graph import layers
from quant._graph.graph import Graph, Node
from quant._model import execution

_SUMS = layers.Mean, layers.BatchMatMul
_BETWEEN = (  # What may stand between a sum and its division, if it reads one activation.
    *(layers.Add, layers.Multiply, layers.Dense, layers.Reshape, layers.Transpose),
    *(layers.Quantize, layers.Dequantize),
)
# Their results grow without bound near zero, where the variance of one cell lies.
_UNBOUNDED = layers.Divide, layers.Exp, layers.Log, layers.Power, layers.Rsqrt
# The first cell and the length of each short sequence. Padding may be at either end.
_WINDOWS = [(i, length) for length in (1, 2, 3) for i in range(-3, 12, length)]
# On the grid of its cells, a mean of two is often a tie, which a float sum's last bit would decide.
_OFF_TIES = 1.0007


class MaskedMean(NamedTuple):
    """A sum and its division by a count, in either order.

    Attributes:
        total: The layer that sums.
        axes: Those of a `MEAN` along which the mask varies.
        steps: The results of the layers that count, that sum, that divide and that stand between
            these, in order.
    """

    total: Node
    axes: tuple[int, ...]
    steps: list[str]


def masked_means(model: FloatModel) -> list[MaskedMean]:
    """All those of a model. A count is made from integers, or is the sum of a mask of floats."""
    makers = _Makers(model)
    counts, inverses = _counts(model, makers)
    found: list[tuple[str, list[str]]] = []
    shares: dict[str, list[str]] = {}  # Cells that were divided by a count, with the steps to them.
    for name, node in makers.nodes.items():
        layer, operands = node.layer, makers.activations(name)
        if name in counts and not counts[name]:
            continue
        divisors = [x for x in operands if x in inverses]
        if isinstance(layer, layers.Divide) and node.operands["b"] in counts:
            divisors = [node.operands["b"]]
        chains = [makers.chain(x) for x in operands if x not in divisors]
        divided = [x for first, *rest in chains if first in shares for x in (*shares[first], *rest)]
        counting = counts[divisors[0]] if divisors else []
        sums = [steps for steps in chains if makers.is_made_by(steps[0], _SUMS)]
        if divisors and sums and isinstance(layer, layers.Divide | layers.Multiply):
            steps = sums[0]
            if not counting or makers.factors(counting[0]) <= makers.factors(steps[0]):
                found.append((steps[0], [*counting, *steps, name]))
        elif divided or (divisors and not counting):
            if isinstance(layer, _SUMS):
                found.append((name, [*divided, name]))
            elif isinstance(layer, layers.Divide | layers.Multiply):
                shares[name] = [*divided, name]
    return [MaskedMean(makers.nodes[x], makers.masked_axes(x), steps) for x, steps in found]


def widen_for_short_means(calibrated: CalibratedModel) -> CalibratedModel:
    """Widen each masked mean, and what follows from it, to what it is for a few cells."""
    model = calibrated.model
    means = masked_means(model)
    wanted = [x for x in _followers(model.graph, means) if x in calibrated.extremes]
    if not wanted:
        return calibrated
    extremes, grids = dict(calibrated.extremes), dict(calibrated.grids)
    reaches = dict.fromkeys(wanted, Range(0, 0))
    measure = jax.jit(partial(_short_extremes, model.graph, means, wanted))
    for inputs in calibrated.sample:
        ends = measure(model.constants, inputs)
        for name, (low, high) in zip(wanted, jax.device_get(ends), strict=True):
            lows, highs = extremes[name]
            extremes[name] = np.array([np.minimum(lows, low), np.maximum(highs, high)])
            reaches[name] = hull([reaches[name], Range(float(low.min()), float(high.max()))])
    for group in free_groups(model):
        if wider := [reaches[name] for name in group if name in reaches and reaches[name].width]:
            low, high = hull([*wider, Range(*grids[group[0]].ends)])
            grids |= dict.fromkeys(group, Grid.over(_OFF_TIES * low, _OFF_TIES * high))
    return calibrated._replace(extremes=extremes, grids=grids)


class _Makers:
    """The layers of a model, by the names of their first results."""

    def __init__(self, model: FloatModel):
        self._model = model
        self.nodes = {node.results[0]: node for node in model.graph.nodes}

    def activations(self, name: str) -> list[str]:
        """The operands of a layer that are no constants."""
        return [x for x in self.nodes[name].operands.values() if x not in self._model.constants]

    def is_made_by(self, name: str, kinds: type | tuple[type, ...]) -> bool:
        return name in self.nodes and isinstance(self.nodes[name].layer, kinds)

    def chain(self, name: str) -> list[str]:
        """The tensors that lead to one, from the last that no layer of `_BETWEEN` gives."""
        if self.is_made_by(name, _BETWEEN) and len(operands := self.activations(name)) == 1:
            return [*self.chain(operands[0]), name]
        return [name]

    def factors(self, name: str) -> set[str]:
        """What a sum reads, and if that is a product, what that reads."""
        firsts = {self.chain(x)[0] for x in self.activations(name)}
        products = [x for x in firsts if self.is_made_by(x, layers.Multiply)]
        return firsts | {self.chain(x)[0] for y in products for x in self.activations(y)}

    def masked_axes(self, name: str) -> tuple[int, ...]:
        """The axes of a `MEAN` along which both factors of its terms vary."""
        total = self.nodes[name]
        if not isinstance(total.layer, layers.Mean):
            return ()
        axes, terms = total.layer.axes, total.operands["x"]
        factors = self.activations(terms) if self.is_made_by(terms, layers.Multiply) else []
        shapes = [self._model.graph.tensors[x].shape for x in factors]
        shapes = [shape for shape in shapes if len(shape) > max(axes)]
        return tuple(i for i in axes if all(shape[i] > 1 for shape in shapes)) or axes


def _counts(model: FloatModel, makers: _Makers) -> tuple[dict[str, list[str]], set[str]]:
    """The tensors that may be made from counts alone, and those like `1 / count` among them.

    Each comes with the layers from the sum of an input to it, or none if it is made from integers.
    """
    counts: dict[str, list[str]] = {x: [] for x in integers.float_results(model)[0]}
    inverses: set[str] = set()
    for name, node in makers.nodes.items():
        layer, operands = node.layer, makers.activations(name)
        if isinstance(layer, layers.Mean) and makers.chain(operands[0])[0] in model.graph.inputs:
            counts[name] = [name]
        elif counts.keys() >= set(operands) and integers.stays_float(layer, [True]):
            earlier = dict.fromkeys(step for x in operands for step in counts[x])
            counts.setdefault(name, [*earlier, name])
        inverts = isinstance(layer, layers.Divide | layers.Rsqrt)
        if name in counts and (inverts or not inverses.isdisjoint(operands)):
            inverses.add(name)
    return counts, inverses


def _followers(graph: Graph, means: Sequence[MaskedMean]) -> list[str]:
    """The means and what follows from them, until they are spread over the cells again.

    `x - mean` is among them, but not its square, which only hidden cells would widen.
    """
    centred: list[str] = []
    names = dict.fromkeys(mean.steps[-1] for mean in means)
    for node in graph.nodes:
        sizes = [prod(graph.tensors[x].shape) for x in node.operands.values() if x in names]
        if not sizes or isinstance(node.layer, _UNBOUNDED):
            continue
        spreads = prod(graph.tensors[node.results[0]].shape) > max(sizes)
        if not (spreads and isinstance(node.layer, layers.Binary)):
            names |= dict.fromkeys(node.results)
        elif isinstance(node.layer, layers.Add | layers.Subtract):
            centred += node.results
    return [*names, *centred]


def _short_extremes(
    graph: Graph,
    means: Sequence[MaskedMean],
    wanted: Sequence[str],
    constants: Mapping[str, Array],
    inputs: Sequence[Array],
) -> list[tuple[Array, Array]]:
    """The extremes of some tensors, for each index of their last axes, over all `_WINDOWS`."""
    by_sum = {mean.total.results[0]: mean for mean in means}

    def run(window: Array) -> list[Array]:
        values = dict(constants)

        def after(name: str, value: Array) -> Array:
            values[name] = _short_sum(by_sum[name], values, window) if name in by_sum else value
            return values[name]

        return execution.in_float(graph, constants, inputs, wanted, after)

    results = [jnp.where(jnp.isfinite(y), y, 0) for y in jax.vmap(run)(jnp.array(_WINDOWS))]
    columns = [y.reshape(-1, y.shape[-1] if y.ndim > 2 else 1) for y in results]
    return [(y.min(0, initial=0), y.max(0, initial=0)) for y in columns]


def _short_sum(mean: MaskedMean, values: Mapping[str, Array], window: Array) -> Array:
    """What a sum would be if all the cells that count were like those in a window."""
    layer = mean.total.layer
    operands = {role: values[x] for role, x in mean.total.operands.items()}
    if isinstance(layer, layers.BatchMatMul):
        a = operands["a"].mT if layer.transpose_a else operands["a"]
        b = operands["b"] if layer.transpose_b else operands["b"].mT
        shown = a.any(-2, keepdims=True) & b.any(-2, keepdims=True)
        return (a * _shares(shown, (shown.ndim - 1,), window)) @ b.mT
    assert isinstance(layer, layers.Mean)
    x = operands["x"]
    shown = x.any([i for i in range(1, x.ndim) if i not in mean.axes], keepdims=True)
    return layer.in_float(x * _shares(shown, mean.axes, window))


def _shares(shown: Array, axes: tuple[int, ...], window: Array) -> Array:
    """For how many `shown` cells each one stands, if only those in a window are summed."""
    shape = [size if i in axes else 1 for i, size in enumerate(shown.shape)]
    first, length = window
    kept = shown & ((np.arange(prod(shape)).reshape(shape) - first) % prod(shape) < length)
    return kept * shown.sum(axes, keepdims=True) / jnp.maximum(kept.sum(axes, keepdims=True), 1)
