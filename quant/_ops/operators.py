"""Python's operators on a `QArray`. Importing this module installs them on the class."""

from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

import xops
import xops_grad
from quant._ops.addition import add, sub
from quant._ops.dense import float_matmul, matmul, warn_of_merged_rows
from quant._ops.multiplication import mul
from quant._ops.quantization import apply
from quant._tensor.dispatch import Argument, carries_gradient, real_operand
from quant._tensor.qarray import QArray
from xops import extend

FloatOp: TypeAlias = Callable[..., Array]
IntegerOp: TypeAlias = Callable[[QArray, QArray], QArray]


def _install_arithmetic(name: str, on_floats: FloatOp, on_codes: IntegerOp | None = None) -> None:
    """Install an operator and its reflection, which use `on_codes` if both sides are quantized."""

    def method(a: Argument, b: Argument) -> QArray:
        if not (_is_operand(a) and _is_operand(b)):
            return NotImplemented
        if on_codes and isinstance(a, QArray) and isinstance(b, QArray):
            return on_codes(a, b)
        if on_codes is matmul and isinstance(a, QArray):
            warn_of_merged_rows(a)
        a, b = real_operand(name, "a", a), real_operand(name, "b", b)
        return _apply(lambda a, b: on_floats(jnp.asarray(a), jnp.asarray(b)), a, b)

    setattr(QArray, f"__{name}__", method)
    setattr(QArray, f"__r{name}__", lambda b, a: method(a, b))


def _install_unary(name: str, on_floats: FloatOp) -> None:
    setattr(QArray, f"__{name}__", lambda q: _apply(on_floats, q))


def _install_comparison(name: str, on_floats: FloatOp) -> None:
    def method(q: QArray, other: Argument) -> Array:
        if not _is_operand(other):
            return NotImplemented
        return on_floats(q.dequantize(), jnp.asarray(real_operand(name, "b", other)))

    setattr(QArray, f"__{name}__", method)


def _dividing(f: FloatOp) -> FloatOp:
    """`f`, with a finite derivative where the divisor is zero, as quantizing often makes it.

    Such a result is clipped, and its zero cotangent times an infinite derivative would be NaN.
    """
    return xops_grad.surrogate(f, lambda a, b: f(a, jnp.where(b == 0, 1, b)))


def _apply(f: FloatOp, *operands: Argument) -> QArray:
    """`apply` for an `f` that closes over nothing, so that stored operands give the stored form."""
    result = apply(f, *operands)
    return result if carries_gradient(operands) else result.detach()


def _is_operand(x: object) -> bool:
    return isinstance(x, QArray | Array | np.ndarray | np.generic | int | float | list)


_install_arithmetic("add", jnp.add, add)
_install_arithmetic("sub", jnp.subtract, sub)
_install_arithmetic("mul", jnp.multiply, mul)
_install_arithmetic("matmul", float_matmul, matmul)
_install_arithmetic("truediv", _dividing(extend.exact_divide))
_install_arithmetic("mod", _dividing(xops.remainder))
_install_unary("neg", jnp.negative)
_install_unary("abs", jnp.abs)
_install_comparison("eq", jnp.equal)
_install_comparison("ne", jnp.not_equal)
_install_comparison("lt", jnp.less)
_install_comparison("le", jnp.less_equal)
_install_comparison("gt", jnp.greater)
_install_comparison("ge", jnp.greater_equal)
