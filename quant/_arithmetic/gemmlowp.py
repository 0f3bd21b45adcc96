"""Transcendental functions in 32-bit fixed point, with the bits that gemmlowp gives.

A number with `bits` integer bits is stored as `real * 2**(31 - bits)`.
"""

import math

import jax.numpy as jnp
from jax import Array

from quant._arithmetic import Multiplier, high_multiply, rounding_shift

ONE = 2**31 - 1
"""The closest to 1 with no integer bits."""


def _constant(real: float, bits: int = 0) -> int:
    return round(real * 2 ** (31 - bits))


def _shift_left(x: Array, n: int) -> Array:
    return jnp.where(x > ONE >> n, ONE, x << n)


def radius(by: Multiplier, bits: int) -> Array:
    """How many steps a multiplier can take before its product needs more than `bits` bits."""
    return jnp.int32(_constant(2**bits - 1, bits)) >> jnp.clip(by.exponent, 0, 31)


def exp(x: Array, bits: int) -> Array:
    """`exp(x)` for `x <= 0`: a quartic within a quarter, times a factor for each higher bit."""
    quarter = _constant(1 / 4, bits)
    within = (x & quarter - 1) - quarter
    t = (within << bits) + _constant(1 / 8)
    square = high_multiply(t, t)
    higher = rounding_shift(high_multiply(square, square), 2) + high_multiply(square, t)
    series = t + rounding_shift(high_multiply(higher, _constant(1 / 3)) + square, 1)
    result = _constant(math.exp(-1 / 8)) + high_multiply(series, _constant(math.exp(-1 / 8)))
    for bit in range(bits + 2):
        scaled = high_multiply(result, _constant(math.exp(-(2**bit) / 4)))
        result = jnp.where((within - x) & quarter << bit, scaled, result)
    return jnp.where(x == 0, ONE, result)


def _two_over_one_plus(x: Array) -> Array:
    """`2 / (1 + x)` with two integer bits, by three Newton iterations."""
    half = (x >> 1) + _constant(1 / 2)
    guess = _constant(48 / 17, 2) + high_multiply(half, _constant(-32 / 17, 2))
    for _ in range(3):
        guess += high_multiply(guess, _constant(1, 2) - high_multiply(half, guess)) << 2
    return guess


def one_over_one_plus(x: Array) -> Array:
    """`1 / (1 + x)` for `x` in `[0, 1)`."""
    return _shift_left(_two_over_one_plus(x), 1)


def logistic(x: Array, bits: int) -> Array:
    """`1 / (1 + exp(-x))`."""
    above = one_over_one_plus(exp(-abs(x), bits))
    return jnp.where(x == 0, _constant(1 / 2), jnp.where(x > 0, above, ONE - above))


def tanh(x: Array, bits: int) -> Array:
    """`tanh(x)`. Reading `x` with one more integer bit doubles it."""
    size = _two_over_one_plus(exp(-abs(x), bits + 1)) - _constant(1, 2)
    return jnp.sign(x) * _shift_left(size, 2)
