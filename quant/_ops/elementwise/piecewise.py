"""The layers that are linear on each side of a few points."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array

from quant._arithmetic import multiplier, nearest_away, rescale
from quant._ops.core.binary import Operand, binary
from quant._ops.core.rules import RuleTable, in_litert
from quant._ops.core.tables import CodeRule
from quant._ops.core.unary import unary
from quant._tensor.arguments import public
from quant._tensor.gradient import finish
from quant._tensor.params import QParams, steps
from quant._tensor.qarray import QArray
from xops.extend import exact_divide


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


@public("x", "out", sees_constants=True)
def clip_to_one(x: QArray, low: float, out: QParams) -> QArray:
    """RELU_N1_TO_1 or RELU_0_TO_1, for a `low` of -1 or 0. Both rescale to `out`."""
    return unary("clip_to_one", _CLIP_RULES, partial(float_clip_to_one, low=low), x, out, low)


def float_clip_to_one(x: Array, low: float) -> Array:
    """Clip, with derivative zero at the bounds as well, like `jax.nn.relu6`."""
    return jnp.where(x <= low, low, jnp.where(x >= 1, 1, x))


@public("x", "alpha", "out", sees_constants=True)
def prelu(x: QArray, alpha: QArray, out: QParams) -> QArray:
    """PRELU: `x`, or `alpha * x` below zero. `alpha` has 8-bit codes, even if `x` has 16."""
    rule = _PRELU_RULES.find("prelu", x._params, out)
    return binary("prelu", rule, float_prelu, x, alpha, None, out)


def float_prelu(x: Array, alpha: Array) -> Array:
    return jnp.where(x >= 0, x, alpha * x)


def _absolute(codes: Array, params: QParams, out: QParams) -> Array:
    by = multiplier(params.scale, 1.0, out.scale)
    return rescale(abs(steps(codes, params)), by) + out.zero_point


_ABS_KERNELS = {"int8": _absolute, "int16": _absolute}
_ABS_RULES: RuleTable[CodeRule] = in_litert(_ABS_KERNELS, tflite_micro=_ABS_KERNELS)


def _clip(codes: Array, params: QParams, out: QParams, low: float) -> Array:
    one = nearest_away(exact_divide(1.0, out.scale))
    rescaled = rescale(steps(codes, params), multiplier(params.scale, 1.0, out.scale))
    return jnp.clip(rescaled, int(low) * one, one) + out.zero_point


_CLIP_RULES: RuleTable[CodeRule] = in_litert({"int8": _clip, "uint8": _clip})


def _prelu(x: Operand, alpha: Operand, out: QParams) -> Array:
    above = rescale(x.steps, multiplier(x.scale, 1.0, out.scale))
    below = rescale(x.steps * alpha.steps, multiplier(x.scale, alpha.scale, out.scale))
    return jnp.where(x.steps >= 0, above, below) + out.zero_point


_PRELU_RULES: RuleTable[Callable[[Operand, Operand, QParams], Array]] = in_litert(
    dict.fromkeys(["int8", "uint8", "int16"], _prelu),
    tflite_micro={"int8": _prelu, "int16": _prelu},
)
