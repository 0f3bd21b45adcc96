"""The dense layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import jax.numpy as jnp
from jax import Array, lax

from quant import _ops
from quant._graph.layers.base import Weighted, require
from quant._graph.tensor import Shape
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


@dataclass(frozen=True)
class Dense(Weighted):
    """`x @ weights.T + bias`, with weights of shape `(out, in)`.

    Attributes:
        keep_num_dims: Whether `x` keeps its leading axes. Otherwise it is read as one matrix,
            with as many columns as the weights have.
    """

    label = "FULLY_CONNECTED"

    keep_num_dims: bool = False

    def shape(self, x: Shape, weights: Shape, bias: Shape | None = None) -> Shape:
        require(len(weights) == 2, "the weights must have 2 axes", weights)
        rows = self._rows(x, weights)
        fits = rows[-1:] == weights[1:] and prod(rows) == prod(x)
        require(fits, "the input must fit the weights", x, weights)
        return (*rows[:-1], self.channels(weights, bias))

    def in_float(self, x: Array, weights: Array, bias: Array | None = None) -> Array:
        rows = x.reshape(self._rows(x.shape, weights.shape))
        sums = jnp.matmul(rows, weights.T, precision=lax.Precision.HIGHEST)
        return self.finish_in_float(sums, bias)

    def in_integers(
        self, x: QArray, weights: QArray, bias: Array | _ops.Bias | None = None, *, out: QParams
    ) -> QArray:
        rows = x.reshape(self._rows(x.shape, weights.shape))
        return _ops.matmul(rows, weights.T, bias, activation=self.activation, out=out)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        rows = self._rows(shapes["x"], shapes["weights"])
        return operand == "x" and len(rows) > 1 and rows[:1] == shapes["x"][:1]

    def _rows(self, x: Shape, weights: Shape) -> Shape:
        """The shape in which `x` meets the weights."""
        return x if self.keep_num_dims else (prod(x) // weights[1], weights[1])
