"""Exact comparison of values with edges of any real dtype, as a comparison of integers."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def at_least_32_bits(x: Array) -> Array:
    """The same values in a dtype of at least 32 bits."""
    return x if x.itemsize >= 4 else x.astype(jnp.float32 if _is_float(x) else jnp.int32)


def key(x: Array) -> Array:
    """Integers in the order of `x`. The two zeros are equal, and every NaN comes last."""
    x = at_least_32_bits(x)
    if not _is_float(x):
        return x
    integer = np.dtype(f"i{x.itemsize}")
    infinity = np.array(np.inf, x.dtype).view(integer)
    bits = lax.bitcast_convert_type(x, integer)
    size = bits & np.array(np.iinfo(integer).max, integer)
    return jnp.where(size > infinity, infinity + 1, jnp.where(bits < 0, -size, size))


def from_key(keys: Array, dtype: np.dtype) -> Array:
    """The reverse of `key`, for a dtype of at least 32 bits."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return keys
    bits = jnp.where(keys < 0, -keys | _limits(keys.dtype)[0], keys)
    values = lax.bitcast_convert_type(bits, dtype)
    return jnp.where(values == values, values, np.nan)  # The key of NaN spells a signalling one.


def comparable(x: Array, edges: Array, inclusive: Any) -> tuple[Array, Array, Array | None]:
    """Restate "`x` is past an edge" as `keys > threshold`, doing the work on the edges.

    Args:
        x: The values.
        edges: The edges.
        inclusive: Whether a value equal to the edge is past it: a bool, or one for each edge.

    Returns:
        The keys of `x` and the thresholds. For integer `x`, also which edges even the lowest
        integer is past, which no threshold can express.
    """
    x, edges = at_least_32_bits(x), at_least_32_bits(edges)
    if _is_float(x) and _is_float(edges) and edges.itemsize > x.itemsize:
        x = x.astype(edges.dtype)
    near, below, above = _nearest(edges, x.dtype)
    inclusive = below | (inclusive & ~above)
    if _is_float(x):
        return key(x), key(near) - inclusive.astype(f"i{x.itemsize}"), None
    lowest = near == _limits(x.dtype)[0]
    thresholds = near - (inclusive & ~lowest).astype(x.dtype)
    return x, thresholds, inclusive & lowest


def _nearest(edges: Array, dtype: Any) -> tuple[Array, Array, Array]:
    """A neighbour of each edge in `dtype`, and whether the edge is below it or above it."""
    if jnp.issubdtype(dtype, jnp.floating):
        near = edges.astype(dtype)
        if _is_float(edges):
            return near, jnp.zeros(edges.shape, bool), jnp.zeros(edges.shape, bool)
        back, _, overflows = _nearest(near, edges.dtype)
        return near, (edges < back) | overflows, edges > back

    low, high = _limits(dtype)
    if not _is_float(edges):
        own_low, own_high = _limits(edges.dtype)
        shared = np.array([max(int(low), int(own_low)), min(int(high), int(own_high))], edges.dtype)
        inside = jnp.clip(edges, *shared)
        return inside.astype(dtype), edges < inside, edges > inside

    overflows = ~(edges < float(int(high) + 1))  # A power of two, so exact. NaN overflows too.
    whole = jnp.where(overflows, 0, jnp.maximum(jnp.trunc(edges), float(low)))
    near = jnp.where(overflows, high, whole.astype(dtype))
    return near, key(edges) < key(whole), key(edges) > key(whole)


def _limits(dtype: Any) -> np.ndarray:
    return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)
