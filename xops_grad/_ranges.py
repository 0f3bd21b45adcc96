"""Converting a bound to a dtype that may not reach it."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike


def saturate(bound: Array, dtype: DTypeLike) -> Array:
    """`bound`, held within the range of `dtype` if converting it could wrap or give NaN."""
    if jnp.issubdtype(dtype, jnp.integer) and jnp.issubdtype(bound.dtype, jnp.integer):
        own, other = jnp.iinfo(bound.dtype), jnp.iinfo(dtype)
        if other.min > own.min or other.max < own.max:
            return jnp.clip(bound, max(own.min, other.min), min(own.max, other.max))
    if jnp.issubdtype(dtype, jnp.floating) and not np.isinf(np.float32(np.inf).astype(dtype)):
        info = jnp.finfo(dtype)
        return jnp.clip(bound.astype(jnp.float32), float(info.min), float(info.max)).astype(dtype)
    return bound
