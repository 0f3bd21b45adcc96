"""The runtimes' QUANTIZE: from floats to codes, and from codes to others."""

import operator
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic import pairs
from quant._arithmetic.gemmlowp import high_multiply
from quant._arithmetic.ratios import multiplier, ratio32
from quant._arithmetic.rescaling import rescale
from quant._arrays.quantize import drop_nan, quantize
from quant._numerics import namespace
from quant._ops.core.operands import Operand, check_types, delegate
from quant._ops.core.results import keeps_groups, produce, produce_by_groups
from quant._ops.core.rules import RuleTable, StandIn, eight_bit, int8_only, no_kernel, sixteen_bit
from quant._tensor.arguments import public
from quant._tensor.blocks import runs_of
from quant._tensor.formats import integer_format
from quant._tensor.gradient import finish
from quant._tensor.layout import fit
from quant._tensor.params import QParams, common_runtime, encode
from quant._tensor.qarray import QArray


def quantize_layer(x: Array, out: QParams) -> QArray:
    """LiteRT's QUANTIZE of floats. XNNPACK leaves int16 to a kernel of LiteRT's own."""
    if out.dtype == np.int16 and out.runtime == "litert_xnnpack":
        return _quantize_in_vectors(x, out)
    return quantize(x, out)


@public("x", "out", sees_constants=True)
def _quantize_in_vectors(x: Array, out: QParams) -> QArray:
    """It takes eight values at a time as XNNPACK would, and divides the last few in float64."""
    params = fit("quantize", out, x.shape)
    steps = integer_format(out.dtype).count_steps(x, params.scale, "litert_reference")
    size, scale = lax.stop_gradient((abs(x), params.scale))
    tie = pairs.exact_product(abs(steps).astype(jnp.float32) - 0.5, scale)
    falls_short = size - tie.high < tie.low  # Of the tie that its float32 quotient reached.
    rest = steps - jnp.where(falls_short, jnp.sign(steps), 0) + params.zero_point
    in_vectors = jnp.arange(x.size).reshape(x.shape) < x.size // 8 * 8
    return finish(jnp.where(in_vectors, encode(x, params), rest), out, drop_nan, x)


Rule: TypeAlias = Callable[[Operand, QParams], Array]
"""Gives the unclamped int32 codes of the result."""


def requantize(x: QArray, out: QParams | None) -> QArray:
    """The values of `x` under the parameters `out`, which may have another dtype.

    This is the runtime's own integer rule, so it can differ from `quantize(dequantize(x), out)`.
    The derivative is 1, or 0 where the result was clipped.

    Args:
        x: The `QArray` to rescale.
        out: The result's parameters, or `None` to calibrate each row, channel or block again.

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
