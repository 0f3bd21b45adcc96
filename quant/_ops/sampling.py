"""Where each runtime samples an axis when it resizes. All of this runs on the host."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_HALF = np.float32(0.5)


class Taps(NamedTuple):
    """For each output, the cells on either side and the weight of the second."""

    low: np.ndarray
    high: np.ndarray
    weight: np.ndarray


@dataclass(frozen=True)
class Axis:
    """The axis `dim`, resized from `size` cells to `output`, with LiteRT's two options."""

    dim: int
    size: int
    output: int
    align_corners: bool
    half_pixel: bool

    @property
    def _stride(self) -> tuple[int, int]:
        """The distance between samples, as a numerator and a denominator."""
        aligned = self.align_corners and self.output > 1
        return self.size - aligned, self.output - aligned

    def _multiplied(self, offset: float | np.float32) -> np.ndarray:
        stride = np.divide(*self._stride, dtype=np.float32)
        return (np.arange(self.output, dtype=np.float32) + offset) * stride

    def _divided(self) -> np.ndarray:
        """ONNX Runtime's positions."""
        index, offset = np.arange(self.output, dtype=np.float32), _HALF * self.half_pixel
        if self.align_corners:
            return index * np.float32(self.size - 1) / np.float32(max(self.output - 1, 1))
        return (index + offset) / np.divide(self.output, self.size, dtype=np.float32) - offset

    def _cells(self, positions: np.ndarray) -> np.ndarray:
        return np.clip(positions, 0, self.size - 1).astype(np.int32)

    def nearest_by_multiplying(self) -> np.ndarray:
        positions = self._multiplied(_HALF * self.half_pixel).astype(np.float64)
        return self._cells(positions + 0.5 * self.align_corners)

    def nearest_by_sixteen_bit_stride(self) -> np.ndarray:
        if self.align_corners or self.half_pixel:
            return self.nearest_by_multiplying()
        return self._cells(np.arange(self.output) * ((self.size << 16) // self.output + 1) >> 16)

    def nearest_by_dividing(self) -> np.ndarray:
        positions = self._divided().astype(np.float64)
        return self._cells(positions + 0.5 * (self.align_corners or self.half_pixel))

    def float32_weights(self) -> Taps:
        """Outside the image a weight leaves `[0, 1]`, and both taps are the edge cell."""
        offset = _HALF * self.half_pixel
        positions = self._multiplied(offset) - offset
        low = self._cells(np.floor(positions))
        return Taps(low, self._cells(np.ceil(positions)), positions - low.astype(np.float32))

    def ten_bit_stride(self) -> Taps:
        """A rounded stride, so positions drift. LiteRT may read past the edge; this does not."""
        cells, samples = self._stride
        stride = (1024 * cells + samples // 2) // samples
        positions = np.arange(self.output) * stride + (stride // 2 - 512) * self.half_pixel
        return self._fixed(np.clip(positions, 0, 1024 * (self.size - 1)), 10)

    def ten_bit_weights(self) -> Taps:
        return self._fixed(np.clip(self._divided(), 0, self.size - 1) * 1024, 10)

    def eleven_bit_weights(self) -> Taps:
        positions = self._multiplied(0)
        if self.half_pixel:
            positions += _HALF * np.divide(*self._stride, dtype=np.float32) - _HALF
        return self._fixed(np.rint(np.clip(positions, 0, self.size - 1) * 2048), 11)

    def _fixed(self, positions: np.ndarray, bits: int) -> Taps:
        low, weight = np.divmod(positions.astype(np.int64), 2**bits)
        return Taps(self._cells(low), self._cells(low + 1), weight.astype(np.int32))
