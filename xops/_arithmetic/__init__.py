"""Elementwise arithmetic that equals NumPy's bit for bit."""

from xops._arithmetic.angles import deg2rad, rad2deg
from xops._arithmetic.division import divmod, floor_divide, fmod, remainder
from xops._arithmetic.rounding import ceil, floor, round, trunc

__all__ = [
    "ceil",
    "deg2rad",
    "divmod",
    "floor",
    "floor_divide",
    "fmod",
    "rad2deg",
    "remainder",
    "round",
    "trunc",
]
