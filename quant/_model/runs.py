"""Running a graph many times under one `vmap`, which is how it takes a batch of any size.

A run is one pass through the graph at its declared shapes, which usually hold one example.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from quant._graph.graph import Graph
from quant._graph.layers.base import Operand, Result
from quant._model import batches, chunks, execution, state
from quant._tensor.qarray import QArray


class _Codes(NamedTuple):
    """The parts of a `QArray` that differ between runs. Its parameters stay with the graph."""

    values: Array
    carrier: Array | None


_Stripped: TypeAlias = Array | _Codes


def for_each(
    graph: Graph,
    run: Callable[[Mapping[str, Result]], Mapping[str, Operand]],
    inputs: Mapping[str, Result],
    wanted: Sequence[str],
    *,
    in_chunks: bool = False,
) -> list[Result]:
    """Run a graph on each of a stack of inputs.

    Args:
        graph: The graph.
        run: Gives every tensor from the inputs of one run.
        inputs: Each has a leading axis of runs, or its declared shape if all runs share it.
        wanted: The names of the tensors to return.
        in_chunks: Whether a CPU may take a few runs at a time.

    Returns:
        The wanted tensors after an axis of runs, which has size 1 if all runs share the tensor.
    """
    stacked = {name: x for name, x in inputs.items() if x.ndim > len(graph.tensors[name].shape)}
    varying = graph.downstream(stacked)

    def one_run(own: Mapping[str, _Stripped]) -> list[_Stripped]:
        values = run({**inputs, **{name: _restore(graph, name, x) for name, x in own.items()}})
        return [_strip(values[name]) for name in wanted]

    all_runs = jax.vmap(one_run, out_axes=[0 if name in varying else None for name in wanted])
    stripped = {name: _strip(x) for name, x in stacked.items()}
    if not stacked:
        results = one_run({})
    elif in_chunks and varying.issuperset(wanted):
        results = chunks.map_in_chunks(graph, all_runs, stripped)
    else:
        results = all_runs(stripped)

    def with_axis_of_runs(name: str, y: _Stripped) -> Result:
        return _restore(graph, name, y if name in varying else jax.tree.map(lambda v: v[None], y))

    return list(map(with_axis_of_runs, wanted, results))


def in_float(
    graph: Graph,
    constants: Mapping[str, Array],
    inputs: Sequence[Result],
    wanted: Sequence[str],
    after: execution.After = lambda name, value: value,
) -> list[Array]:
    """Some tensors of a graph that is run on real values, for a batch and its first state.

    `after(name, value)` takes each input and each result, and returns what layers read.
    """

    def run(given: Mapping[str, Result]) -> Mapping[str, Array]:
        reals = {name: after(name, jnp.asarray(x)) for name, x in given.items()}
        return execution.run_in_float(graph, {**constants, **reals}, after)

    size = batches.size(inputs)
    fed = batches.split(graph, inputs) | state.split(
        graph, state.initial(graph, constants, size), size
    )
    reals = {name: batches.as_real(graph, name, x) for name, x in fed.items()}
    results = for_each(graph, run, reals, wanted)
    return [
        jnp.asarray(batches.join(graph, name, y, inputs))
        for name, y in zip(wanted, results, strict=True)
    ]


def _strip(value: Operand) -> _Stripped:
    if isinstance(value, QArray):
        return _Codes(value.values, value._carrier)
    assert isinstance(value, Array)
    return value


def _restore(graph: Graph, name: str, value: _Stripped) -> Result:
    return execution.with_params(graph, name, *value) if isinstance(value, _Codes) else value
