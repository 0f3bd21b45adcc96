"""From a `.tflite` file to a `Model`."""

import os
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import jax
import numpy as np

from quant._model.dtypes import check_types
from quant._model.graph import Graph, Layer, Shape, Tensor, is_8_bit
from quant._model.layers import LAYER_TYPES
from quant._model.model import Model, assemble_model
from quant._model.weights import bias_scale
from quant._runtimes import RUNTIMES
from quant.tflite import _container
from quant.tflite._schema import enum_names, freeze, operator_name, read_options, tensor_names
from xops import extend

_DTYPES = ("float32", "int8", "uint8", "int32", "int64")
_TINY = float(np.finfo(np.float32).tiny)
_TO_SCALAR = ("RESHAPE", (0,))  # Its shape is a constant, and has no bytes.


def load(path_or_bytes: str | os.PathLike[str] | bytes, runtime: str = "litert_reference") -> Model:
    """Open an int8, uint8 or float32 model as a JAX function.

    Args:
        path_or_bytes: The file, or its contents.
        runtime: Whose arithmetic to reproduce.

    Raises:
        ValueError: If the file is damaged or no TFLite file, naming the cause; or if it needs
            layers or tensor types that are not supported, listing them all.
    """
    extend.check_choice("load", "runtime", runtime, RUNTIMES)
    if isinstance(path_or_bytes, bytes | bytearray | memoryview):
        label, data = "the data", bytes(path_or_bytes)
    elif isinstance(path_or_bytes, str | os.PathLike):
        label, data = repr(os.fspath(path_or_bytes)), Path(path_or_bytes).read_bytes()
    else:
        raise TypeError(f"load: expected a path or bytes, got {type(path_or_bytes).__name__}.")
    try:
        file = _container.unpack(data)
    except ValueError as error:
        raise ValueError(f"load: {label} {error}.") from None
    try:
        reader = _Reader(file)
        graph = reader.graph(runtime, data)
    except NotImplementedError as error:
        raise ValueError(
            f"load: {label} needs what is not supported: {error}. Supported are int8, uint8 and "
            f"float32 models of {', '.join(LAYER_TYPES)}."
        ) from None
    except ValueError as error:
        raise ValueError(f"load: {label} is corrupt: {error}.") from None
    with jax.ensure_compile_time_eval():
        return assemble_model(graph, jax.device_put(reader.constants))


class _Reader:
    """Raises `ValueError` for what is damaged and `NotImplementedError` for what is missing."""

    def __init__(self, file: Any):
        if not file.subgraphs:
            raise ValueError("it has no graph")
        self.file, self.main = file, file.subgraphs[0]
        self.names = tensor_names(self.main.tensors or [])
        self.tensors: dict[str, Tensor] = {}
        self.constants: dict[str, np.ndarray] = {}

    def graph(self, runtime: str, source: bytes) -> Graph:
        self._refuse_what_is_missing()
        inputs = tuple(self._input(index) for index in freeze(self.main.inputs))
        layers, flowing = [], set(inputs)
        for position, operator in enumerate(self.main.operators or []):
            try:
                layers.append(self._layer(operator, flowing))
            except ValueError as error:
                raise ValueError(f"in layer {position}, {self._kind(operator)}: {error}") from None
        outputs = tuple(self._operand(index) for index in freeze(self.main.outputs))
        if not inputs or not outputs:
            raise ValueError("it has no inputs or no outputs")
        batch = max((self.tensors[name].shape for name in inputs), key=len)[:1]
        for name, tensor in self.tensors.items():
            grows = tensor.batched or tensor.shape[:1] == batch
            self.tensors[name] = replace(
                tensor, batched=grows and name in flowing and tensor.shape != ()
            )
        return Graph(self.tensors, tuple(layers), inputs, outputs, runtime, source)

    def _refuse_what_is_missing(self) -> None:
        missing, used = [], [*freeze(self.main.inputs), *freeze(self.main.outputs)]
        if len(self.file.subgraphs) > 1:
            missing.append("several subgraphs (control flow, or more than one signature)")
        for subgraph in self.file.subgraphs:
            kinds = map(self._kind, subgraph.operators or [])
            missing += [kind for kind in kinds if kind not in LAYER_TYPES]
        for operator in self.main.operators or []:
            kind, inputs, outputs = (
                self._kind(operator),
                *map(freeze, (operator.inputs, operator.outputs)),
            )
            used += [index for index in inputs + outputs if index != -1]
            if kind not in LAYER_TYPES:
                continue
            data, settings = _operands(kind, inputs)
            dtypes = [self._dtype(index) for index in data + outputs]
            try:
                read_options(kind, operator.builtinOptions)
                if set(dtypes) <= set(_DTYPES) and data and len(outputs) == 1:
                    check_types(kind, dtypes[:-1], dtypes[-1])
            except NotImplementedError as error:
                missing.append(str(error))
            missing += [
                f"{kind} with a computed {n}"
                for n, i in settings.items()
                if not self._bytes(i).size and (kind, freeze(self._entry(i).shape)) != _TO_SCALAR
            ]
        for index in used:
            entry = self._entry(index)
            missing += [f"{self._dtype(index)} tensors"] * (self._dtype(index) not in _DTYPES)
            missing += ["sparse tensors"] * (entry.sparsity is not None)
            missing += ["variable tensors"] * entry.isVariable
            missing += ["weights in another file"] * (entry.externalBuffer != 0)
            missing += ["blockwise quantization"] * bool(getattr(entry.quantization, "details", 0))
        if missing:
            raise NotImplementedError("; ".join(dict.fromkeys(missing)))

    def _layer(self, operator: Any, flowing: set[str]) -> Layer:
        kind, outputs = self._kind(operator), freeze(operator.outputs)
        layer_type, (data, settings) = LAYER_TYPES[kind], _operands(kind, freeze(operator.inputs))
        options = read_options(kind, operator.builtinOptions)
        for name, index in settings.items():
            value = self._array(index)
            if value.dtype.kind != "i" or value.size > 64:
                raise ValueError(
                    f"its {name} must be a few integers, got {value.dtype}{value.shape}"
                )
            if name not in options or value.ndim == 1:  # Old files give RESHAPE a dummy operand.
                options[name] = freeze(value)
        complete = options.keys() >= set(layer_type.settings) and len(data) in layer_type.arity
        if not complete or len(outputs) != 1:
            raise ValueError("it has the wrong number of inputs or outputs")

        inputs = tuple(map(self._operand, data))
        if layer_type.weighted and flowing.intersection(inputs[1:]):
            raise NotImplementedError(f"{kind} with weights computed from the input")
        for name in inputs[:1] if layer_type.weighted else inputs:
            _check_per_tensor(self.tensors[name])
        shape = layer_type.shape(*(self.tensors[name].shape for name in inputs), **options)
        if layer_type.weighted:
            self._check_weights(kind, *(self.tensors[name] for name in inputs))
        output = self._define(outputs[0], shape)
        _check_per_tensor(self.tensors[output])
        if flowing.intersection(inputs):
            flowing.add(output)
        return Layer(kind, inputs, output, options)

    def _check_weights(self, kind: str, x: Tensor, w: Tensor, bias: Tensor | None = None) -> None:
        if len(w.scale) > 1 and w.axis != LAYER_TYPES[kind].channel_axis:
            raise ValueError(f"its weights have scales along axis {w.axis}, not along the outputs")
        if bias is not None and x.scale:
            # Kernels add a bias to the accumulator, whatever scale the file gives it.
            if len(bias.shape) != 1:
                raise ValueError(f"its bias must have one axis, got {bias}")
            scale = bias_scale(x, w)
            zeros = (0,) * len(scale)
            self.tensors[bias.name] = replace(bias, scale=freeze(scale), zero_point=zeros, axis=0)

    def _input(self, index: int) -> str:
        name = self._define(index, freeze(self._entry(index).shape))
        if self.tensors[name].dtype.itemsize != 1 and self.tensors[name].dtype != np.float32:
            raise NotImplementedError(f"{self.tensors[name].dtype} inputs")
        _check_per_tensor(self.tensors[name])
        return name

    def _operand(self, index: int) -> str:
        self._entry(index)
        name = self.names[index]
        if name not in self.tensors:
            if not self._bytes(index).size:
                raise ValueError(f"tensor {name!r} is read before anything writes it")
            self.constants[name] = self._array(index)
            self._define(index, self.constants[name].shape)
        return name

    def _define(self, index: int, shape: Shape) -> str:
        entry, name = self._entry(index), self.names[index]
        declared, signature = freeze(entry.shape), freeze(entry.shapeSignature)
        if name in self.tensors:
            raise ValueError(f"tensor {name!r} is written twice")
        for sizes in (shape, declared):
            if len(sizes) > 8 or min(sizes, default=1) < 1 or prod(sizes) >= 2**31:
                raise ValueError(f"tensor {name!r} has the absurd shape {list(sizes[:9])}")
        if declared and declared[1:] != shape[1:] and -1 not in signature[1:]:
            raise ValueError(f"tensor {name!r} has shape {shape}, but claims {declared}")
        tensor = Tensor(name, shape, np.dtype(self._dtype(index)), batched=signature[:1] == (-1,))
        self.tensors[name] = _quantized(tensor, entry.quantization) if is_8_bit(tensor) else tensor
        return name

    def _array(self, index: int) -> np.ndarray:
        dtype, raw = np.dtype(self._dtype(index)), self._bytes(index)
        shape = freeze(self._entry(index).shape)
        if len(shape) > 8 or min(shape, default=0) < 0 or prod(shape) * dtype.itemsize != raw.size:
            raise ValueError(
                f"tensor {self.names[index]!r} claims to be {dtype}{list(shape[:9])}, but has "
                f"{raw.size} bytes"
            )
        return raw.view(dtype).reshape(shape)

    def _bytes(self, index: int) -> np.ndarray:
        buffer = self._entry(index).buffer
        data = _at(self.file.buffers, buffer, "buffer").data if buffer else None
        return np.empty(0, np.uint8) if data is None else data

    def _dtype(self, index: int) -> str:
        code = self._entry(index).type
        return enum_names("TensorType").get(code, f"type {code}").lower()

    def _entry(self, index: int) -> Any:
        return _at(self.main.tensors, index, "tensor")

    def _kind(self, operator: Any) -> str:
        return operator_name(_at(self.file.operatorCodes, operator.opcodeIndex, "operator code"))


def _at(entries: Any, index: int, what: str) -> Any:
    if not 0 <= index < len(entries or []):
        raise ValueError(f"it refers to {what} {index}, but has {len(entries or [])}")
    return entries[index]


def _operands(kind: str, inputs: Shape) -> tuple[Shape, dict[str, int]]:
    """The tensors that a layer computes on, and those that hold its settings."""
    layer_type = LAYER_TYPES[kind]
    if inputs[-1:] == (-1,):  # An omitted optional operand.
        inputs = inputs[:-1]
    if not layer_type.settings:
        return inputs, {}
    return inputs[:1], dict(zip(layer_type.settings, inputs[1:], strict=False))


def _quantized(tensor: Tensor, table: Any) -> Tensor:
    scale, zero_point = (freeze(getattr(table, field, None)) for field in ("scale", "zeroPoint"))
    if not scale:
        raise NotImplementedError(f"{tensor.dtype} tensors without a scale")
    axis, info = table.quantizedDimension if len(scale) > 1 else 0, np.iinfo(tensor.dtype)
    zero_point = zero_point * len(scale) if len(zero_point) == 1 else zero_point
    if len(zero_point) != len(scale) or len(scale) not in (1, *tensor.shape[axis:][:1]) or axis < 0:
        raise ValueError(f"the scales of tensor {tensor.name!r} do not fit its shape")
    if not all(0 <= s < np.inf for s in scale) or not any(scale):
        raise ValueError(f"tensor {tensor.name!r} has a scale that is not positive and finite")
    if not all(info.min <= z <= info.max for z in zero_point):
        raise ValueError(f"tensor {tensor.name!r} has a zero point outside {tensor.dtype}")
    # A dead channel can have a scale of zero, or a subnormal one that XLA would read as zero.
    return replace(
        tensor, scale=tuple(max(s, _TINY) for s in scale), zero_point=zero_point, axis=axis
    )


def _check_per_tensor(tensor: Tensor) -> None:
    if len(tensor.scale) > 1:
        raise NotImplementedError("per-channel scales on anything but weights")
