"""The dense layer, and the product of two batches of matrices."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from math import prod

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._compiler import tricks
from quant._graph.layers.arithmetic import at_one_rank
from quant._graph.layers.base import AnyArray, AnyBias, Layer, OtherArray, Result, Weighted, require
from quant._graph.tensor import Shape
from quant._ops.linear.hybrid import blockwise_dense, hybrid_matmul
from quant._ops.linear.matmul import batch_matmul, dense_layer
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


@dataclass(frozen=True)
class Dense(Weighted):
    """`x @ weights.T + bias`, with weights of shape `(out, in)`.

    Attributes:
        keep_num_dims: Whether `x` keeps its leading axes. Otherwise it is read as one matrix,
            with as many columns as the weights have.
        asymmetric: Whether hybrid weights give each row of `x` a zero point.
        blockwise: Whether hybrid weights have a scale for each block of a row.
    """

    label = "FULLY_CONNECTED"

    keep_num_dims: bool = False
    asymmetric: bool = False
    blockwise: bool = False

    def shape(self, x: Shape, weights: Shape, bias: Shape | None = None) -> Shape:
        require(len(weights) == 2, "the weights must have 2 axes", weights)
        rows = self._rows(x, weights)
        fits = rows[-1:] == weights[1:] and prod(rows) == prod(x)
        require(fits, "the input must fit the weights", x, weights)
        return (*rows[:-1], self.channels(weights, bias))

    def in_float(self, x: Array, weights: Array, bias: Array | None = None) -> Array:
        rows = x.reshape(self._rows(x.shape, weights.shape))
        sums = tricks.at_full_precision(jnp.inner, rows, weights)
        return self.finish_in_float(sums, bias)

    def on_codes(
        self, x: QArray, weights: QArray, bias: AnyBias, out: QParams, fallback: bool
    ) -> QArray:
        rows = x.reshape(self._rows(x.shape, weights.shape))
        return dense_layer(rows, weights.T, bias, self.activation, out, not fallback)

    def hybrid(self, x: Array, weights: QArray, bias: Array | None, fallback: bool) -> Array:
        rows, delegated = x.reshape(-1, weights.shape[1]), not fallback
        if self.blockwise:
            y = blockwise_dense(rows, weights, bias, delegated=delegated)
        else:
            y = hybrid_matmul(
                rows, weights.T, bias, asymmetric=self.asymmetric, delegated=delegated
            )
        return y.reshape(self.shape(x.shape, weights.shape))

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        rows = self._rows(shapes["x"], shapes["weights"])
        return operand == "x" and len(rows) > 1 and rows[:1] == shapes["x"][:1]

    def _rows(self, x: Shape, weights: Shape) -> Shape:
        """The shape in which `x` meets the weights."""
        return x if self.keep_num_dims else (prod(x) // weights[1], weights[1])


@dataclass(frozen=True)
class BatchMatMul(Layer):
    """`a @ b` over the last two axes. The others broadcast together.

    Attributes:
        transpose_a: Whether the matrices of `a` are transposed first.
        transpose_b: Whether those of `b` are.
        asymmetric: Whether a hybrid `b` gives each row of `a` a zero point.
    """

    label = "BATCH_MATMUL"

    transpose_a: bool = False
    transpose_b: bool = False
    asymmetric: bool = False

    def shape(self, a: Shape, b: Shape) -> Shape:
        require(min(len(a), len(b)) >= 2, "the inputs must have at least 2 axes", a, b)
        rows, terms = (a[-1], a[-2]) if self.transpose_a else a[-2:]
        depth, columns = (b[-1], b[-2]) if self.transpose_b else b[-2:]
        require(terms == depth, "the matrices must fit together", a, b)
        return (*np.broadcast_shapes(a[:-2], b[:-2]), rows, columns)

    def in_float(self, a: Array, b: Array) -> Array:
        a, b = self._factors(a, b)
        if jnp.issubdtype(a.dtype, jnp.integer):
            return jnp.matmul(a, b, preferred_element_type=jnp.int32)
        return tricks.at_full_precision(jnp.matmul, a, b)

    def in_integers(self, a: Result, b: QArray, *, out: QParams) -> Result:
        if isinstance(a, QArray):
            return batch_matmul(*self._factors(a, b), out=out)
        return hybrid_matmul(*self._factors(a, b), asymmetric=self.asymmetric, delegated=True)

    def channel_axes(self, shapes: Mapping[str, Shape]) -> Mapping[str, Container[int]]:
        return {"b": [len(shapes["b"]) - (2 if self.transpose_b else 1)]}

    def macs(self, shapes: Mapping[str, Shape]) -> int:
        return prod(self.shape(**shapes)) * shapes["a"][-2 if self.transpose_a else -1]

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        rank = len(self.shape(**shapes))
        if rank == 2:
            return operand == "a" and not self.transpose_a
        return len(shapes[operand]) == rank

    def _factors(self, a: AnyArray, b: OtherArray) -> tuple[AnyArray, OtherArray]:
        """The operands at one rank, as they are multiplied."""
        a, b = at_one_rank(a, b)
        a = a.swapaxes(-1, -2) if self.transpose_a else a
        return a, b.swapaxes(-1, -2) if self.transpose_b else b
