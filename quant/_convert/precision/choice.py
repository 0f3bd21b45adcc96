"""The stage that chooses each layer's precision.

`requested_plan` is what the user asked for. It needs no data, so a request that the runtime cannot
meet is refused before calibration. `choose_precisions` then raises the layers that need more bits.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._convert.accuracy import scores
from quant._convert.calibrate.ranges import CalibratedModel
from quant._convert.float_model import INT8, UINT8, FloatModel
from quant._convert.options import PRECISIONS, Options
from quant._convert.precision.search import Search
from quant._convert.quantize.dtypes import Plan
from quant._convert.quantize.quantization import QuantizedModel, quantize_model
from quant._convert.recognize import integers
from quant._convert.recognize.errors import refusals
from quant._convert.recognize.float_graph import RecognizedModel
from quant._graph import layers
from quant._graph.graph import Node
from quant._model.batches import check_inputs
from quant._model.execution import evaluate
from quant._model.weights import to_leaf
from quant._tensor.qarray import QArray

# How far above `min_sqnr_db` the search aims, in turn. The first leaves some room for inputs that
# are not in the sample.
_MARGINS_DB = (0.5, 2, 6, 20, np.inf)

_REARRANGEMENTS = layers.Reshape, layers.Transpose


class Choice(NamedTuple):
    """A `plan`, and the `warnings` to give the user about it."""

    plan: Plan
    warnings: tuple[str, ...] = ()


def requested_plan(recognized: RecognizedModel, options: Options) -> Plan:
    """The plan that `precision` and `io` ask for.

    A layer that has no int8 kernel is refused, or gets float32 if its precision may be raised.
    """
    model, graph = recognized.model, recognized.model.graph
    nodes = {n.results[0]: n for n in graph.nodes if not isinstance(n.layer, layers.Quantize)}
    precisions = {name: _requested_precision(node, options) for name, node in nodes.items()}
    from_integers, in_floats = integers.float_results(model)
    # A division by a count leaves the ends beside it as they were asked for.
    divisions = [nodes[name] for name in in_floats - from_integers if precisions[name] == "int8"]
    beside = {name for node in divisions for name in (*node.operands.values(), *node.results)}
    precisions |= dict.fromkeys(in_floats, "float32")
    without_kernel = {
        name: reason
        for name, node in nodes.items()
        if precisions[name] == "int8"
        and graph.tensors[name].is_real
        and (reason := options.why_not_int8(node.layer))
    }
    if without_kernel and not options.may_raise_precision:
        raise refusals((name, model.lines[name], why) for name, why in without_kernel.items())
    precisions |= dict.fromkeys(without_kernel, "float32")
    if options.io == "float32":
        precisions |= dict.fromkeys(_last_joins(model), "float32")

    reals = [name for name in (*graph.inputs, *graph.outputs) if graph.tensors[name].is_real]
    ends = (
        dict.fromkeys(reals, np.dtype(options.io))
        if options.io
        else dict.fromkeys(beside.intersection(reals), INT8)
    )
    return Plan(precisions, ends | dict.fromkeys(recognized.pixels, UINT8))


def choose_precisions(
    calibrated: CalibratedModel, requested: Plan, fn: Callable[..., list[Array]], options: Options
) -> Choice:
    """Raise the precisions of the layers that might abort, or that keep `fn`'s SQNR too low."""
    plan = _widen_flat_softmaxes(calibrated, requested)
    if options.min_sqnr_db is None:
        return Choice(plan)
    return _reach_sqnr(calibrated, plan, fn, float(options.min_sqnr_db))


def _requested_precision(node: Node, options: Options) -> str:
    name, asked = node.results[0], options.precision
    precision = asked(name, node.layer.label) if callable(asked) else asked
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(
            f"convert: `precision` must give one of {list(PRECISIONS)} for every layer, got "
            f"{precision!r} for {name!r}."
        )
    is_hybrid = precision == "dynamic" and isinstance(node.layer, layers.Weighted)
    if is_hybrid and not options.limits.has_hybrids:
        raise ValueError(
            f'convert: {options.runtime} has no kernels for the precision "dynamic", got it for '
            f'{name!r}. Choose "int16" or "float32".'
        )
    return precision


def _last_joins(model: FloatModel) -> set[str]:
    """The layers that only join and rearrange an output's parts.

    If they compute in floats, each part keeps a range of its own.
    """
    makers = {node.results[0]: node for node in model.graph.nodes}
    found, stack = set(), list(model.graph.outputs)
    while stack:
        names = [stack.pop()]
        while (node := makers.get(names[-1])) and isinstance(node.layer, _REARRANGEMENTS):
            names.append(node.operands["x"])
        is_join = node is not None and isinstance(node.layer, layers.Concatenate)
        if node and is_join and model.pinned.keys().isdisjoint(names) and names[-1] not in found:
            found.update(names)
            stack += node.operands.values()
    return found


def _widen_flat_softmaxes(calibrated: CalibratedModel, plan: Plan) -> Plan:
    """Give int16 to each softmax that might abort in int8. The model's ends beside it stay int8."""
    graph = calibrated.model.graph
    flat = [n for n in calibrated.flat_softmaxes() if plan.precisions[n.results[0]] == "int8"]
    beside = {name for node in flat for name in (node.operands["x"], *node.results)}
    ends = {name: INT8 for name in (*graph.inputs, *graph.outputs) if name in beside}
    widened = plan.with_precisions({node.results[0]: "int16" for node in flat})
    return widened._replace(ends={**ends, **plan.ends})


def _reach_sqnr(
    calibrated: CalibratedModel, start: Plan, fn: Callable[..., list[Array]], least_db: float
) -> Choice:
    """A plan under which the real kernels reach an SQNR, or else the best one and a warning."""
    sample, outputs = calibrated.sample, calibrated.model.graph.outputs
    expected = _joined(fn(*map(jnp.asarray, batch)) for batch in sample)

    def worst_output(plan: Plan) -> tuple[float, str]:
        actual = _run_kernels(quantize_model(calibrated, plan), sample)
        triples = zip(actual, expected, outputs, strict=True)
        ratios = [(scores.sqnr_db(a, b), name) for a, b, name in triples if a.dtype.kind == "f"]
        return min(ratios, default=(np.inf, ""))

    search = Search(calibrated, start)
    if search.start_suffices(least_db) and worst_output(start)[0] >= least_db:
        return Choice(start)
    # The search only simulates the kernels, so it aims higher each time that they fall short.
    tried = None
    for margin in _MARGINS_DB:
        if (plan := search.plan_for(least_db + margin)) != tried:
            tried, (ratio, name) = plan, worst_output(plan)
            if ratio >= least_db:
                return Choice(plan)
    rounds_ends = any(dtype.kind != "f" for y, dtype in plan.ends.items() if y in outputs)
    remedy = " Rounding at the file's ends limits it: leave `io` out." if rounds_ends else ""
    warning = (
        f"No precision reaches `min_sqnr_db={least_db:g}`. With every layer in float32, as in this "
        f"model, `{name}` has an SQNR of {ratio:.1f} dB.{remedy}"
    )
    return Choice(plan, (warning,))


def _run_kernels(
    quantized: QuantizedModel, batches: Iterable[Sequence[np.ndarray]]
) -> list[np.ndarray]:
    """The real values of a model's outputs on some batches, in its runtime's arithmetic."""
    graph = quantized.graph
    stored = jax.device_put({x: to_leaf(graph.tensors[x], v) for x, v in quantized.stored.items()})

    def run(batch: Sequence[np.ndarray]) -> list[Array]:
        inputs = check_inputs(graph, batch)
        _, outputs = evaluate(graph, stored, {}, None, inputs, graph.outputs, differentiable=False)
        return [y.dequantize() if isinstance(y, QArray) else y for y in outputs]

    return _joined(map(run, batches))


def _joined(batches: Iterable[Sequence[Array]]) -> list[np.ndarray]:
    return [np.concatenate(column) for column in zip(*batches, strict=True)]
