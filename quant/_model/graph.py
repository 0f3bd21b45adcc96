"""The static part of a model: its tensors, and the layers between them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from quant._tensor.params import QParams

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    """A tensor of a model.

    Attributes:
        name: Unique in the model.
        shape: At the model's own batch size, which is usually 1.
        dtype: float32, int8 or uint8; int32 for a quantized bias; int32 or int64 for indices.
        scale: Empty unless the tensor is quantized; one for each channel, or one for all.
        zero_point: One for each scale.
        axis: The channel axis, if there are several scales.
        batched: Whether the first axis grows with the batch.
    """

    name: str
    shape: Shape
    dtype: np.dtype
    scale: tuple[float, ...] = ()
    zero_point: tuple[int, ...] = ()
    axis: int = 0
    batched: bool = True

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Layer:
    """An entry of `LAYER_TYPES`, applied to named tensors. An omitted bias is left out."""

    kind: str
    inputs: tuple[str, ...]
    output: str
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Graph:
    """Layers in running order.

    `source` is whatever the graph was read from, so that a writer can keep what the graph omits.
    """

    tensors: Mapping[str, Tensor]
    layers: tuple[Layer, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    runtime: str
    source: bytes | None = field(default=None, repr=False)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        # Every call hashes the graph. Only integers go in, so the value outlives a pickle.
        return hash(tuple(tensor.shape for tensor in self.tensors.values()))

    def params(self, name: str, narrow: bool = False) -> QParams:
        """The parameters of an 8-bit tensor."""
        tensor = self.tensors[name]
        scale, zero_point = (along_channels(tensor, v) for v in (tensor.scale, tensor.zero_point))
        return QParams(scale, zero_point, tensor.dtype, narrow=narrow, runtime=self.runtime)


def along_channels(tensor: Tensor, values: Any) -> np.ndarray:
    """One value as a scalar, or one for each channel in a shape that broadcasts to `tensor`."""
    shape = [-1 if axis == tensor.axis else 1 for axis in range(len(tensor.shape))]
    return np.reshape(values, shape if len(values) > 1 else ())


def is_8_bit(tensor: Tensor) -> bool:
    return tensor.dtype in (np.int8, np.uint8)
