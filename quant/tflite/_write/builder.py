"""`build`: the schema's objects for a graph that came from no file."""

import numpy as np
from numpy.typing import ArrayLike

from quant._graph import layers
from quant._graph.graph import Graph, Node
from quant._graph.tensor import Tensor
from quant.tflite import _buffers
from quant.tflite._operators import NAMES, OPERATORS
from quant.tflite._schema import Table, schema, write_options


def build(graph: Graph) -> Table:
    """The schema's objects for a legal graph, without the values of its constants."""
    s = schema()
    index = {name: i for i, name in enumerate(graph.tensors)}
    main = s.SubGraphT(name="main")
    main.tensors = [_tensor(tensor) for tensor in graph.tensors.values()]
    main.inputs = [index[name] for name in graph.inputs]
    main.outputs = [index[name] for name in graph.outputs]
    file = s.ModelT(version=3, description="xops", subgraphs=[main], buffers=[s.BufferT()])

    versions: dict[str, int] = {}
    for node in graph.nodes:
        name = NAMES[type(node.layer)]
        versions[name] = max(_version(graph, node), versions.get(name, 1))
    names = list(versions)
    file.operatorCodes = [_operator_code(*entry) for entry in versions.items()]

    def operator(node: Node) -> Table:
        name = NAMES[type(node.layer)]
        entry = OPERATORS[name]
        options = entry.from_layer(node.layer, graph.operand_shapes(node))
        named = {role: index[operand] for role, operand in node.operands.items()}
        for setting in entry.settings:
            named[setting] = _add_setting(file, f"{node.results[0]}/{setting}", options[setting])
        inputs = [named.get(role, -1) for role in entry.inputs or named]
        table = s.OperatorT(names.index(name), inputs, [index[y] for y in node.results])
        table.builtinOptionsType, table.builtinOptions = write_options(name, options)
        if hasattr(table.builtinOptions, "outputType"):
            table.builtinOptions.outputType = main.tensors[index[node.results[0]]].type
        return table

    main.operators = [operator(node) for node in graph.nodes]
    inputs = [s.TensorMapT(name, index[name]) for name in graph.inputs]
    named = zip(graph.output_names, graph.outputs, strict=True)
    outputs = [s.TensorMapT(name, index[tensor]) for name, tensor in named]
    file.signatureDefs = [s.SignatureDefT(inputs, outputs, signatureKey="serving_default")]
    return file


def quantization(tensor: Tensor) -> Table:
    return schema().QuantizationParametersT(
        scale=np.array(tensor.scale, np.float32),
        zeroPoint=np.array(tensor.zero_point, np.int64),
        quantizedDimension=tensor.axis,
    )


def add_buffer(file: Table, data: np.ndarray) -> int:
    file.buffers.append(schema().BufferT(data))
    return len(file.buffers) - 1


def _version(graph: Graph, node: Node) -> int:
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


def _add_setting(file: Table, name: str, setting: ArrayLike) -> int:
    """Add a constant tensor of integers, and return its index."""
    value, tensors = np.array(setting, np.int32), file.subgraphs[0].tensors
    tensors.append(_tensor(Tensor(name, value.shape, value.dtype, batched=False)))
    tensors[-1].buffer = add_buffer(file, _buffers.write(tensors[-1], value))
    return len(tensors) - 1


def _tensor(tensor: Tensor) -> Table:
    s = schema()
    entry = s.TensorT(list(tensor.shape), name=tensor.name.encode(), hasRank=True)
    entry.type = getattr(s.TensorType, tensor.dtype.name.upper())
    if tensor.batched:
        entry.shapeSignature = [-1, *tensor.shape[1:]]
    if tensor.scale:
        entry.quantization = quantization(tensor)
    return entry


def _operator_code(name: str, version: int) -> Table:
    number = getattr(schema().BuiltinOperator, name)
    return schema().OperatorCodeT(min(number, 127), None, version, number)
