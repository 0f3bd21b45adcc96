"""Square roots and their reciprocals. Runtimes refuse a negative input, which is clipped here."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arithmetic import (
    LIMIT,
    Multiplier,
    gemmlowp,
    known_multiplier,
    rescale,
    round_twice,
    special,
)
from quant._arrays import slopes
from quant._ops.core.binary import Operand
from quant._ops.core.results import produce
from quant._ops.core.rules import RuleTable, in_litert
from quant._ops.core.tables import CodeRule, tabulate
from quant._ops.core.unary import unary
from quant._ops.elementwise.functions import clipping_table
from quant._tensor.arguments import public
from quant._tensor.params import QParams, decode
from quant._tensor.qarray import QArray
from xops.extend import exact_divide, exact_multiply


@public("x", "out", sees_constants=True)
def sqrt(x: QArray, out: QParams) -> QArray:
    """SQRT, which rounds down. What is negative gives zero."""
    return unary("sqrt", _SQRT_RULES, slopes.sqrt, x, out)


def rsqrt(x: QArray, out: QParams) -> QArray:
    """RSQRT: `1 / sqrt(x)`, for known scales. What is negative gives the same code as zero."""
    encode = partial(_RSQRT_RULES.find("rsqrt", x._params, out), Operand.of("rsqrt", x))
    return produce("rsqrt", encode, slopes.rsqrt, (x,), x.shape, None, out)


def _truncated_root(codes: Array, params: QParams, out: QParams) -> Array:
    root = special.sqrtf(jnp.maximum(decode(codes, params), 0))
    return jnp.minimum(exact_divide(root, out.scale), LIMIT).astype(jnp.int32) + out.zero_point


_SQRT_RULES: RuleTable[CodeRule] = in_litert({"int8": _truncated_root, "int16": _truncated_root})


def _fixed_point(x: Operand, out: QParams) -> Array:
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
def _from_table(x: Operand, out: QParams) -> Array:
    highest = exact_multiply(out.scale, np.float32(out.qmax)).reshape(())

    def inverse_root(real: Array) -> Array:
        return jnp.where(real > 0, exact_divide(1.0, special.sqrtf(real)), highest)

    codes = jnp.maximum(x.codes.astype(jnp.int32), x.zero_point)
    return clipping_table(inverse_root)(codes, x.params, out)


_RSQRT_RULES: RuleTable[Callable[[Operand, QParams], Array]] = in_litert(
    {"int8": _fixed_point, "int16": _from_table},
    tflite_micro={"int8": _fixed_point, "int16": _fixed_point},
)
