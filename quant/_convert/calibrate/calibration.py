"""The stage that runs a float model on the calibration data, to choose each activation's grid."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import ceil, prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arrays.quantize import fake_quantize
from quant._calibration.observer import Observer
from quant._calibration.ranges import Method
from quant._convert.calibrate.equalization import equalize
from quant._convert.calibrate.feedback import Follower
from quant._convert.calibrate.grids import Grid, free_groups, given_grids, leaders_of
from quant._convert.calibrate.masked_means import widen_for_short_means
from quant._convert.calibrate.ranges import CROWDED, CalibratedModel, Range, hull, own_ranges, widen
from quant._convert.calibrate.rotation import rotate_streams
from quant._convert.calibrate.trials import Trials
from quant._convert.calibrate.unused_masks import widen_for_unused_masks
from quant._convert.data import Batch, Sample, on_host
from quant._convert.float_model import FloatModel
from quant._graph import layers
from quant._graph.graph import Calibration, Graph, Node
from quant._model import execution
from quant._tensor.params import QParams

# Larger batches are run in parts, so that a deep network's activations stay within about 1 GB.
_ACTIVATIONS_AT_ONCE = 2**28 // 4

# A row of logits that all lie below this is masked as a whole, so nobody reads its softmax.
_MASKED = -5e3

# A trial widens a range only if it exceeds it by this share, which chance seldom does.
_LEAST_EXCESS = 0.1


class _Measured(NamedTuple):
    """What one batch did: `extremes` and `least_peaks` as in `CalibratedModel`, and its flags."""

    extremes: dict[str, Any]
    least_peaks: dict[str, Any]
    flags: list[Any]


def calibrate_model(
    model: FloatModel, batches: Iterable[Batch], method: Method, batch_size: int, has_int8: bool
) -> CalibratedModel:
    """`observe` a model, and change it where narrow values would share a grid with wide ones.

    Rotations may cost weights, so they are left out unless the model `has_int8` activations.
    """
    if has_int8:
        batches = iter(batches)
        first = next(batches)
        model = rotate_streams(model, list(map(on_host, first)))
        batches = itertools.chain([first], batches)
    observed = observe(model, batches, method, batch_size)
    changed = _unshare(equalize(observed))
    unclipped = tuple(x for x, grid in observed.grids.items() if changed.grids.get(x, grid) != grid)
    graph = replace(changed.model.graph, calibration=Calibration(method, unclipped))
    return changed._replace(model=changed.model._replace(graph=graph))


def observe(
    model: FloatModel, batches: Iterable[Batch], method: Method, batch_size: int
) -> CalibratedModel:
    """Run a model on all the data, and keep a sample of it in batches of `batch_size`."""
    graph, sample = model.graph, Sample(batch_size)
    leaders = leaders_of(model)
    chosen = {leaders[name]: grid for name, grid in given_grids(model).items()}
    # A layer that keeps its operands' parameters gives nothing outside their range.
    kept = {y for node in graph.nodes if model.shares_params(node) for y in node.results}
    watched = tuple((x, leaders[x]) for x in leaders if x not in kept)

    observers = {leader: Observer(method=method) for _, leader in watched if leader not in chosen}
    constants = jax.device_put(model.constants)
    extremes: dict[str, np.ndarray] = {}
    peaks: dict[str, float] = {}
    follower, trials = Follower(model), Trials(model)

    def measure(inputs: Batch) -> tuple[dict[str, Observer], _Measured]:
        updated, measured = _measure(
            graph, watched, trials.flags, observers, constants, model.pinned, inputs
        )
        return updated, jax.tree.map(on_host, measured)  # This waits, or batches would pile up.

    for inputs in _in_parts(graph, sample.drawn_from(_with_later_calls(graph, follower, batches))):
        observers, measured = measure(inputs)
        trials.note(inputs, measured.flags)
        _gather(measured, extremes, peaks)
    chosen |= {leader: Grid.of(observer.params()) for leader, observer in observers.items()}
    grids = {x: chosen[leader] for x, leader in leaders.items()}
    calibrated = CalibratedModel(model, grids, extremes, peaks, sample.batches(), follower.course)
    tried = _run_trials(trials, calibrated, lambda inputs: measure(inputs)[1])
    calibrated = widen_for_short_means(_widen_for_trials(calibrated, tried))
    return _widen_fed_back_inputs(widen_for_unused_masks(calibrated))


def _gather(measured: _Measured, extremes: dict[str, np.ndarray], peaks: dict[str, float]) -> None:
    """Add what a batch did to the `extremes` and least `peaks` so far, in place."""
    for name, (low, high) in measured.extremes.items():
        lowest, highest = extremes.get(name, (low, high))
        extremes[name] = np.array([np.minimum(low, lowest), np.maximum(high, highest)], float)
    for name, peak in measured.least_peaks.items():
        peaks[name] = min(float(peak), peaks.get(name, np.inf))


def _run_trials(
    trials: Trials, calibrated: CalibratedModel, measure: Callable[[Batch], _Measured]
) -> Iterator[_Measured]:
    """What the sample does at the rows, the positions and the branches that the data left out."""
    sample = list(_in_parts(calibrated.model.graph, map(list, calibrated.sample)))
    yield from map(measure, list(trials.of_rows(sample)))
    for batch, unbounded in trials.of_angles(sample):
        extremes, peaks, flags = measure(batch)
        bounded = ({x: found[x] for x in found.keys() - unbounded} for found in (extremes, peaks))
        yield _Measured(next(bounded), next(bounded), flags)
    for batches in trials.of_branches(sample):
        if trials.note(batches[0], measure(batches[0]).flags):
            yield from map(measure, batches)


def _widen_for_trials(calibrated: CalibratedModel, tried: Iterable[_Measured]) -> CalibratedModel:
    """Widen the tensors that trials took clearly beyond the data."""
    extremes, peaks = dict(calibrated.extremes), dict(calibrated.least_peaks)
    for measured in tried:
        _gather(measured, extremes, peaks)
    reaches = {}
    for name, ends in extremes.items():
        reach = Range(float(ends.min()), float(ends.max()))
        if reach.width > (1 + _LEAST_EXCESS) * np.ptp(calibrated.extremes[name]):
            reaches[name] = reach
    if not reaches:
        return calibrated
    return widen(calibrated, reaches)._replace(extremes=extremes, least_peaks=peaks)


@partial(jax.jit, static_argnames=["graph", "watched", "flags"])
def _measure(
    graph: Graph,
    watched: tuple[tuple[str, str], ...],
    flags: tuple[str, ...],
    observers: Mapping[str, Observer],
    constants: Mapping[str, Array],
    pinned: Mapping[str, QParams],
    inputs: Sequence[Array],
) -> tuple[dict[str, Observer], _Measured]:
    """Show each watched tensor to the observer of its leader, and measure it and all logits."""

    def after(name: str, value: Array) -> Array:
        return fake_quantize(value, pinned[name]) if name in pinned else value

    softmaxes = [node for node in graph.nodes if isinstance(node.layer, layers.Softmax)]
    wanted = [name for name, _ in watched if name not in constants]
    wanted += [node.operands["x"] for node in softmaxes] + list(flags)
    results = execution.in_float(graph, constants, inputs, wanted, after)
    values = dict(zip(wanted, results, strict=True)) | dict(constants)
    updated, ends = dict(observers), {}
    for name, leader in watched:
        ends[name] = _extremes(values[name])
        if leader not in updated:
            continue
        # The extremes are all that "minmax" needs, which spares it a pass over the tensor.
        is_minmax = updated[leader]._options.method == "minmax"
        shown = jnp.stack(ends[name]) if is_minmax else values[name]
        updated[leader] = updated[leader].update(shown)
    rows = {node.results[0]: _least_peak(values[node.operands["x"]]) for node in softmaxes}
    return updated, _Measured(ends, rows, [values[name] for name in flags])


@jax.jit
def _extremes(x: Array) -> tuple[Array, Array]:
    """The least and the greatest of zero and the finite values, along the last axis."""
    x = jnp.where(jnp.isfinite(x), x, 0)
    x = x if x.ndim > 1 else x[..., None]
    axes = range(x.ndim - 1)
    return x.min(axes, initial=0), x.max(axes, initial=0)


def _least_peak(logits: Array) -> Array:
    """The least peak of the rows that are not masked as a whole."""
    peaks = logits.max(-1)
    return jnp.where(peaks > _MASKED, peaks, np.inf).min()


def _in_parts(graph: Graph, stream: Iterable[Batch]) -> Iterator[Batch]:
    """The batches, split where they are too large to run at once."""
    each = sum(prod(tensor.shape) for tensor in graph.tensors.values() if tensor.batched)
    most = max(_ACTIVATIONS_AT_ONCE // each, 1)
    for inputs in stream:
        count = len(inputs[0])
        if count <= most or any(map(_is_split, inputs)):
            yield inputs
            continue
        size = ceil(count / ceil(count / most))  # Even parts compile fewer shapes.
        yield from ([x[i : i + size] for x in inputs] for i in range(0, count, size))


def _is_split(x: Array | np.ndarray) -> bool:
    return isinstance(x, Array) and not x.is_fully_replicated


def _with_later_calls(graph: Graph, follower: Follower, stream: Iterable[Batch]) -> Iterator[Batch]:
    """The batches, and after each some of the calls that might follow it."""
    for batch in stream:
        yield batch
        for part in _in_parts(graph, [list(map(on_host, batch))]) if graph.feedback else ():
            yield from map(list, follower.later_calls(list(map(np.asarray, part))))


def _widen_fed_back_inputs(calibrated: CalibratedModel) -> CalibratedModel:
    """Count whatever an output took among the values of the input that it is fed to."""
    ranges, feedback = own_ranges(calibrated), calibrated.model.feedback
    extremes = {x: np.reshape(hull([ranges[x], ranges[y]]), (2, 1)) for x, y in feedback.items()}
    return calibrated._replace(extremes=calibrated.extremes | extremes)


def _unshare(calibrated: CalibratedModel) -> CalibratedModel:
    """Requantize a narrow tensor where it joins wide ones, if anything else reads it."""
    model = calibrated.model
    graph, ranges = model.graph, own_ranges(calibrated)
    readers = Counter(name for node in graph.nodes for name in node.operands.values())
    readers.update([*graph.outputs, *model.feedback])
    # The tensors that others read, and those that take their parameters from such a one.
    wanted = {name for name in (*graph.inputs, *graph.computed) if readers[name] > 1}
    tensors, nodes, lines = dict(graph.tensors), [], dict(model.lines)
    grids, extremes, freed = dict(calibrated.grids), dict(calibrated.extremes), []
    names = (name for i in itertools.count() if (name := f"quantize_{i}") not in tensors)
    for node in graph.nodes:
        operands, (result, *_) = dict(node.operands), node.results
        shared = {r: x for r, x in operands.items() if x in grids and model.shares_params(node)}
        for role, x in shared.items():
            is_crowded = 0 < ranges[x].width * CROWDED < 255 * grids[x].scale
            if len(shared) > 1 and x in wanted and is_crowded:
                operands[role] = copy = next(names)
                tensors[copy], grids[copy] = replace(tensors[x], name=copy), grids[x]
                extremes[copy], lines[copy] = np.reshape(ranges[x], (2, 1)), lines.get(result, "")
                nodes.append(Node(layers.Quantize(), {"x": x}, (copy,)))
                freed.append(x)
            elif x in wanted or len(node.results) > 1:
                wanted.update(node.results)
        nodes.append(replace(node, operands=operands))
    if not freed:
        return calibrated
    model = model._replace(graph=replace(graph, tensors=tensors, nodes=tuple(nodes)), lines=lines)
    unshared = calibrated._replace(model=model, grids=grids, extremes=extremes)
    ranges = own_ranges(unshared)
    for group in free_groups(model):
        if not set(group).isdisjoint(freed):
            grids |= dict.fromkeys(group, Grid.over(*hull(ranges[name] for name in group)))
    return unshared._replace(grids=grids)
