"""Rounded products and shifts of 32-bit words."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from quant._numerics import AnyArray
from xops.extend import ArrayLike


@jax.jit
def high_multiply(a: ArrayLike, b: ArrayLike) -> Array:
    """`floor((a * b + 2**30) / 2**31)` for int32 `a` and `b`, not both `-2**31`.

    This is gemmlowp's `SaturatingRoundingDoublingHighMul`. Products of 16-bit halves need no
    int64, and fill a vector twice as well.
    """
    a, b = jnp.asarray(a, jnp.int32), jnp.asarray(b, jnp.int32)
    a1, a0, b1, b0 = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a1 * b0 + (a0 * b0 >> 16 & 0xFFFF)
    return a1 * (2 * b1) + (middle >> 15) + ((a0 * b1 + (middle & 0x7FFF) + 2**14) >> 15)


def rounding_shift(x: Array, n: AnyArray | int) -> Array:
    """`x / 2**n` with ties away from zero, for int32 `x` and `0 <= n <= 31`.

    This is gemmlowp's `RoundingDivideByPOT`.
    """
    mask = ~(-1 << n)
    return (x >> n) + ((x & mask) > (mask >> 1) - (x >> 31)).astype(jnp.int32)


def same_rank(*arrays: AnyArray) -> list[Array]:
    """Add leading axes until the ranks agree, so that an elementwise op shards like its result."""
    rank = max(map(jnp.ndim, arrays))
    return [lax.broadcast_to_rank(x, rank) for x in arrays]


def wide_multiply(a: Array, b: Array) -> tuple[Array, Array]:
    """The high and low words of the product of two uint32."""
    a1, a0, b1, b0 = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + ((a0 * b1 + (middle & 0xFFFF)) >> 16), a * b


def unchecked_shift(x: Array, n: AnyArray) -> Array:
    """`rounding_shift` as the runtimes have it on x86-64, which is wrong unless `0 <= n < 32`."""
    return jnp.where(n & 32 == 0, rounding_shift(x, n & 31), (x >> (n & 31)) + (x >= 0))
