"""Softmax of 8-bit and of int16 codes, and log-softmax."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import PyTreeDef

from quant._arithmetic import gemmlowp, libm, pairs, wide
from quant._arithmetic.gemmlowp import high_multiply, rounding_shift
from quant._arithmetic.ratios import Multiplier, multiplier
from quant._arithmetic.rescaling import LIMIT, nearest_away, nearest_even, round_twice
from quant._numerics import broadcasts_to
from quant._ops.core.operands import Operand, axis_index, check_positions, kept_params
from quant._ops.core.results import fit_output, produce
from quant._ops.core.rules import RuleTable, StandIn, eight_bit, int8_only, no_kernel, sixteen_bit
from quant._ops.core.tables import ENTRIES, entries, interpolate, tabulate
from quant._ops.reductions import ordered_sum
from quant._tensor.arguments import public
from quant._tensor.formats import integer_format
from quant._tensor.gradient import finish
from quant._tensor.layout import check_shared
from quant._tensor.params import QParams, encode
from quant._tensor.qarray import QArray
from xops import extend
from xops.extend import ArrayLike, Window, exact_divide, exact_multiply, materialize

Rule: TypeAlias = Callable[["Row", Array, np.float32, QParams], Array]
"""`rule(row, scale, beta, out)` gives unclamped int32 codes."""

_LONGEST_INT16_ROW = 2**16
"""How many exponentials of 15 bits are sure to fit the int32 sum."""

_INT16_SPAN = 2**16 - 1


_GAPS = range(256)
"""How many steps a code can lie below the greatest in its row."""


class Row(NamedTuple):
    """The codes that a softmax compares, along the last axis.

    Attributes:
        gaps: How many steps each code lies below the greatest.
        possible: The gaps that there can be.
        where: Which codes take part, or `None` for all.
    """

    gaps: Array
    possible: range
    where: Array | None

    def powers(self, power: Callable[[Array, Array], Array], scale: Array) -> Array:
        """`power(gap, scale)` for the codes that take part, and zero for the others."""
        powers = tabulate(power, self.gaps, self.possible, scale)
        return powers if self.where is None else jnp.where(self.where, powers, 0)


def softmax(x: QArray, axis: int = -1, *, where: ArrayLike | None = None) -> QArray:
    """`exp(x) / sum(exp(x))` along an axis, as the runtime of `x` computes it.

    The result has scale 1/256 and the lowest code as its zero point, so a probability of 1 is
    clipped to 255/256. Where `sum(exp(x - max(x)))` reaches 512, LiteRT's reference kernel aborts;
    here the row is zeros, since no probability exceeds half a step. The derivative is that of
    `jax.nn.softmax`, and zero where the result was clipped.

    An int16 result has scale 1/32768 and zero point 0. Its rows have at most 65,536 classes, and
    the kernel counts none as less than `exp(-10)` times the greatest.

    Args:
        x: A `QArray`. If its parameters vary along `axis`, the float op gives the codes.
        axis: The axis of the classes.
        where: Booleans that broadcast to `x`. The others take no part and get exactly zero, which
            no code can stand in for, since `-inf` is quantized to a finite value.

    Examples:
        >>> x = quant.quantize([0.0, 1.0, 2.0], quant.QParams(0.1, 0))
        >>> quant.softmax(x).dequantize() * 256
        Array([ 23.,  63., 170.], dtype=float32)
    """
    return _softmax(x, None, where, axis, 1.0)


def softmax_layer(x: QArray, beta: float, out: QParams) -> QArray:
    """LiteRT's SOFTMAX of `beta * x`. Its fixed-point kernel assumes that `out` is the usual."""
    return _softmax(x, out, None, -1, beta)


@public("x", "out", sees_constants=True)
def log_softmax(x: QArray, out: QParams) -> QArray:
    """LOG_SOFTMAX along the last axis. Runtimes assume that `out` spans `(-16, 0]`."""
    rule = _LOG_SOFTMAX_RULES.find("log_softmax", x._params, out)
    encode = partial(rule, Operand.of("log_softmax", x))
    return produce("log_softmax", encode, jax.nn.log_softmax, (x,), x.shape, None, out)


@public("x", "out", "where", sees_constants=True)
def _softmax(
    x: QArray, out: QParams | None, where: ArrayLike | None, axis: int, beta: float
) -> QArray:
    params = kept_params("softmax", x)
    axis = axis_index("softmax", axis, x.ndim)
    if out is not None:
        check_shared("softmax", params, [axis])
    check_positions("softmax", [x.shape[axis]])
    if not 0 < beta < math.inf:
        raise ValueError(f"softmax: `beta` must be positive and finite, got {beta}.")
    if out is None and params.dtype == np.int16:
        out = QParams(2.0**-15, 0, params.dtype, runtime=params.runtime)
    elif out is None:
        result = integer_format(params.dtype)
        out = QParams(1 / result.levels, result.lowest, params.dtype, runtime=params.runtime)
    out = fit_output("softmax", params, out, x.shape)
    mask = None if where is None else _checked_mask(where, x.shape)
    twin = partial(_twin, axis=axis, beta=beta)
    if params.scale.shape[axis] != 1:  # No kernel compares codes of several scales.
        return finish(encode(twin(x.dequantize(), mask), out), out, twin, x, mask)
    leaves, tree = jax.tree.flatten((params.scale, out, mask))
    widens = params.dtype.itemsize == 1 and out.dtype == np.int16
    rule = _RULES.find("softmax", params, None if widens else out)
    _check_length(x.shape[axis], params.dtype, out.dtype)
    codes = _codes(x.values, *leaves, tree=tree, rule=rule, axis=axis, beta=beta)
    return finish(codes, out, twin, x, mask)


def longest_row(dtype: np.dtype, result: np.dtype) -> float:
    """How many classes are sure to fit the sum that a kernel keeps, where it matters."""
    if result != np.int16:
        return math.inf
    return _LONGEST_INT16_ROW if dtype == np.int16 else 2**12 - 1


def _check_length(classes: int, dtype: np.dtype, result: np.dtype) -> None:
    if isinstance(classes, int) and classes > (most := longest_row(dtype, result)):
        raise ValueError(
            f"softmax: at most {most} classes fit the int32 sum behind an int16 result, got "
            f"{classes}. Run the float op with `quant.apply`."
        )


def _checked_mask(where: ArrayLike, shape: tuple[int, ...]) -> Array:
    mask = jnp.asarray(where)
    if mask.dtype != bool:
        raise TypeError(
            f"softmax: `where` must be booleans, got dtype {mask.dtype}. For an additive mask, "
            "pass `mask == 0`."
        )
    if not broadcasts_to(mask.shape, shape):
        raise ValueError(
            f"softmax: `where` must broadcast to `x`, got shapes {mask.shape} and {shape}."
        )
    return lax.broadcast_to_rank(mask, len(shape))


def _twin(x: Array, where: Array | None, axis: int, beta: float) -> Array:
    if where is None:
        return jax.nn.softmax(beta * x, axis)
    # A row with no part would be NaN in the derivative, so it takes all, and is then zeroed.
    some = where | ~where.any(axis, keepdims=True)
    return jnp.where(where, jax.nn.softmax(jnp.where(some, beta * x, -np.inf), axis), 0)


@extend.op("quantized_softmax")
def _codes(
    values: Array, *leaves: Array, tree: PyTreeDef, rule: Rule, axis: int, beta: float
) -> Array:
    if 0 in values.shape:
        return values.astype(jnp.int32)
    values, *rows = (jnp.moveaxis(x, axis, -1) for x in (values, *leaves))
    scale, out, where = tree.unflatten(rows)
    kind, widened = integer_format(values.dtype), values.astype(jnp.int32)
    if where is None:
        gaps = values.max(-1, keepdims=True).astype(jnp.int32) - widened
    else:
        widened = jnp.where(where, widened, kind.lowest)
        gaps = widened.max(-1, keepdims=True) - widened
    codes = rule(Row(gaps, range(kind.levels), where), scale, np.float32(beta), out)
    if where is not None:
        codes = jnp.where(where, codes, out.zero_point)
    return jnp.moveaxis(codes, -1, axis)


_codes.def_shape(lambda values, *_, **__: values.astype(jnp.int32))


def _fixed_point(row: Row, scale: Array, beta: np.float32, out: QParams) -> Array:
    def power(gap: Array, scale: Array) -> Array:
        by = multiplier(beta, scale, 2.0**-26)
        return jnp.where(gap <= gemmlowp.radius(by, 5), gemmlowp.exp(round_twice(-gap, by), 5), 0)

    powers = row.powers(power, scale)
    terms = rounding_shift(powers, 12)
    total = terms.sum(-1, jnp.int32, keepdims=True)
    result = integer_format(out.dtype)
    flat = total >> min(20 + result.bits, 31) != 0
    classes = row.gaps.shape[-1]
    if not isinstance(classes, int) or classes >= 2**12:  # The sum may have wrapped.
        flat |= terms.sum(-1, jnp.float32, keepdims=True) > 2.0**30
    headroom = lax.clz(total)
    inverse = jnp.where(flat, 0, gemmlowp.one_over_one_plus(total << headroom & gemmlowp.ONE))
    shift = jnp.minimum(12 + 31 - result.bits - headroom, 31)
    return rounding_shift(high_multiply(powers, materialize(inverse)), shift) + result.lowest


def _reciprocal(row: Row, scale: Array, beta: np.float32, out: QParams) -> Array:
    def power(gap: Array, scale: Array) -> Array:
        return libm.expf(exact_multiply(exact_multiply(scale, -beta), gap))

    powers = row.powers(power, scale)
    inverse = exact_divide(1.0, exact_multiply(_sum_rows(powers), out.scale))
    shares = exact_multiply(powers, materialize(inverse))
    if out.dtype == np.uint8:
        return nearest_even(jnp.floor(shares + 0.5))
    return nearest_away(shares) + out.zero_point


def _divide(row: Row, scale: Array, beta: np.float32, out: QParams) -> Array:
    # ONNX Runtime lifts its table to near overflow. Whole powers of two change no rounding.
    most = np.finfo(np.float32).max / np.float32(row.gaps.shape[-1])
    room = float(np.float32(math.log(most))) - 5

    def power(gap: Array, scale: Array) -> Array:
        slope = jnp.maximum(exact_multiply(scale, -beta), -(2.0**64))  # Or the product overflows.
        exponent = pairs.exact_product(gap.astype(jnp.float32), slope)
        return libm.exp(pairs.add(exponent, pairs.constant(room % math.log(2)))).high

    powers = row.powers(power, scale)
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


def _by_tables(row: Row, scale: Array, beta: np.float32, out: QParams, dtype: type) -> Array:
    """LiteRT's kernel for int16 codes, which reads two interpolated tables."""
    powers = _int16_exponentials(row.gaps, scale, beta, dtype)
    powers = powers if row.where is None else jnp.where(row.where, powers, 0)
    return _int16_shares(powers, dtype) + out.zero_point


def _int16_exponentials(gaps: Array, scale: Array, beta: np.float32, dtype: type) -> Array:
    """`exp(-beta * scale * gaps)` with 15 fractional bits, and never less than `exp(-10)`.

    `dtype` is the float type in which the runtime fills its tables.
    """
    position = round_twice(-gaps, _onto_table(scale, beta)) + 2**15 - 1
    return _read(_table(_exp, 10, 2**15 - 1, dtype), position)


def _int16_shares(powers: Array, dtype: type) -> Array:
    """Each of the exponentials over their sum along the last axis, with 15 fractional bits."""
    total = jnp.maximum(powers.sum(-1, jnp.int32, keepdims=True), 1)
    headroom = lax.clz(total)
    fraction = (((total << (headroom - 1)) >> 13) + 1) >> 1
    inverse = _read(_table(_one_over_one_plus, 1, -(2**15), dtype), fraction - 3 * 2**15)
    halves = (powers * materialize(inverse)) >> (30 - headroom)
    return jnp.minimum((halves + 1) >> 1, 2**15 - 1)


def _onto_table(scale: Array, beta: np.float32) -> Multiplier:
    """`scale * beta * 65535 / 10`. Its three factors have up to 62 bits between them."""
    fraction, power = np.frexp(np.float64(beta) * _INT16_SPAN / 10)
    high, low = divmod(int(fraction * 2**38), 2**32)
    bits = lax.bitcast_convert_type(scale, jnp.int32)
    product = wide.multiply(wide.Wide(jnp.int32(high), jnp.uint32(low)), bits & 0x7FFFFF | 0x800000)
    spare = wide.leading_zeros(product)
    top = wide.shift_left(product, spare).high.astype(jnp.uint32)
    mantissa = (top >> 1) + (top & 1)
    carry = mantissa >> 31
    exponent = (bits >> 23) + int(power) - 124 - spare + carry.astype(jnp.int32)
    parts = (mantissa >> carry).astype(jnp.int32), exponent
    return Multiplier(*(materialize(jnp.where(exponent < -31, 0, part)) for part in parts))


def _read(table: np.ndarray, position: Array) -> Array:
    return interpolate(jnp.asarray(table).__getitem__, jnp.clip(position, -(2**15), 2**15 - 1))


@cache
def _table(
    f: Callable[[np.ndarray], np.ndarray], width: int, zero_point: int, dtype: type
) -> np.ndarray:
    """`f` over an interval of that `width`, for results between -1 and 1."""
    scale, out_scale = (np.asarray(dtype(n) / dtype(_INT16_SPAN)) for n in (width, 2))
    return np.asarray(entries(f, np.arange(ENTRIES), scale, zero_point, out_scale))


def _exp(x: np.ndarray) -> np.ndarray:
    """Correctly rounded, which NumPy's float32 function is not."""
    return np.exp(x, dtype=np.float64).astype(x.dtype)


def _one_over_one_plus(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + x)


_by_float64_tables = partial(_by_tables, dtype=np.float64)
_RULES: RuleTable[Rule] = RuleTable(
    litert_reference=eight_bit(_fixed_point),
    litert_xnnpack=eight_bit(_reciprocal),
    tflite_micro=int8_only(_fixed_point),
    onnxruntime=eight_bit(_divide),
    int16=sixteen_bit(
        _by_float64_tables,
        tflite_micro=partial(_by_tables, dtype=np.float32),
        onnxruntime=StandIn(_by_float64_tables),
    ),
)


def _gaps(x: Operand) -> tuple[Array, Array]:
    greatest = x.codes.max(-1, keepdims=True).astype(jnp.int32)
    return greatest - x.codes, greatest


def _log_in_fixed_point(x: Operand, out: QParams) -> Array:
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


def _log_in_float32(x: Operand, out: QParams) -> Array:
    """In float32, on the raw codes."""

    def power(gap: Array, scale: Array) -> Array:
        return libm.expf(exact_multiply(-scale, gap))

    gaps, greatest = _gaps(x)
    powers = tabulate(power, gaps, _GAPS, jnp.asarray(x.scale))
    log_total = libm.logf(_sum_rows(powers))
    offset = materialize(exact_divide(exact_multiply(greatest, x.scale) + log_total, out.scale))
    slope = exact_divide(x.scale, out.scale)
    return nearest_even(exact_multiply(x.codes, slope) - offset) + out.zero_point


_LOG_SOFTMAX_RULES: RuleTable[Callable[[Operand, QParams], Array]] = RuleTable(
    litert_reference=eight_bit(_log_in_fixed_point),
    litert_xnnpack=eight_bit(_log_in_float32),
    tflite_micro=int8_only(_log_in_fixed_point),
    onnxruntime=no_kernel(_log_in_fixed_point),
)
