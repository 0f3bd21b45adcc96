"""Layers that give truth values: comparisons, and logic."""

from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from quant._graph.layers.arithmetic import Broadcasting, at_one_rank
from quant._graph.layers.base import Elementwise
from quant._ops.elementwise.add import comparable
from quant._tensor.qarray import QArray


class Predicate(Broadcasting):
    """Whether something `holds` for `a` and `b`, which are of one kind."""

    holds: ClassVar[Callable[..., Array]]

    def in_float(self, a: Array, b: Array) -> Array:
        return type(self).holds(*at_one_rank(a, b))


class Equality(Predicate):
    """A comparison that needs no order."""

    def in_integers(self, a: QArray, b: QArray, *, out: None) -> Array:
        return self.in_float(comparable(a), comparable(b))


class Equal(Equality):
    """`a == b`."""

    label = "EQUAL"
    holds = jnp.equal


class NotEqual(Equality):
    """`a != b`."""

    label = "NOT_EQUAL"
    holds = jnp.not_equal


class Ordering(Predicate):
    """A comparison of order. LiteRT takes int16 codes as they are, whatever their scales."""

    def in_integers(self, a: QArray, b: QArray, *, out: None) -> Array:
        if a.params.dtype == jnp.int16:
            return self.in_float(a.values, b.values)
        return self.in_float(comparable(a), comparable(b))


class Less(Ordering):
    """`a < b`."""

    label = "LESS"
    holds = jnp.less


class LessEqual(Ordering):
    """`a <= b`."""

    label = "LESS_EQUAL"
    holds = jnp.less_equal


class Greater(Ordering):
    """`a > b`."""

    label = "GREATER"
    holds = jnp.greater


class GreaterEqual(Ordering):
    """`a >= b`."""

    label = "GREATER_EQUAL"
    holds = jnp.greater_equal


class And(Predicate):
    """`a and b`."""

    label = "LOGICAL_AND"
    holds = jnp.logical_and


class Or(Predicate):
    """`a or b`."""

    label = "LOGICAL_OR"
    holds = jnp.logical_or


class Not(Elementwise):
    """`not x`."""

    label = "LOGICAL_NOT"

    def in_float(self, x: Array) -> Array:
        return jnp.logical_not(x)
