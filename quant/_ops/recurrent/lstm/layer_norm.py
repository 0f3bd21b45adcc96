"""The layer norm inside LiteRT's integer LSTM."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic import (
    Multiplier,
    high_multiply,
    multiplier,
    rescale,
    round_twice,
    rounding_shift,
)

NORMALIZED_SCALE = 2.0**-10
"""The scale of the normalized values, and so that of a bias over that of the gains."""


def layer_norm(x: Array, gains: Array, gain_scale: float, bias: Array) -> Array:
    """Normalize rows of int16 values, giving unclamped codes at the scale `2**-12`.

    `gains` is a vector, and `bias` is one row.
    """
    count, total = np.int32(x.shape[-1]), x.sum(-1, jnp.int32, keepdims=True)
    mean = (lax.div(total, count) << 10) + lax.div(lax.rem(total, count) << 10, count)
    variance = _variance(x, mean)
    guard = max(int(np.float32(10_000 * min(gain_scale, 1e5))), 1)
    by = _inverse_square_root(jnp.where(variance < 1, guard, variance))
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


def _inverse_square_root(x: Array) -> Multiplier:
    """`1 / sqrt(x)` for a positive int32, by five Newton iterations with three integer bits."""
    pairs = ((lax.clz(x) - 1) >> 1) - 1  # So many pairs of bits bring it to [2**27, 2**29).
    half = rounding_shift(jnp.where(pairs < 0, x >> 2, x << 2 * pairs) >> 1, 1)
    guess = jnp.full_like(x, 2**28)
    for _ in range(5):
        cube = high_multiply(high_multiply(guess, guess), guess) << 6
        guess = (high_multiply(guess, 3 * 2**27) - high_multiply(half, cube)) << 3
    mantissa = high_multiply(guess, round(2**30.5)) << jnp.maximum(pairs - 11, 0)
    return Multiplier(jnp.where(x == 1, 2**31 - 1, mantissa), jnp.minimum(pairs - 11, 0))
