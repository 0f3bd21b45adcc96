"""Sums and differences of tensors, squared differences, and the values that comparisons see."""

import operator
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic.gemmlowp import high_multiply, rounding_shift, unchecked_shift
from quant._arithmetic.pairs import multiply_add
from quant._arithmetic.ratios import multiplier, nearest_power, ratio32
from quant._arithmetic.rescaling import nearest_even, rescale, shrink_twice
from quant._numerics import AnyArray, namespace
from quant._ops.core.operands import Operand, check_types, delegate
from quant._ops.core.results import Activation, BinaryRule, binary, binary_by_groups, keeps_groups
from quant._ops.core.rules import RuleTable, StandIn, eight_bit, int8_only, no_kernel, sixteen_bit
from quant._tensor.arguments import public
from quant._tensor.params import QParams, encode
from quant._tensor.qarray import QArray
from xops import extend

Combine: TypeAlias = Callable[[Array, Array], Array]
Rule: TypeAlias = Callable[[Combine, Operand, Operand, QParams], Array]
"""Gives the unclamped int32 codes of a sum or a difference."""


def add(
    a: QArray, b: QArray, *, activation: Activation | None = None, out: QParams | None = None
) -> QArray:
    """`activation(a + b)`, rounded as the runtime does.

    The derivative is the float op's, and zero where the result was clipped.

    Args:
        a: Any parameters, per tensor, per channel or by blocks.
        b: Broadcasts with `a`.
        activation: `"relu"`, `"relu6"`, `"relu_n1_to_1"` or `None`.
        out: The result's parameters, or `None` to calibrate on it, in the dtype of `a` and
            with the rows, channels and blocks of both.

    Examples:
        >>> a = quant.quantize([1.0, -2.0], quant.QParams(0.5, 3))
        >>> b = quant.quantize(0.25, quant.QParams(0.125, 0))
        >>> quant.add(a, b, out=quant.QParams(0.25, 0)).dequantize()
        Array([ 1.25, -1.75], dtype=float32)
    """
    check_types("add", out, a=a, b=b)
    if keeps_groups(out, a, b):
        return binary_by_groups("add", operator.add, a, b, activation)
    return _add(a, b, out, activation, False)


def sub(
    a: QArray, b: QArray, *, activation: Activation | None = None, out: QParams | None = None
) -> QArray:
    """`activation(a - b)`, rounded as the runtime does.

    The derivative is the float op's, and zero where the result was clipped.

    Args:
        a: Any parameters, per tensor, per channel or by blocks.
        b: Broadcasts with `a`.
        activation: `"relu"`, `"relu6"`, `"relu_n1_to_1"` or `None`.
        out: The result's parameters, or `None` to calibrate on it, as in `add`.

    Examples:
        >>> a = quant.quantize([1.0, -2.0], quant.QParams(0.5, 3))
        >>> b = quant.quantize(0.5, a.params)
        >>> quant.sub(a, b, activation="relu", out=a.params).dequantize()
        Array([0.5, 0. ], dtype=float32)
    """
    check_types("sub", out, a=a, b=b)
    if keeps_groups(out, a, b):
        return binary_by_groups("sub", operator.sub, a, b, activation)
    return _sub(a, b, out, activation, False)


def add_layer(
    a: QArray, b: QArray, activation: Activation | None, out: QParams, shifts: bool
) -> QArray:
    """LiteRT's ADD. `shifts` is its `pot_scale_int16`, which allows the kernel of `_by_shifts`."""
    return _add(a, b, out, activation, shifts)


def sub_layer(
    a: QArray, b: QArray, activation: Activation | None, out: QParams, shifts: bool
) -> QArray:
    """LiteRT's SUB, with the arguments of `add_layer`."""
    return _sub(a, b, out, activation, shifts)


@public("a", "b", "out", sees_constants=True)
def squared_difference(a: QArray, b: QArray, out: QParams) -> QArray:
    """SQUARED_DIFFERENCE: `(a - b)**2`."""
    rule = _SQUARED_DIFFERENCE_RULES.find("squared_difference", a._params, b._params, out)
    return binary("squared_difference", rule, lambda a, b: jnp.square(a - b), a, b, None, out)


def comparable(x: QArray) -> Array:
    """The real values in 256ths, as int32, which is all of them that a comparison sees.

    At a scale above 1 the kernel shifts by a negative count, which leaves only the signs.
    """
    operand = Operand.of("compare", x)
    mantissa, exponent = multiplier(operand.scale, 1.0, 1.0)
    return unchecked_shift(high_multiply(operand.steps << 8, mantissa), -exponent)


@public("a", "b", "out", sees_constants=True)
def _add(
    a: QArray, b: QArray, out: QParams | None, activation: Activation | None, shifts: bool
) -> QArray:
    rule = _find_rule("add", _ADD_RULES, a, b, out, shifts)
    return binary("add", partial(rule, operator.add), operator.add, a, b, activation, out)


@public("a", "b", "out", sees_constants=True)
def _sub(
    a: QArray, b: QArray, out: QParams | None, activation: Activation | None, shifts: bool
) -> QArray:
    rule = _find_rule("sub", _SUB_RULES, a, b, out, shifts)
    return binary("sub", partial(rule, operator.sub), operator.sub, a, b, activation, out)


def _find_rule(
    op: str, rules: RuleTable[Rule], a: QArray, b: QArray, out: QParams | None, shifts: bool
) -> Rule:
    if shifts and a._params.dtype == np.int16:
        rules = _SHIFTING_RULES
    return rules.find(op, a._params, b._params, out)


def _aligned(a: Operand, b: Operand, bits: int) -> tuple[Array, Array, AnyArray]:
    """Both operands with so many fractional `bits` of twice the larger scale, and the larger."""
    larger = namespace(a.scale, b.scale).maximum(a.scale, b.scale)
    first = shrink_twice(a.steps << bits, multiplier(a.scale, 0.5, larger))
    second = shrink_twice(b.steps << bits, multiplier(b.scale, 0.5, larger))
    return first, second, larger


def _rounded_twice(combine: Combine, a: Operand, b: Operand, out: QParams) -> Array:
    """Align both to 20 fractional bits, or 15 for int16, and rescale."""
    bits = 15 if out.dtype == np.int16 else 20
    first, second, larger = _aligned(a, b, bits)
    by = multiplier(larger, 2.0 ** (1 - bits), out.scale)
    return rescale(combine(first, second), by) + out.zero_point


def _by_shifts(combine: Combine, a: Operand, b: Operand, out: QParams) -> Array:
    """Where the scales are powers of two, and the larger is the result's, round the other term."""
    (m, first), (n, second), (power, third) = (nearest_power(x.scale) for x in (a, b, out))
    supported = first & second & third & (namespace(m, n).maximum(m, n) == power)

    def shifted() -> Array:
        x, y = (rounding_shift(x.steps, (power - k).clip(0, 31)) for x, k in ((a, m), (b, n)))
        return combine(x, y) + out.zero_point

    return delegate(supported, shifted, partial(_rounded_twice, combine, a, b, out))


def _rounded_once(combine: Combine, a: Operand, b: Operand, out: QParams) -> Array:
    """Two multipliers of up to 21 bits share one shift, which sends ties up."""
    ratios = [ratio32(x.scale, 1, out.scale) for x in (a, b)]
    xp = namespace(*ratios)
    larger = xp.maximum(*ratios)

    def rounded_once() -> Array:
        shift = 147 - (xp.clip(larger, 2.0**-10, 256).view(np.int32) >> 23)
        power = (1 << shift).astype(np.float32)
        m, n = (xp.rint(xp.minimum(ratio, 256) * power).astype(np.int32) for ratio in ratios)
        total = combine(a.steps * m, b.steps * n)
        return ((total + (1 << (shift - 1))) >> shift) + out.zero_point

    supported = (xp.minimum(*ratios) >= 2.0**-10) & (larger < 256)
    return delegate(supported, rounded_once, partial(_rounded_twice, combine, a, b, out))


def _fused(_: Combine, a: Operand, b: Operand, out: QParams) -> Array:
    """Two fused multiply-adds in float32, on the raw codes. It only ever adds."""
    if _repeats_first(a.codes.shape, b.codes.shape):
        a, b = b, a
    ra, rb = (jnp.minimum(ratio32(x.scale, 1, out.scale), 2.0**100) for x in (a, b))
    za, zb, zero_point = (jnp.asarray(x.zero_point, jnp.float32) for x in (a, b, out))
    offset = zero_point - multiply_add(za, ra, extend.exact_multiply(zb, rb))
    partial_sum = multiply_add(b.codes, rb, lax.optimization_barrier(offset))
    return nearest_even(multiply_add(a.codes, ra, partial_sum))


def _repeats_first(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether ONNX Runtime's inner loop holds `a` fixed, and so adds it first."""
    if not a or not b:
        return not a or a[-1] == 1
    pairs = zip(a[::-1], b[::-1], strict=False)
    return next((m == 1 for m, n in pairs if (m, n) != (1, 1)), True)


def _through_float(combine: Combine, a: Operand, b: Operand, out: QParams) -> Array:
    """Dequantize, compute in float32 and quantize."""
    return encode(combine(a.real, b.real), out)


_ADD_RULES: RuleTable[Rule] = RuleTable(
    litert_reference=eight_bit(_rounded_twice),
    litert_xnnpack=eight_bit(_rounded_once),
    tflite_micro=int8_only(_rounded_twice),
    onnxruntime=eight_bit(_fused),
    int16=sixteen_bit(_rounded_twice, onnxruntime=StandIn(_rounded_twice)),
)
_SUB_RULES: RuleTable[Rule] = RuleTable(
    litert_reference=eight_bit(_rounded_twice),
    litert_xnnpack=eight_bit(_rounded_once),
    tflite_micro=int8_only(_rounded_twice),
    onnxruntime=no_kernel(_through_float, "ONNX Runtime has no quantized Sub."),
    int16=sixteen_bit(_rounded_twice, onnxruntime=StandIn(_rounded_twice)),
)
_SHIFTING_RULES: RuleTable[Rule] = RuleTable(
    int16=sixteen_bit(_by_shifts, tflite_micro=_rounded_twice, onnxruntime=StandIn(_by_shifts))
)


def _squared(bits: int, a: Operand, b: Operand, out: QParams) -> Array:
    first, second, larger = _aligned(a, b, bits)
    unit = larger * 2.0 ** (1 - bits)
    return rescale(jnp.square(first - second), multiplier(unit, unit, out.scale)) + out.zero_point


_squared_bytes, _squared_words = partial(_squared, 7), partial(_squared, 0)
_micro_stands_in: StandIn[BinaryRule] = StandIn(
    _squared_words, "Only TFLite Micro has this kernel."
)
_SQUARED_DIFFERENCE_RULES: RuleTable[BinaryRule] = RuleTable(
    litert_reference=int8_only(_squared_bytes),
    litert_xnnpack=int8_only(_squared_bytes),
    tflite_micro=int8_only(_squared_bytes),
    onnxruntime=no_kernel(_squared_bytes),
    int16={
        "litert_reference": _micro_stands_in,
        "litert_xnnpack": _micro_stands_in,
        "tflite_micro": _squared_words,
        "onnxruntime": _micro_stands_in,
    },
)
