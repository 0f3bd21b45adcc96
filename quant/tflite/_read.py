"""From a `.tflite` file to a `Model`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np

from quant._graph.graph import Graph, Node
from quant._graph.layers import Weighted
from quant._graph.tensor import Shape, Tensor, is_code
from quant._model.model import Model, new_model
from quant._model.weights import bias_scale
from quant._runtimes import RUNTIMES
from quant.tflite import _container
from quant.tflite._contradictions import contradictions
from quant.tflite._operators import OPERATORS, Options
from quant.tflite._schema import (
    Table,
    enum_names,
    freeze,
    operator_name,
    read_options,
    tensor_names,
)
from xops import extend

_DTYPES = ("float32", "int8", "uint8", "int32", "int64")
_TINY = float(np.finfo(np.float32).tiny)


def load(path_or_bytes: str | os.PathLike[str] | bytes, runtime: str = "litert_reference") -> Model:
    """Open an int8, uint8 or float32 model as a JAX function.

    Args:
        path_or_bytes: The file, or its contents.
        runtime: Whose arithmetic to reproduce.

    Raises:
        ValueError: If the file is damaged or no TFLite file, naming the cause; if it needs
            layers or tensor types that are not supported, listing them all; or if it says
            something that `runtime` would ignore or refuse.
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
        reader = _Reader(file, runtime)
        graph = reader.graph(data)
    except NotImplementedError as error:
        raise ValueError(
            f"load: {label} needs what is not supported: {error}. Supported are int8, uint8 and "
            f"float32 models of {', '.join(OPERATORS)}."
        ) from None
    except ValueError as error:
        raise ValueError(f"load: {label} is corrupt: {error}.") from None
    if reader.contradictions:
        raise ValueError(
            f"load: {label} has what {runtime} would ignore or refuse: "
            f"{'; '.join(dict.fromkeys(reader.contradictions))}. Convert the model again."
        )
    return new_model(graph, reader.constants)


class _Reader:
    """Raises `ValueError` for what is damaged and `NotImplementedError` for what is missing."""

    def __init__(self, file: Table, runtime: str):
        if not file.subgraphs:
            raise ValueError("it has no graph")
        self.file, self.main, self.runtime = file, file.subgraphs[0], runtime
        self.names = tensor_names(self.main.tensors or [])
        self.tensors: dict[str, Tensor] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.flowing: set[str] = set()  # The inputs, and what is computed from them.
        self.contradictions: list[str] = []

    def graph(self, source: bytes) -> Graph:
        if missing := list(self._missing()):
            raise NotImplementedError("; ".join(dict.fromkeys(missing)))
        inputs = tuple(self._input(index) for index in freeze(self.main.inputs))
        nodes = []
        for position, operator in enumerate(self.main.operators or []):
            try:
                nodes.append(self._node(operator))
            except ValueError as error:
                raise ValueError(f"in layer {position}, {self._name(operator)}: {error}") from None
        outputs = tuple(self._operand(index) for index in freeze(self.main.outputs))
        if not inputs or not outputs:
            raise ValueError("it has no inputs or no outputs")
        batch = max((self.tensors[name].shape for name in inputs), key=len)[:1]
        for name, tensor in self.tensors.items():
            grows = tensor.batched or tensor.shape[:1] == batch
            batched = grows and name in self.flowing and tensor.shape != ()
            self.tensors[name] = replace(tensor, batched=batched)
        return Graph(self.tensors, tuple(nodes), inputs, outputs, self.runtime, source)

    def _missing(self) -> Iterator[str]:
        """Everything that the file needs and that is not supported."""
        if len(self.file.subgraphs) > 1:
            yield "several subgraphs (control flow, or more than one signature)"
        for subgraph in self.file.subgraphs:
            names = map(self._name, subgraph.operators or [])
            yield from (name for name in names if name not in OPERATORS)
        used = [*freeze(self.main.inputs), *freeze(self.main.outputs)]
        for operator in self.main.operators or []:
            used += [i for i in (*freeze(operator.inputs), *freeze(operator.outputs)) if i != -1]
            if self._name(operator) in OPERATORS:
                yield from self._missing_in_operator(operator)
        for index in used:
            yield from self._missing_in_tensor(index)

    def _missing_in_operator(self, operator: Table) -> Iterator[str]:
        name, inputs = self._name(operator), _inputs(operator)
        try:
            read_options(name, operator.builtinOptions)
        except NotImplementedError as error:
            yield str(error)
        operands, settings = OPERATORS[name].name_inputs(inputs)
        if self._has_right_ports(operator):
            dtypes = {role: self._dtype(index) for role, index in operands.items()}
            yield from _missing_dtypes(
                name, dtypes, list(map(self._dtype, freeze(operator.outputs)))
            )
        for setting, index in settings.items():
            if not self._bytes(index).size and 0 not in freeze(self._entry(index).shape):
                yield f"{name} with a computed {setting}"

    def _missing_in_tensor(self, index: int) -> Iterator[str]:
        entry = self._entry(index)
        if self._dtype(index) not in _DTYPES:
            yield f"{self._dtype(index)} tensors"
        if entry.sparsity is not None:
            yield "sparse tensors"
        if entry.isVariable:
            yield "variable tensors"
        if entry.externalBuffer != 0:
            yield "weights in another file"
        if getattr(entry.quantization, "details", None):
            yield "blockwise quantization"

    def _has_right_ports(self, operator: Table) -> bool:
        """Whether an operator has as many inputs and outputs as its layer can."""
        entry, outputs = OPERATORS[self._name(operator)], len(freeze(operator.outputs))
        enough_outputs = outputs >= 1 if entry.layer.multiple_results else outputs == 1
        return enough_outputs and entry.takes(_inputs(operator))

    def _node(self, operator: Table) -> Node:
        name = self._name(operator)
        if not self._has_right_ports(operator):
            raise ValueError("it has the wrong number of inputs or outputs")
        indices, settings = OPERATORS[name].name_inputs(_inputs(operator))
        options = self._options(operator, settings)
        operands = {role: self._operand(index) for role, index in indices.items()}
        tensors = {role: self.tensors[operand] for role, operand in operands.items()}
        shapes = {role: tensor.shape for role, tensor in tensors.items()}
        layer = OPERATORS[name].to_layer(options, shapes)

        constant_roles = ("weights", "bias") if isinstance(layer, Weighted) else ()
        for role, tensor in tensors.items():
            if role not in constant_roles:
                _check_per_tensor(tensor)
            elif tensor.name in self.flowing:
                raise NotImplementedError(f"{name} with weights computed from the input")
        result_shapes = layer.result_shapes(shapes)
        if isinstance(layer, Weighted):
            self._check_weights(layer, **tensors)
        outputs = zip(freeze(operator.outputs), result_shapes, strict=True)
        node = Node(layer, operands, tuple(self._define(*output) for output in outputs))
        for result in node.results:
            _check_per_tensor(self.tensors[result])
        if not self.flowing.isdisjoint(operands.values()):
            self.flowing.update(node.results)
        found = contradictions(node, options, self.tensors, self.runtime)
        self.contradictions += [f"{name} with {what}" for what in found]
        return node

    def _options(self, operator: Table, settings: dict[str, int]) -> Options:
        """An operator's options, with those that it takes as constant tensors."""
        options = read_options(self._name(operator), operator.builtinOptions)
        for name, index in settings.items():
            value = self._array(index)
            if value.dtype.kind != "i" or value.size > 64:
                raise ValueError(
                    f"its {name} must be a few integers, got {value.dtype}{value.shape}"
                )
            if name not in options or value.ndim == 1:  # Old files give RESHAPE a dummy operand.
                options[name] = freeze(value)
        return options

    def _check_weights(
        self, layer: Weighted, x: Tensor, weights: Tensor, bias: Tensor | None = None
    ) -> None:
        if len(weights.scale) > 1 and weights.axis != layer.channel_axis:
            raise ValueError(
                f"its weights have scales along axis {weights.axis}, not along the outputs"
            )
        if bias is not None and x.scale:
            # Kernels add a bias to the accumulator, whatever scale the file gives it.
            if len(bias.shape) != 1:
                raise ValueError(f"its bias must have one axis, got {bias}")
            scale = bias_scale(x, weights)
            zeros = (0,) * len(scale)
            self.tensors[bias.name] = replace(bias, scale=freeze(scale), zero_point=zeros, axis=0)

    def _input(self, index: int) -> str:
        name = self._define(index, freeze(self._entry(index).shape))
        tensor = self.tensors[name]
        if not tensor.is_quantized and tensor.dtype != np.float32:
            raise NotImplementedError(f"{tensor.dtype} inputs")
        _check_per_tensor(tensor)
        self.flowing.add(name)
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
        if tensor.is_quantized:
            tensor = _with_params(tensor, entry.quantization)
        self.tensors[name] = tensor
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

    def _entry(self, index: int) -> Table:
        return _at(self.main.tensors, index, "tensor")

    def _name(self, operator: Table) -> str:
        return operator_name(_at(self.file.operatorCodes, operator.opcodeIndex, "operator code"))


def _at(entries: Sequence[Table] | None, index: int, what: str) -> Table:
    if entries is None or not 0 <= index < len(entries):
        raise ValueError(f"it refers to {what} {index}, but has {len(entries or [])}")
    return entries[index]


def _inputs(operator: Table) -> list[int | None]:
    """The index of each input's tensor, or `None` for an optional one that is left out."""
    return [None if index == -1 else index for index in freeze(operator.inputs)]


def _missing_dtypes(name: str, operands: dict[str, str], results: list[str]) -> Iterator[str]:
    """Name the combination of dtypes, unless the layer runs on it."""
    if not {*operands.values(), *results} <= set(_DTYPES):
        return  # The tensors themselves are listed.
    dtypes = {role: np.dtype(dtype) for role, dtype in operands.items()}
    if "weights" in dtypes and dtypes["x"] == np.float32 and is_code(dtypes["weights"]):
        yield f"hybrid weights ({name} of float32 with {operands['weights']} weights)"
    elif not OPERATORS[name].layer.accepts(dtypes, list(map(np.dtype, results))):
        yield f"{name} from {', '.join(operands.values())} to {', '.join(results)}"


def _with_params(tensor: Tensor, table: Table) -> Tensor:
    """A quantized tensor with the scales and zero points in the file's table."""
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
