"""Keeping float32 intermediates in range when scales are tiny or huge.

Multiplying by a power of two changes no rounding, and the power is 1 for ordinary scales.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arithmetic.host import AnyArray, namespace
from xops.extend import ArrayLike, exact_multiply

TINY, HUGE = np.finfo(np.float32).tiny, np.finfo(np.float32).max
"""The least and the greatest normal float32. XLA reads anything below `TINY` as zero."""

_UP, _DOWN, _ONE = np.float32(2.0**64), np.float32(2.0**-64), np.float32(1)


def moderating_power(scale: AnyArray) -> AnyArray:
    """The power of two that brings `scale` between `2**-64` and `2**64`."""
    xp = namespace(scale)
    return xp.where(scale > _UP, _DOWN, xp.where(scale < _DOWN, _UP, _ONE))


def lifted_product(a: ArrayLike, b: ArrayLike) -> tuple[Array, Array]:
    """`a * b * lift` and `lift`, a power of two that keeps the product from underflowing."""
    lift = jnp.where(exact_multiply(a, b) < TINY, _UP, _ONE)
    return exact_multiply(exact_multiply(a, lift), b), lift


def saturate(x: Array) -> Array:
    """Replace each infinity by the nearest finite float32."""
    return jnp.clip(x, -HUGE, HUGE)
