"""Running a graph, in integers or in float: on a batch, and once at its declared shapes.

A batch of any size is many runs under one `vmap`.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from quant._compiler import thresholds
from quant._graph.graph import Graph, Node
from quant._graph.layers.base import Operand, Result
from quant._model import batches, weights
from quant._model import state as states
from quant._model.state import State
from quant._model.weights import Arrays, with_params
from quant._tensor.qarray import QArray
from xops.extend import materialize

After = Callable[[str, Array], Array]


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

    With a `state` of None, it starts from the initial state and returns an empty one.
    """
    f = partial(_evaluate, graph, names, differentiable)
    return batches.call_on_mesh(f, inputs, state, stored, carriers)


def _evaluate(
    graph: Graph,
    names: tuple[str, ...],
    differentiable: bool,
    inputs: Sequence[Result],
    state: State | None,
    stored: Arrays,
    carriers: Arrays,
) -> tuple[State, list[Result]]:
    constants, size = weights.operands(graph, stored, carriers), batches.size(inputs)

    def run_once(given: Mapping[str, Result]) -> Mapping[str, Operand]:
        values = run(graph, {**constants, **given})
        if differentiable:
            return values
        return {name: y.detach() if isinstance(y, QArray) else y for name, y in values.items()}

    current = states.from_stored(graph, stored, size) if state is None else state
    given = batches.split(graph, inputs) | states.split(graph, current, size)
    fed = {name: batches.as_declared(graph, name, x) for name, x in given.items()}
    finals = [variable.final for variable in graph.state] if state else []
    inferring = names == graph.outputs and not carriers
    results = for_each(graph, run_once, fed, [*names, *finals], in_chunks=inferring)
    following = states.join(graph, results[len(names) :], size) if state else {}
    pairs = zip(names, results[: len(names)], strict=True)
    return following, [batches.join(graph, name, y, inputs) for name, y in pairs]


def in_float(
    graph: Graph,
    constants: Mapping[str, Array],
    inputs: Sequence[Result],
    wanted: Sequence[str],
    after: After = lambda name, value: value,
) -> list[Array]:
    """Some tensors of a graph that is run on real values, for a batch and its first state.

    `after(name, value)` takes each input and each result, and returns what layers read.
    """

    def run_once(given: Mapping[str, Result]) -> Mapping[str, Array]:
        reals = {name: after(name, jnp.asarray(x)) for name, x in given.items()}
        return run_in_float(graph, {**constants, **reals}, after)

    size = batches.size(inputs)
    first_state = states.initial(graph, constants, size)
    fed = batches.split(graph, inputs) | states.split(graph, first_state, size)
    reals = {name: batches.as_real(graph, name, x) for name, x in fed.items()}
    results = for_each(graph, run_once, reals, wanted)
    pairs = zip(wanted, results, strict=True)
    return [jnp.asarray(batches.join(graph, name, y, inputs)) for name, y in pairs]


class _Codes(NamedTuple):
    """The parts of a `QArray` that differ between runs. Its parameters stay with the graph."""

    values: Array
    carrier: Array | None


_Stripped: TypeAlias = Array | _Codes


def for_each(
    graph: Graph,
    run_once: Callable[[Mapping[str, Result]], Mapping[str, Operand]],
    inputs: Mapping[str, Result],
    wanted: Sequence[str],
    *,
    in_chunks: bool = False,
) -> list[Result]:
    """Run a graph on each of a stack of inputs.

    Args:
        graph: The graph.
        run_once: Gives every tensor from the inputs of one run.
        inputs: Each has a leading axis of runs, or its declared shape if all runs share it.
        wanted: The names of the tensors to return.
        in_chunks: Whether a CPU may take a few runs at a time.

    Returns:
        The wanted tensors after an axis of runs, which has size 1 if all runs share the tensor.
    """
    stacked = {name: x for name, x in inputs.items() if x.ndim > len(graph.tensors[name].shape)}
    varying = graph.downstream(stacked)

    def one_run(own: Mapping[str, _Stripped]) -> list[_Stripped]:
        values = run_once({**inputs, **{name: _restore(graph, name, x) for name, x in own.items()}})
        return [_strip(values[name]) for name in wanted]

    all_runs = jax.vmap(one_run, out_axes=[0 if name in varying else None for name in wanted])
    stripped = {name: _strip(x) for name, x in stacked.items()}
    if not stacked:
        results = one_run({})
    elif in_chunks and varying.issuperset(wanted):
        results = batches.map_in_chunks(graph, all_runs, stripped)
    else:
        results = all_runs(stripped)

    def with_axis_of_runs(name: str, y: _Stripped) -> Result:
        return _restore(graph, name, y if name in varying else jax.tree.map(lambda v: v[None], y))

    return list(map(with_axis_of_runs, wanted, results))


def run(graph: Graph, given: Mapping[str, Operand]) -> dict[str, Operand]:
    """Every tensor in its declared dtype, from the inputs and the constants."""
    values, kept = dict(given), _kept_in_memory(graph)
    for node in graph.nodes:
        operands = {role: values[name] for role, name in node.operands.items()}
        if any(graph.tensors[n].is_quantized for n in (*node.operands.values(), *node.results)):
            out = [graph.params(n) if graph.tensors[n].is_quantized else None for n in node.results]
            out_argument = out if node.layer.multiple_results or node.layer.variables else out[0]
            kernel = {"fallback": True} if node.fallback else {}
            results = node.layer.in_integers(**operands, out=out_argument, **kernel)
        else:
            results = node.layer.in_float(**operands)
        for name, result in _named(node, results).items():
            values[name] = _as_declared(graph, name, result, name in kept)
    return values


def run_in_float(graph: Graph, given: Mapping[str, Array], after: After) -> dict[str, Array]:
    """Every tensor as real values, from those of the inputs and the constants.

    `after(name, value)` takes each result of a layer, and returns what later layers read.
    """
    values, kept = dict(given), _kept_in_memory(graph)
    for node in graph.nodes:
        operands = {role: values[name] for role, name in node.operands.items()}
        for name, result in _named(node, node.layer.in_float(**operands)).items():
            assert not isinstance(result, QArray)
            values[name] = after(name, materialize(result) if name in kept else result)
    return values


def _strip(value: Operand) -> _Stripped:
    if isinstance(value, QArray):
        return _Codes(value.values, value._carrier)
    assert isinstance(value, Array)
    return value


def _restore(graph: Graph, name: str, value: _Stripped) -> Result:
    return with_params(graph, name, *value) if isinstance(value, _Codes) else value


def _named(node: Node, results: Result | list[Result]) -> dict[str, Result]:
    listed = results if isinstance(results, list) else [results]
    return dict(zip(node.results, listed, strict=True))


def _as_declared(graph: Graph, name: str, result: Result, kept: bool) -> Result:
    if isinstance(result, QArray):  # An op may have returned a traced copy of the parameters.
        codes = materialize(result.values) if kept else result.values
        return with_params(graph, name, codes, result._carrier)
    return result.astype(jax.dtypes.canonicalize_dtype(graph.tensors[name].dtype))


def _kept_in_memory(graph: Graph) -> set[str]:
    """The tensors with several readers that end a long chain of layers without products.

    XLA would compute such a chain again for each reader. In a recurrent net that is unrolled, the
    chain runs through every step.
    """
    readers = Counter(name for node in graph.nodes for name in set(node.operands.values()))
    kept, lengths = set(), Counter[str]()
    for node in graph.nodes:
        length = 1 + max((lengths[name] for name in node.operands.values()), default=0)
        for name in () if node.layer.macs(graph.operand_shapes(node)) else node.results:
            if length >= thresholds.LONG_CHAIN and readers[name] > 1:
                kept.add(name)
            else:
                lengths[name] = length
    return kept
