"""The mathematical functions of one tensor: exp, log, sqrt, rsqrt, abs and negation.

Runtimes refuse the root of a negative value, which is clipped here.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arithmetic import gemmlowp, libm
from quant._arithmetic.ratios import Multiplier, known_multiplier, multiplier
from quant._arithmetic.rescaling import LIMIT, rescale, round_twice
from quant._arrays import slopes
from quant._ops.core.operands import Operand
from quant._ops.core.results import produce
from quant._ops.core.rules import RuleTable, StandIn, int8_only, no_kernel, sixteen_bit
from quant._ops.core.tables import (
    CodeRule,
    byte_table,
    clipping_table,
    round_then_shift,
    tabulate,
    unary,
)
from quant._tensor.arguments import public
from quant._tensor.gradient import finish
from quant._tensor.params import QParams, decode, steps
from quant._tensor.qarray import QArray
from xops.extend import exact_divide, exact_multiply


@public("x", "out", sees_constants=True)
def exp(x: QArray, out: QParams) -> QArray:
    """EXP."""
    return unary("exp", _EXP_RULES, slopes.exp, x, out)


@public("x", "out", sees_constants=True)
def log(x: QArray, out: QParams) -> QArray:
    """LOG, which clips what is not positive to the lowest code."""
    return unary("log", _LOG_RULES, slopes.log, x, out)


@public("x", "out", sees_constants=True)
def sqrt(x: QArray, out: QParams) -> QArray:
    """SQRT, which rounds down. What is negative gives zero."""
    return unary("sqrt", _SQRT_RULES, slopes.sqrt, x, out)


def rsqrt(x: QArray, out: QParams) -> QArray:
    """RSQRT: `1 / sqrt(x)`, for known scales. What is negative gives the same code as zero."""
    encode = partial(_RSQRT_RULES.find("rsqrt", x._params, out), Operand.of("rsqrt", x))
    return produce("rsqrt", encode, slopes.rsqrt, (x,), x.shape, None, out)


@public("x", "out", sees_constants=True)
def absolute(x: QArray, out: QParams) -> QArray:
    """ABS."""
    return unary("absolute", _ABS_RULES, jnp.abs, x, out)


def negate(x: QArray, out: QParams) -> QArray:
    """NEG, for known scales. LiteRT negates the codes, whatever their parameters are.

    The lowest code wraps around to itself, and counts as clipped.
    """
    codes, ratio = x.values.astype(jnp.int32), float(out.scale) / float(x.scale)
    negated = jnp.where(codes == out.qmin, out.qmin - 1, -codes)
    return finish(negated, out, lambda real: -ratio * real, x)


_exp_of_bytes, _exp_of_words = byte_table(libm.expf), clipping_table(libm.expf)
_EXP_RULES: RuleTable[CodeRule] = RuleTable(
    litert_reference=int8_only(_exp_of_bytes),
    litert_xnnpack=int8_only(_exp_of_bytes),
    tflite_micro=no_kernel(_exp_of_bytes),
    onnxruntime=no_kernel(_exp_of_bytes),
    int16=sixteen_bit(
        _exp_of_words, tflite_micro=StandIn(_exp_of_words), onnxruntime=StandIn(_exp_of_words)
    ),
)


def _log_of_bytes(codes: Array, params: QParams, out: QParams) -> Array:
    x = decode(codes, params)
    return jnp.where(x > 0, round_then_shift(libm.logf(x), out), -LIMIT)


def _log_of_words(codes: Array, params: QParams, out: QParams) -> Array:
    lowest = decode(jnp.int32(out.qmin), out).reshape(())
    return clipping_table(lambda x: jnp.where(x > 0, libm.logf(x), lowest))(codes, params, out)


_LOG_RULES: RuleTable[CodeRule] = RuleTable(
    litert_reference=int8_only(_log_of_bytes),
    litert_xnnpack=int8_only(_log_of_bytes),
    tflite_micro=no_kernel(_log_of_bytes),
    onnxruntime=no_kernel(_log_of_bytes),
    int16=sixteen_bit(
        _log_of_words, tflite_micro=StandIn(_log_of_words), onnxruntime=StandIn(_log_of_words)
    ),
)


def _absolute(codes: Array, params: QParams, out: QParams) -> Array:
    by = multiplier(params.scale, 1.0, out.scale)
    return rescale(abs(steps(codes, params)), by) + out.zero_point


_ABS_RULES: RuleTable[CodeRule] = RuleTable(
    litert_reference=int8_only(_absolute),
    litert_xnnpack=int8_only(_absolute),
    tflite_micro=int8_only(_absolute),
    onnxruntime=no_kernel(_absolute),
    int16=sixteen_bit(_absolute, onnxruntime=StandIn(_absolute)),
)


def _truncated_root(codes: Array, params: QParams, out: QParams) -> Array:
    root = libm.sqrtf(jnp.maximum(decode(codes, params), 0))
    return jnp.minimum(exact_divide(root, out.scale), LIMIT).astype(jnp.int32) + out.zero_point


_SQRT_RULES: RuleTable[CodeRule] = RuleTable(
    litert_reference=int8_only(_truncated_root),
    litert_xnnpack=int8_only(_truncated_root),
    tflite_micro=no_kernel(_truncated_root),
    onnxruntime=no_kernel(_truncated_root),
    int16=sixteen_bit(
        _truncated_root, tflite_micro=StandIn(_truncated_root), onnxruntime=StandIn(_truncated_root)
    ),
)


def _rsqrt_in_fixed_point(x: Operand, out: QParams) -> Array:
    by = known_multiplier(2.0**-20 / (np.sqrt(np.asarray(x.scale, np.float64)) * out.scale))
    return _rescaled_inverse_root(x.codes, x.zero_point, by) + out.zero_point


@jax.jit
def _rescaled_inverse_root(codes: Array, zero_point: Array, by: Multiplier) -> Array:
    """The inverse root of the steps, with 20 fractional bits, times a multiplier."""

    def rule(steps: Array, *by: Array) -> Array:
        mantissa, exponent = gemmlowp.inverse_root(steps)
        inverse = round_twice(jnp.ones_like(steps), Multiplier(mantissa, exponent + 20))
        return jnp.where(steps > 0, rescale(inverse, Multiplier(*by)), LIMIT)

    steps = jnp.maximum(codes.astype(jnp.int32) - zero_point, 0)
    parts = map(jnp.asarray, by)
    return tabulate(rule, steps, range(256), *parts) if codes.itemsize == 1 else rule(steps, *parts)


@jax.jit
def _rsqrt_from_table(x: Operand, out: QParams) -> Array:
    highest = exact_multiply(out.scale, np.float32(out.qmax)).reshape(())

    def inverse_root(real: Array) -> Array:
        return jnp.where(real > 0, exact_divide(1.0, libm.sqrtf(real)), highest)

    codes = jnp.maximum(x.codes.astype(jnp.int32), x.zero_point)
    return clipping_table(inverse_root)(codes, x.params, out)


_RSQRT_RULES: RuleTable[Callable[[Operand, QParams], Array]] = RuleTable(
    litert_reference=int8_only(_rsqrt_in_fixed_point),
    litert_xnnpack=int8_only(_rsqrt_in_fixed_point),
    tflite_micro=int8_only(_rsqrt_in_fixed_point),
    onnxruntime=no_kernel(_rsqrt_in_fixed_point),
    int16=sixteen_bit(
        _rsqrt_from_table,
        tflite_micro=_rsqrt_in_fixed_point,
        onnxruntime=StandIn(_rsqrt_from_table),
    ),
)
