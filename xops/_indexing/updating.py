"""What the ops that combine updates into a table share."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from xops import extend
from xops._indexing import arguments, keys, statistics
from xops._indexing.groups import Groups
from xops.extend import ArrayLike


def as_operands(op: str, x: Any, updates: Any, reduce: str) -> list[Array]:
    """The table and the updates in their common dtype, having checked that `reduce` takes it."""
    extend.check_choice(op, "reduce", reduce, ("set", "add", "mul", "min", "max", "mean"))
    x, updates = jnp.asarray(x), jnp.asarray(updates)
    keys.check_alike(op, x, "updates", updates)
    if reduce == "set" and keys.is_key(x):
        return [x, updates]
    keys.check_not_keys(op, "x", x)
    if reduce in ("min", "max"):
        extend.check_real(op, "x", x)
        extend.check_real(op, "updates", updates)
    return extend.promote(x, updates)


def check_promotion(
    op: str, x: ArrayLike, updates: ArrayLike, dtype: np.dtype, reduce: str
) -> None:
    """Raise if a known value was lost on its way to a result of this dtype.

    A Python scalar or a uint32 can be.
    """
    if reduce == "mean":  # Integers are promoted together before they become floats.
        typed = [v if isinstance(v, np.ndarray) else jnp.asarray(v) for v in (x, updates)]
        dtype = jnp.result_type(*typed)
    for name, operand in ("x", x), ("updates", updates):
        if isinstance(operand, Array) and (operand.dtype != np.uint32 or dtype != np.int32):
            continue
        if (values := extend.known(operand)) is None:
            continue
        if type(operand) is int and reduce == "add" and jnp.issubdtype(dtype, jnp.unsignedinteger):
            values = np.asarray(abs(operand))  # Adding -1 subtracts 1.
        arguments.check_holds(op, name, values, dtype)


def combine(
    groups: Groups, x: Array, updates: Array, reduce: str, include_self: bool = True
) -> Array:
    """`x`, with each group of updates combined into its slot, or else put in its place."""
    if reduce == "set" or (include_self and reduce != "mean"):
        return groups.update(x, updates, reduce)
    if reduce == "mean":
        if x.dtype == jnp.bool_:
            x, updates = x.astype(jnp.int32), updates.astype(jnp.int32)
        combined = statistics.mean(groups, updates, x if include_self else None)
    else:
        combined = groups.reduce(updates, reduce)
    return jnp.where(groups.per_slot(groups.counts()) > 0, combined, x.astype(combined.dtype))
