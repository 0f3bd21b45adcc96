"""Arithmetic to about 46 bits without float64, on unevaluated sums of two float32."""

from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._compiler import tricks
from quant._numerics import AnyArray, same_rank
from xops.extend import ArrayLike, exact_divide, exact_multiply, op

Float32: TypeAlias = AnyArray | np.float32


class Pair(NamedTuple):
    """`high + low`, where `high` is that sum rounded to float32."""

    high: Any
    low: Any


def constant(x: float | np.ndarray) -> Pair:
    """The pair nearest to a float64."""
    high = np.float32(x)
    return Pair(high, np.float32(x - np.float64(high)))


def rounded(x: Float32) -> Array:
    """`x`, which XLA may not merge with a later sum as it would `(a + 1) + 2`."""
    return exact_multiply(x, 1)


def exact_sum(a: Array, b: Float32) -> Pair:
    """`a + b` with no error (Knuth)."""
    total = rounded(a + b)
    b_part = total - a
    return Pair(total, (a - (total - b_part)) + (b - b_part))


def exact_product(a: Float32, b: Float32) -> Pair:
    """`a * b` with no error (Dekker). Products of halves are exact, so fusing them is harmless."""
    (a1, a0), (b1, b0), product = _halves(a), _halves(b), exact_multiply(a, b)
    return Pair(product, a1 * b1 - product + a1 * b0 + a0 * b1 + a0 * b0)


def add(a: Pair, b: Pair) -> Pair:
    high, low = exact_sum(a.high, b.high)
    return _normalize(high, low + a.low + b.low)


def multiply(a: Pair, b: Pair) -> Pair:
    high, low = exact_product(a.high, b.high)
    return _normalize(high, low + exact_multiply(a.high, b.low) + exact_multiply(a.low, b.high))


def divide(a: Pair, b: Pair) -> Array:
    """`a / b`, rounded to float32."""
    first = exact_divide(a.high, b.high)
    rest = add(a, multiply(b, Pair(-first, np.float32(0))))
    return first + exact_divide(rest.high, b.high)


def multiply_add(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """`a * b + c` in float32, rounded once, which XLA neither offers nor promises."""
    return _multiply_add(*same_rank(*(jnp.asarray(x, jnp.float32) for x in (a, b, c))))


@op("fused_multiply_add")
def _multiply_add(a: Array, b: Array, c: Array) -> Array:
    """Boldo and Melquiond's sum of three floats, which rounds the small part to odd."""
    b, c = tricks.hidden_constants(b, c)  # Or the error terms would cancel.
    product = exact_product(a, b)
    total = exact_sum(c, product.high)
    rest, lost = exact_sum(total.low, product.low)
    inward = ((lost < 0) != (rest < 0)).astype(jnp.int32)
    odd = ((rest.view(jnp.int32) - inward) | 1).view(jnp.float32)
    return total.high + jnp.where(lost == 0, rest, odd)


_multiply_add.def_shape(lambda a, b, c: a * b + c)


def _halves(x: Float32) -> tuple[Array, Array]:
    top = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & -4096, jnp.float32)
    return top, rounded(x - top)


def _normalize(high: Array, low: Array) -> Pair:
    total = rounded(high + low)
    return Pair(total, low - (total - high))
