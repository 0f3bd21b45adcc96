"""Where the runtimes' integer LSTM kernels differ."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from quant._arithmetic import (
    Multiplier,
    gemmlowp16,
    multiplier,
    ratio32,
    round_twice,
    rounding_shift,
)
from quant._ops.core.rules import RuleTable, StandIn
from quant._ops.recurrent.lstm import micro_tables
from xops.extend import ArrayLike


class Kernel(NamedTuple):
    """How a runtime's kernel computes.

    Attributes:
        ratio: Makes the multiplier for `a * b / c`.
        into_cell: Rescales a product of two codes by `a * b / c`, where `c` is the cell's scale.
        logistic_table: The table for inputs of so many integer bits.
        tanh_table: The same for tanh.
        clamps_terms: Whether a gate's recurrent term saturates before it is added.
        reads_inner: Whether the gated activation has parameters of its own, and not the output's.
    """

    ratio: Callable[[ArrayLike, ArrayLike, ArrayLike], Multiplier]
    into_cell: Callable[[Array, float, float, float], Array]
    logistic_table: Callable[[int], np.ndarray]
    tanh_table: Callable[[int], np.ndarray]
    clamps_terms: bool
    reads_inner: bool


def _float32_multiplier(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Multiplier:
    return multiplier(np.minimum(ratio32(a, b, c), 2.0**30), 1.0, 1.0)


def _shift(x: Array, a: float, b: float, c: float) -> Array:
    return rounding_shift(x, -round(math.log2(a * b / c)))


def _multiply(x: Array, a: float, b: float, c: float) -> Array:
    return round_twice(x, multiplier(a, b, c))


_LITERT = Kernel(
    _float32_multiplier,
    _shift,
    gemmlowp16.logistic_table,
    gemmlowp16.tanh_table,
    clamps_terms=False,
    reads_inner=True,
)
_MICRO = Kernel(
    multiplier,
    _multiply,
    micro_tables.logistic_table,
    micro_tables.tanh_table,
    clamps_terms=True,
    reads_inner=False,
)
KERNELS: RuleTable[Kernel] = RuleTable(
    litert_reference={"int8": _LITERT},
    litert_xnnpack={"int8": _LITERT},
    tflite_micro={"int8": _MICRO, "int16": _MICRO},
    onnxruntime={"int8": StandIn(_LITERT, "ONNX Runtime has no such kernel: use the reference's.")},
)
