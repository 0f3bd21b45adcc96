"""`Subgraph`: one graph of a file, with every reference checked as it is followed."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from quant._graph.tensor import Shape, kind_of
from quant.tflite._composites import Inlined
from quant.tflite._schema import Table, at, enum_names, freeze, operator_name, schema, text


class Subgraph:
    """A view of the graph at `index`, with its composites inlined. Tensors go by their index in it.

    A reference that leads nowhere raises a `ValueError`.
    """

    def __init__(self, file: Table, index: int):
        table = at(file.subgraphs, index, "graph")
        self.file, self.index = file, index
        self.inlined = Inlined(file, index)
        self.entries, self.operators = self.inlined.entries, self.inlined.operators
        self.inputs: tuple[int, ...] = freeze(table.inputs)
        self.outputs: tuple[int, ...] = freeze(table.outputs)
        self.names = _tensor_names(self.entries)

    def entry(self, tensor: int) -> Table:
        """The file's table for a tensor."""
        return at(self.entries, tensor, "tensor")

    def name(self, tensor: int) -> str:
        """A tensor's name, which no other in this graph has."""
        return at(self.names, tensor, "tensor")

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
        has_scale = (scale is not None and len(scale) > 0) or self.blocks(tensor) is not None
        return kind_of(self.dtype(tensor), has_scale)

    def blocks(self, tensor: int) -> Table | None:
        """The table that describes a tensor's blocks, if it has a scale for each."""
        details = getattr(self.entry(tensor).quantization, "details", None)
        return details if isinstance(details, schema().BlockwiseQuantizationT) else None

    def block_scales(self, tensor: int) -> int:
        """The tensor that holds the scales of another one's blocks."""
        neighbours = self.inlined.neighbours.get(tensor, range(len(self.entries)))
        return at(neighbours, self.entry(tensor).quantization.details.scales, "tensor")

    def data(self, tensor: int) -> np.ndarray:
        """The bytes that the file stores for a tensor, if any."""
        buffer = self.entry(tensor).buffer
        data = at(self.file.buffers, buffer, "buffer").data if buffer else None
        return np.empty(0, np.uint8) if data is None else data

    def is_stored(self, tensor: int) -> bool:
        """Whether the file gives a tensor's value."""
        is_sparse = self.entry(tensor).sparsity is not None
        return self.data(tensor).size > 0 or 0 in self.shape(tensor) or is_sparse

    def operator_name(self, operator: Table) -> str:
        """LiteRT's name for what an operator computes."""
        return operator_name(at(self.inlined.codes, operator.opcodeIndex, "operator code"))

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


def _tensor_names(tensors: Sequence[Table]) -> list[str]:
    """The file's names, with `#<index>` after any that is empty or already taken."""
    names: dict[str, None] = {}
    for index, tensor in enumerate(tensors):
        name = text(tensor.name)
        while not name or name in names:
            name += f"#{index}"
        names[name] = None
    return list(names)
