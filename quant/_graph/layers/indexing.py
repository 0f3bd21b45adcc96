"""Gathers, scatters and selects: layers whose operands say which values go where.

A runtime fails on an index that is out of range. A compiled function cannot, so it reads NaN
there, or the lowest integer, and writes nothing.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import xops
from quant._graph.layers.base import Moving, Result, positive_axes, require, require_sizes
from quant._graph.tensor import Shape
from quant._tensor.layout import fit
from quant._tensor.params import with_leaves
from quant._tensor.qarray import QArray, assemble
from xops.extend import ArrayLike


class Indexing(Moving):
    """A layer with an operand of `indices`."""

    def bounds(self, shapes: Mapping[str, Shape]) -> Shape:
        """What the indices must stay below. It broadcasts along their last axis."""
        raise NotImplementedError


@dataclass(frozen=True)
class Gather(Indexing):
    """Take `indices` along `axis`. The first `batch_dims` axes of both operands go together."""

    label = "GATHER"

    axis: int = 0
    batch_dims: int = 0

    def shape(self, x: Shape, indices: Shape) -> Shape:
        (axis,), shared = positive_axes([self.axis], len(x)), self._shared(indices)
        fits = 0 <= shared <= min(axis, len(indices)) and x[:shared] == indices[:shared]
        require(fits, f"the first {self.batch_dims} axes must match", x, indices)
        require(x[axis] > 0, "the axis must not be empty", x)
        return (*x[:axis], *indices[shared:], *x[axis + 1 :])

    def in_float(self, x: Array, indices: Array) -> Array:
        shared, axis = self._shared(indices.shape), self.axis % x.ndim
        taken = _read(jnp.moveaxis(x, axis, shared), indices[..., None], shared)
        points = np.arange(shared, indices.ndim)
        return jnp.moveaxis(taken, points.tolist(), (points + axis - shared).tolist())

    def bounds(self, shapes: Mapping[str, Shape]) -> Shape:
        return (shapes["x"][self.axis],)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        along_rows = self.axis % len(shapes["x"]) == 0
        return self._shared(shapes["indices"]) > 0 or along_rows == (operand == "indices")

    def _shared(self, indices: Shape) -> int:
        return self.batch_dims + len(indices) * (self.batch_dims < 0)


class EmbeddingLookup(Indexing):
    """Take rows of the table `x`. Only those rows are dequantized, if the result is float."""

    label = "EMBEDDING_LOOKUP"

    def shape(self, indices: Shape, x: Shape) -> Shape:
        fits = len(indices) == 1 and len(x) >= 2 and x[0] > 0
        require(fits, "needs a vector of ids and a table of 2 axes or more", indices, x)
        return (*indices, *x[1:])

    def in_float(self, indices: Array, x: Array) -> Array:
        return _read(x, indices[:, None])

    def in_integers(self, *, out: Any, **operands: Any) -> Result | list[Result]:
        if out is not None:
            return super().in_integers(out=out, **operands)
        indices, x = operands["indices"][:, None], operands["x"]
        # The scale of a row that is out of range is NaN, and so are its values.
        scales = jnp.broadcast_to(x._params.scale, (len(x), *x._params.scale.shape[1:]))
        carrier = None if x._carrier is None else _read(x._carrier, indices)
        params = with_leaves(x._params, _read(scales, indices), np.zeros((), np.int32))
        codes = _read(x.values, indices)
        rows: QArray = assemble(codes, fit(self.label, params, codes.shape), carrier)
        return rows.dequantize()

    def bounds(self, shapes: Mapping[str, Shape]) -> Shape:
        return shapes["x"][:1]

    def channel_axes(self, shapes: Mapping[str, Shape]) -> Mapping[str, Container[int]]:
        return {"x": [0]}

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return operand == "indices"


class GatherNd(Indexing):
    """Take the slices of `x` that the last axis of `indices` names."""

    label = "GATHER_ND"

    def shape(self, x: Shape, indices: Shape) -> Shape:
        fits = indices and 1 <= indices[-1] <= len(x) and prod(x) > 0
        require(fits, "the indices must fit the input", x, indices)
        return (*indices[:-1], *x[indices[-1] :])

    def in_float(self, x: Array, indices: Array) -> Array:
        return _read(x, indices)

    def bounds(self, shapes: Mapping[str, Shape]) -> Shape:
        return shapes["x"][: shapes["indices"][-1]]


@dataclass(frozen=True)
class ScatterNd(Indexing):
    """Add the slices of `x` into zeros of `new_shape`, where `indices` says.

    Codes are added as they are, into codes of zero.
    """

    label = "SCATTER_ND"

    new_shape: Shape

    def shape(self, indices: Shape, x: Shape) -> Shape:
        require_sizes("the shape", self.new_shape, least=1)
        fits = indices and 1 <= indices[-1] <= len(self.new_shape)
        fits = fits and x == (*indices[:-1], *self.new_shape[indices[-1] :])
        require(fits, "the indices and updates must fit the shape", indices, x, self.new_shape)
        return self.new_shape

    def in_float(self, indices: Array, x: Array) -> Array:
        terms = x.astype(jnp.int32) if x.dtype == bool else x
        return xops.scatter_nd(indices, terms, self.new_shape, wrap_negative=False).astype(x.dtype)

    def bounds(self, shapes: Mapping[str, Shape]) -> Shape:
        return self.new_shape[: shapes["indices"][-1]]


@dataclass(frozen=True)
class OneHot(Moving):
    """`on` where the place along a new `axis` of `depth` cells is the index, and else `off`."""

    label = "ONE_HOT"

    depth: int
    axis: int = -1

    def shape(self, indices: Shape, on: Shape, off: Shape) -> Shape:
        require(prod(on) == prod(off) == 1, "the two values must be single numbers", on, off)
        require(self.depth >= 0, "the depth must not be negative", self.depth)
        (axis,) = positive_axes([self.axis], len(indices) + 1)
        return (*indices[:axis], self.depth, *indices[axis:])

    def in_float(self, indices: Array, on: Array, off: Array) -> Array:
        hot = jax.nn.one_hot(indices, self.depth, dtype=bool, axis=self.axis)
        return jnp.where(hot, on.reshape(()), off.reshape(()))

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return operand == "indices" and self.axis % (len(shapes["indices"]) + 1) != 0


class Select(Moving):
    """`a` where `condition` holds, and else `b`. All three broadcast together."""

    label = "SELECT_V2"

    def shape(self, condition: Shape, a: Shape, b: Shape) -> Shape:
        return np.broadcast_shapes(self.aligned(condition, a), a, b)

    def in_float(self, condition: Array, a: Array, b: Array) -> Array:
        condition = condition.reshape(self.aligned(condition.shape, a.shape))
        return lax.select(*jnp.broadcast_arrays(condition, a, b))

    def aligned(self, condition: Shape, a: Shape) -> Shape:
        """The shape in which the condition broadcasts."""
        return condition

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return len(shapes[operand]) == len(self.shape(**shapes))


class SelectRows(Select):
    """`Select`, where a condition that is a vector chooses whole rows."""

    label = "SELECT"

    def aligned(self, condition: Shape, a: Shape) -> Shape:
        return condition + (1,) * (len(a) - 1) if len(condition) == 1 else condition


def _read(x: ArrayLike, indices: Array, shared: int = 0) -> Array:
    x = jnp.asarray(x)
    lowest = jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else False
    fill = np.nan if jnp.issubdtype(x.dtype, jnp.floating) else lowest
    return xops.gather_nd(x, indices, fill_value=fill, batch_dims=shared, wrap_negative=False)
