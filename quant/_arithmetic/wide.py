"""64-bit integers as two 32-bit words, for the sums of int16 codes.

XLA gives zero for a shift by 32 or more, and so for one by a difference that wrapped around.
"""

from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._numerics import AnyArray

Integers = TypeVar("Integers", Array, AnyArray)


class Wide(NamedTuple):
    """`high * 2**32 + low`, for int32 `high` and uint32 `low`."""

    high: Array
    low: Array


def split_bytes(x: Integers) -> tuple[Integers, Integers]:
    """The signed high byte and the unsigned low byte of int16 values, in the dtype of `x`."""
    return x >> 8, x & 0xFF


def widen(x: Array) -> Wide:
    """The value of int32 `x`."""
    return Wide(x >> 31, x.astype(jnp.uint32))


def narrow(x: Wide) -> Array:
    """`x` in int32, saturating."""
    low = x.low.astype(jnp.int32)
    return jnp.where(x.high == low >> 31, low, (x.high >> 31) ^ (2**31 - 1))


def to_float32(x: Wide) -> Array:
    """`x`, within a unit in the last place."""
    low = x.low.astype(jnp.int32)
    return (x.high - (low >> 31)).astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)


def add(a: Wide, b: Wide) -> Wide:
    low = a.low + b.low
    return Wide(a.high + b.high + (low < a.low).astype(jnp.int32), low)


def negate_where(negate: Array, x: Wide) -> Wide:
    high = ~x.high + (x.low == 0).astype(jnp.int32)
    return Wide(jnp.where(negate, high, x.high), jnp.where(negate, -x.low, x.low))


def multiply(x: Wide, factor: AnyArray) -> Wide:
    """`x` times an int32 that is not negative."""
    carried, low = wide_multiply(x.low, jnp.asarray(factor, jnp.uint32))
    return Wide(x.high * factor + carried.astype(jnp.int32), low)


def clip(x: Wide, bits: int) -> Wide:
    """`x`, or a number that `bits` bits hold and is within `2**32` of their end."""
    return Wide(jnp.clip(x.high, -(2 ** (bits - 33)), 2 ** (bits - 33) - 1), x.low)


def leading_zeros(x: Wide) -> Array:
    return jnp.where(x.high == 0, 32 + lax.clz(x.low).astype(jnp.int32), lax.clz(x.high))


def shift_left(x: Wide, n: Array | int) -> Wide:
    """`x * 2**n`, for `0 <= n < 64`."""
    n = jnp.asarray(n, jnp.uint32)
    high = x.high.astype(jnp.uint32) << n | x.low >> (32 - n) | x.low << (n - 32)
    return Wide(high.astype(jnp.int32), x.low << n)


def shift_right(x: Wide, n: AnyArray | int) -> Wide:
    """`floor(x / 2**n)`, for `0 <= n < 64`."""
    count = jnp.asarray(n, jnp.uint32)
    near = x.low >> count | x.high.astype(jnp.uint32) << (32 - count)
    far = (x.high >> jnp.maximum(n - 32, 0)).astype(np.uint32)
    return Wide(x.high >> jnp.minimum(n, 31), jnp.where(count < 32, near, far))


def join_bytes(high: Wide, low: Wide) -> Wide:
    """`256 * high + low`: a linear function of int16 values, from that of each of their bytes."""
    return add(shift_left(high, 8), low)


def wide_multiply(a: Array, b: Array) -> tuple[Array, Array]:
    """The high and low words of the product of two uint32."""
    a1, a0, b1, b0 = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + ((a0 * b1 + (middle & 0xFFFF)) >> 16), a * b
