"""Keeping XLA from computing a value again for everything that reads it."""

import jax.numpy as jnp
from jax import Array, lax

from xops.extend._arguments import ArrayLike
from xops.extend._op import op


def materialize(x: ArrayLike) -> Array:
    """`x`, computed once and kept in memory, for tables and other values that are read often.

    On a CPU it may cost a copy.
    """
    return _materialize(x)


@op("materialize")
def _materialize(x: Array) -> Array:
    return lax.optimization_barrier(x)


@_materialize.def_lowering("cpu")
def _materialize_on_cpu(x: Array) -> Array:
    # Older XLA fuses through a barrier, but not through a branch that it cannot predict.
    never = lax.neg if jnp.issubdtype(x.dtype, jnp.inexact) else lax.bitwise_not
    return lax.cond(lax.optimization_barrier(jnp.array(True)), lambda x: x, never, x)


_materialize.def_transpose(0)(lambda cotangent, _: _materialize(cotangent))
