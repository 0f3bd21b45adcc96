"""From a sum of products to a quantized result."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

import xops_grad
from quant._arithmetic import FactorRule, rescaling
from quant._arithmetic.extremes import lifted_product, saturate
from quant._arithmetic.host import AnyArray
from quant._ops.bias import Bias, add_bias, complete_bias
from quant._ops.operands import INT32_MAX, frozen_params
from quant._ops.results import produce
from quant._tensor.code_types import code_type
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray, faults
from xops import extend


class Accumulator(NamedTuple):
    """An int32 `total` of so many `terms`, whose real value is `total * a_scale * b_scale`.

    `align_a` and `align_b` lay out an array of the shape of an operand's parameters along the axes
    of the total.
    """

    total: Array
    terms: int
    align_a: Callable[[AnyArray], AnyArray]
    align_b: Callable[[AnyArray], AnyArray]


def rescale(
    op: str,
    rule: FactorRule,
    product: Callable[[Array, Array], Array],
    a: QArray,
    b: QArray,
    sums: Accumulator,
    bias: Bias,
    activation: str | None,
    out: QParams | None,
) -> QArray:
    """Add the bias and rescale by `rule`, with the derivative of the float `product(a, b)`."""
    total, terms, align_a, align_b = sums
    a_scale, b_scale = align_a(frozen_params(op, a).scale), align_b(frozen_params(op, b).scale)
    bias = complete_bias(op, bias, total.shape, a_scale, b_scale, a.params.runtime)
    if bias.codes is not None:
        total = add_bias(total, bias.codes, terms * _span(a) * _span(b))

    def encode(out: QParams) -> Array:
        return rescaling.rescale(total, rule(a_scale, b_scale, out.scale)) + out.zero_point

    def twin(a: Array, b: Array, real: Array | None, total: Array, *scales: Array) -> Array:
        # The value comes from the accumulator, so training runs no float product forward.
        scale, lift = lifted_product(*scales)
        value = extend.exact_multiply(total.astype(jnp.float32), saturate(scale)) / lift
        source = product(a, b) if real is None else product(a, b) + real.astype(jnp.float32)
        return xops_grad.surrogate(lambda value, _: value, lambda _, source: source)(value, source)

    inputs = a, b, bias.real, total, a_scale, b_scale
    bad = align_a(faults(a)), align_b(faults(b))
    return produce(op, encode, twin, inputs, total.shape, activation, out, bad)


def check_length(op: str, terms: int, a: QArray, b: QArray) -> None:
    """Raise unless a sum of that many products fits int32, whatever the codes."""
    if not isinstance(terms, int) or terms * _span(a) * _span(b) <= INT32_MAX:
        return
    largest = _most_steps(op, a) * _most_steps(op, b)
    if terms * largest > INT32_MAX:
        raise ValueError(
            f"{op}: the sum of products must not be able to overflow int32, got {terms} terms of "
            f"up to {largest} each. Split it into sums of at most {INT32_MAX // largest} terms."
        )


def _span(q: QArray) -> int:
    return code_type(q._params.dtype).span


def _most_steps(op: str, q: QArray) -> int:
    """How far a code of `q` can be from its zero point."""
    zero_point, codes = frozen_params(op, q).zero_point, code_type(q._params.dtype)
    if not isinstance(zero_point, np.ndarray) or not zero_point.size:
        return codes.span
    return int(max(zero_point.max() - codes.lowest, codes.highest - zero_point.min()))
