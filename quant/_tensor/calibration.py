"""Choosing parameters from data."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from quant._runtimes import RUNTIMES
from quant._tensor.dispatch import public
from quant._tensor.encoding import count_steps, real_array
from quant._tensor.params import QParams, code_dtype
from xops import extend
from xops.extend import ArrayLike


@public("x")
def calibrate(
    x: ArrayLike,
    *,
    axis: int | None = None,
    symmetric: bool = False,
    dtype: DTypeLike = jnp.int8,
    runtime: str = "litert_reference",
    method: str = "minmax",
    percentile: float = 99.99,
) -> QParams:
    """Choose parameters that cover `x`."""
    extend.check_choice("calibrate", "runtime", runtime, RUNTIMES)
    extend.check_choice("calibrate", "method", method, ["minmax"])
    x = lax.stop_gradient(real_array("calibrate", x).astype(jnp.float32))
    others = None if axis is None else tuple(i for i in range(x.ndim) if i != axis % x.ndim)
    x = jnp.where(jnp.isfinite(x), x, 0)
    low, high = (f(x, others, keepdims=axis is not None, initial=0) for f in (jnp.min, jnp.max))
    return cover(low, high, symmetric, code_dtype("calibrate", dtype), runtime)


def cover(low: Array, high: Array, symmetric: bool, dtype: Any, runtime: str) -> QParams:
    """The parameters whose codes span `[low, high]`, which holds zero."""
    lowest = int(np.iinfo(dtype).min)
    if symmetric:
        scale = extend.exact_divide(jnp.maximum(-low, high), 127.0)
    else:
        scale = extend.exact_divide(high - low, 255.0)
        scale = jnp.where(scale < np.inf, scale, extend.exact_divide(high / 2 - low / 2, 127.5))
    scale = jnp.where(high > low, jnp.maximum(scale, np.finfo(np.float32).tiny), 1)
    zero_point = lowest + (128 if symmetric else -count_steps(low, scale, runtime))
    return QParams(scale, zero_point, dtype, narrow=symmetric, runtime=runtime)
