"""The activation layers of a `.tflite` model. Each has its float function's derivative."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic import gemmlowp, libm, sigmoids
from quant._arithmetic.gemmlowp import rounding_shift
from quant._arithmetic.pairs import rounded
from quant._arithmetic.ratios import Multiplier, multiplier, nearest_power, ratio32
from quant._arithmetic.rescaling import nearest_away, nearest_even, rescale, round_twice
from quant._numerics import AnyArray
from quant._ops.core.operands import Operand
from quant._ops.core.results import BinaryRule, binary
from quant._ops.core.rules import RuleTable, StandIn, eight_bit, int8_only, no_kernel, sixteen_bit
from quant._ops.core.tables import (
    CodeRule,
    byte_table,
    clipping_table,
    round_then_shift,
    shift_then_round,
    through_float,
    unary,
)
from quant._tensor.arguments import public
from quant._tensor.formats import integer_format
from quant._tensor.params import QParams, decode, encode, steps
from quant._tensor.qarray import QArray
from xops.extend import ArrayLike, exact_divide, exact_multiply


@public("x", "out", sees_constants=True)
def logistic(x: QArray, out: QParams) -> QArray:
    """LOGISTIC. TFLite Micro and int16 assume that `out` spans `[0, 1)`."""
    return unary("logistic", _LOGISTIC_RULES, jax.nn.sigmoid, x, out)


@public("x", "out", sees_constants=True)
def tanh(x: QArray, out: QParams) -> QArray:
    """TANH. TFLite Micro and int16 assume that `out` spans `[-1, 1)`."""
    return unary("tanh", _TANH_RULES, jnp.tanh, x, out)


@public("x", "out", sees_constants=True)
def hard_swish(x: QArray, out: QParams) -> QArray:
    """HARD_SWISH: `x * relu6(x + 3) / 6`."""
    return unary("hard_swish", _HARD_SWISH_RULES, jax.nn.hard_swish, x, out)


@public("x", "out", sees_constants=True)
def leaky_relu(x: QArray, alpha: float, out: QParams) -> QArray:
    """LEAKY_RELU: `x`, or `alpha * x` below zero."""
    if not math.isfinite(alpha):
        raise ValueError(f"leaky_relu: `alpha` must be finite, got {alpha}.")
    twin = partial(jax.nn.leaky_relu, negative_slope=alpha)
    return unary("leaky_relu", _LEAKY_RELU_RULES, twin, x, out, np.float32(alpha))


@public("x", "out", sees_constants=True)
def relu(x: QArray, out: QParams) -> QArray:
    """RELU as a layer of its own, which rescales to `out`."""
    return unary("relu", _RELU_RULES, jax.nn.relu, x, out)


@public("x", "out", sees_constants=True)
def relu6(x: QArray, out: QParams) -> QArray:
    """RELU6 as a layer of its own. TFLite Micro assumes that `out` is the parameters of `x`."""
    return unary("relu6", _RELU6_RULES, jax.nn.relu6, x, out)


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


@public("x", "out", sees_constants=True)
def elu(x: QArray, out: QParams) -> QArray:
    """ELU: `x`, or `exp(x) - 1` below zero."""
    return unary("elu", _ELU_RULES, jax.nn.elu, x, out)


@public("x", "out", sees_constants=True)
def gelu(x: QArray, approximate: bool, out: QParams) -> QArray:
    """GELU: `x` times the normal distribution function, or its approximation by `tanh`."""
    rules = _TANH_GELU_RULES if approximate else _GELU_RULES
    return unary("gelu", rules, partial(jax.nn.gelu, approximate=approximate), x, out)


def _logistic32(x: Array) -> Array:
    return exact_divide(1.0, 1 + libm.expf(-x))


def _in_fixed_point(f: Callable[[Array, int], Array], lowest: int) -> CodeRule:
    """Run `f` with four integer bits, and spread its range `[lowest, 1)` over the codes.

    An input that needs more bits saturates.
    """

    def rule(codes: Array, params: QParams, out: QParams) -> Array:
        x, by = steps(codes, params), multiplier(params.scale, 2.0**27, 1.0)
        result = integer_format(out.dtype)
        shift = 31 - result.bits - lowest  # A range twice as wide leaves a bit fewer.
        level = rounding_shift(f(round_twice(x, by), 4), shift) - lowest * result.levels // 2
        radius = gemmlowp.radius(by, 4)
        return jnp.select([x <= -radius, x >= radius], [0, result.levels], level) + result.lowest

    return rule


class _Int16Sigmoid(NamedTuple):
    """The int16 kernels of LOGISTIC or TANH. They assume a result of scale `2**-15`.

    Attributes:
        on_curve: The function, read from the logistic curve.
        table: gemmlowp's table of it, for an input with so many integer bits.
        integer_bits: Those of the inputs that the kernels take as plain fixed point.
    """

    on_curve: Callable[[AnyArray], AnyArray]
    table: Callable[[int], np.ndarray]
    integer_bits: tuple[int, ...]

    def reference(self, codes: Array, params: QParams, out: QParams) -> Array:
        scale = params.scale
        for bits in self.integer_bits:
            scale = jnp.where(_has_integer_bits(params, bits), 2.0 ** (bits - 15), scale)
        return jnp.asarray(self.on_curve(_position(steps(codes, params), scale))) + out.zero_point

    def optimized(self, codes: Array, params: QParams, out: QParams) -> Array:
        """LiteRT's default kernel, which leaves plain fixed point to gemmlowp."""
        result = self.reference(codes, params, out)
        index = jnp.clip(steps(codes, params) + 2**15, 0, 2**16 - 1)
        for bits in self.integer_bits:
            entries = jnp.asarray(self.table(bits))[index].astype(jnp.int32) + out.zero_point
            result = jnp.where(_has_integer_bits(params, bits), entries, result)
        return result


_INT16_LOGISTIC = _Int16Sigmoid(sigmoids.logistic_on_curve, sigmoids.gemmlowp_logistic_table, (3,))
_INT16_TANH = _Int16Sigmoid(sigmoids.tanh_on_curve, sigmoids.gemmlowp_tanh_table, (3, 4))


def _has_integer_bits(params: QParams, bits: int) -> AnyArray:
    exponent, is_power = nearest_power(params.scale)
    return is_power & (exponent == bits - 15)


def _position(x: Array, scale: AnyArray) -> Array:
    """`3 * 2**12 * scale * x`, by a multiplier cut to 15 bits and a shift that sends ties up."""
    mantissa, exponent = multiplier(scale, 3 * 2.0**12, 1)
    shift = jnp.clip(15 - exponent - (mantissa > 32767 << 16).astype(np.int32), 0, 31)
    factor = mantissa >> jnp.clip(31 - exponent - shift, 12, 31)
    # With no shift, 16 steps already lead past the end of the curve.
    unshifted = jnp.clip(x, -16, 16) * factor
    return jnp.where(shift > 0, ((x * factor >> jnp.maximum(shift - 1, 0)) + 1) >> 1, unshifted)


_LOGISTIC_RULES: RuleTable[CodeRule] = RuleTable(
    litert_reference=eight_bit(through_float(_logistic32, round_then_shift)),
    litert_xnnpack=eight_bit(through_float(libm.logistic, shift_then_round)),
    tflite_micro=int8_only(_in_fixed_point(gemmlowp.logistic, lowest=0)),
    onnxruntime=eight_bit(through_float(libm.rational_logistic, encode)),
    int16=sixteen_bit(
        _INT16_LOGISTIC.reference,
        litert_xnnpack=_INT16_LOGISTIC.optimized,
        onnxruntime=StandIn(_INT16_LOGISTIC.reference),
    ),
)
_reference_tanh = through_float(libm.tanhf, round_then_shift)
_TANH_RULES: RuleTable[CodeRule] = RuleTable(
    litert_reference=eight_bit(_reference_tanh),
    litert_xnnpack=eight_bit(through_float(libm.tanhf, shift_then_round)),
    tflite_micro=int8_only(_in_fixed_point(gemmlowp.tanh, lowest=-1)),
    onnxruntime=no_kernel(_reference_tanh),
    int16=sixteen_bit(
        _INT16_TANH.reference,
        litert_xnnpack=_INT16_TANH.optimized,
        onnxruntime=StandIn(_INT16_TANH.reference),
    ),
)


def _relu(codes: Array, params: QParams, out: QParams) -> Array:
    by = multiplier(params.scale, 1.0, out.scale)
    return rescale(jnp.maximum(steps(codes, params), 0), by) + out.zero_point


def _six(params: QParams) -> Array:
    return nearest_away(exact_divide(6.0, params.scale)) + params.zero_point


def _relu6_rescaled(codes: Array, params: QParams, out: QParams) -> Array:
    return jnp.minimum(_relu(codes, params, out), _six(out))


def _relu6_clamped(codes: Array, params: QParams, out: QParams) -> Array:
    return jnp.clip(codes, params.zero_point, _six(params))


_RELU_RULES: RuleTable[CodeRule] = RuleTable(
    litert_reference=eight_bit(_relu),
    litert_xnnpack=eight_bit(_relu),
    tflite_micro=int8_only(_relu),
    onnxruntime=no_kernel(_relu),
    int16=sixteen_bit(_relu, onnxruntime=StandIn(_relu)),
)
_RELU6_RULES: RuleTable[CodeRule] = RuleTable(
    litert_reference=eight_bit(_relu6_rescaled),
    litert_xnnpack=eight_bit(_relu6_rescaled),
    tflite_micro=int8_only(_relu6_clamped),
    onnxruntime=no_kernel(_relu6_rescaled),
    int16=sixteen_bit(
        _relu6_rescaled, tflite_micro=_relu6_clamped, onnxruntime=StandIn(_relu6_rescaled)
    ),
)


def _clip(codes: Array, params: QParams, out: QParams, low: float) -> Array:
    one = nearest_away(exact_divide(1.0, out.scale))
    rescaled = rescale(steps(codes, params), multiplier(params.scale, 1.0, out.scale))
    return jnp.clip(rescaled, int(low) * one, one) + out.zero_point


_CLIP_RULES: RuleTable[CodeRule] = RuleTable(
    litert_reference=eight_bit(_clip),
    litert_xnnpack=eight_bit(_clip),
    tflite_micro=no_kernel(_clip),
    onnxruntime=no_kernel(_clip),
)


def _leaky_fixed_point(codes: Array, params: QParams, out: QParams, alpha: np.float32) -> Array:
    x = steps(codes, params)
    below = rescale(x, multiplier(params.scale, abs(alpha), out.scale)) * int(np.sign(alpha))
    return jnp.where(x < 0, below + out.zero_point, _relu(codes, params, out))


def _leaky_8_bit_slopes(codes: Array, params: QParams, out: QParams, alpha: np.float32) -> Array:
    """Slopes that do not fit 16 bits, 8 of them fractional, are left to LiteRT's own kernel."""
    x, above = steps(codes, params), 256 * exact_divide(params.scale, out.scale)
    below = exact_multiply(above, alpha)
    fits = (jnp.minimum(above, abs(below)) >= 1) & (jnp.maximum(above, below) <= 2**15)
    result = ((x * nearest_even(jnp.where(x < 0, below, above)) + 128) >> 8) + out.zero_point
    return jnp.where(
        fits & (below >= -32767), result, _leaky_fixed_point(codes, params, out, alpha)
    )


def _leaky_float32(codes: Array, params: QParams, out: QParams, alpha: np.float32) -> Array:
    x = decode(codes, params)
    return encode(jnp.where(x < 0, exact_multiply(x, alpha), x), out)


_LEAKY_RELU_RULES: RuleTable[CodeRule] = RuleTable(
    litert_reference=eight_bit(_leaky_fixed_point),
    litert_xnnpack=eight_bit(_leaky_8_bit_slopes),
    tflite_micro=int8_only(_leaky_fixed_point),
    onnxruntime=eight_bit(_leaky_float32),
    int16=sixteen_bit(_leaky_fixed_point, onnxruntime=StandIn(_leaky_fixed_point)),
)


def _prelu(x: Operand, alpha: Operand, out: QParams) -> Array:
    above = rescale(x.steps, multiplier(x.scale, 1.0, out.scale))
    below = rescale(x.steps * alpha.steps, multiplier(x.scale, alpha.scale, out.scale))
    return jnp.where(x.steps >= 0, above, below) + out.zero_point


_PRELU_RULES: RuleTable[BinaryRule] = RuleTable(
    litert_reference=eight_bit(_prelu),
    litert_xnnpack=eight_bit(_prelu),
    tflite_micro=int8_only(_prelu),
    onnxruntime=no_kernel(_prelu),
    int16=sixteen_bit(_prelu, onnxruntime=StandIn(_prelu)),
)


def _hard_swish(
    codes: Array, params: QParams, out: QParams, ratio: Callable[..., Multiplier]
) -> Array:
    """The product of the rescaled input and a gate in `[0, 1]`, all in 16-bit fixed point."""

    def times(x: Array, by: Multiplier) -> Array:
        return (x * jnp.minimum(((by.mantissa >> 15) + 1) >> 1, 2**15 - 1) + 2**14) >> 15

    def shift(x: Array, left: AnyArray) -> Array:
        x = jnp.clip(x << jnp.clip(left, 0, 15), -(2**15), 2**15 - 1)
        return rounding_shift(x, jnp.maximum(-left, 0))

    x = steps(codes, params) << 7
    to_out = ratio(params.scale, 2.0**-7, out.scale)
    to_gate = ratio(params.scale, 2.0**-7, 3 * 2.0**-15)
    early = jnp.maximum(to_gate.exponent - 1, 0)
    gate = (shift(times(shift(x, early), to_gate), to_gate.exponent - early) + 2**15) >> 1
    product = lax.div(gate * times(x, to_out), jnp.int32(2**15))
    return shift(product, to_out.exponent) + out.zero_point


def _float32_multiplier(a: ArrayLike, b: float, c: ArrayLike) -> Multiplier:
    return multiplier(ratio32(a, b, c), 1.0, 1.0)


_reference_swish = partial(_hard_swish, ratio=_float32_multiplier)
_HARD_SWISH_RULES: RuleTable[CodeRule] = RuleTable(
    litert_reference=eight_bit(_reference_swish),
    litert_xnnpack=eight_bit(_reference_swish),
    tflite_micro=int8_only(partial(_hard_swish, ratio=multiplier)),
    onnxruntime=no_kernel(_reference_swish),
)


def _elu32(x: Array) -> Array:
    return jnp.where(x < 0, libm.expm1f(jnp.clip(x, -20, 0)), x)


def _elu_by_exp(x: Array) -> Array:
    return jnp.where(x < 0, libm.expf(x) - 1, x)


_reference_elu = byte_table(_elu32)
_ELU_RULES: RuleTable[CodeRule] = RuleTable(
    litert_reference=int8_only(_reference_elu),
    litert_xnnpack={
        "int8": through_float(_elu32, shift_then_round),
        "uint8": StandIn(_reference_elu),
    },
    tflite_micro={"int8": byte_table(_elu_by_exp), "uint8": StandIn(_reference_elu)},
    onnxruntime=no_kernel(_reference_elu),
)


def _gelu32(x: Array) -> Array:
    return exact_multiply(x / 2, libm.erfcf(exact_multiply(x, np.float32(-(0.5**0.5)))))


def _tanh_gelu32(x: Array) -> Array:
    cubic = exact_multiply(exact_multiply(exact_multiply(x, np.float32(0.044715)), x), x)
    tanh = libm.tanhf(exact_multiply(x + cubic, np.float32(math.sqrt(2 / math.pi))))
    return exact_multiply(x / 2, rounded(1 + tanh))


def _gelu_rules(f: Callable[[Array], Array]) -> RuleTable[CodeRule]:
    of_bytes, of_words = byte_table(f), clipping_table(f)
    return RuleTable(
        litert_reference=eight_bit(of_bytes),
        litert_xnnpack=eight_bit(of_bytes),
        tflite_micro=no_kernel(of_bytes),
        onnxruntime=no_kernel(of_bytes),
        int16=sixteen_bit(of_words, tflite_micro=StandIn(of_words), onnxruntime=StandIn(of_words)),
    )


_GELU_RULES, _TANH_GELU_RULES = _gelu_rules(_gelu32), _gelu_rules(_tanh_gelu32)
