"""From a sum of products to a quantized result."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

import xops_grad
from quant._arithmetic import rescaling, wide
from quant._arithmetic.rescaling import FactorRule, WideRule, rounded_twice, rounded_twice_up
from quant._arithmetic.wide import Wide
from quant._numerics import INT32_MAX, AnyArray, at_rank, lifted_product, saturate
from quant._ops.core.operands import frozen_params
from quant._ops.core.results import Activation, produce
from quant._ops.core.rules import RuleTable
from quant._ops.linear.bias import Bias, add_bias, add_wide_bias, complete_bias
from quant._products.integer_matmul import as_bytes
from quant._tensor.formats import integer_format
from quant._tensor.params import QParams, common_runtime
from quant._tensor.qarray import QArray, faults
from xops import extend

_BYTE_SPAN = 255

IntegerProduct: TypeAlias = Callable[[AnyArray, AnyArray, AnyArray, AnyArray], Array]
"""`product(a, a_zero, b, b_zero)` sums products of `a - a_zero` and `b - b_zero`, in int32."""


class ByBias(NamedTuple):
    """How a kernel rescales the sums of int16 codes, which depends on the dtype of its bias."""

    int32: WideRule
    int64: WideRule
    absent: WideRule

    @classmethod
    def always(cls, rule: WideRule) -> "ByBias":
        return cls(rule, rule, rule)

    def pick(self, bias: Bias) -> WideRule:
        if bias.codes is None:
            return self.absent
        return self.int32 if bias.high is None else self.int64


Rule: TypeAlias = FactorRule | ByBias
"""How sums are rescaled: a `FactorRule` for 8-bit codes, and a `ByBias` for int16."""


OPTIMIZED = ByBias.always(rounded_twice_up)
"""The rule of LiteRT's optimized kernels, which take the layers that XNNPACK leaves."""


class Accumulator(NamedTuple):
    """A `total` of so many `terms`, whose real value is `total * a_scale * b_scale`.

    It is int32 for 8-bit codes, and `Wide` for int16.
    `align_a` and `align_b` lay out an array of the shape of an operand's parameters along the axes
    of the total.
    """

    total: Array | Wide
    terms: int
    align_a: Callable[[AnyArray], AnyArray]
    align_b: Callable[[AnyArray], AnyArray]


def find_rule(op: str, rules: RuleTable[Rule], a: QArray, b: QArray, out: QParams | None) -> Rule:
    """The rule for a product. The result has the width of `a`, which `b` may not exceed."""
    if a._params.dtype == np.int16 and b._params.dtype.name in ("int8", "uint8"):
        common_runtime(op, a._params, b._params)
        return rules.find(op, a._params, out)
    return rules.find(op, a._params, b._params, out)


def sum_products(
    product: IntegerProduct, a: AnyArray, a_zero: AnyArray, b: AnyArray, b_zero: AnyArray
) -> Array | Wide:
    """A `product` of 8-bit codes, extended to int16 ones by taking them a byte at a time."""
    if a.dtype == np.int16:
        high, low = (sum_products(product, *byte, b, b_zero) for byte in as_bytes(a, a_zero))
    elif b.dtype == np.int16:
        high, low = (product(a, a_zero, *byte) for byte in as_bytes(b, b_zero))
    else:
        return product(a, a_zero, b, b_zero)
    return wide.join_bytes(_widen(high), _widen(low))


def _widen(total: Array | Wide) -> Wide:
    return total if isinstance(total, Wide) else wide.widen(total)


def rescale_sums(
    op: str,
    rule: Rule,
    product: Callable[[Array, Array], Array],
    a: QArray,
    b: QArray,
    sums: Accumulator,
    bias: Bias,
    activation: Activation | None,
    out: QParams | None,
) -> QArray:
    """Add the bias and rescale by `rule`, with the derivative of the float `product(a, b)`."""
    total, terms, align_a, align_b = sums
    a_scale, b_scale = align_a(frozen_params(op, a).scale), align_b(frozen_params(op, b).scale)
    shape = total.low.shape if isinstance(total, Wide) else total.shape
    bias = complete_bias(op, bias, shape, a_scale, b_scale, a.params.runtime, takes_int64(a))
    if isinstance(total, Wide):
        total = add_wide_bias(total, bias)
    elif bias.codes is not None:
        total = add_bias(total, bias.codes, terms * _span(a) * _span(b))

    def encode(out: QParams) -> Array:
        scales = a_scale, b_scale, out.scale
        if isinstance(rule, ByBias):
            return rule.pick(bias)(_widen(total), *scales) + out.zero_point
        return rescaling.rescale(jnp.asarray(total), rule(*scales)) + out.zero_point

    def twin(a: Array, b: Array, real: Array | None, total: Array | Wide, *scales: Array) -> Array:
        # The value comes from the accumulator, so training runs no float product forward.
        scale, lift = lifted_product(*scales)
        steps = wide.to_float32(total) if isinstance(total, Wide) else total.astype(jnp.float32)
        value = extend.exact_multiply(steps, saturate(scale)) / lift
        source = product(a, b) if real is None else product(a, b) + real.astype(jnp.float32)
        return xops_grad.surrogate(lambda value, _: value, lambda _, source: source)(value, source)

    inputs = a, b, bias.real, total, a_scale, b_scale
    bad = align_a(faults(a)), align_b(faults(b))
    return produce(op, encode, twin, inputs, shape, activation, out, bad)


def takes_int64(a: QArray) -> bool:
    """Whether a product with these activations can have an int64 bias."""
    return a._params.dtype == np.int16


def check_length(op: str, terms: int, a: QArray, b: QArray) -> None:
    """Raise unless a sum of that many products fits int32, whatever the codes or their bytes."""
    if not isinstance(terms, int) or terms * _span(a) * _span(b) <= INT32_MAX:
        return
    largest = _most_steps(op, a) * _most_steps(op, b)
    if terms * largest > INT32_MAX:
        raise ValueError(
            f"{op}: the sum of products must not be able to overflow int32, got {terms} terms of "
            f"up to {largest} each. Split it into sums of at most {INT32_MAX // largest} terms."
        )


def _span(q: QArray) -> int:
    return min(integer_format(q._params.dtype).span, _BYTE_SPAN)


def _most_steps(op: str, q: QArray) -> int:
    """How far a code of `q`, or a byte of one, can be from its zero point."""
    zero_point, codes = frozen_params(op, q).zero_point, integer_format(q._params.dtype)
    if not isinstance(zero_point, np.ndarray) or not zero_point.size or codes.bits > 8:
        return _span(q)
    return int(max(zero_point.max() - codes.lowest, codes.highest - zero_point.min()))


def runs_on_xnnpack(x: QArray) -> bool:
    """Whether XNNPACK would take a product of `x`. It never takes int16.

    If so, a layer that is not `delegated`, such as one with computed weights, runs on LiteRT's
    optimized kernels. To any other layer that makes no difference.
    """
    return x.params.runtime == "litert_xnnpack" and x.params.dtype != np.int16


def by_8_channels(x: Wide, a: AnyArray, b: AnyArray, c: AnyArray) -> Array:
    """The `WideRule` of a kernel whose vectors hold eight channels of one cell."""
    return _in_vectors(x.low.shape[-1:], 8, x, a, b, c)


def by_16_codes(x: Wide, a: AnyArray, b: AnyArray, c: AnyArray) -> Array:
    """The `WideRule` of a kernel whose vectors run through the whole tensor."""
    return _in_vectors(x.low.shape, 16, x, a, b, c)


def _in_vectors(shape: tuple[int, ...], length: int, x: Wide, *scales: AnyArray) -> Array:
    """Round whole vectors of sums with ties up, and the last few as the reference kernels do."""
    count = int(np.prod(shape))
    in_vector = at_rank(jnp.arange(count).reshape(shape) < count - count % length, x.low.ndim)
    return jnp.where(in_vector, rounded_twice_up(x, *scales), rounded_twice(x, *scales))
