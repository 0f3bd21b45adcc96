"""Layers that give truth values: comparisons, and logic."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from quant._graph.layers.arithmetic import Broadcasting, at_one_rank
from quant._graph.layers.base import Elementwise
from quant._graph.tensor import BOOL, CODES, FLOAT
from quant._ops.elementwise.add import comparable
from quant._tensor.qarray import QArray

_NUMBERS = (*FLOAT, *CODES, "int32", "int64")


@dataclass(frozen=True)
class Predicate(Broadcasting):
    """Whether something `holds` for `a` and `b`, which are of one kind."""

    holds: ClassVar[Callable[..., Array]]

    def in_float(self, a: Array, b: Array) -> Array:
        return type(self).holds(*at_one_rank(a, b))

    @classmethod
    def accepts(cls, operands: Mapping[str, str], results: Sequence[str]) -> bool:
        return results[0] == "bool" and super().accepts(operands, [])


@dataclass(frozen=True)
class Equality(Predicate):
    """A comparison that needs no order."""

    kinds: ClassVar[tuple[str, ...]] = _NUMBERS + BOOL

    def in_integers(self, a: QArray, b: QArray, *, out: None) -> Array:
        return self.in_float(comparable(a), comparable(b))


@dataclass(frozen=True)
class Equal(Equality):
    """`a == b`."""

    label = "EQUAL"
    kinds = (*Equality.kinds, "unscaled int16")
    holds = jnp.equal


@dataclass(frozen=True)
class NotEqual(Equality):
    """`a != b`."""

    label = "NOT_EQUAL"
    holds = jnp.not_equal


@dataclass(frozen=True)
class Ordering(Predicate):
    """A comparison of order. LiteRT takes int16 codes as they are, whatever their scales."""

    kinds = (*_NUMBERS, "unscaled int16")

    def in_integers(self, a: QArray, b: QArray, *, out: None) -> Array:
        if a.params.dtype == jnp.int16:
            return self.in_float(a.values, b.values)
        return self.in_float(comparable(a), comparable(b))


@dataclass(frozen=True)
class Less(Ordering):
    """`a < b`."""

    label = "LESS"
    holds = jnp.less


@dataclass(frozen=True)
class LessEqual(Ordering):
    """`a <= b`."""

    label = "LESS_EQUAL"
    holds = jnp.less_equal


@dataclass(frozen=True)
class Greater(Ordering):
    """`a > b`."""

    label = "GREATER"
    holds = jnp.greater


@dataclass(frozen=True)
class GreaterEqual(Ordering):
    """`a >= b`."""

    label = "GREATER_EQUAL"
    holds = jnp.greater_equal


@dataclass(frozen=True)
class And(Predicate):
    """`a and b`."""

    label = "LOGICAL_AND"
    kinds = BOOL
    holds = jnp.logical_and


@dataclass(frozen=True)
class Or(Predicate):
    """`a or b`."""

    label = "LOGICAL_OR"
    kinds = BOOL
    holds = jnp.logical_or


@dataclass(frozen=True)
class Not(Elementwise):
    """`not x`."""

    label = "LOGICAL_NOT"
    kinds = BOOL

    def in_float(self, x: Array) -> Array:
        return jnp.logical_not(x)
