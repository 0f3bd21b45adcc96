"""Running a graph once, on tensors of the shapes that it declares."""

from collections.abc import Callable, Mapping

import jax
from jax import Array

from quant._graph.graph import Graph, Node
from quant._graph.layers.base import Operand, Result
from quant._tensor.params import fit
from quant._tensor.qarray import QArray, assemble

After = Callable[[str, Array], Array]


def run(graph: Graph, given: Mapping[str, Operand]) -> dict[str, Operand]:
    """Every tensor in its declared dtype, from the inputs and the constants."""
    values = dict(given)
    for node in graph.nodes:
        operands = {role: values[name] for role, name in node.operands.items()}
        if any(
            graph.tensors[name].is_quantized for name in (*node.operands.values(), *node.results)
        ):
            out = [graph.params(n) if graph.tensors[n].is_quantized else None for n in node.results]
            out_argument = out if node.layer.multiple_results or node.layer.variables else out[0]
            results = node.layer.in_integers(**operands, out=out_argument)
        else:
            results = node.layer.in_float(**operands)
        for name, result in _named(node, results).items():
            values[name] = _as_declared(graph, name, result)
    return values


def run_in_float(graph: Graph, given: Mapping[str, Array], after: After) -> dict[str, Array]:
    """Every tensor as real values, from those of the inputs and the constants.

    `after(name, value)` takes each result of a layer, and returns what later layers read.
    """
    values = dict(given)
    for node in graph.nodes:
        operands = {role: values[name] for role, name in node.operands.items()}
        for name, result in _named(node, node.layer.in_float(**operands)).items():
            assert not isinstance(result, QArray)
            values[name] = after(name, result)
    return values


def with_params(graph: Graph, name: str, codes: Array, carrier: Array | None) -> QArray:
    """Codes as the value of a tensor, with the graph's own parameters.

    Those are on the host, where multipliers can be worked out while tracing.
    """
    return assemble(codes, fit("Model", graph.params(name), codes.shape), carrier)


def _named(node: Node, results: Result | list[Result]) -> dict[str, Result]:
    listed = results if isinstance(results, list) else [results]
    return dict(zip(node.results, listed, strict=True))


def _as_declared(graph: Graph, name: str, result: Result) -> Result:
    if isinstance(result, QArray):  # An op may have returned a traced copy of the parameters.
        return with_params(graph, name, result.values, result._carrier)
    return result.astype(jax.dtypes.canonicalize_dtype(graph.tensors[name].dtype))
