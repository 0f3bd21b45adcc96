"""Textbook formulas for functions that JAX computes with branches, to get their last bits right."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from quant._jaxpr import AnyJaxpr, lines

_BY_NAME: dict[str, Callable[..., Array]] = {
    "hypot": lambda x, y: jnp.sqrt(x**2 + y**2),
    "logit": lambda x: jnp.log(x) - jnp.log1p(-x),
    "ndtr": lambda x: lax.erfc(x * -(0.5**0.5)) / 2,
    "squareplus": lambda x, b=4: (x + jnp.sqrt(x**2 + b)) / 2,
}


def plain(equation: core.JaxprEqn, callee: AnyJaxpr) -> AnyJaxpr:
    """The jaxpr to read for a call: its own, unless it is of one of those functions."""
    body = callee.jaxpr if isinstance(callee, core.ClosedJaxpr) else callee
    formula = _BY_NAME.get(equation.params.get("name", ""))
    if formula is None or lines.is_users(body):
        return callee
    return jax.make_jaxpr(formula)(*(variable.aval for variable in body.invars))
