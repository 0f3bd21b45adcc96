"""Layers that work along one axis, and keep it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from quant._graph.layers.base import Fusing, Layer, Result, positive_axes, relabel, require
from quant._graph.tensor import CODES, FLOAT, INTEGERS, Shape
from quant._ops.core.results import activate, clamp
from quant._ops.reductions import float_l2_normalize, l2_normalize
from quant._ops.softmax import log_softmax, softmax_layer
from quant._tensor.gradient import finish
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


@dataclass(frozen=True)
class RowWise(Layer):
    """A layer that takes each row along the last axis of `x` by itself."""

    def shape(self, x: Shape) -> Shape | list[Shape]:
        require(len(x) >= 1, "the input must have an axis", x)
        return x

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return len(shapes["x"]) > 1


@dataclass(frozen=True)
class Softmax(RowWise):
    """The softmax of `beta * x`. That of 8-bit codes may have 16 bits."""

    label = "SOFTMAX"

    beta: float = 1.0

    def in_float(self, x: Array) -> Array:
        return jax.nn.softmax(self.beta * x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return softmax_layer(x, self.beta, out)

    @classmethod
    def accepts(cls, operands: Mapping[str, str], results: Sequence[str]) -> bool:
        widens = operands["x"] in CODES and results[0] == "int16"
        return widens or super().accepts(operands, results)


@dataclass(frozen=True)
class LogSoftmax(RowWise):
    """`x - log(sum(exp(x)))`."""

    label = "LOG_SOFTMAX"
    kinds = (*FLOAT, "int8", "uint8")

    def in_float(self, x: Array) -> Array:
        return jax.nn.log_softmax(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return log_softmax(x, out)


@dataclass(frozen=True)
class L2Normalize(RowWise, Fusing):
    """Each row over its length, or over 1e-6 if that is more."""

    label = "L2_NORMALIZATION"
    kinds = (*FLOAT, "int8", "uint8")

    def in_float(self, x: Array) -> Array:
        return activate(float_l2_normalize(x), self.activation)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return clamp(l2_normalize(x, out), self.activation)


@dataclass(frozen=True)
class TopK(RowWise):
    """The `k` greatest values from the greatest down, and their indices. Ties keep their order."""

    label = "TOPK_V2"
    multiple_results = True
    keeps_params = True
    kinds = FLOAT + CODES + INTEGERS

    k: int

    def shape(self, x: Shape) -> list[Shape]:
        require(x and 0 <= self.k <= x[-1], "k must be at most the length of a row", self.k, x)
        return [(*x[:-1], self.k)] * 2

    def in_float(self, x: Array) -> list[Result]:
        indices = self._indices(x)
        return [_take(x, indices), indices]

    def in_integers(self, x: QArray, *, out: tuple[QParams, None]) -> list[Result]:
        indices, (params, _) = self._indices(x.values), out
        codes = _take(x.values, indices).astype(jnp.int32)
        return [finish(codes, params, _take, relabel(x, params), indices), indices]

    @classmethod
    def accepts(cls, operands: Mapping[str, str], results: Sequence[str]) -> bool:
        has_indices = list(results[1:]) in (["int32"], ["unscaled int16"])
        return has_indices and super().accepts(operands, results[:1])

    def _indices(self, x: Array) -> Array:
        one_zero = jnp.where(x == 0, 0, x)  # XLA would put 0.0 before -0.0.
        return lax.top_k(one_zero, self.k)[1]


def _take(x: Array, indices: Array) -> Array:
    return jnp.take_along_axis(x, indices, -1, mode="promise_in_bounds")


@dataclass(frozen=True)
class CumulativeSum(Layer):
    """The running sum along `axis`.

    Attributes:
        exclusive: Whether each sum stops before its own element.
        reverse: Whether the sums run from the end.
    """

    label = "CUMSUM"
    kinds = (*FLOAT, "int32", "int64")

    axis: int
    exclusive: bool = False
    reverse: bool = False

    def shape(self, x: Shape) -> Shape:
        positive_axes([self.axis], len(x))
        return x

    def in_float(self, x: Array) -> Array:
        axis = self.axis % x.ndim
        if self.exclusive:
            shift, widths = -1 if self.reverse else 1, [(0, 0, 0)] * x.ndim
            widths[axis] = (shift, -shift, 0)
            x = lax.pad(x, jnp.zeros((), x.dtype), widths)
        return lax.cumsum(x, axis, self.reverse)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return self.axis % len(shapes["x"]) != 0
