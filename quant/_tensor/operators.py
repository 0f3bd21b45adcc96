"""Python's operators on a `QArray`. They find the ops when called, since the ops need the class."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import quant

Method = Callable[..., Any]


def arithmetic(on_floats: Method, integer_op: str | None = None) -> tuple[Method, Method]:
    """An operator and its reflection: the integer op if both sides are quantized, else `apply`."""

    def method(a: Any, b: Any) -> Any:
        if not (_is_operand(a) and _is_operand(b)):
            return NotImplemented
        if integer_op and isinstance(a, quant.QArray) and isinstance(b, quant.QArray):
            return getattr(quant, integer_op)(a, b)
        return quant.apply(lambda a, b: on_floats(jnp.asarray(a), jnp.asarray(b)), a, b)

    return method, lambda b, a: method(a, b)


def unary(on_floats: Method) -> Method:
    return lambda q: quant.apply(on_floats, q)


def comparison(on_floats: Method) -> Method:
    def method(q: Any, other: Any) -> Any:
        if not _is_operand(other):
            return NotImplemented
        return on_floats(q.dequantize(), jnp.asarray(other))

    return method


def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def _is_operand(x: Any) -> bool:
    return isinstance(x, quant.QArray | Array | np.ndarray | np.generic | int | float | list)
