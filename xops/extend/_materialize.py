"""Keeping XLA from computing a value again for everything that reads it."""

import jax.numpy as jnp
from jax import Array, lax

from xops.extend._arguments import ArrayLike
from xops.extend._op import op


def materialize(x: ArrayLike) -> Array:
    """`x`, computed once and kept in memory, for tables and other values that are read often."""
    return _materialize(x)


@op("materialize")
def _materialize(x: Array) -> Array:
    return lax.optimization_barrier(x)


@_materialize.def_lowering("cpu")
def _materialize_on_cpu(x: Array) -> Array:
    # Older XLA fuses through a barrier, but not through a loop, even one that never runs.
    # Unlike a branch, a loop keeps its state in place.
    change = lax.neg if jnp.issubdtype(x.dtype, jnp.inexact) else lax.bitwise_not
    state = lax.optimization_barrier(jnp.array(False)), x.squeeze()
    _, stored = lax.while_loop(lambda s: s[0], lambda s: (~s[0], change(s[1])), state)
    return stored.reshape(x.shape)


_materialize.def_transpose(0)(lambda cotangent, _: _materialize(cotangent))
