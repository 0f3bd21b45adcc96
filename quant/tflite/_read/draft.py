"""`Draft`: the part of a graph that has been read so far."""

from collections.abc import Iterable
from dataclasses import replace
from math import prod

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from quant._graph.graph import Node
from quant._graph.tensor import Shape, Tensor, byte_count
from quant._tensor.formats import INTEGER_FORMATS
from quant._tensor.params import Runtime
from quant.tflite import _buffers
from quant.tflite._schema import Table, freeze
from quant.tflite._subgraph import Subgraph

_TINY = float(np.finfo(np.float32).tiny)


class Allowance:
    """Limits the bytes that loading allocates for tensors that a file does not store whole."""

    def __init__(self, file_size: int):
        self._limit = self._left = 2**22 + 128 * file_size

    def take(self, name: str, shape: Shape, dtype: np.dtype) -> None:
        """Count a tensor before it is made, or raise a `ValueError` if it is too much."""
        self._left -= abs(byte_count(shape, dtype))
        if self._left < 0:
            raise ValueError(
                f"tensor {name!r} of shape {list(shape[:9])} would take what is worked out from "
                f"a file of this size past its limit of {self._limit:,} bytes"
            )


class Draft:
    """Tensors and nodes, as the operators of `subgraph` bring them up.

    Attributes:
        tensors: Every tensor so far, by name.
        constants: The value of each that is stored, or known from shapes.
        nodes: In running order.
        makers: The position of the node that writes each computed tensor.
        flowing: The inputs and the state, and what is computed from them.
        reshaped: The tensors whose shapes the file's writer may not have known.
        renamed: The tensor that now stands for an index of the file, if not the one of its name.
    """

    def __init__(self, subgraph: Subgraph, runtime: Runtime, allowance: Allowance):
        self.subgraph, self.runtime, self.allowance = subgraph, runtime, allowance
        self.tensors: dict[str, Tensor] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.nodes: list[Node] = []
        self.makers: dict[str, int] = {}
        self.flowing: set[str] = set()
        self.reshaped: set[str] = set()
        self.renamed: dict[int, str] = {}
        self._reserved = set(subgraph.names)
        self._unfixed_makers: dict[str, Node] = {}

    def operand(self, index: int) -> Tensor:
        """A tensor that something reads. The first reader of a stored one makes it a constant."""
        name = self.renamed.get(index) or self.subgraph.name(index)
        if name not in self.tensors:
            if not self.subgraph.is_stored(index):
                raise ValueError(f"tensor {name!r} is read before anything writes it")
            if self.subgraph.entry(index).sparsity is not None:
                dtype = np.dtype(self.subgraph.dtype(index))
                self.allowance.take(name, self.subgraph.shape(index), dtype)
            self.constants[name] = _buffers.read(self.subgraph, index)
            self.define(index, self.constants[name].shape)
            if index in self.subgraph.inlined.fixed:
                self.fix([name])
        return self.tensors[name]

    def describe(self, index: int, shape: Shape, reshaped: bool = False) -> Tensor:
        """The tensor at an index, which has `shape`. Unless `reshaped`, the file must agree."""
        entry, name = self.subgraph.entry(index), self.subgraph.name(index)
        declared, signature = freeze(entry.shape), freeze(entry.shapeSignature)
        for sizes in (shape, declared):
            cells = prod(max(size, 1) for size in sizes[:9])
            if len(sizes) > 8 or min(sizes, default=0) < 0 or cells >= 2**31:
                raise ValueError(f"tensor {name!r} has the absurd shape {list(sizes[:9])}")
        if not (reshaped or -1 in signature[1:] or self._agree(declared, shape)):
            raise ValueError(f"tensor {name!r} has shape {shape}, but claims {declared}")
        dtype = np.dtype(self.subgraph.dtype(index))
        tensor = Tensor(name, tuple(map(int, shape)), dtype, batched=signature[:1] == (-1,))
        if blocks := self.subgraph.blocks(index):
            scales = _buffers.read(self.subgraph, self.subgraph.block_scales(index))
            return _with_blocks(tensor, blocks.blockSize, scales)
        has_codes = self.subgraph.kind(index) in INTEGER_FORMATS
        return _with_params(tensor, entry.quantization) if has_codes else tensor

    def define(self, index: int, shape: Shape, reshaped: bool = False) -> Tensor:
        """Add the tensor that `describe` gives."""
        tensor = self.describe(index, shape, reshaped)
        if tensor.name in self.tensors or index in self.renamed:
            raise ValueError(f"tensor {tensor.name!r} is written twice")
        if reshaped or shape != self.subgraph.shape(index):
            self.reshaped.add(tensor.name)
        self.tensors[tensor.name] = tensor
        return tensor

    def define_constant(self, index: int, value: np.ndarray) -> None:
        """Give a tensor a value that does not train."""
        tensor = self.define(index, value.shape, reshaped=True)
        self.constants[tensor.name] = value.astype(tensor.dtype)
        self.fix([tensor.name])

    def add_like(self, tensor: Tensor, suffix: str, value: np.ndarray | None = None) -> str:
        """Add a tensor that the file lacks, named after one that it has. Returns its name."""
        name = f"{tensor.name}/{suffix}"
        while name in self._reserved:
            name += f"#{len(self._reserved)}"
        self._reserved.add(name)
        self.tensors[name] = replace(tensor, name=name)
        if value is not None:
            self.constants[name] = value
            self.fix([name])
        return name

    def add_node(self, node: Node) -> None:
        """Add a node whose results are defined."""
        for name in node.results:
            check_per_tensor(self.tensors[name])
            self.makers[name] = len(self.nodes)
        self.nodes.append(node)
        if not self.flowing.isdisjoint(node.operands.values()):
            self.flowing.update(node.results)
        else:
            self._unfixed_makers |= dict.fromkeys(node.results, node)

    def fix(self, names: Iterable[str]) -> None:
        """Keep these tensors from training, if they are constants or come from constants alone."""
        waiting = list(names)
        while waiting:
            name = waiting.pop()
            if name in self.constants:
                self.tensors[name] = replace(self.tensors[name], fixed=True)
            elif name in self._unfixed_makers:
                waiting += self._unfixed_makers.pop(name).operands.values()

    def _agree(self, declared: Shape, shape: Shape) -> bool:
        """LiteRT works shapes out for itself, so it runs files that misplace axes of size 1."""
        if not declared or declared[1:] == shape[1:]:
            return True
        alike = [n for n in declared if n != 1] == [n for n in shape if n != 1]
        return alike and self.runtime != "tflite_micro"


def check_per_tensor(tensor: Tensor) -> None:
    """Raise `NotImplementedError` if a tensor has several scales."""
    if len(tensor.scale) > 1:
        raise NotImplementedError("per-channel scales on anything but weights")


def _with_params(tensor: Tensor, table: Table) -> Tensor:
    """A quantized tensor with the scales and zero points in the file's table."""
    scale, zero_point = freeze(table.scale), freeze(table.zeroPoint)
    axis, info = table.quantizedDimension if len(scale) > 1 else 0, jnp.iinfo(tensor.dtype)
    zero_point = zero_point * len(scale) if len(zero_point) == 1 else zero_point
    if len(zero_point) != len(scale) or len(scale) not in (1, *tensor.shape[axis:][:1]) or axis < 0:
        raise ValueError(f"the scales of tensor {tensor.name!r} do not fit its shape")
    if not all(info.min <= z <= info.max for z in zero_point):
        raise ValueError(f"tensor {tensor.name!r} has a zero point outside {tensor.dtype}")
    return replace(tensor, scale=_usable(tensor, scale), zero_point=zero_point, axis=axis)


def _with_blocks(tensor: Tensor, block: int, scales: np.ndarray) -> Tensor:
    """A matrix of codes with a scale for each run of `block` columns."""
    is_cut_evenly = len(tensor.shape) == 2 and block > 0 and tensor.shape[1] % block == 0
    if not is_cut_evenly or scales.size * block != prod(tensor.shape):
        raise ValueError(
            f"tensor {tensor.name!r} of shape {list(tensor.shape)} is no matrix whose rows make "
            f"{scales.size} blocks of {block}"
        )
    scale = _usable(tensor, scales)
    return replace(tensor, scale=scale, zero_point=(0,) * len(scale), block=block)


def _usable(tensor: Tensor, scales: ArrayLike) -> tuple[float, ...]:
    """A tensor's scales in one row, or a `ValueError` if they are damaged."""
    scale = np.ravel(scales).astype(np.float32)
    if not np.all((scale >= 0) & (scale < np.inf)) or not scale.any():
        raise ValueError(f"tensor {tensor.name!r} has a scale that is not positive and finite")
    # A dead channel can have a scale of zero, or a subnormal one that XLA would read as zero.
    return tuple(np.maximum(scale, _TINY).tolist())
