"""Elementwise products and quotients of tensors."""

import operator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic import gemmlowp, wide
from quant._arithmetic.gemmlowp import high_multiply, unchecked_shift
from quant._arithmetic.ratios import known_multiplier, multiplier, ratio32
from quant._arithmetic.rescaling import LIMIT, nearest_even, rescale, rounded_twice
from quant._arrays import slopes
from quant._ops.core.operands import Operand, check_types
from quant._ops.core.results import Activation, BinaryRule, binary, binary_by_groups, keeps_groups
from quant._ops.core.rules import RuleTable, StandIn, eight_bit, int8_only, no_kernel, sixteen_bit
from quant._products.integer_matmul import is_zero
from quant._tensor.arguments import public
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray
from xops import extend


def mul(
    a: QArray, b: QArray, *, activation: Activation | None = None, out: QParams | None = None
) -> QArray:
    """`activation(a * b)`, rounded as the runtime does.

    The derivative is the float op's, and zero where the result was clipped.

    Args:
        a: Any parameters, per tensor, per channel or by blocks.
        b: Broadcasts with `a`.
        activation: `"relu"`, `"relu6"`, `"relu_n1_to_1"` or `None`.
        out: The result's parameters, or `None` to calibrate on it, as in `add`.

    Examples:
        >>> a = quant.quantize([1.0, -3.0], quant.QParams(0.5, 3))
        >>> quant.mul(a, a, activation="relu6", out=a.params).dequantize()
        Array([1., 6.], dtype=float32)
    """
    check_types("mul", out, a=a, b=b)
    if keeps_groups(out, a, b):
        return binary_by_groups("mul", operator.mul, a, b, activation)
    return _mul(a, b, out, activation)


def div(a: QArray, b: QArray, activation: Activation | None, out: QParams) -> QArray:
    """DIV, for known scales.

    LiteRT refuses a divisor of zero. Here it gives the code at an end, or zero for `0 / 0`.
    """
    rule = _DIV_RULES.find("div", a._params, b._params, out)
    return binary("div", rule, slopes.divide, a, b, activation, out)


@public("a", "b", "out", sees_constants=True)
def _mul(a: QArray, b: QArray, out: QParams | None, activation: Activation | None) -> QArray:
    rule = _MUL_RULES.find("mul", a._params, b._params, out)
    return binary("mul", rule, operator.mul, a, b, activation, out)


def _rounded_twice(a: Operand, b: Operand, out: QParams) -> Array:
    """By a 31-bit multiplier, rounding the product and then the shift after it."""
    return rescale(a.steps * b.steps, multiplier(a.scale, b.scale, out.scale)) + out.zero_point


def _wide_rounded_twice(a: Operand, b: Operand, out: QParams) -> Array:
    """`_rounded_twice` for int16, whose product can outgrow int32 unless the zero points are 0."""
    if is_zero(a.zero_point) and is_zero(b.zero_point):
        return _rounded_twice(a, b, out)
    product = wide.multiply(wide.widen(a.steps * jnp.sign(b.steps)), abs(b.steps))
    return rounded_twice(product, a.scale, b.scale, out.scale) + out.zero_point


def _round_then_shift(a: Operand, b: Operand, out: QParams) -> Array:
    """In float32, with ties to even."""
    return rescale(a.steps * b.steps, ratio32(a.scale, b.scale, out.scale)) + out.zero_point


def _shift_then_round(a: Operand, b: Operand, out: QParams) -> Array:
    """In float32, with the zero point added before rounding."""
    factor = jnp.minimum(ratio32(a.scale, b.scale, out.scale), LIMIT)
    steps = extend.exact_multiply((a.steps * b.steps).astype(jnp.float32), factor)
    return nearest_even(steps + out.zero_point.astype(jnp.float32))


_MUL_RULES: RuleTable[BinaryRule] = RuleTable(
    litert_reference=eight_bit(_rounded_twice),
    litert_xnnpack=eight_bit(_round_then_shift),
    tflite_micro=int8_only(_rounded_twice),
    onnxruntime=eight_bit(_shift_then_round),
    int16=sixteen_bit(_wide_rounded_twice, onnxruntime=StandIn(_wide_rounded_twice)),
)


def _by_reciprocal(a: Operand, b: Operand, out: QParams) -> Array:
    """Shift the dividend up as far as it goes, multiply, and shift back.

    A quotient below half a step can need too long a shift. It is then any code, here as there.
    """
    dividend = jnp.where(b.steps < 0, -a.steps, a.steps)
    headroom = lax.clz(dividend ^ dividend >> 31) - 1
    inverse = gemmlowp.reciprocal(jnp.maximum(abs(b.steps), 1))
    by = known_multiplier(np.asarray(a.scale / (np.asarray(b.scale, np.float64) * out.scale)))
    product = high_multiply(high_multiply(dividend << headroom, inverse.mantissa), by.mantissa)
    quotient = unchecked_shift(product, headroom - inverse.exponent - by.exponent)
    quotient = jnp.where(b.steps == 0, jnp.sign(dividend) * LIMIT, quotient)
    return jnp.clip(quotient, -LIMIT, LIMIT) + out.zero_point


_DIV_RULES: RuleTable[BinaryRule] = RuleTable(
    litert_reference=eight_bit(_by_reciprocal),
    litert_xnnpack=eight_bit(_by_reciprocal),
    tflite_micro=int8_only(_by_reciprocal),
    onnxruntime=no_kernel(_by_reciprocal),
    int16=sixteen_bit(
        _by_reciprocal, tflite_micro=StandIn(_by_reciprocal), onnxruntime=StandIn(_by_reciprocal)
    ),
)
