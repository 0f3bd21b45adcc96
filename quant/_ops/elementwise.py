"""Sums, differences and products of tensors, and changes of parameters."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from quant._ops import element_rules, operands
from quant._ops.output import produce
from quant._tensor.dispatch import public
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


def add(
    a: QArray, b: QArray, *, activation: str | None = None, out: QParams | None = None
) -> QArray:
    """`activation(a + b)`, rounded as the runtime does.

    The derivative is the float op's, and zero where the result was clipped.

    Args:
        a: Any parameters, per tensor or per channel.
        b: Broadcasts with `a`.
        activation: `"relu"`, `"relu6"`, `"relu_n1_to_1"` or `None`.
        out: The result's parameters, or `None` to calibrate on it, in the dtype of `a`.

    Examples:
        >>> a = quant.quantize([1.0, -2.0], quant.QParams(0.5, 3))
        >>> b = quant.quantize(0.25, quant.QParams(0.125, 0))
        >>> quant.add(a, b, out=quant.QParams(0.25, 0)).dequantize()
        Array([ 1.25, -1.75], dtype=float32)
    """
    operands.check_types("add", out, a=a, b=b)
    return _add(a, b, out, activation)


def sub(
    a: QArray, b: QArray, *, activation: str | None = None, out: QParams | None = None
) -> QArray:
    """`activation(a - b)`, with the arguments and the derivative of `add`.

    Examples:
        >>> a = quant.quantize([1.0, -2.0], quant.QParams(0.5, 3))
        >>> b = quant.quantize(0.5, a.params)
        >>> quant.sub(a, b, activation="relu", out=a.params).dequantize()
        Array([0.5, 0. ], dtype=float32)
    """
    operands.check_types("sub", out, a=a, b=b)
    return _sub(a, b, out, activation)


def mul(
    a: QArray, b: QArray, *, activation: str | None = None, out: QParams | None = None
) -> QArray:
    """`activation(a * b)`, with the arguments of `add` and the float product's derivative.

    Examples:
        >>> a = quant.quantize([1.0, -3.0], quant.QParams(0.5, 3))
        >>> quant.mul(a, a, activation="relu6", out=a.params).dequantize()
        Array([1., 6.], dtype=float32)
    """
    operands.check_types("mul", out, a=a, b=b)
    return _mul(a, b, out, activation)


def requantize(x: QArray, out: QParams | None) -> QArray:
    """The values of `x` under the parameters `out`, which may have the other dtype.

    This is the runtime's own integer rule, so it can differ from `quantize(dequantize(x), out)`.
    The derivative is 1, or 0 where the result was clipped. `None` calibrates on `x`.

    Examples:
        >>> x = quant.QArray([-128, 0, 127], quant.QParams(0.5, 0))
        >>> quant.requantize(x, quant.QParams(1.0, 128, jnp.uint8)).values
        Array([ 64, 128, 192], dtype=uint8)
    """
    operands.check_types("requantize", out, x=x)
    return _requantize(x, out)


@public("a", "b", "out", sees_constants=True)
def _add(a: QArray, b: QArray, out: Any, activation: Any) -> QArray:
    rule = element_rules.SUMS[operands.rules("add", out, a, b).add]
    return _binary("add", partial(rule, operator.add), operator.add, a, b, activation, out)


@public("a", "b", "out", sees_constants=True)
def _sub(a: QArray, b: QArray, out: Any, activation: Any) -> QArray:
    rule = element_rules.SUMS[operands.rules("sub", out, a, b).sub]
    return _binary("sub", partial(rule, operator.sub), operator.sub, a, b, activation, out)


@public("a", "b", "out", sees_constants=True)
def _mul(a: QArray, b: QArray, out: Any, activation: Any) -> QArray:
    rule = element_rules.PRODUCTS[operands.rules("mul", out, a, b).mul]
    return _binary("mul", rule, operator.mul, a, b, activation, out)


@public("x", "out", sees_constants=True)
def _requantize(x: QArray, out: Any) -> QArray:
    rule = element_rules.CONVERSIONS[operands.rules("requantize", out, x).requantize]
    encode = partial(rule, element_rules.Operand.of("requantize", x))
    return produce("requantize", encode, operator.pos, (x,), x.shape, None, out)


def _binary(
    op: str,
    rule: Callable[..., Array],
    twin: Callable[..., Array],
    a: QArray,
    b: QArray,
    activation: Any,
    out: Any,
) -> QArray:
    try:
        shape = jnp.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise ValueError(
            f"{op}: `a` and `b` must broadcast together, got shapes {a.shape} and {b.shape}."
        ) from None
    encode = partial(rule, *(element_rules.Operand.of(op, q) for q in (a, b)))
    return produce(op, encode, twin, (a, b), shape, activation, out)
