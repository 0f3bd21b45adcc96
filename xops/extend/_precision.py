"""What keeps a float sum accurate and finite."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

LONG_SUM = 2**12
"""The most float32 terms to add one after another. They drift by at most 1.2e-4 of their sum."""

LONE_SUM = 4 * LONG_SUM
"""The same for a sum that is not one of several stages, whose drifts would add up."""


def is_narrow_float(x: Array) -> bool:
    """Whether `x` holds floats of fewer than 32 bits."""
    return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4


def widen(x: Array) -> Array:
    """`x` in the precision that its arithmetic is done in: float32 for any narrower float."""
    return x.astype(jnp.float32) if is_narrow_float(x) else x


def may_overflow(dtype: DTypeLike, terms: int) -> bool:
    """Whether a sum of so many floats of this dtype can overflow, once they are widened."""
    wide = np.float64 if np.dtype(dtype).itemsize > 4 else np.float32
    return float(jnp.finfo(dtype).max) > float(np.finfo(wide).max) / terms
