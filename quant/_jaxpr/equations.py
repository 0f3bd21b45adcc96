"""Reading equations, above all those that hold jaxprs."""

from collections.abc import Sequence
from typing import Any, TypeVar

from jax import Array
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

from quant._jaxpr import AnyJaxpr

T = TypeVar("T")

INLINED = frozenset({"jit", "closed_call", "custom_vmap_call"})
"""Calls that mean no more than their bodies. A custom batching rule is dropped."""

CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
TRANSPARENT = INLINED | {"remat2"}
"""The calls from which a weight can come out as a weight."""

ENTERED = TRANSPARENT | CUSTOM_DERIVATIVES | {"shard_map"}
"""The calls that are looked into. Others, such as a Pallas kernel, get real values."""


def type_of(variable: Any) -> Any:
    """The abstract value of a variable or a literal of a jaxpr."""
    return variable.aval


def bind(equation: JaxprEqn, *operands: Any, **changes: object) -> list[Array]:
    """Apply an equation's primitive to other operands, and with some parameters changed."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))
    return list(results) if primitive.multiple_results else [results]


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


def unchanged_carry(loop: JaxprEqn) -> list[bool]:
    """For each value that a `scan` or a `while` carries, whether every step only hands it on."""
    if loop.primitive.name == "scan":
        body = loop.params["jaxpr"]
        constants, carry, _ = scan_parts(loop, loop.invars)
    else:
        body = loop.params["body_jaxpr"]
        _, constants, carry = while_parts(loop, loop.invars)
    arguments = returned_arguments(body)
    return [arguments[i] == len(constants) + i for i in range(len(carry))]


def returned_arguments(jaxpr: AnyJaxpr) -> list[int | None]:
    """For each result, the place of the argument that it is, or `None` if it is computed."""
    body: Any = getattr(jaxpr, "jaxpr", jaxpr)
    places: dict[Var, int | None] = {variable: i for i, variable in enumerate(body.invars)}

    def place_of(atom: object) -> int | None:
        return places.get(atom) if isinstance(atom, Var) else None

    for equation in body.eqns:
        if equation.primitive.name in ("jit", "remat2"):
            inner = returned_arguments(equation.params["jaxpr"])
            for result, i in zip(equation.outvars, inner, strict=True):
                places[result] = None if i is None else place_of(equation.invars[i])
    return [place_of(atom) for atom in body.outvars]


def holds_product(equation: JaxprEqn) -> bool:
    """Whether an equation is a `dot_general`, or has one inside."""
    inner = (own for jaxpr in jaxprs_in_params(equation.params) for own in jaxpr.eqns)
    return equation.primitive.name == "dot_general" or any(map(holds_product, inner))
