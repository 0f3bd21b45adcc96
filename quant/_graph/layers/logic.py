"""Layers that give truth values: comparisons, and logic."""

import jax.numpy as jnp
from jax import Array

from quant._graph.layers.arithmetic import Broadcasting
from quant._graph.layers.base import Function
from quant._ops.elementwise.add import comparable
from quant._tensor.qarray import QArray


class Predicate(Broadcasting):
    """A layer that gives a truth value for each pair of `a` and `b`."""


class Equality(Predicate):
    """A comparison that needs no order."""

    def in_integers(self, a: QArray, b: QArray, *, out: None) -> Array:
        return self.in_float(comparable(a), comparable(b))


class Equal(Equality):
    """`a == b`."""

    label = "EQUAL"
    combine = jnp.equal


class NotEqual(Equality):
    """`a != b`."""

    label = "NOT_EQUAL"
    combine = jnp.not_equal


class Ordering(Predicate):
    """A comparison of order. LiteRT takes int16 codes as they are, whatever their scales."""

    def in_integers(self, a: QArray, b: QArray, *, out: None) -> Array:
        if a.params.dtype == jnp.int16:
            return self.in_float(a.values, b.values)
        return self.in_float(comparable(a), comparable(b))


class Less(Ordering):
    """`a < b`."""

    label = "LESS"
    combine = jnp.less


class LessEqual(Ordering):
    """`a <= b`."""

    label = "LESS_EQUAL"
    combine = jnp.less_equal


class Greater(Ordering):
    """`a > b`."""

    label = "GREATER"
    combine = jnp.greater


class GreaterEqual(Ordering):
    """`a >= b`."""

    label = "GREATER_EQUAL"
    combine = jnp.greater_equal


class And(Predicate):
    """`a and b`."""

    label = "LOGICAL_AND"
    combine = jnp.logical_and


class Or(Predicate):
    """`a or b`."""

    label = "LOGICAL_OR"
    combine = jnp.logical_or


class Not(Function):
    """`not x`."""

    label = "LOGICAL_NOT"
    of_floats = jnp.logical_not
