"""Keeping XLA from computing a value again for everything that reads it."""

from jax import Array, lax

from xops._compiler import tricks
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
    return tricks.stored_on_cpu(x)


_materialize.def_transpose(0)(lambda cotangent, _: _materialize(cotangent))
