"""Layers that reshape, reorder and join tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._graph.layers.base import Fusing, positive_axes, require
from quant._graph.layers.moving import Moving
from quant._graph.tensor import COMPUTED, Shape
from quant._ops.concatenate import concatenate
from quant._ops.core.results import activate, clamp
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray

Part = TypeVar("Part")


@dataclass(frozen=True)
class Reshaping(Moving):
    """A layer that changes the shape of `x` and not the order of its elements."""

    def shape(self, x: Shape) -> Shape:
        raise NotImplementedError

    def in_float(self, x: Array) -> Array:
        return x.reshape(self.shape(x.shape))

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return self.shape(**shapes)[:1] == shapes["x"][:1]


@dataclass(frozen=True)
class Reshape(Reshaping):
    """Reshape to `new_shape`, in which one size may be -1."""

    label = "RESHAPE"

    new_shape: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        require(np.ndim(self.new_shape) == 1, "the new shape must be a vector", self.new_shape)
        require(min(self.new_shape, default=0) >= -1, "a size must not be negative", self.new_shape)
        given = prod(size for size in self.new_shape if size != -1)
        shape = tuple(prod(x) // max(given, 1) if size == -1 else size for size in self.new_shape)
        require(prod(shape) == prod(x), "the size must not change", x, self.new_shape)
        return shape


@dataclass(frozen=True)
class Squeeze(Reshaping):
    """Drop `axes`, which have size 1, or every axis of size 1 if none is listed."""

    label = "SQUEEZE"

    axes: tuple[int, ...] = ()

    def shape(self, x: Shape) -> Shape:
        axes = positive_axes(self.axes, len(x)) or [i for i, size in enumerate(x) if size == 1]
        require(all(x[axis] == 1 for axis in axes), "the axes must have size 1", x, self.axes)
        return tuple(size for axis, size in enumerate(x) if axis not in axes)


@dataclass(frozen=True)
class ExpandDims(Reshaping):
    """Insert an axis of size 1."""

    label = "EXPAND_DIMS"

    axis: int

    def shape(self, x: Shape) -> Shape:
        (axis,) = positive_axes([self.axis], len(x) + 1)
        return (*x[:axis], 1, *x[axis:])


@dataclass(frozen=True)
class Transpose(Moving):
    """Axis `i` of the result is axis `permutation[i]` of `x`."""

    label = "TRANSPOSE"

    permutation: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        rank, axes = len(x), self.permutation
        whole = np.shape(axes) == (rank,) and len(positive_axes(axes, rank)) == rank
        require(whole, "the permutation must name each axis once", x, axes)
        return tuple(x[axis] for axis in axes)

    def in_float(self, x: Array) -> Array:
        return x.transpose(self.permutation)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return self.permutation[0] % len(self.permutation) == 0


@dataclass(frozen=True)
class Concatenate(Fusing):
    """Join any number of operands along `axis`. `Concatenate.operands` names them."""

    label = "CONCATENATION"
    keeps_params = True
    kinds = COMPUTED

    axis: int

    @staticmethod
    def operands(parts: Sequence[Part]) -> dict[str, Part]:
        """The parts under their names, in order."""
        return {f"part_{i}": part for i, part in enumerate(parts)}

    def shape(self, **parts: Shape) -> Shape:
        shapes = list(parts.values())
        (axis,) = positive_axes([self.axis], len(shapes[0]))
        others = {(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in shapes}
        require(len(others) == 1, "the other axes must match", *shapes)
        return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])

    def in_float(self, **parts: Array) -> Array:
        return activate(jnp.concatenate(list(parts.values()), self.axis), self.activation)

    def in_integers(self, *, out: QParams, **parts: QArray) -> QArray:
        joined = concatenate(list(parts.values()), self.axis, out=out)
        return clamp(joined, self.activation)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return len(shapes) == 1 or self.axis % len(shapes[operand]) != 0


@dataclass(frozen=True)
class Pack(Moving):
    """Stack operands of one shape along a new `axis`. `Concatenate.operands` names them."""

    label = "PACK"

    axis: int

    def shape(self, **parts: Shape) -> Shape:
        shape, *others = set(parts.values())
        require(not others, "the shapes must match", shape, *others[:1])
        (axis,) = positive_axes([self.axis], len(shape) + 1)
        return (*shape[:axis], len(parts), *shape[axis:])

    def in_float(self, **parts: Array) -> Array:
        return jnp.stack(list(parts.values()), self.axis)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return self.axis % (len(shapes[operand]) + 1) != 0


@dataclass(frozen=True)
class Reverse(Moving):
    """Reverse the order along `axes`."""

    label = "REVERSE_V2"

    axes: tuple[int, ...]

    def shape(self, x: Shape) -> Shape:
        positive_axes(self.axes, len(x))
        return x

    def in_float(self, x: Array) -> Array:
        return jnp.flip(x, positive_axes(self.axes, x.ndim))

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return 0 not in positive_axes(self.axes, len(shapes["x"]))
