"""Python's operators on a `QArray`. They import the ops late, since the ops need the class."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import xops_grad

Method = Callable[..., Any]


def arithmetic(on_floats: Method, integer_op: str | None = None) -> tuple[Method, Method]:
    """An operator and its reflection: the integer op if both sides are quantized, else `apply`."""

    def method(a: Any, b: Any) -> Any:
        if not (_is_operand(a) and _is_operand(b)):
            return NotImplemented
        if integer_op and _is_qarray(a) and _is_qarray(b):
            return getattr(import_module("quant._ops"), integer_op)(a, b)
        return _apply(lambda a, b: on_floats(jnp.asarray(a), jnp.asarray(b)), a, b)

    return method, lambda b, a: method(a, b)


def unary(on_floats: Method) -> Method:
    return lambda q: _apply(on_floats, q)


def comparison(on_floats: Method) -> Method:
    def method(q: Any, other: Any) -> Any:
        if not _is_operand(other):
            return NotImplemented
        return on_floats(q.dequantize(), jnp.asarray(other))

    return method


def dividing(f: Method) -> Method:
    """`f`, with a finite derivative where the divisor is zero, as quantizing often makes it.

    Such a result is clipped, and its zero cotangent times an infinite derivative would be NaN.
    """
    return lambda *xs: xops_grad.surrogate(f, lambda a, b: f(a, jnp.where(b == 0, 1, b)))(*xs)


def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def _apply(f: Method, *operands: Any) -> Any:
    """`apply` for an `f` that closes over nothing, so that stored operands give the stored form."""
    from quant._ops.quantization import apply
    from quant._tensor.dispatch import carries_gradient

    result = apply(f, *operands)
    return result if carries_gradient(operands) else result.detach()


def _is_qarray(x: Any) -> bool:
    from quant._tensor.qarray import QArray

    return isinstance(x, QArray)


def _is_operand(x: Any) -> bool:
    return _is_qarray(x) or isinstance(x, Array | np.ndarray | np.generic | int | float | list)
