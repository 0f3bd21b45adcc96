"""The activation layers of a `.tflite` model. Each has its float function's derivative."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic import (
    Multiplier,
    gemmlowp,
    libm,
    multiplier,
    nearest_away,
    nearest_even,
    ratio32,
    rescale,
    round_twice,
    rounding_shift,
)
from quant._ops.common import elementwise, fit_output, lowest, params_of, steps
from quant._runtimes import RUNTIMES, Runtime
from quant._tensor.dispatch import public
from quant._tensor.encoding import encode
from quant._tensor.gradient import finish
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray, decode
from xops.extend import exact_divide, exact_multiply


@public("x", "out")
def logistic(x: QArray, out: QParams) -> QArray:
    """LOGISTIC. TFLite Micro assumes that `out` spans `[0, 1)`."""
    rules, out = _prepare("logistic", x, out)
    return finish(elementwise(_LOGISTIC[rules.logistic], x, out), out, jax.nn.sigmoid, x)


@public("x", "out")
def tanh(x: QArray, out: QParams) -> QArray:
    """TANH. TFLite Micro assumes that `out` spans `[-1, 1)`."""
    rules, out = _prepare("tanh", x, out)
    return finish(elementwise(_TANH[rules.tanh], x, out), out, jnp.tanh, x)


@public("x", "out")
def hard_swish(x: QArray, out: QParams) -> QArray:
    """HARD_SWISH: `x * relu6(x + 3) / 6`."""
    rules, out = _prepare("hard_swish", x, out)
    codes = elementwise(_hard_swish, x, out, _HARD_SWISH[rules.hard_swish])
    return finish(codes, out, jax.nn.hard_swish, x)


@public("x", "out")
def leaky_relu(x: QArray, alpha: float, out: QParams) -> QArray:
    """LEAKY_RELU: `x`, or `alpha * x` below zero."""
    rules, out = _prepare("leaky_relu", x, out)
    if not math.isfinite(alpha):
        raise ValueError(f"leaky_relu: `alpha` must be finite, got {alpha}.")
    codes = elementwise(_LEAKY_RELU[rules.leaky_relu], x, out, np.float32(alpha))
    return finish(codes, out, partial(jax.nn.leaky_relu, negative_slope=alpha), x)


@public("x", "out")
def relu(x: QArray, out: QParams) -> QArray:
    """RELU as a layer of its own, which rescales to `out`."""
    _, out = _prepare("relu", x, out)
    return finish(elementwise(_relu, x, out), out, jax.nn.relu, x)


@public("x", "out")
def relu6(x: QArray, out: QParams) -> QArray:
    """RELU6 as a layer of its own. TFLite Micro assumes that `out` is the parameters of `x`."""
    rules, out = _prepare("relu6", x, out)
    return finish(elementwise(_RELU6[rules.relu6], x, out), out, jax.nn.relu6, x)


def _prepare(op: str, x: QArray, out: QParams) -> tuple[Runtime, QParams]:
    out = fit_output(op, params_of(op, x), out, np.shape(x))
    return RUNTIMES[out.runtime], out


# Every rule below maps int32 codes, their parameters and the result's to unclamped codes.
Rule = Callable[..., Array]


def _through_float(f: Callable[[Array], Array], quantize: Callable[..., Array]) -> Rule:
    return lambda codes, params, out: quantize(f(decode(codes, params)), out)


def _times_reciprocal(x: Array, out: QParams) -> Array:
    return exact_multiply(x, exact_divide(1.0, out.scale))


def _round_then_shift(x: Array, out: QParams) -> Array:
    return nearest_away(_times_reciprocal(x, out)) + out.zero_point


def _shift_then_round(x: Array, out: QParams) -> Array:
    return nearest_even(_times_reciprocal(x, out) + out.zero_point.astype(jnp.float32))


def _logistic32(x: Array) -> Array:
    return exact_divide(1.0, 1 + libm.expf(-x))


def _in_fixed_point(f: Callable[[Array, int], Array], shift: int, zero: int) -> Rule:
    """Run `f` with four integer bits, and saturate inputs that need more."""

    def rule(codes: Array, params: QParams, out: QParams) -> Array:
        x, by = steps(codes, params), multiplier(params.scale, 2.0**27, 1.0)
        level = rounding_shift(f(round_twice(x, by), 4), shift) + zero
        radius = gemmlowp.radius(by, 4)
        return jnp.select([x <= -radius, x >= radius], [0, 256], level) + lowest(out)

    return rule


_LOGISTIC = {
    "libm": _through_float(_logistic32, _round_then_shift),
    "float64": _through_float(libm.logistic, _shift_then_round),
    "rational": _through_float(libm.rational_logistic, encode),
    "fixed_point": _in_fixed_point(gemmlowp.logistic, shift=23, zero=0),
}
_TANH = {
    "libm": _through_float(libm.tanhf, _round_then_shift),
    "libm_shifted": _through_float(libm.tanhf, _shift_then_round),
    "fixed_point": _in_fixed_point(gemmlowp.tanh, shift=24, zero=128),
}


def _relu(codes: Array, params: QParams, out: QParams) -> Array:
    by = multiplier(params.scale, 1.0, out.scale)
    return rescale(jnp.maximum(steps(codes, params), 0), by) + out.zero_point


def _six(params: QParams) -> Array:
    return nearest_away(exact_divide(6.0, params.scale)) + params.zero_point


_RELU6 = {
    "rescale": lambda codes, params, out: jnp.minimum(_relu(codes, params, out), _six(out)),
    "clamp": lambda codes, params, out: jnp.clip(codes, params.zero_point, _six(params)),
}


def _leaky_fixed_point(codes: Array, params: QParams, out: QParams, alpha: Any) -> Array:
    x = steps(codes, params)
    below = rescale(x, multiplier(params.scale, abs(alpha), out.scale)) * int(np.sign(alpha))
    return jnp.where(x < 0, below + out.zero_point, _relu(codes, params, out))


def _leaky_8_bit_slopes(codes: Array, params: QParams, out: QParams, alpha: Any) -> Array:
    """Slopes that do not fit 16 bits, 8 of them fractional, are left to LiteRT's own kernel."""
    x, above = steps(codes, params), 256 * exact_divide(params.scale, out.scale)
    below = exact_multiply(above, alpha)
    fits = (jnp.minimum(above, abs(below)) >= 1) & (jnp.maximum(above, below) <= 2**15)
    result = ((x * nearest_even(jnp.where(x < 0, below, above)) + 128) >> 8) + out.zero_point
    return jnp.where(
        fits & (below >= -32767), result, _leaky_fixed_point(codes, params, out, alpha)
    )


def _leaky_float32(codes: Array, params: QParams, out: QParams, alpha: Any) -> Array:
    x = decode(codes, params)
    return encode(jnp.where(x < 0, exact_multiply(x, alpha), x), out)


_LEAKY_RELU = {
    "fixed_point": _leaky_fixed_point,
    "8_bit_slopes": _leaky_8_bit_slopes,
    "float32": _leaky_float32,
}


def _hard_swish(
    codes: Array, params: QParams, out: QParams, ratio: Callable[..., Multiplier]
) -> Array:
    """The product of the rescaled input and a gate in `[0, 1]`, all in 16-bit fixed point."""

    def times(x: Array, by: Multiplier) -> Array:
        return (x * jnp.minimum(((by.mantissa >> 15) + 1) >> 1, 2**15 - 1) + 2**14) >> 15

    def shift(x: Array, left: Array) -> Array:
        x = jnp.clip(x << jnp.clip(left, 0, 15), -(2**15), 2**15 - 1)
        return rounding_shift(x, jnp.maximum(-left, 0))

    x = steps(codes, params) << 7
    to_out = ratio(params.scale, 2.0**-7, out.scale)
    to_gate = ratio(params.scale, 2.0**-7, 3 * 2.0**-15)
    early = jnp.maximum(to_gate.exponent - 1, 0)
    gate = (shift(times(shift(x, early), to_gate), to_gate.exponent - early) + 2**15) >> 1
    product = lax.div(gate * times(x, to_out), jnp.int32(2**15))
    return shift(product, to_out.exponent) + out.zero_point


_HARD_SWISH = {
    "float32_ratios": lambda a, b, c: multiplier(ratio32(a, b, c), 1.0, 1.0),
    "float64_ratios": multiplier,
}
