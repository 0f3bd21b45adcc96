"""Layers that change how real values are held, and not the values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jax import Array

from quant import _ops
from quant._graph.layers.base import Elementwise, is_real
from quant._graph.tensor import is_code
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


@dataclass(frozen=True)
class Quantize(Elementwise):
    """From floats to codes, or from codes to codes under other parameters."""

    label = "QUANTIZE"

    def in_float(self, x: Array) -> Array:
        return x

    def in_integers(self, x: Array | QArray, *, out: QParams) -> QArray:
        return _ops.requantize(x, out) if isinstance(x, QArray) else _ops.quantize(x, out)

    @classmethod
    def accepts(cls, operands: Mapping[str, np.dtype], results: Sequence[np.dtype]) -> bool:
        return is_real(operands["x"]) and is_code(results[0])


@dataclass(frozen=True)
class Dequantize(Elementwise):
    """From codes to floats."""

    label = "DEQUANTIZE"

    def in_float(self, x: Array) -> Array:
        return x

    def in_integers(self, x: QArray, *, out: None) -> Array:
        return x.dequantize()

    @classmethod
    def accepts(cls, operands: Mapping[str, np.dtype], results: Sequence[np.dtype]) -> bool:
        return is_code(operands["x"]) and results[0] == np.float32
