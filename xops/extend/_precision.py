"""What keeps a float sum accurate and finite."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from xops._compiler import tricks

LONG_SUM = 2**12
"""The most float32 terms to add one after another. They drift by at most 2.5e-4 of their size.

A longer sum is taken in stages, as a sum of partial sums. Four stages stay within 1e-3.
"""

SINGLE_STAGE_SUM = 4 * LONG_SUM
"""The most terms of a sum that has one stage only, and so may use up the whole of that 1e-3."""


def is_narrow_float(dtype: DTypeLike) -> bool:
    """Whether `dtype` is a float of fewer than 32 bits."""
    return jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The dtype that arithmetic on `dtype` is done in: float32 for any narrower float.

    Args:
        dtype: That of the operands.

    Examples:
        >>> xops.extend.accumulator(jnp.bfloat16)
        dtype('float32')
    """
    return np.dtype(np.float32 if is_narrow_float(dtype) else dtype)


def float_dtype(x: Array) -> np.dtype:
    """The dtype of `x` if it is a float, and otherwise the float that its means would have."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x.dtype
    return np.dtype(np.float64 if x.dtype.itemsize == 8 else np.float32)


def widen(x: Array) -> Array:
    """`x` in its `accumulator` dtype."""
    return x.astype(jnp.float32) if is_narrow_float(x.dtype) else x


def narrow(x: Array, dtype: DTypeLike) -> Array:
    """The reverse of `widen`, with its rounding kept even if a reader widens the result again."""
    return x if x.dtype == dtype else tricks.rounded(tricks.opaque(x.astype(dtype)))


def may_overflow(dtype: DTypeLike, terms: int) -> bool:
    """Whether a sum of so many floats of this dtype can overflow, once they are widened."""
    return float(jnp.finfo(dtype).max) > float(jnp.finfo(accumulator(dtype)).max) / terms


def power_of_two(size: Array) -> Array:
    """The power of two at or below `size`, within the range where its inverse is exact."""
    info, integer = jnp.finfo(size.dtype), np.dtype(f"i{size.itemsize}")
    exponent = size.view(integer) & np.array(np.inf, size.dtype).view(integer)
    return jnp.clip(exponent.view(size.dtype), info.tiny, 1 / info.tiny)
