"""Layers that reshape, reorder, join, repeat and pad tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._graph.layers.base import (
    Fusing,
    Layer,
    Moving,
    positive_axes,
    relabel,
    require,
    require_sizes,
)
from quant._graph.tensor import Shape
from quant._ops.concatenate import concatenate
from quant._ops.core.results import activate, clamp
from quant._ops.pad import pad
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray

Part = TypeVar("Part")
Widths = tuple[tuple[int, int], ...]


class ShapeChange(Moving):
    """A layer that changes the shape of `x` and not the order of its elements."""

    def shape(self, x: Shape) -> Shape:
        raise NotImplementedError

    def in_float(self, x: Array) -> Array:
        return x.reshape(self.shape(x.shape))

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return self.shape(**shapes)[:1] == shapes["x"][:1]


@dataclass(frozen=True)
class Reshape(ShapeChange):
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
class Squeeze(ShapeChange):
    """Drop `axes`, which have size 1, or every axis of size 1 if none is listed."""

    label = "SQUEEZE"

    axes: tuple[int, ...] = ()

    def shape(self, x: Shape) -> Shape:
        axes = positive_axes(self.axes, len(x)) or [i for i, size in enumerate(x) if size == 1]
        require(all(x[axis] == 1 for axis in axes), "the axes must have size 1", x, self.axes)
        return tuple(size for axis, size in enumerate(x) if axis not in axes)


@dataclass(frozen=True)
class ExpandDims(ShapeChange):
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


@dataclass(frozen=True)
class Fill(Moving):
    """A tensor of `new_shape` that holds the one number `x` everywhere."""

    label = "FILL"

    new_shape: Shape

    def shape(self, x: Shape) -> Shape:
        require_sizes("the shape", self.new_shape)
        require(prod(x) == 1, "the value must be one number", x)
        return self.new_shape

    def in_float(self, x: Array) -> Array:
        return lax.broadcast(x.reshape(()), self.new_shape)


@dataclass(frozen=True)
class BroadcastTo(Moving):
    """Broadcast to `new_shape`."""

    label = "BROADCAST_TO"

    new_shape: Shape

    def shape(self, x: Shape) -> Shape:
        require_sizes("the shape", self.new_shape)
        fits = np.broadcast_shapes(x, self.new_shape) == self.new_shape
        require(fits, "the input must broadcast to the shape", x, self.new_shape)
        return self.new_shape

    def in_float(self, x: Array) -> Array:
        return jnp.broadcast_to(x, self.new_shape)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return len(shapes["x"]) == len(self.new_shape)


@dataclass(frozen=True)
class Tile(Moving):
    """Repeat the whole of each axis, as often as `multiples` says."""

    label = "TILE"

    multiples: Shape

    def shape(self, x: Shape) -> Shape:
        require_sizes("the multiples", self.multiples, len(x))
        return tuple(n * times for n, times in zip(x, self.multiples, strict=True))

    def in_float(self, x: Array) -> Array:
        return jnp.tile(x, self.multiples)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return self.multiples[:1] == (1,)


@dataclass(frozen=True)
class Padding(Layer):
    """A layer that pads `x` by `widths`: the cells before and after each axis."""

    keeps_params = True

    widths: Widths

    def shape(self, x: Shape, value: Shape = ()) -> Shape:
        require(prod(value) == 1, "the value must be one number", value)
        return padded_shape(x, self.widths)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return operand == "x" and not any(self.widths[0])


class Pad(Padding):
    """Pad with real zeros."""

    label = "PAD"

    def in_float(self, x: Array) -> Array:
        return jnp.pad(x, self.widths)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return pad(relabel(x, out), self.widths)


@dataclass(frozen=True)
class PadWith(Padding, Moving):
    """Pad with `value`."""

    label = "PADV2"

    def in_float(self, x: Array, value: Array) -> Array:
        # `lax.pad` cannot be transposed in its value alone.
        inside = jnp.pad(jnp.ones(x.shape, bool), self.widths)
        return jnp.where(inside, jnp.pad(x, self.widths), value.reshape(()))


@dataclass(frozen=True)
class MirrorPad(Padding, Moving):
    """Pad with a mirror image. It repeats the edge if `mode` is "symmetric" and not "reflect"."""

    label = "MIRROR_PAD"

    mode: str = "reflect"

    def shape(self, x: Shape, value: Shape = ()) -> Shape:
        shape, skipped = padded_shape(x, self.widths), int(self.mode == "reflect")
        fits = all(max(pair) <= max(n - skipped, 0) for n, pair in zip(x, self.widths, strict=True))
        require(fits, "the widths must fit in the mirrored axes", x, self.widths)
        return shape

    def in_float(self, x: Array) -> Array:
        return jnp.pad(x, self.widths, self.mode)


def padded_shape(x: Shape, widths: Widths) -> Shape:
    """`x` with `widths` added, or a `ValueError` if they do not fit it."""
    fits = np.shape(widths) == (len(x), 2) and np.min(widths) >= 0
    require(fits, "needs two non-negative widths for each axis", x, widths)
    return tuple(size + sum(pair) for size, pair in zip(x, widths, strict=True))
