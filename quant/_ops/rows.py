"""The layers that normalize each row, other than softmax. Their results have fixed parameters."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from quant._arithmetic import (
    LIMIT,
    Multiplier,
    gemmlowp,
    libm,
    multiplier,
    nearest_even,
    round_twice,
    rounding_shift,
    special,
)
from quant._arrays import slopes
from quant._ops.core.binary import Operand
from quant._ops.core.ordered_sum import ordered_sum
from quant._ops.core.results import produce
from quant._ops.core.rules import RuleTable, in_litert, with_stand_ins
from quant._ops.core.tables import tabulate
from quant._tensor.arguments import public
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray
from xops.extend import Window, exact_divide, exact_multiply, materialize

Rule = Callable[[Operand, QParams], Array]

_GAPS = range(256)
"""How many steps a code can lie below the greatest in its row."""


@public("x", "out", sees_constants=True)
def l2_normalize(x: QArray, out: QParams) -> QArray:
    """L2_NORMALIZATION along the last axis. Runtimes assume that `out` spans `[-1, 1)`."""
    rule = partial(_L2_RULES.find("l2_normalize", x._params, out), Operand.of("l2_normalize", x))
    return produce("l2_normalize", rule, float_l2_normalize, (x,), x.shape, None, out)


def float_l2_normalize(x: Array) -> Array:
    return x / jnp.maximum(slopes.sqrt(jnp.square(x).sum(-1, keepdims=True)), 1e-6)


@public("x", "out", sees_constants=True)
def log_softmax(x: QArray, out: QParams) -> QArray:
    """LOG_SOFTMAX along the last axis. Runtimes assume that `out` spans `(-16, 0]`."""
    rule = _LOG_SOFTMAX_RULES.find("log_softmax", x._params, out)
    encode = partial(rule, Operand.of("log_softmax", x))
    return produce("log_softmax", encode, jax.nn.log_softmax, (x,), x.shape, None, out)


def _inverse_norm(x: Operand) -> Multiplier:
    squares = jnp.square(x.steps).sum(-1, jnp.int32, keepdims=True)
    return Multiplier(*map(materialize, gemmlowp.inverse_root(squares)))


def _l2_of_int8(x: Operand, out: QParams) -> Array:
    mantissa, exponent = _inverse_norm(x)
    return round_twice(x.steps, Multiplier(mantissa, exponent + 7))


def _l2_of_uint8(x: Operand, out: QParams) -> Array:
    return round_twice(x.steps << 7, _inverse_norm(x)) + 128


_L2_RULES: RuleTable[Rule] = in_litert(
    {"int8": _l2_of_int8, "uint8": _l2_of_uint8}, tflite_micro={"int8": _l2_of_int8}
)


def _gaps(x: Operand) -> tuple[Array, Array]:
    greatest = x.codes.max(-1, keepdims=True).astype(jnp.int32)
    return greatest - x.codes, greatest


def _fixed_point(x: Operand, out: QParams) -> Array:
    """The gaps and the logarithm have five integer bits, and the sum of the powers twelve."""

    def logit(gap: Array, scale: Array) -> Array:
        by = multiplier(scale, 1.0, 2.0**-26)
        return jnp.where(gap <= gemmlowp.radius(by, 5), round_twice(-gap, by), -(2**31))

    def power(gap: Array, scale: Array) -> Array:
        return rounding_shift(gemmlowp.exp(jnp.maximum(logit(gap, scale), -(2**31) + 1), 5), 12)

    gaps, _ = _gaps(x)
    powers = tabulate(power, gaps, _GAPS, jnp.asarray(x.scale))
    total = powers.sum(-1, jnp.int32, keepdims=True)
    overflows = powers.sum(-1, jnp.float32, keepdims=True) >= 2.0**31
    log_total = materialize(gemmlowp.log(jnp.where(overflows | (total < 0), 2**31 - 1, total), 12))
    logits = tabulate(logit, gaps, _GAPS, jnp.asarray(x.scale))
    steps = jnp.where(logits > -(2**30), rounding_shift(logits - log_total, 22), -LIMIT)
    return steps + out.qmax


def _float32(x: Operand, out: QParams) -> Array:
    """In float32, on the raw codes."""

    def power(gap: Array, scale: Array) -> Array:
        return libm.expf(exact_multiply(-scale, gap))

    gaps, greatest = _gaps(x)
    size = gaps.shape[-1:]
    row = Window(size, size, (1,), (1,), ((0, 0),), (1,))
    powers = tabulate(power, gaps, _GAPS, jnp.asarray(x.scale))
    log_total = special.logf(ordered_sum(powers[..., None], window=row)[..., 0])
    offset = materialize(exact_divide(exact_multiply(greatest, x.scale) + log_total, out.scale))
    slope = exact_divide(x.scale, out.scale)
    return nearest_even(exact_multiply(x.codes, slope) - offset) + out.zero_point


_LOG_SOFTMAX_RULES: RuleTable[Rule] = with_stand_ins(
    litert_reference={"int8": _fixed_point, "uint8": _fixed_point},
    litert_xnnpack={"int8": _float32, "uint8": _float32},
    tflite_micro={"int8": _fixed_point},
)
