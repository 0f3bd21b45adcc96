"""Rounding up or down at random, so that on average nothing is lost."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from xops import extend
from xops.extend import ArrayLike
from xops_grad._surrogate import graft

_OP = "stochastic_round"


@extend.public("key", "x")
def stochastic_round(key: Array, x: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """Round to one of the two neighbours of `x`, with the chances that make its mean `x`.

    The derivative is 1. A value that needs no rounding is kept, as are NaN and the infinities.
    One beyond the range of `dtype` converts as `astype` does. Chances are exact to `2**-32`.

    Args:
        key: One random key.
        x: Real array. It must hold floats if `dtype` is given.
        dtype: The float dtype to round to, such as `jnp.bfloat16`. By default, `x` is rounded to
            whole numbers and keeps its dtype.

    Examples:
        >>> y = xops_grad.stochastic_round(jax.random.key(0), jnp.full(100_000, 2.3))
        >>> jnp.unique(y).tolist(), round(float(y.mean()), 2)
        ([2.0, 3.0], 2.3)
    """
    key, x = _as_key(key), jnp.asarray(x)
    extend.check_real(_OP, "x", x)
    if dtype is None and not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    target = x.dtype if dtype is None else _as_float_dtype(dtype, x)
    wide = lax.stop_gradient(x).astype(np.float64 if x.dtype == np.float64 else np.float32)
    noise = jax.random.bits(key, x.shape, f"uint{8 * wide.itemsize}")
    rounded = _to_whole(wide, noise) if dtype is None else _to_float(wide, noise, target)
    return graft(rounded.astype(target), x)


def _as_key(key: Array) -> Array:
    """A typed key, from one of those or from its raw words."""
    key = jnp.asarray(key)
    if key.dtype == np.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(key)
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key) or key.ndim != 0:
        raise TypeError(
            f"{_OP}: `key` must be one random key, got dtype {key.dtype} and shape {key.shape}. "
            "Make one with jax.random.key(seed), and pass it first."
        )
    return key


def _as_float_dtype(dtype: DTypeLike, x: Array) -> np.dtype:
    try:
        is_signed_float = jnp.issubdtype(dtype, jnp.floating) and float(jnp.finfo(dtype).min) < 0
    except TypeError:
        is_signed_float = False
    if not is_signed_float:
        raise TypeError(
            f"{_OP}: `dtype` must be a float dtype with a sign, got {dtype!r}. For integers, "
            "leave it out and convert the result."
        )
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{_OP}: `x` must hold floats if `dtype` is given, got dtype {x.dtype}.")
    return jax.dtypes.canonicalize_dtype(dtype)


def _to_whole(x: Array, noise: Array) -> Array:
    """Round magnitudes, whose fractions are exact where those of negative numbers are not."""
    whole = jnp.floor(abs(x))
    chance = ((abs(x) - whole) * 2.0 ** (8 * noise.itemsize)).astype(noise.dtype)
    return jnp.copysign(jnp.where(noise < chance, whole + 1, whole), x)


def _to_float(x: Array, noise: Array, dtype: np.dtype) -> Array:
    """Add noise to the bits that `dtype` lacks, so that they may carry, and then clear them."""
    source, target = jnp.finfo(x.dtype), jnp.finfo(dtype)
    if target.nmant >= source.nmant:
        return x
    lacking = np.array(2 ** (source.nmant - target.nmant) - 1, noise.dtype)
    bits = lax.bitcast_convert_type(x, noise.dtype) + (noise & lacking)
    rounded = lax.bitcast_convert_type(bits & ~lacking, x.dtype)
    if target.minexp > source.minexp:  # Its subnormals are evenly spaced.
        step = float(target.smallest_subnormal)
        is_subnormal = abs(x) < float(target.smallest_normal)
        rounded = jnp.where(is_subnormal, _to_whole(x / step, noise) * step, rounded)
    return jnp.where(abs(x) <= float(target.max), rounded, x)
