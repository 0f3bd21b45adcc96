"""A bias: int32 codes at the scale of the accumulator."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import xops
from quant._arithmetic.extremes import lifted_product
from quant._arithmetic.host import AnyArray, at_rank, namespace, on_host
from quant._ops.operands import INT32_MAX, INT32_MIN
from quant._tensor.encoding import QUANTIZERS
from quant._tensor.params import broadcasts_to, checked_array
from quant._tensor.qarray import QArray
from xops import extend
from xops.extend import ArrayLike, materialize


class Bias(NamedTuple):
    """A bias whose int32 `codes` give the value and whose float `real` takes the gradient.

    Codes beyond `2**24` do not survive a round trip through float32, so a model keeps both.
    """

    codes: AnyArray | None
    real: AnyArray | None


def quantize_bias(real: ArrayLike, a_scale: ArrayLike, b_scale: ArrayLike, runtime: str) -> Array:
    """`round(real / (a_scale * b_scale))` in float32, as int32. It saturates, and NaN gives 0."""
    floats = (jnp.asarray(x, jnp.float32) for x in (real, a_scale, b_scale))
    real, a_scale, b_scale = map(lax.stop_gradient, floats)
    scale, lift = lifted_product(a_scale, b_scale)
    ratio = extend.exact_divide(extend.exact_multiply(real, lift), scale)
    ratio = xops.round(jnp.where(ratio == ratio, ratio, 0), mode=QUANTIZERS[runtime].tie)
    codes = jnp.clip(ratio, -(2.0**31), 2.0**31 - 128).astype(jnp.int32)
    return materialize(jnp.where(ratio < 2.0**31, codes, INT32_MAX))


def split_bias(op: str, bias: ArrayLike | Bias | None) -> Bias:
    """Whatever was passed as `bias`, with `None` for the parts that it lacks."""
    if bias is None or isinstance(bias, Bias):
        return bias or Bias(None, None)
    if isinstance(bias, QArray):
        raise TypeError(
            f"{op}: `bias` must be a float array or int32 codes, got a QArray. Dequantize it."
        )
    if not isinstance(bias, jax.Array):
        bias = checked_array(op, "bias", bias)
    if jnp.issubdtype(bias.dtype, jnp.floating):
        return Bias(None, bias)
    if bias.dtype not in (np.int32, np.int64):
        raise TypeError(
            f"{op}: `bias` must be a float array or int32 codes, got dtype {bias.dtype}. Convert "
            "real values to float32, and codes to int32."
        )
    if bias.dtype == np.int64:
        value = extend.known(bias)
        if value is not None and (wide := (value < INT32_MIN) | (value > INT32_MAX)).any():
            raise ValueError(f"{op}: the codes in `bias` must fit int32, got {value[wide][0]}.")
        bias = bias.clip(INT32_MIN, INT32_MAX).astype(np.int32)
    return Bias(bias, None)


def complete_bias(
    op: str, bias: Bias, shape: tuple[int, ...], a_scale: AnyArray, b_scale: AnyArray, runtime: str
) -> Bias:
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
    codes = quantize_bias(bias.real, a_scale, b_scale, runtime)
    return Bias(codes, jnp.where((codes > INT32_MIN) & (codes < INT32_MAX), bias.real, 0))


def add_bias(total: Array, codes: AnyArray, largest: int) -> Array:
    """Add codes to a total of magnitude up to `largest`, saturating where int32 would wrap."""
    xp = namespace(codes)
    if xp is jnp or np.abs(codes.astype(np.int64)).max(initial=0) + largest > INT32_MAX:
        total = jnp.clip(total, INT32_MIN - xp.minimum(codes, 0), INT32_MAX - xp.maximum(codes, 0))
    return total + codes
