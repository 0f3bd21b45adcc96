"""The compiled functions behind a model's calls."""

from collections.abc import Mapping, Sequence
from functools import partial

import jax

from quant._graph.graph import Graph
from quant._graph.layers.base import Operand, Result
from quant._model import batches, execution, runs, weights
from quant._model import state as states
from quant._model.meshes import call_on_mesh
from quant._model.state import State
from quant._model.weights import Arrays
from quant._tensor.comparison import Comparison, compare
from quant._tensor.qarray import QArray


@partial(jax.jit, static_argnames=["graph", "names", "differentiable"])
def evaluate(
    graph: Graph,
    stored: Arrays,
    carriers: Arrays,
    state: State | None,
    inputs: Sequence[Result],
    names: tuple[str, ...],
    differentiable: bool,
) -> tuple[State, list[Result]]:
    """The next state and some tensors, for a batch.

    A `state` of `None` stands for the first, and then no next one is worked out.
    """
    f = partial(_evaluate, graph=graph, names=names, differentiable=differentiable)
    return call_on_mesh(f, inputs, state, stored, carriers)


def _evaluate(
    inputs: Sequence[Result],
    state: State | None,
    stored: Arrays,
    carriers: Arrays,
    *,
    graph: Graph,
    names: tuple[str, ...],
    differentiable: bool,
) -> tuple[State, list[Result]]:
    constants, size = weights.operands(graph, stored, carriers), batches.size(inputs)

    def run(given: Mapping[str, Result]) -> Mapping[str, Operand]:
        values = execution.run(graph, {**constants, **given})
        if differentiable:
            return values
        return {name: y.detach() if isinstance(y, QArray) else y for name, y in values.items()}

    current = initial_state(graph, stored, size) if state is None else state
    given = batches.split(graph, inputs) | states.split(graph, current, size)
    fed = {name: batches.as_declared(graph, name, x) for name, x in given.items()}
    finals = [variable.final for variable in graph.state] if state else []
    inferring = names == graph.outputs and not carriers
    results = runs.for_each(graph, run, fed, [*names, *finals], in_chunks=inferring)
    following = states.join(graph, results[len(names) :], size) if state else {}
    pairs = zip(names, results[: len(names)], strict=True)
    return following, [batches.join(graph, name, y, inputs) for name, y in pairs]


def initial_state(graph: Graph, stored: Arrays, batch_size: int) -> State:
    """The state before the first step."""
    held = {v.initial: stored[v.initial] for v in graph.state if v.initial is not None}
    return states.initial(graph, weights.decode(graph, held, {}) if held else {}, batch_size)


@partial(jax.jit, static_argnames="graph")
def compare_with_float(
    graph: Graph, stored: Arrays, carriers: Arrays, inputs: Sequence[Result]
) -> list[Comparison]:
    """Compare each result of a layer with that of the same graph run in float."""

    def in_float(inputs: Sequence[Result], constants: Arrays) -> list[jax.Array]:
        return runs.in_float(graph, constants, inputs, graph.computed)

    expected = call_on_mesh(in_float, inputs, weights.decode(graph, stored, carriers))
    _, actual = evaluate(graph, stored, carriers, None, inputs, graph.computed, False)
    return list(map(compare, actual, expected))
