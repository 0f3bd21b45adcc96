"""`Tensor`: what a graph knows about an array."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from quant._tensor import code_types

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    """A tensor of a model.

    Attributes:
        name: Unique in the model.
        shape: At the model's own batch size, which is usually 1.
        dtype: float32, a dtype of codes, int32 for a quantized bias, or int32 or int64 for indices.
        scale: One for each channel or one for all. Empty for floats and indices.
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

    @property
    def is_quantized(self) -> bool:
        """Whether its value is a `QArray`. A bias has a scale too, but is as wide as a sum."""
        return is_code(self.dtype)

    def along_channels(self, values: ArrayLike) -> np.ndarray:
        """One value as a scalar, or one for each channel in a shape that broadcasts to this one."""
        shape = [-1 if axis == self.axis else 1 for axis in range(len(self.shape))]
        return np.reshape(values, shape if np.size(values) > 1 else ())


def is_code(dtype: np.dtype) -> bool:
    """Whether a model can hold codes of this dtype."""
    return dtype.name in code_types.IN_MODELS
