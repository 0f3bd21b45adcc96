"""TFLite Micro's int16 logistic and tanh, in the form of `gemmlowp16`'s tables.

Both interpolate one curve: the logistic function at 256 points, 1/24 apart, in 16 bits.
"""

from functools import cache

import numpy as np


@cache
def logistic_table(bits: int) -> np.ndarray:
    """`1 / (1 + exp(-x))`."""
    x = _positions(bits)
    above = np.minimum(_interpolate(abs(x), 9), 0x7FFF << 10)
    return ((np.where(x < 0, 2**25 - 1 - above, above) + 2**9) >> 10).astype(np.int16)


@cache
def tanh_table(bits: int) -> np.ndarray:
    """`tanh(x)`, which is `2 * logistic(2 * x) - 1`."""
    x = _positions(bits)
    size = _interpolate(abs(x), 8) - 2**23
    return ((np.where(x < 0, -size - 1, size) + 2**7) >> 8).astype(np.int16)


def _positions(bits: int) -> np.ndarray:
    """Three times each input, with 12 fractional bits."""
    return np.floor(np.arange(-(2**15), 2**15) * 3 * 2.0 ** (bits - 3) + 0.5).astype(int)


def _interpolate(position: np.ndarray, fraction_bits: int) -> np.ndarray:
    def logistic(index: np.ndarray) -> np.ndarray:
        return 2**16 / (1 + np.exp(-index / 24))

    # Each point is raised by half of what the line to the next one falls short by.
    index = np.arange(256)
    shortfall = logistic(index + 0.5) - (logistic(index) + logistic(index + 1)) / 2
    points = np.rint(logistic(index) + shortfall / 2)
    points[-1] = 0xFFFF
    return (np.interp(position / 2**fraction_bits, index, points) * 2**fraction_bits).astype(int)
