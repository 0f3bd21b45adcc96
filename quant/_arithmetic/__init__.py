"""The exact integer and float32 arithmetic that the runtimes' rules are made of.

Scales are positive, normal float32 values. Known scales are worked out on the host, so they add
nothing to a graph. Nothing here has a derivative.
"""

from quant._arithmetic.ratios import (
    Float64,
    Multiplier,
    known_multiplier,
    multiplier,
    ratio32,
    ratio64,
)
from quant._arithmetic.rescaling import (
    LIMIT,
    Factor,
    FactorRule,
    nearest_away,
    nearest_even,
    rescale,
    round_twice,
)
from quant._arithmetic.words import high_multiply, rounding_shift, unchecked_shift

__all__ = [
    "LIMIT",
    "Factor",
    "FactorRule",
    "Float64",
    "Multiplier",
    "high_multiply",
    "known_multiplier",
    "multiplier",
    "nearest_away",
    "nearest_even",
    "ratio32",
    "ratio64",
    "rescale",
    "round_twice",
    "rounding_shift",
    "unchecked_shift",
]
