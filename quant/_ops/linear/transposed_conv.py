"""LiteRT's `TRANSPOSE_CONV` of codes."""

from math import prod

import numpy as np
from jax import Array

from quant._arithmetic import multiplier, ratio32
from quant._arithmetic.wide_rescaling import by_short_multiplier, rounded_twice
from quant._ops.core.operands import shared_params
from quant._ops.core.rules import RuleTable, eight_bit, int8_only, sixteen_bit
from quant._ops.linear import fallbacks
from quant._ops.linear.accumulator import (
    Accumulator,
    ByBias,
    Rule,
    check_length,
    find_rule,
    rescale,
    sum_products,
    takes_int64,
)
from quant._ops.linear.bias import Bias, split_bias
from quant._ops.linear.phases import Phases
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray
from xops.extend import Window

_OP = "transposed_conv"


def transposed_conv(
    x: QArray,
    kernel: QArray,
    bias: Array | Bias | None,
    forward: Window,
    activation: str | None,
    out: QParams,
    delegated: bool,
) -> QArray:
    """The transpose of `conv` over the windows `forward`, with a kernel of `(*window, in, out)`.

    Unless it is `delegated`, XNNPACK leaves it to LiteRT's optimized kernel.
    """
    reach = prod(-(-n // stride) for n, stride in zip(forward.shape, forward.strides, strict=True))
    terms = reach * kernel.shape[-2]
    check_length(_OP, terms, x, kernel)
    rule = find_rule(_OP, _RULES, x, kernel, out)
    if x.params.runtime == "litert_xnnpack" and not delegated and not takes_int64(x):
        is_uint8 = x.params.dtype == np.uint8
        rule = ByBias.always(fallbacks.by_16_codes if is_uint8 else fallbacks.by_8_channels)
    x_zero = shared_params(_OP, "x", x, range(1, 4)).zero_point
    kernel_zero = shared_params(_OP, "kernel", kernel, range(3)).zero_point.ravel()
    phases, parts = Phases(forward), split_bias(_OP, bias, takes_int64(x))
    total = sum_products(phases.of_codes, x.values, x_zero, kernel.values, kernel_zero)
    sums = Accumulator(total, terms, lambda leaf: leaf, lambda leaf: leaf)
    return rescale(_OP, rule, phases.of_floats, x, kernel, sums, parts, activation, out)


_INT16 = ByBias(int32=rounded_twice, int64=by_short_multiplier, absent=by_short_multiplier)

_RULES: RuleTable[Rule] = RuleTable(
    litert_reference=eight_bit(multiplier),
    litert_xnnpack=eight_bit(ratio32),
    tflite_micro=int8_only(multiplier),
    onnxruntime=eight_bit(ratio32),
    int16=sixteen_bit(
        _INT16,
        litert_xnnpack=_INT16._replace(int32=fallbacks.by_8_channels),
        tflite_micro=ByBias.always(by_short_multiplier),
    ),
)
