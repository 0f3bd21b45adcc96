"""The runtimes' logistic and tanh of int16 values, which give 15 fractional bits.

There are two methods. gemmlowp's works in 16-bit fixed point, where a number with `bits` integer
bits is stored as `real * 2**(15 - bits)`. The other interpolates between 256 points on the logistic
curve. A table is filled on the host, and has an entry for each int16 from the lowest up.
"""

import math
from functools import cache

import numpy as np

from quant._numerics import AnyArray, namespace

_ONE = 2**15 - 1
"""The closest to 1 with no integer bits."""


@cache
def gemmlowp_logistic_table(bits: int) -> np.ndarray:
    """`1 / (1 + exp(-x))`."""
    x = np.arange(-(2**15), 2**15)
    above = np.minimum(2 * _two_over_one_plus(_exp(-abs(x), bits)), _ONE)
    return np.select([x > 0, x < 0], [above, _ONE - above], _constant(1 / 2)).astype(np.int16)


@cache
def gemmlowp_tanh_table(bits: int) -> np.ndarray:
    """`tanh(x)`. Reading `x` with one more integer bit doubles it."""
    x = np.arange(-(2**15), 2**15)
    size = _two_over_one_plus(_exp(-abs(x), bits + 1)) - _constant(1, 2)
    return (np.sign(x) * np.minimum(4 * size, _ONE)).astype(np.int16)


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
    result = np.minimum(middle + _times(series, middle), _ONE)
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


def logistic_on_curve(position: AnyArray) -> AnyArray:
    """`1 / (1 + exp(-x))`, for an integer `position` of `3 * 2**12 * x`."""
    above = _read(position, 9).clip(None, 0x7FFF << 10)
    return (namespace(position).where(position < 0, 2**25 - 1 - above, above) + 2**9) >> 10


def tanh_on_curve(position: AnyArray) -> AnyArray:
    """`tanh(x)`, which is `2 * logistic(2 * x) - 1`."""
    size = _read(position, 8) - 2**23
    return (namespace(position).where(position < 0, -size - 1, size) + 2**7) >> 8


def _read(position: AnyArray, fraction_bits: int) -> AnyArray:
    """The curve at the magnitude of `position`."""
    xp = namespace(position)
    points, size = xp.asarray(_POINTS), xp.abs(position)
    index = (size >> fraction_bits).clip(None, 255)
    low, high = points[index], points[(index + 1).clip(None, 255)]
    return (low << fraction_bits) + (size & 2**fraction_bits - 1) * (high - low)


def _points() -> np.ndarray:
    """The curve at steps of 1/24, each raised by half of what its line to the next falls short."""
    start, middle, end = (2**16 / (1 + np.exp(-(np.arange(255) + t) / 24)) for t in (0, 0.5, 1))
    points = np.rint(start + (middle - (start + end) / 2) / 2)
    return np.append(points, 0xFFFF).astype(np.int32)


_POINTS = _points()


@cache
def micro_logistic_table(bits: int) -> np.ndarray:
    """TFLite Micro's table of `logistic_on_curve`, for inputs with so many integer bits."""
    return np.asarray(logistic_on_curve(_positions(bits)), np.int16)


@cache
def micro_tanh_table(bits: int) -> np.ndarray:
    """The same for `tanh_on_curve`."""
    return np.asarray(tanh_on_curve(_positions(bits)), np.int16)


def _positions(bits: int) -> np.ndarray:
    """Three times each input, with 12 fractional bits."""
    return np.floor(np.arange(-(2**15), 2**15) * 3 * 2.0 ** (bits - 3) + 0.5).astype(int)
