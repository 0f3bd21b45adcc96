"""Elementwise quotients of tensors."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic import LIMIT, gemmlowp, high_multiply, known_multiplier, unchecked_shift
from quant._arrays import slopes
from quant._ops.core.binary import Operand, binary
from quant._ops.core.rules import RuleTable, in_litert
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


def div(a: QArray, b: QArray, activation: str | None, out: QParams) -> QArray:
    """DIV, for known scales.

    LiteRT refuses a divisor of zero. Here it gives the code at an end, or zero for `0 / 0`.
    """
    rule = _RULES.find("div", a._params, b._params, out)
    return binary("div", rule, slopes.divide, a, b, activation, out)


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


_RULES: RuleTable[Callable[[Operand, Operand, QParams], Array]] = in_litert(
    dict.fromkeys(["int8", "uint8", "int16"], _by_reciprocal), tflite_micro={"int8": _by_reciprocal}
)
