"""The SVDF layer of keyword spotters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from jax import Array

from quant._graph.layers.base import Layer, Result, require
from quant._graph.tensor import Shape, Tensor, bias_scale
from quant._ops.recurrent.lstm import ACTIVATIONS
from quant._ops.recurrent.svdf import float_svdf, integer_svdf
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray

_ROLES = ("x", "weights", "time_weights", "bias", "memory")
_KINDS = (
    ("float32", "float32", "float32", "float32", "float32"),
    ("float32", "int8", "int8", "float32", "float32"),
    ("int8", "int8", "int16", "int32", "int16"),
    ("int8", "int8", "int8", "int32", "int8"),
)


@dataclass(frozen=True)
class Svdf(Layer):
    """A dense layer, a `memory` of its last results, and a filter over those.

    Attributes:
        rank: How many filters each output sums.
        activation: Of the outputs. The kernels on codes apply none.
        asymmetric: Whether hybrid weights meet inputs that have zero points.
    """

    label = "SVDF"
    variables = ("memory",)

    rank: int = 1
    activation: str | None = None
    asymmetric: bool = False

    @classmethod
    def accepts(cls, operands: Mapping[str, str], results: Sequence[str]) -> bool:
        kernels = (dict(zip(_ROLES, kinds, strict=True)).items() for kinds in _KINDS)
        return results[0] == operands["x"] and any(operands.items() <= known for known in kernels)

    def shape(
        self,
        x: Shape,
        weights: Shape,
        time_weights: Shape,
        memory: Shape,
        bias: Shape | None = None,
    ) -> list[Shape]:
        matrices = x, weights, time_weights
        require({*map(len, matrices)} == {2}, "the input and the weights need 2 axes", *matrices)
        fits = x[1] == weights[1] and weights[0] == time_weights[0]
        require(fits, "the input and the weights must fit each other", *matrices)
        fits = self.rank > 0 and weights[0] % self.rank == 0
        require(fits, f"its rank must divide its {weights[0]} filters", self.rank)
        kept, units = (x[0], prod(time_weights)), weights[0] // self.rank
        require(memory == kept, f"its state must have shape {kept}", memory)
        require(bias in (None, (units,)), f"the bias must have size {units}", bias)
        return [(x[0], units), memory]

    def in_float(
        self, x: Array, weights: Result, time_weights: Result, memory: Array, bias: Any = None
    ) -> list[Result]:
        sums, memory = float_svdf(
            x, weights, time_weights, bias, memory, self.rank, self.asymmetric
        )
        return [ACTIVATIONS[self.activation](sums), memory]

    def in_integers(
        self, x: Result, bias: Any = None, *, out: Sequence[QParams], **others: Any
    ) -> list[Result]:
        if isinstance(x, QArray):
            return [*integer_svdf(x, bias=bias, rank=self.rank, out=out, **others)]
        return self.in_float(x, bias=bias, **others)

    def bias_scales(self, tensors: Mapping[str, Tensor]) -> Mapping[str, np.ndarray]:
        if "bias" not in tensors or not tensors["x"].is_quantized:
            return {}
        return {"bias": bias_scale(tensors["memory"], tensors["time_weights"])}

    def macs(self, shapes: Mapping[str, Shape]) -> int:
        return shapes["x"][0] * (prod(shapes["weights"]) + prod(shapes["time_weights"]))

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return operand in ("x", "memory")
