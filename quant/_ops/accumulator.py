"""From a sum of products to a quantized result."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

import xops_grad
from quant._arithmetic import RULES, rescaling
from quant._ops import operands
from quant._ops.bias import Bias, add_bias, complete_bias
from quant._ops.output import produce
from quant._tensor.params import QParams, check_shared
from quant._tensor.qarray import QArray
from xops import extend


class Accumulator(NamedTuple):
    """An int32 `total` of so many `terms`, in steps of `a_scale * b_scale`."""

    total: Array
    terms: int
    a_scale: Any
    b_scale: Any


def rescale(
    op: str,
    rule: str,
    product: Callable[[Array, Array], Array],
    a: QArray,
    b: QArray,
    sums: Accumulator,
    bias: Bias,
    activation: Any,
    out: Any,
) -> QArray:
    """Add the bias and rescale by `rule`, with the derivative of the float `product(a, b)`."""
    total, terms, a_scale, b_scale = sums
    bias = complete_bias(op, bias, total.shape, a_scale, b_scale, a.params.runtime)
    if bias.codes is not None:
        total = add_bias(total, bias.codes, terms)

    def encode(out: QParams) -> Array:
        return rescaling.rescale(total, RULES[rule](a_scale, b_scale, out.scale)) + out.zero_point

    def twin(a: Array, b: Array, real: Any, total: Array, a_scale: Any, b_scale: Any) -> Array:
        # The value comes from the accumulator, so training runs no float product forward.
        value = extend.exact_multiply(total.astype(jnp.float32), a_scale * b_scale)
        source = product(a, b) if real is None else product(a, b) + real.astype(jnp.float32)
        return xops_grad.surrogate(lambda value, _: value, lambda _, source: source)(value, source)

    inputs = a, b, bias.real, total, a_scale, b_scale
    return produce(op, encode, twin, inputs, total.shape, activation, out)


def check_length(op: str, terms: Any, a: QArray, b: QArray) -> None:
    """Raise unless a sum of that many products fits int32, whatever the codes."""
    if not isinstance(terms, int) or terms * 255**2 < 2**31:
        return

    def farthest(q: QArray) -> int:
        zero_point, info = operands.parameters(op, q).zero_point, np.iinfo(q.values.dtype)
        if not isinstance(zero_point, np.ndarray) or not zero_point.size:
            return 255
        return int(max(zero_point.max() - info.min, info.max - zero_point.min()))

    if terms * (largest := farthest(a) * farthest(b)) >= 2**31:
        raise ValueError(
            f"{op}: the sum of products must not be able to overflow int32, got {terms} terms of "
            f"up to {largest} each. Split it into sums of at most {(2**31 - 1) // largest} terms."
        )


def constant_along(op: str, name: str, q: QArray, axes: Sequence[int]) -> QParams:
    """The parameters of `q`, which must not vary along `axes`."""
    params = operands.parameters(op, q)
    check_shared(op, params, axes, name)
    return params
