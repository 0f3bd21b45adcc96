"""`Graph`: the static part of a model."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from quant._graph import layers
from quant._graph.layers import Layer
from quant._graph.signature import Signature
from quant._graph.tensor import Shape, Tensor
from quant._tensor.params import QParams, Runtime

# The operand at whose zero each layer is singular.
_SINGULAR = {layers.Sqrt: "x", layers.Rsqrt: "x", layers.Log: "x", layers.Divide: "b"}


@dataclass(frozen=True)
class Node:
    """A layer, applied to tensors.

    Attributes:
        layer: What it computes.
        operands: From the layer's name for each operand, such as "weights", to a tensor's name.
            An optional operand may be left out.
        results: The names of the tensors that it writes.
        fallback: Whether the runtime leaves this `Weighted` layer to its fallback kernels, which
            round differently. The target decides that when the node is made.
    """

    layer: Layer
    operands: Mapping[str, str]
    results: tuple[str, ...]
    fallback: bool = False


@dataclass(frozen=True)
class Variable:
    """A piece of state, which one run of a graph leaves to the next.

    Attributes:
        name: The tensor that holds it when a run starts.
        final: The tensor that holds it when the run ends. Codes pass on unchanged.
        initial: The constant that it starts as, or `None` for zeros.
    """

    name: str
    final: str
    initial: str | None = None


class Holder(NamedTuple):
    """A tensor that holds a weight, or a run of its entries.

    Attributes:
        name: The tensor's.
        transposed: Whether it is a matrix whose transpose has the entries in the weight's order.
        start: The place of its first entry among the weight's.
    """

    name: str
    transposed: bool = False
    start: int = 0


@dataclass(frozen=True, order=True)
class Weight:
    """A constant that trains.

    Attributes:
        name: Its tensor's.
        masked: A compressed bit for each entry, set where it must not train. Empty if all train.
        copies: The other tensors that hold it.
    """

    name: str
    masked: bytes = b""
    copies: tuple[Holder, ...] = ()

    @classmethod
    def of(cls, name: str, masked: np.ndarray, copies: tuple[Holder, ...] = ()) -> "Weight":
        """The weight whose entries train except where an array of bools is true."""
        bits = zlib.compress(np.packbits(masked).tobytes()) if masked.any() else b""
        return cls(name, bits, copies)

    @cached_property
    def holders(self) -> dict[str, Holder]:
        """All the tensors that hold it, by name."""
        return {holder.name: holder for holder in (Holder(self.name), *self.copies)}

    def mask(self, shape: Shape) -> np.ndarray:
        """Unpack `masked`, which is not empty, or raise a `ValueError` if it is not of a shape."""
        count = -(-prod(shape) // 8)
        packed = zlib.decompressobj().decompress(self.masked, count + 1)
        if len(packed) != count:
            raise ValueError(f"the mask of {self.name!r} does not have the shape {shape}")
        bits = np.unpackbits(np.frombuffer(packed, np.uint8), count=prod(shape))
        return bits.astype(bool).reshape(shape)


@dataclass(frozen=True)
class Calibration:
    """How a graph's scales were found, as far as the graph does not show it.

    Attributes:
        method: That of `calibrate`, for the ranges of activations.
        unclipped: The activations whose ranges are their extremes, whatever the method.
        learned: The activations and weights whose parameters came from `fake_quantize`.
        cut_masks: The additive masks that hold only as low a value as the data called for.
    """

    method: str = "minmax"
    unclipped: tuple[str, ...] = ()
    learned: tuple[str, ...] = ()
    cut_masks: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class Graph:
    """Nodes in running order, and the tensors between them.

    A tensor that is not `fed` and that no node writes is a constant, whose value the model holds.

    Attributes:
        tensors: Every tensor, by name.
        nodes: Each comes after those that write its operands.
        inputs: The names of the model's inputs.
        outputs: The names of its outputs.
        runtime: Whose arithmetic the layers reproduce.
        source: The file that the graph was read from, so that a writer can keep the rest of it.
        part: Which of that file's graphs it is.
        state: Its variables.
        feedback: Pairs of an input and the output that its user feeds to it on the next call.
        weights: The constants that train, or `None` if nothing says which they are.
        signature: How dicts hold its inputs and outputs, if any do.
        calibration: How its scales were found, if that is known.
    """

    tensors: Mapping[str, Tensor]
    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    runtime: Runtime
    source: bytes | None = None
    part: int = 0
    state: tuple[Variable, ...] = ()
    feedback: tuple[tuple[str, str], ...] = ()
    weights: tuple[Weight, ...] | None = None
    signature: Signature | None = None
    calibration: Calibration | None = None

    def __repr__(self) -> str:
        return f"<graph of {len(self.nodes)} layers, with its scales, for {self.runtime}>"

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        # Every call of a model hashes its graph.
        return hash(tuple(sorted(tensor.shape for tensor in self.tensors.values())))

    @property
    def fed(self) -> tuple[str, ...]:
        """The tensors that a run is given: the inputs, then the variables."""
        return (*self.inputs, *(variable.name for variable in self.state))

    @property
    def computed(self) -> tuple[str, ...]:
        """The tensors that nodes write, in running order."""
        return tuple(name for node in self.nodes for name in node.results)

    @cached_property
    def epsilons(self) -> frozenset[str]:
        """The names of the scalars that keep a root, a logarithm or a divisor away from zero."""
        makers = {name: node for node in self.nodes for name in node.results}

        def unconverted(name: str) -> str:
            while name in makers and isinstance(
                makers[name].layer, layers.Quantize | layers.Dequantize
            ):
                name = makers[name].operands["x"]
            return name

        terms: list[str] = []
        for node in self.nodes:
            if role := _SINGULAR.get(type(node.layer)):
                guard = makers.get(unconverted(node.operands[role]))
                if guard and isinstance(guard.layer, layers.Add | layers.Maximum):
                    terms += map(unconverted, guard.operands.values())
        return frozenset(name for name in terms if prod(self.tensors[name].shape) == 1)

    @property
    def output_names(self) -> tuple[str, ...]:
        """What users call the outputs."""
        return self.outputs if self.signature is None else self.signature.output_names

    @cached_property
    def shared(self) -> dict[str, Weight]:
        """For each tensor that holds a weight which has copies, that weight."""
        return {name: w for w in self.weights or () if w.copies for name in w.holders}

    def operand_shapes(self, node: Node) -> dict[str, Shape]:
        """The shape of each operand of a node, under the layer's name for it."""
        return {role: self.tensors[name].shape for role, name in node.operands.items()}

    def downstream(self, names: Iterable[str]) -> set[str]:
        """These tensors, and all that are computed from any of them."""
        reached = set(names)
        for node in self.nodes:
            if not reached.isdisjoint(node.operands.values()):
                reached.update(node.results)
        return reached

    def params(self, name: str, narrow: bool = False) -> QParams:
        """The parameters of a quantized tensor."""
        tensor = self.tensors[name]
        scale = tensor.along_channels(tensor.scale)
        zero_point = tensor.along_channels(tensor.zero_point)
        block = (1, tensor.block) if tensor.block else None
        return QParams(
            scale, zero_point, tensor.dtype, narrow=narrow, runtime=self.runtime, block=block
        )
