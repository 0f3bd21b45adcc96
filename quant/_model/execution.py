"""Running a graph once, on tensors of the shapes that it declares."""

from collections import Counter
from collections.abc import Callable, Mapping

import jax
from jax import Array

from quant._compiler import thresholds
from quant._graph.graph import Graph, Node
from quant._graph.layers.base import Operand, Result
from quant._tensor.layout import fit
from quant._tensor.qarray import QArray, assemble
from xops.extend import materialize

After = Callable[[str, Array], Array]


def run(graph: Graph, given: Mapping[str, Operand]) -> dict[str, Operand]:
    """Every tensor in its declared dtype, from the inputs and the constants."""
    values, kept = dict(given), _kept_in_memory(graph)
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
            values[name] = _as_declared(graph, name, result, name in kept)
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
