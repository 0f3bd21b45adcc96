"""A bias: int32 or int64 codes at the scale of the accumulator."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import xops
from quant._arithmetic import wide
from quant._arithmetic.wide import Wide
from quant._numerics import (
    INT32_MAX,
    INT32_MIN,
    AnyArray,
    at_rank,
    broadcasts_to,
    lifted_product,
    namespace,
    on_host,
)
from quant._tensor.formats import QUANTIZERS
from quant._tensor.qarray import QArray
from quant._tensor.validity import checked_array
from xops import extend
from xops.extend import ArrayLike, materialize


class Bias(NamedTuple):
    """A bias whose int32 `codes` give the value and whose float `real` takes the gradient.

    Codes beyond `2**24` do not survive a round trip through float32, so a model keeps both. An
    int64 bias, which only int16 activations take, has its low words in `codes` and the others in
    `high`.
    """

    codes: AnyArray | None
    real: AnyArray | None
    high: AnyArray | None = None


_WIDE_BITS = 61
"""An int64 bias saturates at this many bits, which leaves room for any sum of products."""


def quantize_bias(real: ArrayLike, a_scale: ArrayLike, b_scale: ArrayLike, runtime: str) -> Array:
    """`round(real / (a_scale * b_scale))` in float32, as int32. It saturates, and NaN gives 0."""
    ratio = _count_steps(real, a_scale, b_scale, runtime)
    codes = jnp.clip(ratio, -(2.0**31), 2.0**31 - 128).astype(jnp.int32)
    return materialize(jnp.where(ratio < 2.0**31, codes, INT32_MAX))


def quantize_wide_bias(
    real: ArrayLike, a_scale: ArrayLike, b_scale: ArrayLike, runtime: str
) -> Bias:
    """`quantize_bias` to int64. Where it saturates, `real` takes no gradient."""
    ratio, largest = _count_steps(real, a_scale, b_scale, runtime), 2.0 ** (_WIDE_BITS - 1)
    size = jnp.minimum(abs(ratio), largest)
    high = jnp.floor(size * 2.0**-32)
    words = Wide(high.astype(jnp.int32), (size - high * 2.0**32).astype(jnp.uint32))
    high, low = (
        materialize(word.astype(jnp.int32)) for word in wide.negate_where(ratio < 0, words)
    )
    return Bias(low, jnp.where(size < largest, jnp.asarray(real), 0), high)


def _count_steps(real: ArrayLike, a_scale: ArrayLike, b_scale: ArrayLike, runtime: str) -> Array:
    floats = (jnp.asarray(x, jnp.float32) for x in (real, a_scale, b_scale))
    real, a_scale, b_scale = map(lax.stop_gradient, floats)
    scale, lift = lifted_product(a_scale, b_scale)
    ratio = extend.exact_divide(extend.exact_multiply(real, lift), scale)
    return xops.round(jnp.where(ratio == ratio, ratio, 0), mode=QUANTIZERS[runtime].tie)


def split_bias(op: str, bias: ArrayLike | Bias | None, takes_int64: bool = False) -> Bias:
    """Whatever was passed as `bias`, with `None` for the parts that it lacks.

    Unless the op `takes_int64`, such codes must fit int32.
    """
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
    if bias.dtype == np.int64 and takes_int64:
        return Bias(bias.astype(np.int32), None, (bias >> 32).astype(np.int32))
    if bias.dtype == np.int64:
        value = extend.known(bias)
        if value is not None and (over := (value < INT32_MIN) | (value > INT32_MAX)).any():
            raise ValueError(f"{op}: the codes in `bias` must fit int32, got {value[over][0]}.")
        bias = bias.clip(INT32_MIN, INT32_MAX).astype(np.int32)
    return Bias(bias, None)


def complete_bias(
    op: str,
    bias: Bias,
    shape: tuple[int, ...],
    a_scale: AnyArray,
    b_scale: AnyArray,
    runtime: str,
    takes_int64: bool = False,
) -> Bias:
    """A checked bias at the result's rank, on the host if known, quantized if it has no codes."""
    if bias.high is not None and not takes_int64:
        raise TypeError(f"{op}: an int64 `bias` needs int16 activations, got 8-bit ones.")
    _check_shape(op, bias, shape)
    bias = jax.tree.map(lambda part: at_rank(on_host(part), len(shape)), bias)
    if bias.codes is not None or bias.real is None:
        return bias
    if takes_int64:
        return quantize_wide_bias(bias.real, a_scale, b_scale, runtime)
    codes = quantize_bias(bias.real, a_scale, b_scale, runtime)
    return Bias(codes, jnp.where((codes > INT32_MIN) & (codes < INT32_MAX), bias.real, 0))


def add_real_bias(op: str, real: Array, bias: Bias, step: Callable[[], AnyArray]) -> Array:
    """Add a bias to a float product. `step()` gives what one of its codes stands for."""
    _check_shape(op, bias, real.shape)
    if bias.real is not None:
        return real + jnp.asarray(bias.real, jnp.float32)
    if bias.codes is None:
        return real
    return real + wide.to_float32(_words(bias)) * step()


def _check_shape(op: str, bias: Bias, shape: tuple[int, ...]) -> None:
    for own in (np.shape(part) for part in bias if part is not None):
        if not broadcasts_to(own, shape):
            raise ValueError(
                f"{op}: `bias` must broadcast to the shape of the result, got shapes {own} and "
                f"{shape}. Give it one value for each output channel."
            )


def add_bias(total: Array, codes: AnyArray, largest: int) -> Array:
    """Add codes to a total of magnitude up to `largest`, saturating where int32 would wrap."""
    xp = namespace(codes)
    if xp is jnp or np.abs(codes.astype(np.int64)).max(initial=0) + largest > INT32_MAX:
        total = jnp.clip(total, INT32_MIN - xp.minimum(codes, 0), INT32_MAX - xp.maximum(codes, 0))
    return total + codes


def add_wide_bias(total: Wide, bias: Bias) -> Wide:
    """Add the int32 or int64 codes of a bias, if it has any."""
    return total if bias.codes is None else wide.add(total, _words(bias))


def _words(bias: Bias) -> Wide:
    words = wide.widen(jnp.asarray(bias.codes))
    if bias.high is not None:
        words = wide.clip(Wide(jnp.asarray(bias.high), words.low), _WIDE_BITS)
    return words
