"""Layers that change how real values are held, and not the values."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from jax import Array

from quant._graph.layers.base import Elementwise
from quant._graph.tensor import CODES, Shape
from quant._ops.quantize import quantize_layer, requantize
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


@dataclass(frozen=True)
class Quantize(Elementwise):
    """From floats to codes, or from codes to codes under other parameters."""

    label = "QUANTIZE"

    def in_float(self, x: Array) -> Array:
        return x

    def in_integers(self, x: Array | QArray, *, out: QParams) -> QArray:
        return requantize(x, out) if isinstance(x, QArray) else quantize_layer(x, out)

    @classmethod
    def accepts(cls, operands: Mapping[str, str], results: Sequence[str]) -> bool:
        return operands["x"] in cls.kinds and results[0] in CODES


@dataclass(frozen=True)
class Dequantize(Elementwise):
    """From codes, or from constants of float16, to float32."""

    label = "DEQUANTIZE"

    def in_float(self, x: Array) -> Array:
        return x

    def in_integers(self, x: QArray, *, out: None) -> Array:
        return x.dequantize()

    @classmethod
    def accepts(cls, operands: Mapping[str, str], results: Sequence[str]) -> bool:
        return operands["x"] in (*CODES, "int4", "float16") and results[0] == "float32"

    def channel_axes(self, shapes: Mapping[str, Shape]) -> Mapping[str, Container[int]]:
        return {"x": range(len(shapes["x"]))}
