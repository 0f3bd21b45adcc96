"""Rules for `x.at[...]` with constant indices, and for `dynamic_update_slice`."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._convert.recognize.rules.registry import ViewOf, recognizes
from quant._convert.trace.primitives import Traced, spell

_COMBINE: dict[str, Callable[[Array, Array], Array]] = {
    "scatter": lambda _, new: new,
    "scatter-add": jnp.add,
    "scatter-mul": jnp.multiply,
    "scatter-sub": jnp.subtract,
}


@recognizes(*_COMBINE)
def _scatter(array: Traced, _: ViewOf) -> Traced | None:
    """Updates that land in one block, in their own order."""
    x, indices, updates = array.operands
    if not indices.is_constant or not jnp.issubdtype(array.dtype, jnp.floating):
        return None
    count = prod(updates.shape)
    numbers = np.arange(1, count + 1, dtype=np.int32).reshape(updates.shape)
    landed = np.asarray(
        lax.scatter(
            np.zeros(x.shape, np.int32),
            np.asarray(indices.value),
            numbers,
            array.params["dimension_numbers"],
            mode=array.params["mode"],
        )
    )
    if not landed.any():
        return x
    block = [slice(int(cells.min()), int(cells.max()) + 1) for cells in np.nonzero(landed)]
    if not np.array_equal(landed[tuple(block)].ravel(), numbers.ravel()):
        return None
    return spell(array, partial(_updated, block, _COMBINE[array.primitive]), x, updates)


@recognizes("dynamic_update_slice")
def _update_slice(array: Traced, _: ViewOf) -> Traced | None:
    x, updates, *starts = array.operands
    if not all(start.is_constant for start in starts):
        return None
    wanted = [np.asarray(start.value) for start in starts]
    firsts = np.clip(wanted, 0, np.subtract(x.shape, updates.shape)).tolist()
    block = [slice(first, first + size) for first, size in zip(firsts, updates.shape, strict=True)]
    return spell(array, partial(_updated, block, _COMBINE["scatter"]), x, updates)


def _updated(
    block: Sequence[slice], combine: Callable[[Array, Array], Array], x: Array, updates: Array
) -> Array:
    """`x`, joined from the updated block and from what lies around it."""

    def from_axis(axis: int, x: Array) -> Array:
        if axis == x.ndim:
            return combine(x, updates.reshape(x.shape).astype(x.dtype))
        start, stop = block[axis].start, block[axis].stop
        if stop - start == x.shape[axis]:
            return from_axis(axis + 1, x)
        before, inside, after = jnp.split(x, [start, stop], axis)
        return jnp.concatenate([before, from_axis(axis + 1, inside), after], axis)

    return from_axis(0, x)
