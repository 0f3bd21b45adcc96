"""Keeping LiteRT from overwriting a tensor that it still has to read.

A reshape shares its operand's memory, and some kernels write their result over an operand that
nothing else reads. LiteRT counts the readers of that operand, and of the first tensor that had the
memory. It misses those of the tensors in between.
"""

from collections import Counter
from dataclasses import replace
from math import prod

from quant._graph import layers
from quant._graph.graph import Graph, Node

_SHARING = layers.Reshape, layers.Squeeze, layers.ExpandDims
_OVERWRITING = layers.Add, layers.Subtract, layers.Multiply, layers.Divide, layers.Softmax


def with_copies(graph: Graph) -> Graph:
    """The graph, with a copy of each operand whose memory must not be written over."""
    if graph.runtime != "litert_reference":  # The others plan their memory in their own ways.
        return graph
    readers = Counter(name for node in graph.nodes for name in node.operands.values())
    readers.update(graph.outputs)
    tensors, nodes = dict(graph.tensors), []
    borrowing: set[str] = set()  # The tensors that may lie in an earlier one's memory.
    at_risk: set[str] = set()  # Those that may lie in memory with readers that LiteRT misses.
    for node in graph.nodes:
        operands, (result, *_) = dict(node.operands), node.results
        if isinstance(node.layer, _SHARING):
            x = operands["x"]
            if x in at_risk or (x in borrowing and readers[x] > 1):
                at_risk.add(result)
        for role, x in node.operands.items() if isinstance(node.layer, _OVERWRITING) else ():
            fits = prod(tensors[x].shape) == prod(tensors[result].shape)
            if x in at_risk and readers[x] == 1 and fits:
                operands[role] = copy = f"{x}/copy"
                tensors[copy] = replace(tensors[x], name=copy)
                nodes.append(Node(layers.Concatenate(0), layers.Concatenate.operands([x]), (copy,)))
        if isinstance(node.layer, _SHARING + _OVERWRITING):
            borrowing.add(result)
        nodes.append(replace(node, operands=operands))
    return replace(graph, tensors=tensors, nodes=tuple(nodes))
