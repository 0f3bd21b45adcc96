"""The version of an operator that a node needs, where that depends on its operands."""

from quant._graph import layers
from quant._graph.graph import Graph, Node
from quant.tflite._operators import NAMES, OPERATORS


def version(graph: Graph, node: Node) -> int:
    """The first version whose kernel runs a node, so that an older runtime refuses the file."""
    layer, result = node.layer, graph.tensors[node.results[0]]
    operands = {role: graph.tensors[name] for role, name in node.operands.items()}
    name, rank = NAMES[type(layer)], max((len(x.shape) for x in operands.values()), default=0)
    if name == "CONV_2D" and operands["x"].shape[3] != operands["weights"].shape[3]:
        return 6
    if name == "MUL" and result.is_quantized:
        return 3 if operands["a"].scale[0] * operands["b"].scale[0] >= result.scale[0] else 2
    if name == "SUB" and rank > 4 and operands["a"].shape != operands["b"].shape:
        return 3
    if name == "LEAKY_RELU" and result.kind != "int16":
        return 1
    if isinstance(layer, layers.Dense) and "bias" not in operands:
        return 6
    of_many_axes = {"SLICE": 5, "STRIDED_SLICE": 4} if rank > 4 else {}
    return max(OPERATORS[name].version, of_many_axes.get(name, 1))
