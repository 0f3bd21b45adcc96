"""Layers that reduce whole axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from quant import _ops
from quant._graph.layers.base import Layer, positive_axes
from quant._graph.tensor import Shape
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


@dataclass(frozen=True)
class Mean(Layer):
    """The mean over `axes`, which stay with size 1 if `keep_dims` is set."""

    label = "MEAN"

    axes: tuple[int, ...]
    keep_dims: bool = False

    def shape(self, x: Shape) -> Shape:
        reduced = self._reduced(x)
        if self.keep_dims:
            return tuple(1 if axis in reduced else size for axis, size in enumerate(x))
        return tuple(size for axis, size in enumerate(x) if axis not in reduced)

    def in_float(self, x: Array) -> Array:
        return jnp.mean(x, self._reduced(x.shape), keepdims=self.keep_dims)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return _ops.mean(x, self._reduced(x.shape), keepdims=self.keep_dims, out=out)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return 0 not in self._reduced(shapes["x"])

    def _reduced(self, x: Shape) -> tuple[int, ...]:
        return tuple(positive_axes(self.axes, len(x)))


@dataclass(frozen=True)
class ArgMax(Layer):
    """The index of the first maximum along `axis`."""

    label = "ARG_MAX"

    axis: int

    def shape(self, x: Shape) -> Shape:
        (axis,) = positive_axes([self.axis], len(x))
        return x[:axis] + x[axis + 1 :]

    def in_float(self, x: Array) -> Array:
        return lax.argmax(x, self.axis % x.ndim, jnp.int32)

    def in_integers(self, x: QArray, *, out: None) -> Array:
        return self.in_float(x.values)  # Codes are in the order of their values.

    @classmethod
    def accepts(cls, operands: Mapping[str, str], results: Sequence[str]) -> bool:
        return operands["x"] in cls.kinds and results[0] in ("int32", "int64")

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return self.axis % len(shapes["x"]) != 0
