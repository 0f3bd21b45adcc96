"""A fused multiply-add, which XLA neither offers nor promises."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from quant._fixed_point.words import same_rank
from xops import extend


def fused_multiply_add(code: Any, factor: Array, addend: Array) -> Array:
    """`code * factor + addend` in float32, rounded once, for a whole `code` of at most 8 bits."""
    return _fused_multiply_add(*same_rank(code.astype(jnp.float32), factor, addend))


@extend.op("fused_multiply_add")
def _fused_multiply_add(code: Array, factor: Array, addend: Array) -> Array:
    """Boldo and Melquiond's sum of three floats, which rounds the small part to odd."""
    # XLA regroups sums with constants, which would cancel the error terms.
    factor, addend = lax.optimization_barrier((factor, addend))
    top = (factor.view(jnp.int32) & -256).view(jnp.float32)
    product, product_error = _two_sum(code * top, code * (factor - top))
    total, total_error = _two_sum(addend, product)
    rest, lost = _two_sum(total_error, product_error)
    inward = ((lost < 0) != (rest < 0)).astype(jnp.int32)
    odd = ((rest.view(jnp.int32) - inward) | 1).view(jnp.float32)
    return total + jnp.where(lost == 0, rest, odd)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what rounding lost."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


_fused_multiply_add.def_shape(lambda code, factor, addend: code * factor + addend)
