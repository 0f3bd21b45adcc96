"""Textbook formulas for functions that JAX computes with branches, to get their last bits right."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from quant._jaxpr import lines
from quant._jaxpr.walker import AnyJaxpr
from xops.extend import Nested, open_jaxpr

_BY_NAME: dict[str, Callable[..., Array]] = {
    "hypot": lambda x, y: jnp.sqrt(x**2 + y**2),
    "logit": lambda x: jnp.log(x) - jnp.log1p(-x),
    "ndtr": lambda x: lax.erfc(x * -(0.5**0.5)) / 2,
    "squareplus": lambda x, b=4: (x + jnp.sqrt(x**2 + b)) / 2,
}


def plain(call: Nested) -> AnyJaxpr:
    """The jaxpr to read for a call: its own, unless it is of one of those functions."""
    (callee,) = call.bodies
    body, _ = open_jaxpr(callee)
    formula = _BY_NAME.get(call.params.get("name", ""))
    if formula is None or lines.is_users(body):
        return callee
    return jax.make_jaxpr(formula)(*(variable.aval for variable in body.invars))
