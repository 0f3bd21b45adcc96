"""The calls that follow a calibration batch, when outputs are fed back to inputs.

A state can take thousands of calls to grow, and how far it gets depends on how the other inputs
change. So each batch is followed in two ways: with those inputs held, and with them dealt out anew
among the examples at each call. That goes on until the states of the first way have settled.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arrays.quantize import fake_quantize
from quant._convert.calibrate.ranges import Course
from quant._convert.float_model import FloatModel
from quant._graph.graph import Graph
from quant._model import execution
from quant._tensor.params import QParams

# After how many calls the states are looked at: 1, 2, 3, 4, 6, 8, 11, and so on up to 8192.
_STOPS = sorted({round(2 ** (i / 2)) for i in range(27)})
_FEWEST_CALLS = 32

# Once all batches together have taken so many products, each is followed for the fewest calls.
_MOST_PRODUCTS = 2**37

# A state has settled if it moves by less than this share of its size between two stops.
_SETTLED = 2**-9

# A state has no bound if the last half of many calls made it so many times greater. Its range is
# then that of its first few calls, since the steps of a wider one would swallow its changes.
_MANY_CALLS = 1024
_STILL_GROWING = 1.3
_CALLS_WITHOUT_BOUND = 256

# How many ways of dealing out the examples are taken in turn.
_DEALS = 1021

States = dict[str, Array]


class Follower:
    """Follows batches through later calls.

    Attributes:
        course: How the states went on the batch that took the most calls, once there is one.
    """

    def __init__(self, model: FloatModel):
        graph = model.graph
        self.course: Course | None = None
        self._model, self._products_left = model, _MOST_PRODUCTS
        products = sum(node.layer.macs(graph.operand_shapes(node)) for node in graph.nodes)
        self._products = products + 16 * sum(prod(graph.tensors[x].shape) for x in graph.computed)

    def later_calls(self, batch: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """The inputs of some of the calls that might follow a batch."""
        graph, deals = self._model.graph, both_deals(len(batch[0]))
        stops, peaks = self._follow(batch, deals)
        calls = max(stops)
        half = peaks[_STOPS[_STOPS.index(calls) - 2]]
        unbounded = {x for x, peak in peaks[calls].items() if not np.isfinite(peak)}
        if calls >= _MANY_CALLS:
            unbounded |= {x for x, peak in peaks[calls].items() if peak > _STILL_GROWING * half[x]}
        # One that overflows grows so fast that its first calls are all that a range can hold.
        is_finite = np.isfinite(list(peaks[calls].values())).all()
        covered = _CALLS_WITHOUT_BOUND if is_finite else _FEWEST_CALLS
        for stop, ways in stops.items():
            for states, early, deal in zip(ways, stops[min(stop, covered)], deals, strict=True):
                kept = states | {x: early[x] for x in unbounded}
                if is_finite or stop <= covered:
                    yield list(map(np.asarray, inputs_of_call(graph, batch, kept, deal, stop)))

        calls = covered if unbounded else calls
        known = self.course or Course(list(batch), calls, frozenset())
        longest = known if known.calls >= calls else Course(list(batch), calls, frozenset())
        self.course = longest._replace(unbounded=known.unbounded | unbounded)

    def _follow(
        self, batch: Sequence[np.ndarray], deals: Sequence[np.ndarray]
    ) -> tuple[dict[int, list[States]], dict[int, dict[str, float]]]:
        """For each stop, the states of both ways, and the greatest size of each state so far."""
        model, graph = self._model, self._model.graph
        advance = partial(_advance, graph, jax.device_put(model.constants), model.pinned, batch)
        ways = [first_states(graph, batch)] * len(deals)
        stops, peaks, done, peak = {}, {}, 0, dict.fromkeys(model.feedback, 0.0)
        for stop in _STOPS:
            before = ways[0]
            pairs = zip(ways, deals, strict=True)
            ways = jax.device_get([advance(states, deal, done, stop) for states, deal in pairs])
            peak = {x: np.max([peak[x], *(abs(way[x]).max() for way in ways)]) for x in peak}
            self._products_left -= self._products * len(batch[0]) * len(ways) * (stop - done)
            stops[stop], peaks[stop], done = ways, peak, stop
            if not np.isfinite(list(peak.values())).all():
                if stop > _FEWEST_CALLS:
                    break
                raise ValueError(
                    "convert: the state must stay finite when it is fed back, got NaN or "
                    f"infinity within {stop} calls. Calibrate on states that occur in use."
                )
            is_settled = all(abs(ways[0][x] - before[x]).max() <= _SETTLED * peak[x] for x in peak)
            if stop >= _FEWEST_CALLS and (is_settled or self._products_left < 0):
                break
        return stops, peaks


def both_deals(examples: int) -> list[np.ndarray]:
    """For each call in turn, whose inputs each example gets: always its own, or anyone's."""
    held = np.tile(np.arange(examples, dtype=np.int32), (_DEALS, 1))
    return [held, np.random.default_rng(0).permuted(held, axis=1)]


def first_states(graph: Graph, batch: Sequence[np.ndarray]) -> States:
    """The inputs of a batch that outputs are fed to."""
    return {x: jnp.asarray(batch[graph.inputs.index(x)]) for x, _ in graph.feedback}


def inputs_of_call(
    graph: Graph, batch: Iterable[np.ndarray], states: States, deals: np.ndarray, call: int | Array
) -> list[Array]:
    """The inputs of a later call: its `states`, and the others of a batch as they are dealt."""
    named = zip(graph.inputs, batch, strict=True)
    return [states[x] if x in states else y[deals[call % _DEALS]] for x, y in named]


def next_states(
    graph: Graph,
    constants: Mapping[str, Array],
    pinned: Mapping[str, QParams],
    inputs: Sequence[Array],
) -> States:
    """What a call of a float graph feeds back."""

    def after(name: str, value: Array) -> Array:
        return fake_quantize(value, pinned[name]) if name in pinned else value

    fed, outputs = zip(*graph.feedback, strict=True)
    return dict(zip(fed, execution.in_float(graph, constants, inputs, outputs, after), strict=True))


@partial(jax.jit, static_argnames="graph")
def _advance(
    graph: Graph,
    constants: Mapping[str, Array],
    pinned: Mapping[str, QParams],
    batch: Sequence[np.ndarray],
    states: States,
    deals: np.ndarray,
    start: int,
    stop: int,
) -> States:
    def one_call(call: Array, states: States) -> States:
        inputs = inputs_of_call(graph, batch, states, deals, call)
        return next_states(graph, constants, pinned, inputs)

    return jax.lax.fori_loop(start, stop, one_call, states)
