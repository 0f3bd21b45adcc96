"""Between real values and codes."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

import xops
from quant._numerics import HUGE, AnyArray, moderating_power
from quant._tensor.formats import code_type
from quant._tensor.params import QParams, with_scale
from xops import extend
from xops.typing import RoundMode


class Quantizer(NamedTuple):
    """How a runtime quantizes a float, whatever the width of the codes.

    Attributes:
        tie: Where a tie goes, as a mode of `xops.round`.
        reciprocal: Whether it multiplies by `1 / scale` instead of dividing.
    """

    tie: RoundMode
    reciprocal: bool


QUANTIZERS = {
    "litert_reference": Quantizer(tie="half_away", reciprocal=False),
    "litert_xnnpack": Quantizer(tie="half_even", reciprocal=True),
    "tflite_micro": Quantizer(tie="half_away", reciprocal=False),
    "onnxruntime": Quantizer(tie="half_even", reciprocal=False),
}


def count_steps(x: Array, scale: AnyArray, dtype: np.dtype, runtime: str) -> Array:
    """`round(x / scale)` in int32, cut off well beyond any code of this dtype. NaN gives 0."""
    quantizer, cutoff = QUANTIZERS[runtime], code_type(dtype).cutoff
    x, scale = lax.stop_gradient((x.astype(jnp.float32), scale))
    if quantizer.reciprocal:
        shrink = jnp.where(scale > 2.0**126, np.float32(0.25), 1)  # Or `1 / scale` is subnormal.
        ratio = extend.exact_multiply(x, extend.exact_divide(1.0, scale * shrink)) * shrink
    else:
        ratio = extend.exact_divide(x, scale)
    ratio = jnp.where(ratio == ratio, jnp.clip(ratio, -cutoff, cutoff), 0)
    return xops.round(ratio, mode=quantizer.tie).astype(jnp.int32)


def encode(x: Array, params: QParams) -> Array:
    """The int32 codes of `x`, not yet clamped."""
    return count_steps(x, params.scale, params.dtype, params.runtime) + params.zero_point


def encode_covered(x: Array, params: QParams) -> Array:
    """`encode` under parameters that were chosen to cover the finite values of `x`.

    Rounding the zero point can push the maximum a code too far. That is no clipping.
    """
    codes = encode(x, params)
    return jnp.where(jnp.isfinite(x), jnp.clip(codes, params.qmin, params.qmax), codes)


def steps(codes: Array, params: QParams) -> Array:
    """How far each code is from the zero point, in int32."""
    return codes.astype(jnp.int32) - params.zero_point


def decode(codes: Array, params: QParams, dtype: DTypeLike = jnp.float32) -> Array:
    """The real values of codes, computed in float32 and saturated to the float `dtype`.

    The code nearest to a finite value can lie half a step beyond the largest float.
    """
    real = extend.exact_multiply(steps(codes, params).astype(jnp.float32), params.scale)
    largest = min(float(jnp.finfo(dtype).max), float(HUGE))
    # XLA drops the clip if the scale is a constant too small to need it.
    may_overflow = params.scale > largest / code_type(params.dtype).cutoff
    return jnp.where(may_overflow, jnp.clip(real, -largest, largest), real).astype(dtype)


def moderate(params: QParams) -> QParams:
    """`params` with a scale far from the ends of float32, for an op that is linear in the values.

    Decoding, computing and encoding under these gives the same codes, and no sum overflows.
    """
    return with_scale(params, params.scale * moderating_power(params.scale))
