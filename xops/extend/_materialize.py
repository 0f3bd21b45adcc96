"""Keeping XLA from computing a value again for everything that reads it."""

import jax.numpy as jnp
from jax import Array, lax

from xops.extend._arguments import ArrayLike
from xops.extend._op import op

_CHEAP_COPY = 2**16


def materialize(x: ArrayLike) -> Array:
    """`x`, computed once and kept in memory, for tables and other values that are read often."""
    return _materialize(x)


@op("materialize")
def _materialize(x: Array) -> Array:
    return lax.optimization_barrier(x)


@_materialize.def_lowering("cpu")
def _materialize_on_cpu(x: Array) -> Array:
    # Older XLA fuses through a barrier, but not through control flow that it cannot predict.
    never = lax.optimization_barrier(jnp.array(False))
    change = lax.neg if jnp.issubdtype(x.dtype, jnp.inexact) else lax.bitwise_not
    if isinstance(x.size, int) and x.size * x.dtype.itemsize <= _CHEAP_COPY:
        return lax.cond(never, change, lambda x: x, x)
    # A branch copies its result. A loop keeps its state in place, unless axes of size 1 let XLA
    # choose another layout for it.
    state = never, x.reshape([n for n in x.shape if n != 1])
    _, stored = lax.while_loop(lambda s: s[0], lambda s: (~s[0], change(s[1])), state)
    return stored.reshape(x.shape)


_materialize.def_transpose(0)(lambda cotangent, _: _materialize(cotangent))
