"""Drift: how far a state that is fed back strays from float, when the real kernels run in a loop.

One call shows little of it. A state that changes by less than half a step does not change at all,
and a decay of 0.999 that is rounded to 1 never ends.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._convert.calibrate import feedback
from quant._convert.calibrate.feedback import States
from quant._convert.calibrate.ranges import CalibratedModel
from quant._convert.quantize.dtypes import Plan
from quant._convert.quantize.quantization import QuantizedModel, quantize_model
from quant._graph.graph import Graph
from quant._model import batches, execution, weights
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray

# A state drifts if it has less than this SQNR over many calls.
_LEAST_SQNR_DB = 24

# More bits must gain so much, which they do not where the float function itself is chaotic.
_LEAST_GAIN_DB = 6

# The precisions that are tried in turn, for the layers from a state to its next value and for those
# that feed them. The layers that only read the state get int16.
_RUNGS = ("int16", "int8"), ("int16", "int16"), ("float32", "int16"), ("float32", "float32")
_RISES = ("int8", "int16"), ("int8", "float32"), ("int16", "float32")


def drifting_states(quantized: QuantizedModel) -> dict[str, float]:
    """The SQNR of each state that drifts, under the name of its input."""
    model, graph, course = quantized.source.model, quantized.graph, quantized.source.course
    if course is None or not any(tensor.scale for tensor in graph.tensors.values()):
        return {}
    leaves = {name: weights.to_leaf(graph.tensors[name], x) for name, x in quantized.stored.items()}
    run = partial(_sqnrs_db, model.graph, graph, model.constants, model.pinned, leaves)
    ways = [run(course.batch, x, course.calls) for x in feedback.both_deals(len(course.batch[0]))]
    least = {name: min(float(way[name]) for way in ways) for name in model.feedback}
    return {name: sqnr for name, sqnr in least.items() if sqnr < _LEAST_SQNR_DB}


def without_drift(calibrated: CalibratedModel, plan: Plan, free: Collection[str]) -> Plan:
    """A plan that gives more bits to those `free` layers that compute or read a drifting state."""
    if calibrated.course is None or not free:
        return plan

    def drifting(plan: Plan) -> dict[str, float]:
        return drifting_states(quantize_model(calibrated, plan))

    found, graph = drifting(plan), calibrated.model.graph
    after_states = graph.downstream(calibrated.model.feedback)
    for in_loop, before_loop in _RUNGS:
        if not found:
            break
        changes = dict.fromkeys(graph.downstream(found), "int16")
        changes |= {x: in_loop if x in after_states else before_loop for x in _makers(graph, found)}
        wider = plan.with_precisions(
            {x: to for x, to in changes.items() if x in free and (plan.precisions[x], to) in _RISES}
        )
        left = found if wider == plan else drifting(wider)
        if any(left.get(x, np.inf) > found[x] + _LEAST_GAIN_DB for x in found):
            plan, found = wider, left
    return plan


def _makers(graph: Graph, states: Collection[str]) -> Iterator[str]:
    """The layers that the next values of some states depend on, by their first results."""
    needed = {y for x, y in graph.feedback if x in states}
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.results):
            needed.update(node.operands.values())
            yield node.results[0]


@partial(jax.jit, static_argnames=["floats", "graph"])
def _sqnrs_db(
    floats: Graph,
    graph: Graph,
    constants: Mapping[str, Array],
    pinned: Mapping[str, QParams],
    leaves: Mapping[str, Array],
    batch: Sequence[np.ndarray],
    deals: np.ndarray,
    calls: int,
) -> States:
    """The SQNR of each state over some calls, between a quantized `graph` and its float form."""
    fed, outputs = zip(*floats.feedback, strict=True)

    def one_call(call: Array, carried: tuple[States, States, States]) -> tuple[States, ...]:
        want, got, powers = carried
        inputs = partial(feedback.inputs_of_call, floats, batch, deals=deals, call=call)
        want = feedback.next_states(floats, constants, pinned, inputs(want))
        checked = batches.check_inputs(graph, inputs(got))
        _, results = execution.evaluate(graph, leaves, {}, None, checked, outputs, False)
        reals = (y.dequantize() if isinstance(y, QArray) else y for y in results)
        got = dict(zip(fed, reals, strict=True))
        added = {x: jnp.stack([want[x], got[x] - want[x]]).reshape(2, -1) ** 2 for x in fed}
        return want, got, {x: powers[x] + added[x].sum(1) for x in fed}

    first, zeros = feedback.first_states(floats, batch), jnp.zeros(2, jnp.float32)
    *_, powers = jax.lax.fori_loop(0, calls, one_call, (first, first, dict.fromkeys(fed, zeros)))
    return {x: 10 * jnp.log10(signal / noise) for x, (signal, noise) in powers.items()}
