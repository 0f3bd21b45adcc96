"""What each dtype can hold."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def has_infinity(dtype: DTypeLike) -> bool:
    """Whether a float or complex dtype has infinities. Most of 8 bits or fewer do not."""
    return bool(np.isinf(np.array(np.inf).astype(dtype)))


def has_nan(dtype: DTypeLike) -> bool:
    """Whether a dtype has a NaN. Floats of fewer than 8 bits do not."""
    return jnp.issubdtype(dtype, jnp.inexact) and bool(np.isnan(np.array(np.nan).astype(dtype)))


def identity(reduce: str, dtype: DTypeLike) -> np.ndarray:
    """The value that a reduction other than `"set"` leaves everything unchanged with."""
    if reduce in ("add", "mul"):
        return np.array(reduce == "mul", np.int8).astype(dtype)
    if dtype == jnp.bool_:
        return np.array(reduce == "min")
    if jnp.issubdtype(dtype, jnp.floating) and has_infinity(dtype):
        return np.array(np.inf if reduce == "min" else -np.inf, dtype)
    limits = jnp.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype)
    return np.array(limits.max if reduce == "min" else limits.min, dtype)
