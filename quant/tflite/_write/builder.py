"""`build`: the schema's objects for a graph that came from no file."""

import numpy as np
from numpy.typing import ArrayLike

from quant._graph.graph import Graph, Node
from quant._graph.tensor import Tensor
from quant.tflite import _buffers
from quant.tflite._operators import NAMES, OPERATORS
from quant.tflite._schema import Table, schema, write_options
from quant.tflite._subgraph import Subgraph
from quant.tflite._write.versions import raise_versions


def build(graph: Graph) -> Table:
    """The schema's objects for a legal graph, without the values of its constants."""
    s = schema()
    index = {name: i for i, name in enumerate(graph.tensors)}
    main = s.SubGraphT(name="main")
    main.tensors = [_tensor(tensor) for tensor in graph.tensors.values()]
    main.inputs = [index[name] for name in graph.inputs]
    main.outputs = [index[name] for name in graph.outputs]
    file = s.ModelT(version=3, description="xops", subgraphs=[main], buffers=[s.BufferT()])

    names = list(dict.fromkeys(NAMES[type(node.layer)] for node in graph.nodes))
    file.operatorCodes = list(map(_operator_code, names))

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
    raise_versions(Subgraph(file, 0))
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


def _operator_code(name: str) -> Table:
    number = getattr(schema().BuiltinOperator, name)
    return schema().OperatorCodeT(min(number, 127), builtinCode=number)
