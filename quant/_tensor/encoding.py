"""From real values to codes, by a runtime's rule."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

import xops
from quant._runtimes import RUNTIMES
from quant._tensor.params import QParams
from xops import extend


def real_array(op: str, x: Any, name: str = "x") -> Array:
    """`x` as an array of real numbers. A `QArray` is dequantized."""
    if x is None or isinstance(x, QParams):
        raise TypeError(f"{op}: `{name}` must be an array, got {type(x).__name__}.")
    x = jnp.asarray(x)
    extend.check_real(op, name, x)
    return x


def count_steps(x: Array, scale: Array, runtime: str) -> Array:
    """`round(x / scale)` in int32, cut off well beyond any code. NaN gives 0."""
    rules = RUNTIMES[runtime]
    x, scale = lax.stop_gradient((x.astype(jnp.float32), scale))
    if rules.reciprocal:
        ratio = extend.exact_multiply(x, extend.exact_divide(1.0, scale))
    else:
        ratio = extend.exact_divide(x, scale)
    ratio = jnp.where(ratio == ratio, jnp.clip(ratio, -1024, 1024), 0)
    return xops.round(ratio, mode=rules.tie).astype(jnp.int32)


def encode(x: Array, params: QParams) -> Array:
    """The int32 codes of `x`, not yet clamped."""
    return count_steps(x, params.scale, params.runtime) + params.zero_point
