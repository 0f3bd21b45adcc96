"""Sums, differences and products of two tensors that broadcast together."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jax import Array

from quant import _ops
from quant._graph.layers.base import AnyArray, Fusing
from quant._graph.tensor import Shape
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


@dataclass(frozen=True)
class Binary(Fusing):
    """An elementwise function of `a` and `b`."""

    def shape(self, a: Shape, b: Shape) -> Shape:
        return np.broadcast_shapes(a, b)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return len(shapes[operand]) == len(self.shape(**shapes))


@dataclass(frozen=True)
class Add(Binary):
    """`a + b`."""

    label = "ADD"

    def in_float(self, a: Array, b: Array) -> Array:
        return _ops.activate(_at_rank_of(a, b) + _at_rank_of(b, a), self.activation)

    def in_integers(self, a: QArray, b: QArray, *, out: QParams) -> QArray:
        return _ops.add(_at_rank_of(a, b), _at_rank_of(b, a), activation=self.activation, out=out)


@dataclass(frozen=True)
class Subtract(Binary):
    """`a - b`."""

    label = "SUB"

    def in_float(self, a: Array, b: Array) -> Array:
        return _ops.activate(_at_rank_of(a, b) - _at_rank_of(b, a), self.activation)

    def in_integers(self, a: QArray, b: QArray, *, out: QParams) -> QArray:
        return _ops.sub(_at_rank_of(a, b), _at_rank_of(b, a), activation=self.activation, out=out)


@dataclass(frozen=True)
class Multiply(Binary):
    """`a * b`."""

    label = "MUL"

    def in_float(self, a: Array, b: Array) -> Array:
        return _ops.activate(_at_rank_of(a, b) * _at_rank_of(b, a), self.activation)

    def in_integers(self, a: QArray, b: QArray, *, out: QParams) -> QArray:
        return _ops.mul(_at_rank_of(a, b), _at_rank_of(b, a), activation=self.activation, out=out)


def _at_rank_of(x: AnyArray, other: AnyArray) -> AnyArray:
    """`x` with leading axes of size 1, since users may have told JAX not to promote ranks."""
    return x.reshape((1,) * (other.ndim - x.ndim) + x.shape)
