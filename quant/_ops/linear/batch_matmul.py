"""LiteRT's `BATCH_MATMUL`, which rounds otherwise than its dense layer."""

import numpy as np

from quant._arithmetic import multiplier, ratio32
from quant._arithmetic.wide_rescaling import by_short_multiplier
from quant._ops.core.rules import RuleTable, eight_bit, int8_only, sixteen_bit
from quant._ops.linear.accumulator import ByBias, Rule, check_length, find_rule
from quant._ops.linear.bias import Bias
from quant._ops.linear.matmul import matmul_by_rule
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


def batch_matmul(a: QArray, b: QArray, *, out: QParams) -> QArray:
    """`a @ b`, with the shapes, dtypes and derivative of `matmul`. `b` has a known zero point."""
    check_length("batch_matmul", a.shape[-1], a, b)
    rules = _RULES_WITH_ZERO_POINT if np.any(b.zero_point) else _RULES
    rule = find_rule("batch_matmul", rules, a, b, out)
    return matmul_by_rule(rule, a, b, Bias(None, None), None, out)


def _rules(xnnpack: Rule) -> RuleTable[Rule]:
    return RuleTable(
        litert_reference=int8_only(multiplier),
        litert_xnnpack=int8_only(xnnpack),
        tflite_micro=int8_only(multiplier),
        onnxruntime=eight_bit(ratio32),
        int16=sixteen_bit(ByBias.always(by_short_multiplier)),
    )


_RULES = _rules(xnnpack=ratio32)

# XNNPACK leaves a right side with a zero point to the reference kernel.
_RULES_WITH_ZERO_POINT = _rules(xnnpack=multiplier)
