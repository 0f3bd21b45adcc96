"""The arithmetic of an integer LSTM: each runtime's kernel, the products and the layer norm."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic import gemmlowp, sigmoids
from quant._arithmetic.gemmlowp import rounding_shift
from quant._arithmetic.ratios import Multiplier, multiplier, ratio32
from quant._arithmetic.rescaling import by_short_multiplier, rescale, round_twice
from quant._arithmetic.wide import Wide
from quant._ops.core.rules import RuleTable, StandIn
from quant._ops.linear.accumulator import sum_products
from quant._ops.linear.bias import Bias, add_bias, add_wide_bias
from quant._products.integer_matmul import multiply
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray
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


def _shift_into_cell(x: Array, a: float, b: float, c: float) -> Array:
    return rounding_shift(x, -round(math.log2(a * b / c)))


def _multiply_into_cell(x: Array, a: float, b: float, c: float) -> Array:
    return round_twice(x, multiplier(a, b, c))


_LITERT = Kernel(
    _float32_multiplier,
    _shift_into_cell,
    sigmoids.gemmlowp_logistic_table,
    sigmoids.gemmlowp_tanh_table,
    clamps_terms=False,
    reads_inner=True,
)
_MICRO = Kernel(
    multiplier,
    _multiply_into_cell,
    sigmoids.micro_logistic_table,
    sigmoids.micro_tanh_table,
    clamps_terms=True,
    reads_inner=False,
)
KERNELS: RuleTable[Kernel] = RuleTable(
    litert_reference={"int8": _LITERT},
    litert_xnnpack={"int8": _LITERT},
    tflite_micro={"int8": _MICRO, "int16": _MICRO},
    onnxruntime={"int8": StandIn(_LITERT)},
)


class Grid(NamedTuple):
    """A scale, a zero point, and the codes at which values are clamped."""

    scale: float
    zero_point: int = 0
    low: int = -(2**15)
    high: int = 2**15 - 1

    @classmethod
    def of(cls, params: QParams) -> "Grid":
        scale, zero_point = np.asarray(params.scale).item(), np.asarray(params.zero_point).item()
        return cls(scale, zero_point, params.qmin, params.qmax)

    def clipped(self, limit: float, scale: float) -> "Grid":
        """With codes up to `limit / scale` in size, counted from zero whatever the zero point."""
        steps = int(min(ratio32(limit, 1.0, scale).item(), self.high))
        return self._replace(low=-steps, high=steps) if limit else self

    def clamp(self, codes: Array) -> Array:
        return jnp.clip(codes, self.low, self.high)


def scale_of(q: QArray) -> float:
    """The one scale of an array."""
    return Grid.of(q._params).scale


def to_int16(x: Array) -> Array:
    """int32 values, saturated to the range of int16."""
    return jnp.clip(x, -(2**15), 2**15 - 1)


def dense_layers(
    kernel: Kernel, grid: Grid, weights: Sequence[QArray], bias: Bias, scales: Sequence[float]
) -> Callable[[Array], list[Array]]:
    """Dense layers of one size that read the same codes, as one product.

    Whatever does not depend on the codes is worked out here, and so outside the loop over time.

    Args:
        kernel: Whose arithmetic to follow.
        grid: Of the codes. Those of int16 have no zero point.
        weights: Each layer's, of shape `(outputs, inputs)`.
        bias: Those of all the layers, one after the other. It may have no codes.
        scales: Of each layer's result, which is not clamped and has no zero point.
    """
    matrix = jnp.concatenate([part.values for part in weights]).T
    zero = np.zeros((1, 1), np.int32)

    def for_each_column(values: Sequence[float]) -> np.ndarray:
        return np.array([values], np.float32).repeat(weights[0].shape[0], 1)

    factors = [[grid.scale] * len(weights), [scale_of(part) for part in weights], scales]
    a, b, c = map(for_each_column, factors)
    offset = grid.zero_point * matrix.sum(0, jnp.int32, keepdims=True)

    def of_int8(rows: Array) -> Array:
        total = multiply(rows.astype(jnp.int8), zero, matrix, zero) - offset
        if bias.codes is not None:
            total = add_bias(total, bias.codes, len(matrix) * 255 * 128)
        return rescale(total, kernel.ratio(a, b, c))

    def of_int16(rows: Array) -> Array:
        total = sum_products(multiply, rows.astype(jnp.int16), zero, matrix, zero)
        assert isinstance(total, Wide)
        return by_short_multiplier(add_wide_bias(total, bias), a, b, c)

    def layers(codes: Array) -> list[Array]:
        product = of_int16 if grid.high > 127 else of_int8
        results = product(codes.reshape(-1, len(matrix)))
        return jnp.split(results.reshape(*codes.shape[:-1], -1), len(weights), -1)

    return layers


def join_biases(biases: Sequence[Array | Bias | None]) -> Bias:
    """The codes of those biases that are given, in one row."""
    given = [b if isinstance(b, Bias) else Bias(b, None) for b in biases if b is not None]
    lows, highs = [b.codes for b in given], [b.high for b in given]

    def join(words: Sequence[Array | np.ndarray | None]) -> Array | None:
        present = [word for word in words if word is not None]
        return jnp.concatenate(present)[None] if present else None

    return Bias(join(lows), None, join(highs))


def layer_norm(x: Array, gains: Array, gain_scale: float, bias: Array) -> Array:
    """Normalize rows of int16 values, giving unclamped codes at the scale `2**-12`.

    `gains` is a vector, and `bias` is one row.
    """
    count, total = np.int32(x.shape[-1]), x.sum(-1, jnp.int32, keepdims=True)
    mean = (lax.div(total, count) << 10) + lax.div(lax.rem(total, count) << 10, count)
    variance = _variance(x, mean)
    guard = max(int(np.float32(10_000 * min(gain_scale, 1e5))), 1)
    by = gemmlowp.inverse_root(jnp.where(variance < 1, guard, variance))
    scaled = round_twice((x << 10) - mean, by) * gains.astype(jnp.int32)[None] + bias
    return rescale(rounding_shift(scaled, 10), multiplier(gain_scale, 2.0**12, 1.0))


def _variance(x: Array, mean: Array) -> Array:
    """`(sum(x**2) * (2**20 // count) - mean**2) >> 20`, ten bits at a time to stay in int32."""
    square, share = x * x, 2**20 // x.shape[-1]
    digits = square >> 20, square >> 10 & 1023, square & 1023
    high, middle, low = (digit.sum(-1, jnp.int32, keepdims=True) * share for digit in digits)
    upper, lower = abs(mean) >> 10, abs(mean) & 1023
    middle += ((low - lower * lower) >> 10) - 2 * upper * lower
    return high - upper * upper + (middle >> 10)
