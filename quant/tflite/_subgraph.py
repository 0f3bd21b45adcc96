"""`Subgraph`: one graph of a file, with every reference checked as it is followed."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from quant._graph.tensor import Shape, kind_of
from quant.tflite._schema import Table, enum_names, freeze, operator_name, text


class Subgraph:
    """A view of the graph at `index`. Tensors go by their index in it.

    A reference that leads nowhere raises a `ValueError`.
    """

    def __init__(self, file: Table, index: int):
        table = _at(file.subgraphs, index, "graph")
        self.file, self.index = file, index
        self.entries: list[Table] = table.tensors or []
        self.operators: list[Table] = table.operators or []
        self.inputs: tuple[int, ...] = freeze(table.inputs)
        self.outputs: tuple[int, ...] = freeze(table.outputs)
        self.names = _tensor_names(self.entries)

    def entry(self, tensor: int) -> Table:
        """The file's table for a tensor."""
        return _at(self.entries, tensor, "tensor")

    def name(self, tensor: int) -> str:
        """A tensor's name, which no other in this graph has."""
        return _at(self.names, tensor, "tensor")

    def shape(self, tensor: int) -> Shape:
        """The shape that the file declares for a tensor."""
        return freeze(self.entry(tensor).shape)

    def dtype(self, tensor: int) -> str:
        """The name of a tensor's type, which NumPy may not know."""
        declared = self._declared_dtype(tensor)
        return "int8" if declared == "uint8" and tensor in self._signed_bytes else declared

    def kind(self, tensor: int) -> str:
        """A tensor's `Tensor.kind`."""
        scale = getattr(self.entry(tensor).quantization, "scale", None)
        return kind_of(self.dtype(tensor), scale is not None and len(scale) > 0)

    def data(self, tensor: int) -> np.ndarray:
        """The bytes that the file stores for a tensor, if any."""
        buffer = self.entry(tensor).buffer
        data = _at(self.file.buffers, buffer, "buffer").data if buffer else None
        return np.empty(0, np.uint8) if data is None else data

    def is_stored(self, tensor: int) -> bool:
        """Whether the file gives a tensor's value."""
        is_sparse = self.entry(tensor).sparsity is not None
        return self.data(tensor).size > 0 or 0 in self.shape(tensor) or is_sparse

    def operator_name(self, operator: Table) -> str:
        """LiteRT's name for what an operator computes."""
        return operator_name(_at(self.file.operatorCodes, operator.opcodeIndex, "operator code"))

    def _declared_dtype(self, tensor: int) -> str:
        code = self.entry(tensor).type
        return enum_names("TensorType").get(code, f"type {code}").lower()

    @cached_property
    def _signed_bytes(self) -> set[int]:
        """The tensors that are only hybrid weights. Old converters called their int8 uint8."""
        hybrid, others = set(), set(self.outputs)
        for operator in self.operators:
            inputs = list(freeze(operator.inputs))
            if len(inputs) > 1 and self.operator_name(operator) in ("CONV_2D", "FULLY_CONNECTED"):
                has_one_scale = (
                    np.size(getattr(self.entry(inputs[1]).quantization, "scale", 0)) == 1
                )
                is_hybrid = self._declared_dtype(inputs[0]) == "float32" and has_one_scale
                if is_hybrid and self.is_stored(inputs[1]):
                    hybrid.add(inputs.pop(1))
            others.update(inputs)
        return hybrid - others


def inputs_of(operator: Table) -> list[int | None]:
    """The index of each input's tensor, or `None` for an optional one that is left out."""
    return [None if index == -1 else index for index in freeze(operator.inputs)]


def ports_of(operator: Table, inputs: int, outputs: int) -> tuple[int, ...]:
    """The inputs and then the outputs of an operator that must have so many of each."""
    given, written = freeze(operator.inputs), freeze(operator.outputs)
    if (len(given), len(written)) != (inputs, outputs):
        raise ValueError("it has the wrong number of inputs or outputs")
    return *given, *written


def _at(entries: Sequence[Table] | None, index: int, what: str) -> Table:
    if entries is None or not 0 <= index < len(entries):
        raise ValueError(f"it refers to {what} {index}, but has {len(entries or [])}")
    return entries[index]


def _tensor_names(tensors: Sequence[Table]) -> list[str]:
    """The file's names, with `#<index>` after any that is empty or already taken."""
    names: dict[str, None] = {}
    for index, tensor in enumerate(tensors):
        name = text(tensor.name)
        while not name or name in names:
            name += f"#{index}"
        names[name] = None
    return list(names)
