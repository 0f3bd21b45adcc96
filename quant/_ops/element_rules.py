"""How each runtime computes the elementwise ops. Every rule gives unclamped int32 codes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic import (
    LIMIT,
    RULES,
    high_multiply,
    multiplier,
    nearest_even,
    ratio32,
    rescale,
    round_twice,
)
from quant._arithmetic.pairs import multiply_add
from quant._ops.operands import namespace, parameters
from quant._tensor.encoding import encode
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray
from xops import extend

Combine = Callable[[Any, Any], Any]


class Operand(NamedTuple):
    """Codes, and parameters that are on the host if they are known."""

    codes: Array
    scale: Any
    zero_point: Any

    @classmethod
    def of(cls, op: str, q: QArray) -> "Operand":
        params = parameters(op, q)
        return cls(q.values, params.scale, params.zero_point)

    @property
    def steps(self) -> Array:
        return self.codes.astype(jnp.int32) - self.zero_point

    @property
    def real(self) -> Array:
        return _times(self.steps, self.scale)


def _times(whole: Array, factor: Any) -> Array:
    return extend.exact_multiply(whole.astype(jnp.float32), factor)


def _sum_rounded_twice(combine: Combine, a: Operand, b: Operand, out: QParams) -> Array:
    """Bring both to 20 fractional bits of twice the larger scale, then rescale the sum."""
    larger = namespace(a.scale, b.scale).maximum(a.scale, b.scale)

    def align(x: Operand) -> Array:
        return round_twice(x.steps << 20, multiplier(x.scale, 0.5, larger))

    total = combine(align(a), align(b))
    return rescale(total, multiplier(larger, 2.0**-19, out.scale)) + out.zero_point


def _sum_rounded_once(combine: Combine, a: Operand, b: Operand, out: QParams) -> Array:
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
    return _delegate(supported, rounded_once, partial(_sum_rounded_twice, combine, a, b, out))


def _sum_fused(_: Combine, a: Operand, b: Operand, out: QParams) -> Array:
    """Two fused multiply-adds in float32, on the raw codes. There is no such difference."""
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


def _sum_of_reals(combine: Combine, a: Operand, b: Operand, out: QParams) -> Array:
    return encode(combine(a.real, b.real), out)


def _product(rule: str, a: Operand, b: Operand, out: QParams) -> Array:
    factor = RULES[rule](a.scale, b.scale, out.scale)
    return rescale(a.steps * b.steps, factor) + out.zero_point


def _product_with_offset(a: Operand, b: Operand, out: QParams) -> Array:
    """In float32, with the zero point added before rounding."""
    factor = jnp.minimum(ratio32(a.scale, b.scale, out.scale), LIMIT)
    return nearest_even(_times(a.steps * b.steps, factor) + out.zero_point.astype(jnp.float32))


def _convert_rounded_twice(x: Operand, out: QParams) -> Array:
    return rescale(x.steps, multiplier(x.scale, 1, out.scale)) + out.zero_point


def _convert_rounded_once(x: Operand, out: QParams) -> Array:
    """A multiplier with only 8 fractional bits, and ties up."""
    ratio = ratio32(x.scale, 1, out.scale)
    xp = namespace(ratio)

    def rounded_once() -> Array:
        return (x.steps * xp.rint(256 * xp.minimum(ratio, 128)).astype(np.int32) + 128) >> 8

    def rounded_twice_up() -> Array:
        mantissa, exponent = multiplier(x.scale, 1, out.scale)
        left, right = xp.clip(exponent, 0, 20), xp.clip(-exponent, 0, 30)
        high = high_multiply(x.steps << left, mantissa)
        return (high + ((1 << right) >> 1)) >> right

    supported = (ratio >= 2.0**-8) & (ratio < 128) if x.codes.dtype == out.dtype else np.False_
    return _delegate(supported, rounded_once, rounded_twice_up) + out.zero_point


def _delegate(supported: Any, kernel: Callable[[], Array], fallback: Callable[[], Array]) -> Array:
    """XNNPACK takes only some ratios of scales, and leaves the rest to LiteRT's own kernels."""
    if namespace(supported) is np and (supported.all() or not supported.any()):
        return kernel() if supported.all() else fallback()
    return jnp.where(supported, kernel(), fallback())


SUMS: dict[str, Callable[[Combine, Operand, Operand, QParams], Array]] = {
    "double": _sum_rounded_twice,
    "single": _sum_rounded_once,
    "fused": _sum_fused,
    "real": _sum_of_reals,
}
PRODUCTS: dict[str, Callable[[Operand, Operand, QParams], Array]] = {
    **{rule: partial(_product, rule) for rule in RULES},
    "offset": _product_with_offset,
}
CONVERSIONS: dict[str, Callable[[Operand, QParams], Array]] = {
    "double": _convert_rounded_twice,
    "single": _convert_rounded_once,
    "real": lambda x, out: encode(x.real, out),
}
