"""The layers that runtimes compute from a table of a float function."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arithmetic import LIMIT, libm, special
from quant._arithmetic.pairs import rounded
from quant._arrays import slopes
from quant._ops.core.interpolated import interpolated
from quant._ops.core.rules import RuleTable, in_litert, with_stand_ins
from quant._ops.core.tables import CodeRule
from quant._ops.core.unary import round_then_shift, shift_then_round, through_float, unary
from quant._tensor.arguments import public
from quant._tensor.params import QParams, decode
from quant._tensor.qarray import QArray
from xops.extend import exact_multiply


@public("x", "out", sees_constants=True)
def exp(x: QArray, out: QParams) -> QArray:
    """EXP."""
    return unary("exp", _EXP_RULES, slopes.exp, x, out)


@public("x", "out", sees_constants=True)
def log(x: QArray, out: QParams) -> QArray:
    """LOG, which clips what is not positive to the lowest code."""
    return unary("log", _LOG_RULES, slopes.log, x, out)


@public("x", "out", sees_constants=True)
def elu(x: QArray, out: QParams) -> QArray:
    """ELU: `x`, or `exp(x) - 1` below zero."""
    return unary("elu", _ELU_RULES, jax.nn.elu, x, out)


@public("x", "out", sees_constants=True)
def gelu(x: QArray, approximate: bool, out: QParams) -> QArray:
    """GELU: `x` times the normal distribution function, or its approximation by `tanh`."""
    rules = _TANH_GELU_RULES if approximate else _GELU_RULES
    return unary("gelu", rules, partial(jax.nn.gelu, approximate=approximate), x, out)


def clipping_table(f: Callable[[Array], Array]) -> CodeRule:
    """`interpolated`, whose entries are clamped, with a code at either end counted as clipped."""

    def rule(codes: Array, params: QParams, out: QParams) -> Array:
        result = interpolated(f)(codes, params, out)
        return result + (result == out.qmax) - (result == out.qmin)

    return rule


def _table(f: Callable[[Array], Array]) -> CodeRule:
    return through_float(f, round_then_shift)


_EXP_RULES: RuleTable[CodeRule] = in_litert(
    {"int8": _table(libm.expf), "int16": clipping_table(libm.expf)}
)


def _log_of_bytes(codes: Array, params: QParams, out: QParams) -> Array:
    x = decode(codes, params)
    return jnp.where(x > 0, round_then_shift(special.logf(x), out), -LIMIT)


def _log_of_words(codes: Array, params: QParams, out: QParams) -> Array:
    lowest = decode(jnp.int32(out.qmin), out).reshape(())
    return clipping_table(lambda x: jnp.where(x > 0, special.logf(x), lowest))(codes, params, out)


_LOG_RULES: RuleTable[CodeRule] = in_litert({"int8": _log_of_bytes, "int16": _log_of_words})


def _elu32(x: Array) -> Array:
    return jnp.where(x < 0, libm.expm1f(jnp.clip(x, -20, 0)), x)


def _elu_by_exp(x: Array) -> Array:
    return jnp.where(x < 0, libm.expf(x) - 1, x)


_ELU_RULES: RuleTable[CodeRule] = with_stand_ins(
    litert_reference={"int8": _table(_elu32)},
    litert_xnnpack={"int8": through_float(_elu32, shift_then_round)},
    tflite_micro={"int8": _table(_elu_by_exp)},
)


def _gelu32(x: Array) -> Array:
    return exact_multiply(x / 2, special.erfcf(exact_multiply(x, np.float32(-(0.5**0.5)))))


def _tanh_gelu32(x: Array) -> Array:
    cubic = exact_multiply(exact_multiply(exact_multiply(x, np.float32(0.044715)), x), x)
    tanh = libm.tanhf(exact_multiply(x + cubic, np.float32(math.sqrt(2 / math.pi))))
    return exact_multiply(x / 2, rounded(1 + tanh))


def _gelu_rules(f: Callable[[Array], Array]) -> RuleTable[CodeRule]:
    return in_litert({"int8": _table(f), "uint8": _table(f), "int16": clipping_table(f)})


_GELU_RULES, _TANH_GELU_RULES = _gelu_rules(_gelu32), _gelu_rules(_tanh_gelu32)
