"""Layers that work along axes: reductions, arg max, top k, running sums and L2 normalization."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from quant._graph.layers.base import Fusing, Layer, Result, RowWise, positive_axes, relabel, require
from quant._graph.tensor import Shape
from quant._ops.core.results import activate, clamp
from quant._ops.reductions import float_l2_normalize, l2_normalize, mean, product, total
from quant._tensor.gradient import finish
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


@dataclass(frozen=True)
class Reduction(Layer):
    """A layer that applies `reduce` over `axes`, which stay with size 1 if `keep_dims` is set."""

    reduce: ClassVar[Callable[..., Array]]

    axes: tuple[int, ...]
    keep_dims: bool = False

    def shape(self, x: Shape) -> Shape:
        reduced = self.reduced(x)
        if self.keep_dims:
            return tuple(1 if axis in reduced else size for axis, size in enumerate(x))
        return tuple(size for axis, size in enumerate(x) if axis not in reduced)

    def in_float(self, x: Array) -> Array:
        return type(self).reduce(x, self.reduced(x.shape), keepdims=self.keep_dims)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return 0 not in self.reduced(shapes["x"])

    def reduced(self, x: Shape) -> tuple[int, ...]:
        """`axes`, counted from the front. A scalar is its own result, whatever they are."""
        return tuple(positive_axes(self.axes, len(x))) if x else ()


def _mean(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.mean(x, axes, keepdims=keepdims)
    # Dividing first keeps the sums within the dtype.
    count = jnp.asarray(prod(x.shape[axis] for axis in axes), x.dtype)
    wholes, rests = (f(x, count).sum(axes, x.dtype, keepdims=keepdims) for f in (lax.div, lax.rem))
    floor = wholes + rests // count
    return jnp.where((floor < 0) & (rests % count != 0), floor + 1, floor)


class Mean(Reduction):
    """The mean. That of plain integers is rounded towards zero."""

    label = "MEAN"
    reduce = _mean

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return mean(x, self.reduced(x.shape), keepdims=self.keep_dims, out=out)


class Sum(Reduction):
    """The sum."""

    label = "SUM"
    reduce = jnp.sum

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return total(x, self.reduced(x.shape), out).reshape(self.shape(x.shape))


class Product(Reduction):
    """The product."""

    label = "REDUCE_PROD"
    reduce = jnp.prod

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return product(x, self.reduced(x.shape), out).reshape(self.shape(x.shape))


class Extreme(Reduction):
    """A reduction that picks one element. Equal values share the derivative."""

    keeps_params = True

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        codes = self.in_float(x.values).astype(jnp.int32)
        return finish(codes, out, self.in_float, relabel(x, out), bad=[])


class Max(Extreme):
    """The greatest element."""

    label = "REDUCE_MAX"
    reduce = jnp.max


class Min(Extreme):
    """The least element."""

    label = "REDUCE_MIN"
    reduce = jnp.min


class AnyTrue(Reduction):
    """Whether any element is true."""

    label = "REDUCE_ANY"
    reduce = jnp.any


class AllTrue(Reduction):
    """Whether every element is true."""

    label = "REDUCE_ALL"
    reduce = jnp.all


@dataclass(frozen=True)
class ArgExtreme(Layer):
    """The index of the first element that `find` picks along `axis`."""

    find: ClassVar[Callable[..., Array]]

    axis: int

    def shape(self, x: Shape) -> Shape:
        (axis,) = positive_axes([self.axis], len(x))
        return x[:axis] + x[axis + 1 :]

    def in_float(self, x: Array) -> Array:
        return type(self).find(x, self.axis % x.ndim, jnp.int32)

    def in_integers(self, x: QArray, *, out: None) -> Array:
        return self.in_float(x.values)  # Codes are in the order of their values.

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return self.axis % len(shapes["x"]) != 0


class ArgMax(ArgExtreme):
    """The index of the first maximum."""

    label = "ARG_MAX"
    find = lax.argmax


class ArgMin(ArgExtreme):
    """The index of the first minimum."""

    label = "ARG_MIN"
    find = lax.argmin


@dataclass(frozen=True)
class L2Normalize(RowWise, Fusing):
    """Each row over its length, or over 1e-6 if that is more."""

    label = "L2_NORMALIZATION"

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
