"""`Tensor`: what a graph knows about an array."""

from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from quant._tensor.formats import INTEGER_FORMATS

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    """A tensor of a model.

    Attributes:
        name: Unique in the model.
        shape: At the model's own batch size, which is usually 1.
        dtype: Of its elements, or of their codes.
        scale: One for each channel or one for all. Empty for floats and plain integers.
        zero_point: One for each scale.
        axis: The channel axis, if there are several scales.
        batched: Whether the first axis grows with the batch.
        fixed: Whether it is a constant that must not train, although it holds real values.
        block: If not 0, it is a matrix with a scale for each run of so many columns, row by row.
    """

    name: str
    shape: Shape
    dtype: np.dtype
    scale: tuple[float, ...] = ()
    zero_point: tuple[int, ...] = ()
    axis: int = 0
    batched: bool = True
    fixed: bool = False
    block: int = 0

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def is_quantized(self) -> bool:
        """Whether its value is a `QArray`. A bias has a scale too, but is as wide as a sum."""
        return bool(self.scale) and self.dtype.name in INTEGER_FORMATS

    @property
    def is_real(self) -> bool:
        """Whether it stands for real values, and not for plain integers or truth values."""
        return bool(self.scale) or self.dtype.kind == "f"

    @property
    def kind(self) -> str:
        """The name of its dtype, with "unscaled" before it if it could hold codes and does not."""
        return kind_of(self.dtype.name, bool(self.scale))

    def along_channels(self, values: ArrayLike) -> np.ndarray:
        """One value as a scalar, or one for each channel in a shape that broadcasts to this one.

        The values of blocks make a matrix, with a column for each block of a row.
        """
        if self.block:
            return np.reshape(values, (self.shape[0], -1))
        shape = [-1 if axis == self.axis else 1 for axis in range(len(self.shape))]
        return np.reshape(values, shape if np.size(values) > 1 else ())


def kind_of(dtype: str, has_scale: bool) -> str:
    """The `Tensor.kind` of a tensor of this dtype."""
    return f"unscaled {dtype}" if dtype in INTEGER_FORMATS and not has_scale else dtype


def byte_count(shape: Shape, dtype: np.dtype) -> int:
    """How many bytes a runtime holds a tensor in. Two codes of int4 share one."""
    codes = INTEGER_FORMATS.get(dtype.name)
    return codes.nbytes(prod(shape)) if codes else prod(shape) * dtype.itemsize


def bias_scale(x: Tensor, weights: Tensor) -> np.ndarray:
    """The scale of a layer's accumulator, kept within float32's normal range."""
    smallest = np.finfo(np.float32).tiny
    return np.clip(np.multiply(x.scale, weights.scale), smallest, 1e29).astype(np.float32)
