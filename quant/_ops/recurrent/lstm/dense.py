"""The matrix products of an integer LSTM."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arithmetic import rescale
from quant._arithmetic.wide import Wide
from quant._arithmetic.wide_rescaling import by_short_multiplier
from quant._ops.linear.accumulator import sum_products
from quant._ops.linear.bias import Bias, add_bias, add_wide_bias
from quant._ops.recurrent.lstm.grids import Grid, scale_of
from quant._ops.recurrent.lstm.kernels import Kernel
from quant._products.integer_matmul import multiply
from quant._tensor.qarray import QArray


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
