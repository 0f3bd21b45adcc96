"""From a `Model` to a `.tflite` file."""

import os
import shutil
import uuid
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from quant._model.graph import Graph, Layer, Tensor
from quant._model.layers import LAYER_TYPES
from quant._model.model import Model
from quant.tflite import _container
from quant.tflite._schema import schema, tensor_names, write_options
from xops import extend


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model to a `.tflite` file. If anything fails, a file already there stays whole.

    A loaded model keeps the names, signatures, metadata and label files that it came with. A
    converted one gets a resizable batch axis and the signature `serving_default`.
    """
    if not isinstance(model, Model):
        raise TypeError(f"save: `model` must be a quant.Model, got {type(model).__name__}.")
    graph, constants = model._graph, {}
    for name, leaf in model._stored.items():
        value, tensor = extend.known(leaf), graph.tensors[name]
        if value is None:
            raise TypeError("save: the weights must be known, got traced ones. Save outside jit.")
        if (value.shape, value.dtype) != (tensor.shape, tensor.dtype):
            raise ValueError(
                f"save: {name!r} must be {tensor}, got {value.dtype}{list(value.shape)}. Change "
                "weights through `with_weights`."
            )
        constants[name] = value
    file = _build(graph) if graph.source is None else _container.unpack(graph.source)
    _store(file, constants)
    _replace_file(Path(path), _container.pack(file, graph.source))


def _store(file: Any, constants: Mapping[str, np.ndarray]) -> None:
    tensors = file.subgraphs[0].tensors
    users = Counter(entry.buffer for entry in [*tensors, *(file.metadata or [])])
    for name, entry in zip(tensor_names(tensors), tensors, strict=True):
        if name not in constants:
            continue
        data = _raw(constants[name])
        if not np.array_equal(data, file.buffers[entry.buffer].data):
            if users[entry.buffer] > 1 or entry.buffer == 0:  # Converters merge equal buffers.
                users[entry.buffer] -= 1
                entry.buffer = _add_buffer(file, data)
            file.buffers[entry.buffer].data = data
        if entry.quantization and entry.quantization.quantizedDimension >= constants[name].ndim:
            entry.quantization.quantizedDimension = 0  # LiteRT refuses this slip of old files.


def _build(graph: Graph) -> Any:
    """The schema's objects for a graph, without the values of its constants."""
    s = schema()
    index = {name: i for i, name in enumerate(graph.tensors)}
    main = s.SubGraphT(name="main", operators=[])
    main.tensors = [_tensor(tensor) for tensor in graph.tensors.values()]
    main.inputs, main.outputs = (
        [index[n] for n in names] for names in (graph.inputs, graph.outputs)
    )
    file = s.ModelT(version=3, description="xops", subgraphs=[main], buffers=[s.BufferT()])

    def setting(layer: Layer, name: str) -> int:
        value = np.array(layer.options[name], np.int32)
        tensor = Tensor(f"{layer.output}/{name}", value.shape, value.dtype, batched=False)
        main.tensors.append(_tensor(tensor))
        main.tensors[-1].buffer = _add_buffer(file, _raw(value))
        return len(main.tensors) - 1

    kinds = list(dict.fromkeys(layer.kind for layer in graph.layers))
    file.operatorCodes = [_operator_code(kind) for kind in kinds]
    for layer in graph.layers:
        inputs = [index[name] for name in layer.inputs]
        inputs += [setting(layer, name) for name in LAYER_TYPES[layer.kind].settings]
        operator = s.OperatorT(kinds.index(layer.kind), inputs, [index[layer.output]])
        operator.builtinOptionsType, operator.builtinOptions = write_options(
            layer.kind, layer.options
        )
        if hasattr(operator.builtinOptions, "outputType"):
            operator.builtinOptions.outputType = main.tensors[index[layer.output]].type
        main.operators.append(operator)

    ports = [[s.TensorMapT(n, index[n]) for n in names] for names in (graph.inputs, graph.outputs)]
    file.signatureDefs = [s.SignatureDefT(*ports, signatureKey="serving_default")]
    return file


def _tensor(tensor: Tensor) -> Any:
    s = schema()
    entry = s.TensorT(list(tensor.shape), name=tensor.name.encode(), hasRank=True)
    entry.type = getattr(s.TensorType, tensor.dtype.name.upper())
    if tensor.batched:
        entry.shapeSignature = [-1, *tensor.shape[1:]]
    if tensor.scale:
        entry.quantization = s.QuantizationParametersT(
            scale=np.array(tensor.scale, np.float32),
            zeroPoint=np.array(tensor.zero_point, np.int64),
            quantizedDimension=tensor.axis,
        )
    return entry


def _operator_code(kind: str) -> Any:
    number = getattr(schema().BuiltinOperator, kind)
    return schema().OperatorCodeT(min(number, 127), None, LAYER_TYPES[kind].version, number)


def _raw(value: np.ndarray) -> np.ndarray:
    return np.frombuffer(value.tobytes(), np.uint8)


def _add_buffer(file: Any, data: np.ndarray) -> int:
    file.buffers.append(schema().BufferT(data))
    return len(file.buffers) - 1


def _replace_file(path: Path, data: bytes) -> None:
    """Write beside the target and rename, keeping its permissions and any link to it."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"save: the folder {str(path.parent)!r} does not exist.")
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
