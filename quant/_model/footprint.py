"""What a model needs of a small device."""

from itertools import accumulate
from typing import NamedTuple

from quant._graph.graph import Graph
from quant._graph.tensor import byte_count
from quant._model import batches


class Footprint(NamedTuple):
    """The cost of one example.

    Attributes:
        weight_bytes: Of all constants, in their stored dtypes. Sparse ones count as dense.
        macs: The products that convolutions, dense layers and other matrix products sum.
        peak_activation_bytes: The most that inputs, state and results hold at once, if layers run
            in order and each tensor is freed after its last reader.
    """

    weight_bytes: int
    macs: int
    peak_activation_bytes: int


def measure(graph: Graph) -> Footprint:
    """The footprint of a graph. What it computes from constants alone is not counted."""
    sizes = {name: byte_count(t.shape, t.dtype) for name, t in graph.tensors.items()}
    constants = sizes.keys() - {*graph.fed, *graph.computed}
    flowing = graph.downstream(graph.fed)
    nodes = [node for node in graph.nodes if flowing.issuperset(node.results)]

    first = dict.fromkeys(graph.fed, 0)
    last = dict(first)
    for position, node in enumerate(nodes):
        written = node.results[: len(node.results) - len(node.layer.variables)]  # Not in place.
        first |= dict.fromkeys(written, position)
        last |= dict.fromkeys([*node.operands.values(), *written], position)
    kept = [*graph.outputs, *(variable.name for variable in graph.state)]
    last |= dict.fromkeys(kept, len(nodes))
    changes = [0] * (len(nodes) + 2)
    for name, position in first.items():
        changes[position] += sizes[name]
        changes[last[name] + 1] -= sizes[name]

    examples = batches.own_size(graph) if batches.is_resizable(graph) else 1
    macs = sum(node.layer.macs(graph.operand_shapes(node)) for node in nodes)
    weight_bytes = sum(sizes[name] for name in constants)
    return Footprint(weight_bytes, macs // examples, max(accumulate(changes)) // examples)
