"""The stage that chooses each layer's precision.

`requested_plan` is what the user asked for. It needs no data, so a request that the runtime cannot
meet is refused before calibration. `choose_precisions` then raises the layers that need more bits.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jax import Array

from quant._convert.accuracy import scores
from quant._convert.accuracy.drift import without_drift
from quant._convert.accuracy.scores import Reference, Trial
from quant._convert.accuracy.warnings import LEAST_AGREEMENT, accuracy_warnings
from quant._convert.calibrate.masked_means import masked_means
from quant._convert.calibrate.ranges import CalibratedModel
from quant._convert.float_model import INT8, UINT8, FloatModel
from quant._convert.options import PRECISIONS, Options
from quant._convert.precision import kernels
from quant._convert.precision.report import raised_layers
from quant._convert.precision.search import Goal, Search, raised
from quant._convert.quantize.dtypes import Plan
from quant._convert.quantize.quantization import QuantizedModel, quantize_model
from quant._convert.recognize import integers
from quant._convert.recognize.errors import refusals
from quant._convert.recognize.float_graph import RecognizedModel
from quant._graph import layers
from quant._graph.graph import Node

# int8 holds if each output has this SQNR, which is a cosine of 0.992. Healthy networks keep 20 dB
# and more. A part of an output has fewer values, so its SQNR varies more by chance.
_HOLDS_DB = 18
_PART_HOLDS_DB = 15

# How far above that, or above `min_sqnr_db`, the search aims.
_EXCESS_DB = 3
_EXCESS_OVER_ASKED_DB = 1

_REARRANGEMENTS = layers.Reshape, layers.Transpose


class Request(NamedTuple):
    """What the user asked for.

    Attributes:
        plan: With int8 for "auto", and float32 for the layers that have no int8 kernel.
        automatic: The layers whose precision is "auto".
        without_kernel: The layers that are in float32 since they have no int8 kernel.
    """

    plan: Plan
    automatic: list[str]
    without_kernel: list[str]


class Choice(NamedTuple):
    """A `quantized` model, and the `warnings` to give the user about it."""

    quantized: QuantizedModel
    warnings: list[str]


def requested_plan(recognized: RecognizedModel, options: Options) -> Request:
    """The plan that `precision` and `io` ask for.

    A layer that has no int8 kernel is refused, or gets float32 if its precision may be raised.
    """
    model, graph = recognized.model, recognized.model.graph
    nodes = {n.results[0]: n for n in graph.nodes if not isinstance(n.layer, layers.Quantize)}
    precisions = {name: _requested_precision(node, options) for name, node in nodes.items()}
    automatic = [name for name, precision in precisions.items() if precision == "auto"]
    precisions |= dict.fromkeys(automatic, "int8")
    from_integers, in_floats = integers.float_results(model)
    in_floats.update(x for mean in masked_means(model) for x in mean.steps if x in nodes)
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
    refused = [name for name in without_kernel if name not in automatic]
    if refused and options.min_sqnr_db is None:
        raise refusals((name, model.lines[name], without_kernel[name]) for name in refused)
    precisions |= dict.fromkeys(without_kernel, "float32")
    if options.io == "float32":
        precisions |= dict.fromkeys(_last_joins(model), "float32")

    reals = [name for name in (*graph.inputs, *graph.outputs) if graph.tensors[name].is_real]
    ends = (
        dict.fromkeys(reals, np.dtype(options.io))
        if options.io
        else dict.fromkeys(beside.intersection(reals), INT8)
    )
    plan = Plan(precisions, ends | dict.fromkeys(recognized.pixels, UINT8))
    return Request(plan, automatic, list(without_kernel))


def choose_precisions(
    calibrated: CalibratedModel, request: Request, fn: Callable[..., list[Array]], options: Options
) -> Choice:
    """Quantize a model, with more bits for the layers that need them and may have them."""
    is_asked = options.min_sqnr_db is not None
    reference = Reference(calibrated, options.method, fn if is_asked else None)
    free = list(request.plan.precisions) if is_asked else request.automatic
    with_kernels = _without_coarse_kernels(calibrated, request, reference)
    plan = without_drift(calibrated, with_kernels, free)
    drifted = plan != with_kernels
    trial = first = reference.trial(quantize_model(calibrated, plan))

    goal = _goal(reference, options)
    if free and goal.missed(first):
        kept = {x: dtype for x, dtype in plan.ends.items() if options.io or dtype == UINT8}
        start = plan._replace(ends=kept)  # The other ends follow the layers beside them.
        if start != plan:
            trial = reference.trial(quantize_model(calibrated, start))
        plan, trial = Search(calibrated, reference, start, set(free)).plan_for(goal, trial)

    if is_asked:
        if any(part.kind == "reals" for part in goal.missed(trial)):
            floats = plan.with_precisions(dict.fromkeys(free, "float32"))
            trial = reference.trial(quantize_model(calibrated, floats))
        messages = [*_shortfall(trial, goal, options), *accuracy_warnings(trial)]
        return Choice(trial.quantized, messages)
    messages = accuracy_warnings(trial)
    if report := _report(calibrated, request, plan, goal, first, drifted):
        messages = ["\n".join([*report, *messages])]
    return Choice(trial.quantized, messages)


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


def _without_coarse_kernels(
    calibrated: CalibratedModel, request: Request, reference: Reference
) -> Plan:
    """Give float32 to each layer in "int16" or "auto" whose kernel is too coarse for its data."""
    plan = request.plan
    wide = [name for name, precision in plan.precisions.items() if precision == "int16"]
    narrow = {name for name in request.automatic if plan.precisions[name] == "int8"}
    coarse = [
        *kernels.coarse_in_int16(calibrated, plan, set(wide), reference.examples),
        *kernels.coarse_in_int8(calibrated, narrow),
    ]
    changes = dict.fromkeys(wide, "int16")
    changes |= dict.fromkeys([*coarse, *request.without_kernel], "float32")
    return raised(calibrated.model, plan, changes, {*wide, *narrow})


def _goal(reference: Reference, options: Options) -> Goal:
    """What each part of the outputs must score."""
    asked = options.min_sqnr_db
    whole = _HOLDS_DB if asked is None else float(asked)
    by_kind = {
        "reals": whole,
        "logits": whole,
        "change": min(whole, _HOLDS_DB),
        "elements": min(whole, _PART_HOLDS_DB),
        "integers": LEAST_AGREEMENT,
    }
    least = {part: by_kind[part.kind] for part in reference.parts}
    return Goal(least, _EXCESS_DB if asked is None else _EXCESS_OVER_ASKED_DB)


def _shortfall(trial: Trial, goal: Goal, options: Options) -> Iterator[str]:
    """A message if a model with every layer in float32 does not reach `min_sqnr_db`."""
    if missed := [part for part in goal.missed(trial) if part.kind == "reals"]:
        worst = min(missed, key=trial.scores.__getitem__)
        rounds_ends = options.io not in (None, "float32")
        remedy = " Rounding at the file's ends limits it: leave `io` out." if rounds_ends else ""
        yield (
            f"No precision reaches `min_sqnr_db={options.min_sqnr_db:g}`. With every layer in "
            f"float32, as in this model, {scores.describe(worst, trial.scores[worst])}.{remedy}"
        )


def _report(
    calibrated: CalibratedModel,
    request: Request,
    chosen: Plan,
    goal: Goal,
    first: Trial,
    drifted: bool,
) -> list[str]:
    """The lines of a message that says what "auto" raised after the `first` trial, if anything."""
    graph = calibrated.model.graph
    # What "int16" puts in float32 needs no mention, and what "auto" does always has one.
    given = {x: chosen.precisions[x] for x in chosen.precisions.keys() - request.automatic}
    in_int8 = request.plan.with_precisions(given | dict.fromkeys(request.without_kernel, "int8"))
    if chosen == in_int8:
        return []
    reasons = []
    labels = {node.layer.label for node in graph.nodes if node.results[0] in request.without_kernel}
    if labels:
        reasons.append(f"{graph.runtime} has {', '.join(sorted(labels))} only in float32.")
    if drifted:
        reasons.append("In int8, a state drifts from float over many calls.")
    elif missed := goal.missed(first):
        reasons.append(f"In int8, {scores.describe(missed[0], first.scores[missed[0]])}.")
    reasons = reasons or ["int8 is too coarse for a logarithm or an inverse root near zero."]
    return list(raised_layers(calibrated, in_int8, chosen, reasons))
