"""Rounded products and shifts of 32-bit words."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops import extend


def high_multiply(a: Any, b: Any) -> Array:
    """`floor((a * b + 2**30) / 2**31)` for int32 `a` and `b`, not both `-2**31`.

    This is gemmlowp's `SaturatingRoundingDoublingHighMul`.
    """
    return _high_multiply(*same_rank(jnp.asarray(a, jnp.int32), jnp.asarray(b, jnp.int32)))


def rounding_shift(x: Array, n: Any) -> Array:
    """`x / 2**n` with ties away from zero, for int32 `x` and `0 <= n <= 31`.

    This is gemmlowp's `RoundingDivideByPOT`.
    """
    mask = ~(-1 << n)
    return (x >> n) + ((x & mask) > (mask >> 1) - (x >> 31)).astype(jnp.int32)


def same_rank(*arrays: Any) -> list[Array]:
    """Add leading axes until the ranks agree, so that an elementwise op shards like its result."""
    rank = max(map(jnp.ndim, arrays))
    return [lax.broadcast_to_rank(x, rank) for x in arrays]


def wide_multiply(a: Array, b: Array) -> tuple[Array, Array]:
    """The high and low words of the product of two uint32."""
    a1, a0, b1, b0 = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + ((a0 * b1 + (middle & 0xFFFF)) >> 16), a * b


@extend.op("high_multiply")
def _high_multiply(a: Array, b: Array) -> Array:
    high, low = wide_multiply(a.astype(jnp.uint32), b.astype(jnp.uint32))
    signed = high.astype(jnp.int32) - (a >> 31 & b) - (b >> 31 & a)
    return 2 * signed + (((low >> 30) + 1) >> 1).astype(jnp.int32)


@_high_multiply.def_lowering("cpu")
def _high_multiply_in_int64(a: Array, b: Array) -> Array:
    with jax.enable_x64(True):
        # Left a constant, `b` is widened ahead of time, and the product takes three multiplies.
        b = lax.optimization_barrier(b)
        return ((a.astype(jnp.int64) * b.astype(jnp.int64) + 2**30) >> 31).astype(jnp.int32)


_high_multiply.def_shape(jnp.multiply)
