"""A bias: int32 codes at the scale of the accumulator."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import xops
from quant._ops.operands import at_rank, namespace, on_host
from quant._runtimes import RUNTIMES
from quant._tensor.params import broadcasts_to
from quant._tensor.qarray import QArray
from xops import extend
from xops.extend import materialize

_MIN, _MAX = -(2**31), 2**31 - 1


class Bias(NamedTuple):
    """A bias whose int32 `codes` give the value and whose float `real` takes the gradient.

    Codes beyond `2**24` do not survive a round trip through float32, so a model keeps both.
    """

    codes: Any
    real: Any


def quantize_bias(real: Any, a_scale: Any, b_scale: Any, runtime: str) -> Array:
    """`round(real / (a_scale * b_scale))` in float32, as int32. It saturates, and NaN gives 0."""
    floats = (jnp.asarray(x, jnp.float32) for x in (real, a_scale, b_scale))
    real, a_scale, b_scale = map(lax.stop_gradient, floats)
    ratio = extend.exact_divide(real, extend.exact_multiply(a_scale, b_scale))
    ratio = xops.round(jnp.where(ratio == ratio, ratio, 0), mode=RUNTIMES[runtime].tie)
    codes = jnp.clip(ratio, -(2.0**31), 2.0**31 - 128).astype(jnp.int32)
    return materialize(jnp.where(ratio < 2.0**31, codes, _MAX))


def split_bias(op: str, bias: Any) -> Bias:
    """Whatever was passed as `bias`, with `None` for the parts that it lacks."""
    if bias is None or isinstance(bias, Bias):
        return bias or Bias(None, None)
    if isinstance(bias, QArray):
        raise TypeError(
            f"{op}: `bias` must be a float array or int32 codes, got a QArray. Dequantize it."
        )
    if not isinstance(bias, jax.Array):
        value = extend.known(bias)
        bias = jnp.asarray(bias) if value is None else value
    if jnp.issubdtype(bias.dtype, jnp.floating):
        return Bias(None, bias)
    if bias.dtype not in (np.int32, np.int64):
        raise TypeError(
            f"{op}: `bias` must be a float array or int32 codes, got dtype {bias.dtype}. Convert "
            "real values to float32, and codes to int32."
        )
    if bias.dtype == np.int64:
        value = extend.known(bias)
        if value is not None and (wide := (value < _MIN) | (value > _MAX)).any():
            raise ValueError(f"{op}: the codes in `bias` must fit int32, got {value[wide][0]}.")
        bias = bias.clip(_MIN, _MAX).astype(np.int32)
    return Bias(bias, None)


def complete_bias(op: str, bias: Bias, shape: tuple[int, ...], *scales_and_runtime: Any) -> Bias:
    """A checked bias at the result's rank, on the host if known, quantized if it has no codes."""
    for own in (np.shape(part) for part in bias if part is not None):
        if not broadcasts_to(own, shape):
            raise ValueError(
                f"{op}: `bias` must broadcast to the shape of the result, got shapes {own} and "
                f"{shape}. Give it one value for each output channel."
            )
    bias = jax.tree.map(lambda part: at_rank(on_host(part), len(shape)), bias)
    if bias.codes is not None or bias.real is None:
        return bias
    codes = quantize_bias(bias.real, *scales_and_runtime)
    return Bias(codes, jnp.where((codes > _MIN) & (codes < _MAX), bias.real, 0))


def add_bias(total: Array, codes: Any, terms: int) -> Array:
    """Add codes to a sum of that many products, saturating where int32 would wrap."""
    xp = namespace(codes)
    if xp is jnp or abs(codes.astype(np.int64)).max(initial=0) + terms * 255**2 > _MAX:
        total = jnp.clip(total, _MIN - xp.minimum(codes, 0), _MAX - xp.maximum(codes, 0))
    return total + codes
