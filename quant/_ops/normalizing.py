"""Softmax."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import PyTreeDef

from quant._arithmetic import (
    gemmlowp,
    high_multiply,
    libm,
    multiplier,
    nearest_away,
    nearest_even,
    pairs,
    round_twice,
    rounding_shift,
)
from quant._ops.lookup import tabulate
from quant._ops.operands import axis_index, check_positions, kept_params
from quant._ops.ordered_sum import ordered_sum
from quant._ops.results import fit_output
from quant._ops.rules import RuleTable, eight_bit, int8_only
from quant._tensor.code_types import code_type
from quant._tensor.dispatch import public
from quant._tensor.gradient import finish
from quant._tensor.params import QParams, check_shared
from quant._tensor.qarray import QArray
from xops import extend
from xops.extend import Window, exact_divide, exact_multiply, materialize

Rule: TypeAlias = Callable[[Array, range, Array, np.float32, QParams], Array]
"""`rule(gaps, possible gaps, scale, beta, out)` gives unclamped int32 codes.

A gap is how many steps a code lies below the greatest in its row.
"""


def softmax(x: QArray, axis: int = -1) -> QArray:
    """`exp(x) / sum(exp(x))` along an axis, as the runtime of `x` computes it.

    The result has scale 1/256 and the lowest code as its zero point, so a probability of 1 is
    clipped to 255/256. Where `sum(exp(x - max(x)))` reaches 512, LiteRT's reference kernel aborts;
    here the row is zeros, since no probability exceeds half a step. The derivative is that of
    `jax.nn.softmax`, and zero where the result was clipped.

    Args:
        x: A `QArray` whose parameters do not vary along `axis`.
        axis: The axis of the classes.

    Examples:
        >>> x = quant.quantize([0.0, 1.0, 2.0], quant.QParams(0.1, 0))
        >>> quant.softmax(x).dequantize() * 256
        Array([ 23.,  63., 170.], dtype=float32)
    """
    return _softmax(x, None, axis, 1.0)


def softmax_layer(x: QArray, beta: float, out: QParams) -> QArray:
    """LiteRT's SOFTMAX of `beta * x`. Its fixed-point kernel assumes that `out` is the usual."""
    return _softmax(x, out, -1, beta)


@public("x", "out", sees_constants=True)
def _softmax(x: QArray, out: QParams | None, axis: int, beta: float) -> QArray:
    params = kept_params("softmax", x)
    axis = axis_index("softmax", axis, x.ndim)
    check_shared("softmax", params, [axis])
    check_positions("softmax", [x.shape[axis]])
    if not 0 < beta < math.inf:
        raise ValueError(f"softmax: `beta` must be positive and finite, got {beta}.")
    if out is None:
        result = code_type(params.dtype)
        out = QParams(1 / result.levels, result.lowest, params.dtype, runtime=params.runtime)
    out = fit_output("softmax", params, out, x.shape)
    leaves, tree = jax.tree.flatten((params.scale, out))
    rule = _RULES.find("softmax", params, out)
    codes = _codes(x.values, *leaves, tree=tree, rule=rule, axis=axis, beta=beta)
    return finish(codes, out, partial(_twin, axis=axis, beta=beta), x)


def _twin(x: Array, axis: int, beta: float) -> Array:
    return jax.nn.softmax(beta * x, axis)


@extend.op("quantized_softmax")
def _codes(
    values: Array, *leaves: Array, tree: PyTreeDef, rule: Rule, axis: int, beta: float
) -> Array:
    if 0 in values.shape:
        return values.astype(jnp.int32)
    values, *rows = (jnp.moveaxis(x, axis, -1) for x in (values, *leaves))
    scale, out = tree.unflatten(rows)
    gaps = values.max(-1, keepdims=True).astype(jnp.int32) - values.astype(jnp.int32)
    codes = rule(gaps, range(code_type(values.dtype).levels), scale, np.float32(beta), out)
    return jnp.moveaxis(codes, -1, axis)


_codes.def_shape(lambda values, *_, **__: values.astype(jnp.int32))


def _fixed_point(
    gaps: Array, possible: range, scale: Array, beta: np.float32, out: QParams
) -> Array:
    def power(gap: Array, scale: Array) -> Array:
        by = multiplier(beta, scale, 2.0**-26)
        return jnp.where(gap <= gemmlowp.radius(by, 5), gemmlowp.exp(round_twice(-gap, by), 5), 0)

    powers = tabulate(power, gaps, possible, scale)
    terms = rounding_shift(powers, 12)
    total = terms.sum(-1, jnp.int32, keepdims=True)
    flat = total >> 28 != 0
    if not isinstance(gaps.shape[-1], int) or gaps.shape[-1] >= 2**12:  # The sum may have wrapped.
        flat |= terms.sum(-1, jnp.float32, keepdims=True) > 2.0**30
    headroom = lax.clz(total)
    inverse = jnp.where(flat, 0, gemmlowp.one_over_one_plus(total << headroom & gemmlowp.ONE))
    result = code_type(out.dtype)
    shift = jnp.minimum(12 + 31 - result.bits - headroom, 31)
    return rounding_shift(high_multiply(powers, materialize(inverse)), shift) + result.lowest


def _reciprocal(
    gaps: Array, possible: range, scale: Array, beta: np.float32, out: QParams
) -> Array:
    def power(gap: Array, scale: Array) -> Array:
        return libm.expf(exact_multiply(exact_multiply(scale, -beta), gap))

    powers = tabulate(power, gaps, possible, scale)
    inverse = exact_divide(1.0, exact_multiply(_sum_rows(powers), out.scale))
    shares = exact_multiply(powers, materialize(inverse))
    if out.dtype == np.uint8:
        return nearest_even(jnp.floor(shares + 0.5))
    return nearest_away(shares) + out.zero_point


def _divide(gaps: Array, possible: range, scale: Array, beta: np.float32, out: QParams) -> Array:
    # ONNX Runtime lifts its table to near overflow. Whole powers of two change no rounding.
    room = float(np.float32(math.log(np.finfo(np.float32).max / np.float32(gaps.shape[-1])))) - 5

    def power(gap: Array, scale: Array) -> Array:
        slope = jnp.maximum(exact_multiply(scale, -beta), -(2.0**64))  # Or the product overflows.
        exponent = pairs.exact_product(gap.astype(jnp.float32), slope)
        return libm.exp(pairs.add(exponent, pairs.constant(room % math.log(2)))).high

    powers = tabulate(power, gaps, possible, scale)
    total, levels = _sum_rows(powers), jnp.floor(exact_divide(1.0, out.scale))
    # The quotient is a float64, so compare exactly with the tie that is nearest to it.
    share = pairs.exact_product(powers, levels)
    tie = jnp.floor(share.high / total) + 0.5
    excess = pairs.add(share, pairs.exact_product(-tie, total)).high
    return nearest_even(tie + jnp.sign(excess) / 2) + out.zero_point


def _sum_rows(x: Array) -> Array:
    size = x.shape[-1:]
    row = Window(size, size, (1,), (1,), ((0, 0),), (1,))
    return ordered_sum(x[..., None], window=row)[..., 0]


_RULES: RuleTable[Rule] = RuleTable(
    litert_reference=eight_bit(_fixed_point),
    litert_xnnpack=eight_bit(_reciprocal),
    tflite_micro=int8_only(_fixed_point),
    onnxruntime=eight_bit(_divide),
)
