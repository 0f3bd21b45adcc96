"""Adding to a float32 histogram without drift.

Past `2**24` a float32 moves in units of 2 or more, so adding a small batch and rounding to nearest
could add nothing, for ever. Instead an addend is rounded up or down to whole units, by comparing
its fraction with a threshold that sweeps evenly over `[0, 1)` from one update to the next.

The threshold is kept in the histogram, whose layout checkpoints fix. The first bin of each sign
stands for zero, so the positive one counts for both and the negative one is free. It stays 0 until
a count reaches `2**24`.
"""

import jax.numpy as jnp
from jax import Array, lax

_SWEEP = 5184445 / 2**23
"""The golden ratio's fraction, with few enough bits that adding it never rounds."""


def split(histogram: Array) -> tuple[Array, Array]:
    """The whole counts in a stored histogram, and its threshold."""
    counts = jnp.floor(histogram)
    return counts, histogram[..., :1] - counts[..., :1]


def add(counts: Array, new: Array, threshold: Array) -> Array:
    """The histogram to store, from float32 `counts` and `new` ones, negative bins first."""
    slot = lax.broadcasted_iota(jnp.int32, new.shape, new.ndim - 1)
    counts, threshold = (lax.broadcast_to_rank(x, new.ndim) for x in (counts, threshold))
    new += jnp.where(slot == new.shape[-1] // 2, counts[..., :1] + new[..., :1], 0)
    unit = _unit(counts + new)
    whole = jnp.floor(new / unit)
    rounded = (whole + (new / unit - whole > threshold).astype(jnp.float32)) * unit
    threshold = jnp.where(unit.max(-1, keepdims=True) > 1, (threshold + _SWEEP) % 1, threshold)
    return jnp.where(slot == 0, threshold, counts + rounded)


def _unit(count: Array) -> Array:
    """The distance from `count` to the next whole number that float32 holds."""
    exponent = lax.bitcast_convert_type(count, jnp.int32) & 0x7F800000
    return jnp.maximum(lax.bitcast_convert_type(exponent, jnp.float32) * 2.0**-23, 1)
