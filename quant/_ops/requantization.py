"""Changing the parameters of a tensor."""

import operator
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
from jax import Array

from quant._arithmetic import (
    high_multiply,
    multiplier,
    ratio32,
    rescale,
)
from quant._arithmetic.host import namespace
from quant._ops.elementwise import Operand, delegate
from quant._ops.operands import check_types
from quant._ops.results import keeps_groups, produce, produce_by_groups
from quant._ops.rules import RuleTable, StandIn, eight_bit, int8_only, no_kernel, sixteen_bit
from quant._tensor.dispatch import public
from quant._tensor.encoding import encode
from quant._tensor.params import QParams, common_runtime
from quant._tensor.qarray import QArray
from quant._tensor.sharing import runs_of

Rule: TypeAlias = Callable[[Operand, QParams], Array]
"""Gives the unclamped int32 codes of the result."""


def requantize(x: QArray, out: QParams | None) -> QArray:
    """The values of `x` under the parameters `out`, which may have another dtype.

    This is the runtime's own integer rule, so it can differ from `quantize(dequantize(x), out)`.
    The derivative is 1, or 0 where the result was clipped. `None` calibrates each row, channel or
    block of `x` again.

    Examples:
        >>> x = quant.QArray([-128, 0, 127], quant.QParams(0.5, 0))
        >>> quant.requantize(x, quant.QParams(1.0, 128, jnp.uint8)).values
        Array([ 64, 128, 192], dtype=uint8)
    """
    check_types("requantize", out, x=x)
    if keeps_groups(out, x):
        return _recalibrate(x)
    return _requantize(x, out)


@public("x", takes_blocks=True)
def _recalibrate(x: QArray) -> QArray:
    return produce_by_groups("requantize", x.dequantize(), runs_of(x), x)


@public("x", "out", sees_constants=True)
def _requantize(x: QArray, out: QParams | None) -> QArray:
    rule = partial(_find_rule(x._params, out or x._params), Operand.of("requantize", x))
    return produce("requantize", rule, operator.pos, (x,), x.shape, None, out)


def _find_rule(params: QParams, out: QParams) -> Rule:
    """The rule for int16 if either side is that, and otherwise the rule for the input."""
    common_runtime("requantize", params, out)
    of_input, of_result = (_RULES.find("requantize", side) for side in (params, out))
    return of_result if out.dtype == np.int16 else of_input


def _rounded_twice(x: Operand, out: QParams) -> Array:
    """By a 31-bit multiplier, rounding the product and then the shift after it."""
    return rescale(x.steps, multiplier(x.scale, 1, out.scale)) + out.zero_point


def _rounded_once(x: Operand, out: QParams) -> Array:
    """A multiplier with only 8 fractional bits, and ties up."""
    ratio = ratio32(x.scale, 1, out.scale)
    xp = namespace(ratio)

    def rounded_once() -> Array:
        return (x.steps * xp.rint(256 * xp.minimum(ratio, 128)).astype(np.int32) + 128) >> 8

    def rounded_twice_up() -> Array:
        mantissa, exponent = multiplier(x.scale, 1, out.scale)
        left, right = xp.clip(exponent, 0, 20), xp.clip(-exponent, 0, 30)
        high = high_multiply(x.steps << left, mantissa)
        return (high + ((1 << right) >> 1)) >> right

    supported = (ratio >= 2.0**-8) & (ratio < 128) if x.codes.dtype == out.dtype else np.False_
    return delegate(supported, rounded_once, rounded_twice_up) + out.zero_point


def _through_float(x: Operand, out: QParams) -> Array:
    return encode(x.real, out)


_NO_KERNEL = "ONNX Runtime dequantizes and quantizes again."
_RULES: RuleTable[Rule] = RuleTable(
    litert_reference=eight_bit(_rounded_twice),
    litert_xnnpack=eight_bit(_rounded_once),
    tflite_micro=int8_only(_rounded_twice),
    onnxruntime=no_kernel(_through_float, _NO_KERNEL),
    int16=sixteen_bit(_rounded_twice, onnxruntime=StandIn(_through_float, _NO_KERNEL)),
)
