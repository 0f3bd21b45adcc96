"""From a `Model` to a `.tflite` file."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from quant._graph.graph import Graph, Node
from quant._graph.target import Illegal, legalize
from quant._graph.tensor import Tensor
from quant._model import leaves, weights
from quant._model.model import Model
from quant.tflite import _buffers, _container
from quant.tflite._aliasing import with_copies
from quant.tflite._files import replace_file
from quant.tflite._operators import NAMES, OPERATORS
from quant.tflite._ranks import rank_rules
from quant.tflite._schema import Table, freeze, schema, write_options
from quant.tflite._subgraph import Subgraph
from quant.tflite._target import LITERT
from quant.tflite._versions import version
from xops import extend


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model to a `.tflite` file. If anything fails, a file already there stays whole.

    A loaded model keeps the names, signatures, metadata and label files that it came with. A
    converted one gets a resizable batch axis and the signature `serving_default`.

    Raises:
        ValueError: If the runtimes have no kernel for a layer.
        OSError: If `path` is read-only, is no regular file, or cannot be written.
    """
    if not isinstance(model, Model):
        raise TypeError(f"save: `model` must be a quant.Model, got {type(model).__name__}.")
    graph = model._graph
    constants = {name: _known(graph.tensors[name], leaf) for name, leaf in model._stored.items()}
    if graph.source is None:
        subgraph = Subgraph(_build(with_copies(_legal(graph))), 0)
    else:
        subgraph = Subgraph(_container.unpack(graph.source), graph.part)
        constants = {name: constants[name] for name in weights.trainable(graph, constants)}
        _store_params(subgraph, graph)
    _store_constants(subgraph, constants)
    replace_file(path, _container.pack(subgraph.file, graph.source))


def _known(tensor: Tensor, leaf: Array) -> np.ndarray:
    """A stored constant on the host, in the dtype that it has in a file."""
    value = extend.known(leaf)
    if value is None:
        raise TypeError("save: the weights must be known, got traced ones. Save outside jit.")
    if (value.shape, value.dtype) != leaves.leaf_type(tensor):
        raise ValueError(
            f"save: {tensor.name!r} must be {tensor}, got {value.dtype}{list(value.shape)}. "
            "Change weights through `with_weights`."
        )
    return leaves.from_leaf(tensor, value)


def _legal(graph: Graph) -> Graph:
    size_rules = *LITERT.size_rules, *rank_rules(graph.runtime)
    try:
        return legalize(graph, replace(LITERT, size_rules=size_rules))
    except Illegal as error:
        raise ValueError(f"save: cannot write {error.operation.layer.label}: {error}.") from None


def _store_params(subgraph: Subgraph, graph: Graph) -> None:
    """Give the file that a graph was read from the graph's scales, if those have changed."""
    pairs = [
        (entry, graph.tensors[name])
        for name, entry in zip(subgraph.names, subgraph.entries, strict=True)
        if name in graph.tensors and graph.tensors[name].scale
    ]
    # A bias is left out of the comparison: its scale follows from the others, not from the file.
    if any(tensor.is_quantized and not _has_params(entry, tensor) for entry, tensor in pairs):
        for entry, tensor in pairs:
            entry.quantization = _quantization(tensor)


def _has_params(entry: Table, tensor: Tensor) -> bool:
    scale = np.maximum(entry.quantization.scale, np.finfo(np.float32).tiny)  # As it was read.
    same_zero_points = np.all(np.equal(entry.quantization.zeroPoint, tensor.zero_point))
    return freeze(scale) == tensor.scale and bool(same_zero_points)


def _store_constants(subgraph: Subgraph, constants: Mapping[str, np.ndarray]) -> None:
    file = subgraph.file
    tensors = [entry for table in file.subgraphs for entry in table.tensors or []]
    users = Counter(entry.buffer for entry in [*tensors, *(file.metadata or [])])
    added: dict[bytes, int] = {}  # The steps of an unrolled loop share their weights.
    densified = {
        op.inputs[0] for op in subgraph.operators if subgraph.operator_name(op) == "DENSIFY"
    }
    for index, (name, entry) in enumerate(zip(subgraph.names, subgraph.entries, strict=True)):
        if name not in constants:
            continue
        data = _buffers.write(entry, constants[name], stays_sparse=index in densified)
        if not np.array_equal(data, file.buffers[entry.buffer].data):
            if users[entry.buffer] > 1 or entry.buffer == 0:  # Converters merge equal buffers.
                users[entry.buffer] -= 1
                if (content := data.tobytes()) not in added:
                    added[content] = _add_buffer(file, data)
                entry.buffer = added[content]
            file.buffers[entry.buffer].data = data
        if entry.quantization and entry.quantization.quantizedDimension >= constants[name].ndim:
            entry.quantization.quantizedDimension = 0  # LiteRT refuses this slip of old files.


def _build(graph: Graph) -> Table:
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
        versions[name] = max(version(graph, node), versions.get(name, 1))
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
    outputs = [s.TensorMapT(name, index[name]) for name in graph.outputs]
    file.signatureDefs = [s.SignatureDefT(inputs, outputs, signatureKey="serving_default")]
    return file


def _add_setting(file: Table, name: str, setting: ArrayLike) -> int:
    """Add a constant tensor of integers, and return its index."""
    value, tensors = np.array(setting, np.int32), file.subgraphs[0].tensors
    tensors.append(_tensor(Tensor(name, value.shape, value.dtype, batched=False)))
    tensors[-1].buffer = _add_buffer(file, _buffers.write(tensors[-1], value))
    return len(tensors) - 1


def _tensor(tensor: Tensor) -> Table:
    s = schema()
    entry = s.TensorT(list(tensor.shape), name=tensor.name.encode(), hasRank=True)
    entry.type = getattr(s.TensorType, tensor.dtype.name.upper())
    if tensor.batched:
        entry.shapeSignature = [-1, *tensor.shape[1:]]
    if tensor.scale:
        entry.quantization = _quantization(tensor)
    return entry


def _quantization(tensor: Tensor) -> Table:
    return schema().QuantizationParametersT(
        scale=np.array(tensor.scale, np.float32),
        zeroPoint=np.array(tensor.zero_point, np.int64),
        quantizedDimension=tensor.axis,
    )


def _operator_code(name: str, version: int) -> Table:
    number = getattr(schema().BuiltinOperator, name)
    return schema().OperatorCodeT(min(number, 127), None, version, number)


def _add_buffer(file: Table, data: np.ndarray) -> int:
    file.buffers.append(schema().BufferT(data))
    return len(file.buffers) - 1
