"""LiteRT's int16 logistic and tanh, which read between 256 points on the logistic curve.

Both take `3 * 2**12 * x` in int32, and give 15 fractional bits.
"""

import numpy as np

from quant._numerics import AnyArray, namespace


def logistic(position: AnyArray) -> AnyArray:
    """`1 / (1 + exp(-x))`."""
    above = _read(position, 9).clip(None, 0x7FFF << 10)
    return (namespace(position).where(position < 0, 2**25 - 1 - above, above) + 2**9) >> 10


def tanh(position: AnyArray) -> AnyArray:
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
