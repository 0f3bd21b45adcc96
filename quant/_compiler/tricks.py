"""Identities that keep XLA from a rewrite that changes a result, or makes it slow."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata


def hidden_constants(*arrays: Array) -> tuple[Array, ...]:
    """Arrays that XLA cannot see are constant, or it would regroup the sums that they are in."""
    return lax.optimization_barrier(arrays)


def read_often(table: Array) -> Array:
    """A vector that starts with `table`, which XLA then computes once and not for each lookup.

    XLA sees that a broadcast reads each entry many times, but not that a gather does.
    """
    return jnp.broadcast_to(table, (2, len(table))).reshape(-1)


def round_by_adding(x: Array, ties_away: bool = False) -> Array:
    """`rint(x)` as int32, in half the time, for floats that are not NaN and are far below 2**22.

    Near `anchor` the floats are one apart, so adding it rounds, and the bits hold the integer.
    """
    anchor, bits = np.array(1.5 * 2 ** jnp.finfo(x.dtype).nmant, x.dtype), f"i{x.dtype.itemsize}"
    if ties_away:  # A tie ends in a zero bit, so setting that bit moves it away from zero.
        x = (x.view(bits) | 1).view(x.dtype)
    return ((x + anchor).view(bits) - anchor.view(bits)).astype(jnp.int32)


def as_batch_of_one(matrix: Array) -> Array:
    """An operand of an int8 dot, with a leading axis.

    Without it XLA would copy a transposed right operand, and widen a batch of them to int32.
    """
    return matrix[None]


def at_full_precision(product: Callable[..., Array], a: Array, b: Array) -> Array:
    """`product(a, b, precision=...)`, with operands that no platform rounds.

    A CPU never rounds them, and newer XLA takes 30 times as long on a vector if it is told not to.
    """
    plain, highest = (partial(product, precision=name) for name in ("default", "highest"))
    return lax.platform_dependent(a, b, cpu=plain, default=highest)


def as_flat_rows(x: Array) -> Array:
    """`x` as a matrix, for a loop over its rows. XLA could pick a layout that costs a copy."""
    return x.reshape(len(x), -1)


def made_after(earlier: Array, codes: Array) -> Array:
    """Integer `codes`, which XLA cannot compute before it has `earlier`, an array of floats."""
    (zero,) = hidden_constants(jnp.zeros((), codes.dtype))
    return codes | jnp.where(earlier[(0,) * earlier.ndim] > 0, zero, 0)


def nothing_hoisted() -> AbstractContextManager[object]:
    """A context for loops that slice four-bit codes, all of which a CPU would first make bytes."""
    return set_xla_metadata(_xla_disable_loop_instr_hoisting="true")
