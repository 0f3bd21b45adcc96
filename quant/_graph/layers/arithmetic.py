"""Arithmetic on tensors that broadcast together. Plain integers wrap around."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import xops
from quant._arrays import slopes
from quant._graph.layers.base import AnyArray, Fusing, Layer, OtherArray, relabel, require
from quant._graph.tensor import Shape
from quant._ops.core.results import activate
from quant._ops.elementwise.activations import float_prelu, prelu
from quant._ops.elementwise.add import add_layer, squared_difference, sub_layer
from quant._ops.elementwise.mul import div, mul
from quant._tensor.gradient import finish
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


class Broadcasting(Layer):
    """An elementwise function of `a` and `b`. By default its float form is `combine`."""

    combine: ClassVar[Callable[..., Array]]

    def shape(self, a: Shape, b: Shape) -> Shape:
        return np.broadcast_shapes(a, b)

    def in_float(self, a: Array, b: Array) -> Array:
        return type(self).combine(*at_one_rank(a, b))

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return len(shapes[operand]) == len(self.shape(**shapes))


@dataclass(frozen=True)
class Binary(Broadcasting, Fusing):
    """One of the four basic operations, with a fused activation."""

    def in_float(self, a: Array, b: Array) -> Array:
        return activate(super().in_float(a, b), self.activation)


@dataclass(frozen=True)
class Additive(Binary):
    """A sum or a difference.

    Attributes:
        shifts: Whether int16 codes whose scales are powers of two are aligned by shifts alone.
    """

    shifts: bool = False


class Add(Additive):
    """`a + b`."""

    label = "ADD"
    combine = jnp.add

    def in_integers(self, a: QArray, b: QArray, *, out: QParams) -> QArray:
        return add_layer(*at_one_rank(a, b), self.activation, out, self.shifts)


class Subtract(Additive):
    """`a - b`."""

    label = "SUB"
    combine = jnp.subtract

    def in_integers(self, a: QArray, b: QArray, *, out: QParams) -> QArray:
        return sub_layer(*at_one_rank(a, b), self.activation, out, self.shifts)


class Multiply(Binary):
    """`a * b`."""

    label = "MUL"
    combine = jnp.multiply

    def in_integers(self, a: QArray, b: QArray, *, out: QParams) -> QArray:
        return mul(*at_one_rank(a, b), activation=self.activation, out=out)


class Divide(Binary):
    """`a / b`. Plain integers round towards zero."""

    label = "DIV"

    def in_float(self, a: Array, b: Array) -> Array:
        divide = slopes.divide if jnp.issubdtype(a.dtype, jnp.floating) else lax.div
        return activate(divide(*at_one_rank(a, b)), self.activation)

    def in_integers(self, a: QArray, b: QArray, *, out: QParams) -> QArray:
        return div(*at_one_rank(a, b), self.activation, out)


class FloorDivide(Broadcasting):
    """`a // b`, rounded down."""

    label = "FLOOR_DIV"
    combine = xops.floor_divide


class FloorModulo(Broadcasting):
    """`a % b`, which has the sign of `b`."""

    label = "FLOOR_MOD"
    combine = jnp.remainder


class Power(Broadcasting):
    """`a ** b`. A constant `b` does not train, since only whole powers of a negative `a` exist."""

    label = "POW"
    fixed = ("b",)

    def in_float(self, a: Array, b: Array) -> Array:
        power = slopes.power if jnp.issubdtype(a.dtype, jnp.floating) else jnp.power
        return power(*at_one_rank(a, b))


class Atan2(Broadcasting):
    """The angle of the point `(b, a)`."""

    label = "ATAN2"
    combine = slopes.atan2


class SquaredDifference(Broadcasting):
    """`(a - b) ** 2`."""

    label = "SQUARED_DIFFERENCE"

    def in_float(self, a: Array, b: Array) -> Array:
        return jnp.square(jnp.subtract(*at_one_rank(a, b)))

    def in_integers(self, a: QArray, b: QArray, *, out: QParams) -> QArray:
        return squared_difference(*at_one_rank(a, b), out)


class Extremum(Broadcasting):
    """A layer that picks `a` or `b` by its code. Equal values share the derivative."""

    keeps_params = True

    def in_integers(self, a: QArray, b: QArray, *, out: QParams) -> QArray:
        codes = self.in_float(a.values, b.values).astype(jnp.int32)
        return finish(codes, out, self.in_float, *at_one_rank(relabel(a, out), relabel(b, out)))


class Maximum(Extremum):
    """The greater of `a` and `b`."""

    label = "MAXIMUM"
    combine = jnp.maximum


class Minimum(Extremum):
    """The lesser of `a` and `b`."""

    label = "MINIMUM"
    combine = jnp.minimum


class Prelu(Broadcasting):
    """`a`, or `b * a` below zero."""

    label = "PRELU"
    combine = float_prelu

    def shape(self, a: Shape, b: Shape) -> Shape:
        require(super().shape(a, b) == a, "the slopes must broadcast to the input", b, a)
        return a

    def in_integers(self, a: QArray, b: QArray, *, out: QParams) -> QArray:
        return prelu(*at_one_rank(a, b), out)


class AddMany(Layer):
    """The sum of any number of tensors of one shape, from first to last."""

    label = "ADD_N"

    def shape(self, **parts: Shape) -> Shape:
        shape, *others = set(parts.values())
        require(not others, "the inputs must have one shape", *parts.values())
        return shape

    def in_float(self, **parts: Array) -> Array:
        return functools.reduce(operator.add, parts.values())

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return True


def at_one_rank(a: AnyArray, b: OtherArray) -> tuple[AnyArray, OtherArray]:
    """Pad both to one rank with leading axes, since users may have turned rank promotion off."""
    rank = max(a.ndim, b.ndim)
    a_shape, b_shape = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    return a.reshape(a_shape), b.reshape(b_shape)
