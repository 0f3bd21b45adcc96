"""Which cells each output of a resize reads along one axis, and with what weights."""

from dataclasses import dataclass

import numpy as np

Table = tuple[np.ndarray, np.ndarray]
"""Indices and weights, both of shape `(outputs, taps)`. Rows are filled up with weights of zero."""


@dataclass(frozen=True)
class Resampling:
    """A resize along the negative axis `dim`. `scale` is the one the user gave, if any."""

    dim: int
    size: int
    output: int
    scale: float | None
    method: str
    coordinates: str
    antialias: bool

    @property
    def step(self) -> float:
        """The distance between two outputs, in cells of the input."""
        if self.coordinates == "align_corners":
            return (self.size - 1) / (self.output - 1) if self.output > 1 else 0.0
        return self.size / self.output if self.scale is None else 1 / self.scale

    @property
    def copies(self) -> bool:
        """Whether the axis stays as it is. PyTorch ignores some scales too small to add a cell."""
        ignores_scale = self.method == "linear" or self.antialias
        return self.size == self.output and (ignores_scale or self.step == 1 or self.size == 1)

    def table(self) -> Table:
        """The cells that each output reads."""
        if self.method == "nearest":
            indices, weights = self._nearest()[:, None], np.ones((self.output, 1))
        else:
            indices, weights = self._filtered() if self.antialias else self._interpolated()
        return indices.clip(0, self.size - 1), weights

    def transposed_table(self) -> Table:
        """The outputs that read each cell."""
        indices, weights = self.table()
        outputs, taps = np.nonzero(weights)
        pairs, pair = np.unique(indices[outputs, taps] * self.output + outputs, return_inverse=True)
        cells, readers = np.divmod(pairs, self.output)
        slots = np.arange(pairs.size) - np.searchsorted(cells, cells)
        shape = (self.size, slots.max() + 1)
        table = np.zeros(shape, int), np.zeros(shape)
        table[0][cells, slots] = readers
        table[1][cells, slots] = np.bincount(pair, weights[outputs, taps])
        return table

    def _nearest(self) -> np.ndarray:
        outputs = np.arange(self.output)
        if self.coordinates == "align_corners":
            gaps = max(self.output - 1, 1)
            return (2 * outputs * (self.size - 1) + gaps) // (2 * gaps)
        centers = outputs + (0.5 if self.coordinates == "half_pixel" else 0)
        if max(self.size, self.output) > 2**22:  # Here float32 would miss by whole cells.
            return (centers * self.step).astype(int)
        # PyTorch works in float32, which decides some exact ties.
        return (centers.astype(np.float32) * np.float32(self.step)).astype(int)

    def _interpolated(self) -> Table:
        shift = 0.5 if self.coordinates == "half_pixel" else 0
        centers = (np.arange(self.output)[:, None] + shift) * self.step - shift
        if self.method == "linear":
            centers = centers.clip(0, self.size - 1)
            indices = np.floor(centers).astype(int) + np.arange(2)
            return indices, _triangle(indices - centers)
        indices = np.floor(centers).astype(int) + np.arange(-1, 3)
        return indices, _cubic(indices - centers, -0.75)

    def _filtered(self) -> Table:
        """Pillow's filter: stretched when shrinking, cut off at the edges and normalized."""
        shift = 0 if self.coordinates == "asymmetric" else 0.5  # PyTorch shifts corners too.
        centers = (np.arange(self.output)[:, None] + shift) * self.step - shift
        stretch = max(self.step, 1)
        radius = stretch * (1 if self.method == "linear" else 2)
        taps = np.arange(min(int(np.ceil(2 * radius)), self.size))
        indices = np.maximum(np.floor(centers - radius).astype(int) + 1, 0) + taps
        distances = (indices - centers) / stretch
        weights = _triangle(distances) if self.method == "linear" else _cubic(distances, -0.5)
        weights *= indices < self.size
        return indices, weights / weights.sum(1, keepdims=True)


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - abs(distance), 0)


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """Keys's kernel, whose slope at a distance of one is `a`."""
    d = np.minimum(abs(distance), 2)
    return np.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2)
