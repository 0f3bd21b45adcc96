"""Reading the equations that hold jaxprs."""

from collections.abc import Sequence
from typing import Any, TypeVar

from jax.extend.core import JaxprEqn, jaxprs_in_params

T = TypeVar("T")

INLINED = frozenset({"jit", "closed_call", "custom_vmap_call"})
"""Calls that mean no more than their bodies. A custom batching rule is dropped."""

CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
ENTERED = INLINED | CUSTOM_DERIVATIVES | {"remat2", "shard_map"}
"""The calls that are looked into. Others, such as a Pallas kernel, get real values."""


def type_of(variable: Any) -> Any:
    """The abstract value of a variable or a literal of a jaxpr."""
    return variable.aval


def scan_parts(equation: JaxprEqn, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """The constants, the carry and the scanned operands.

    JAX keeps changing how it records them, so they are told apart by rank: what is scanned or
    stacked has an axis more outside the body than inside it.
    """
    body = equation.params["jaxpr"].jaxpr

    def count_unchanged(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(type_of(a).ndim == type_of(b).ndim for a, b in pairs)

    end = count_unchanged(equation.invars, body.invars)
    start = end - count_unchanged(equation.outvars, body.outvars)
    return list(operands[:start]), list(operands[start:end]), list(operands[end:])


def while_parts(equation: JaxprEqn, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """The condition's constants, the body's, and the carry."""
    start = equation.params["cond_nconsts"]
    end = start + equation.params["body_nconsts"]
    return list(operands[:start]), list(operands[start:end]), list(operands[end:])


def holds_product(equation: JaxprEqn) -> bool:
    """Whether an equation is a `dot_general`, or has one inside."""
    inner = (own for jaxpr in jaxprs_in_params(equation.params) for own in jaxpr.eqns)
    return equation.primitive.name == "dot_general" or any(map(holds_product, inner))
