"""gemmlowp's logistic and tanh in 16-bit fixed point, as tables filled on the host.

A number with `bits` integer bits is stored as `real * 2**(15 - bits)`. A table has an entry for
each int16 from the lowest up, and its entries have no integer bits.
"""

import math
from functools import cache

import numpy as np

ONE = 2**15 - 1
"""The closest to 1 with no integer bits."""


@cache
def logistic_table(bits: int) -> np.ndarray:
    """`1 / (1 + exp(-x))`."""
    x = np.arange(-(2**15), 2**15)
    above = np.minimum(2 * _two_over_one_plus(_exp(-abs(x), bits)), ONE)
    return np.select([x > 0, x < 0], [above, ONE - above], _constant(1 / 2)).astype(np.int16)


@cache
def tanh_table(bits: int) -> np.ndarray:
    """`tanh(x)`. Reading `x` with one more integer bit doubles it."""
    x = np.arange(-(2**15), 2**15)
    size = _two_over_one_plus(_exp(-abs(x), bits + 1)) - _constant(1, 2)
    return (np.sign(x) * np.minimum(4 * size, ONE)).astype(np.int16)


def _constant(real: float, bits: int = 0) -> int:
    return round(real * 2 ** (15 - bits))


def _times(a: np.ndarray, b: np.ndarray | int) -> np.ndarray:
    return (a * b + 2**14) >> 15


def _exp(x: np.ndarray, bits: int) -> np.ndarray:
    """`exp(x)` for `x < 0`: a quartic within a quarter, times a factor for each higher bit."""
    quarter = _constant(1 / 4, bits)
    within = (x & quarter - 1) - quarter
    t = (within << bits) + _constant(1 / 8)
    square = _times(t, t)
    higher = ((_times(square, square) + 2) >> 2) + _times(square, t)
    series = t + ((_times(higher, _constant(1 / 3)) + square + 1) >> 1)
    middle = _constant(math.exp(-1 / 8))
    result = np.minimum(middle + _times(series, middle), ONE)
    for bit in range(bits + 2):
        scaled = _times(result, _constant(math.exp(-(2**bit) / 4)))
        result = np.where((within - x) & quarter << bit, scaled, result)
    return result


def _two_over_one_plus(x: np.ndarray) -> np.ndarray:
    """`2 / (1 + x)` with two integer bits, by three Newton iterations."""
    half = (x >> 1) + _constant(1 / 2)
    guess = _constant(48 / 17, 2) + _times(half, _constant(-32 / 17, 2))
    for _ in range(3):
        guess += _times(guess, _constant(1, 2) - _times(half, guess)) << 2
    return guess
