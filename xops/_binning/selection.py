"""The values that a sort would put at some ranks, found without sorting where the ranks are few."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax
from jax.sharding import PartitionSpec

from xops import extend
from xops._binning import order
from xops._binning.search import searchsorted
from xops._compiler import loops, thresholds
from xops._indexing import statistics
from xops._indexing.primitives import Groups


def _select(
    x: Array, ranks: Array, *, along: tuple[int, ...], loop: bool = False
) -> tuple[Array, Array]:
    """The values at some ranks, and those that follow them. The greatest follows itself.

    Args:
        x: Real array of at least 32 bits. NaN ranks last.
        ranks: int32 of shape `(*kept, count)`, or one that broadcasts to that, as do the results.
        along: The axes of `x` that hold the samples. The others are `kept`.
        loop: Whether the passes over `x` are a loop, or are unrolled.
    """
    keys, size = _samples_last(order.key(x), along), prod(x.shape[axis] for axis in along)
    kept = keys.shape[: x.ndim - len(along)]
    ranks = jnp.broadcast_to(ranks, (*kept, ranks.shape[-1]))
    if _has_many_ranks(ranks.shape[-1], size):
        ranked = lax.sort(keys.reshape(*kept, size), is_stable=False)
        found = _take(ranked, ranks), _take(ranked, jnp.minimum(ranks + 1, jnp.int32(size - 1)))
    else:
        # One long axis is counted fastest, but to join split axes would move them between devices.
        keys = keys if extend.may_be_split(x) else keys.reshape(*kept, size)
        found = _by_counting(jnp.expand_dims(keys, len(kept)), ranks, loop)
    return order.from_key(found[0], x.dtype), order.from_key(found[1], x.dtype)


def _has_many_ranks(count: int, size: int) -> bool:
    if export.is_symbolic_dim(count):
        return True
    most = thresholds.SELECTED_RANKS
    return count > (most if export.is_symbolic_dim(size) else min(most, size // 4))


def _by_counting(keys: Array, ranks: Array, loop: bool) -> tuple[Array, Array]:
    """Find each key two bits at a time, by counting the keys below three guesses."""
    samples, limits = range(ranks.ndim, keys.ndim), np.iinfo(keys.dtype)

    def refine(found: Array, step: Array) -> tuple[Array, None]:
        guesses = [jnp.expand_dims(found + step * digit, samples) for digit in (1, 2, 3)]
        counts = loops.reduce_together([_count(keys < guess) for guess in guesses], samples)
        return found + step * sum((count <= ranks).astype(keys.dtype) for count in counts), None

    steps = jnp.array([2**shift for shift in range(limits.bits - 2, -1, -2)], keys.dtype)
    lowest = jnp.full_like(ranks, limits.min, keys.dtype)
    found, _ = lax.scan(refine, lowest, steps, unroll=not loop)

    is_above = keys > jnp.expand_dims(found, samples)
    least = lax.min, jnp.where(is_above, keys, np.array(limits.max, keys.dtype)), limits.max
    reductions = [_count(is_above), _count(~is_above), least]
    above, others, following = loops.reduce_together(reductions, samples)
    return found, jnp.where((others > ranks + 1) | (above == 0), found, following)


def _count(flags: Array) -> tuple[Callable[[Array, Array], Array], Array, int]:
    return lax.add, flags.astype(jnp.int32), 0


select = extend.Op("select", _select, multiple_results=True)
select.def_lowering("cpu")(partial(_select, loop=True))


@select.def_shape
def _select_shape(x: Array, ranks: Array, *, along: tuple[int, ...]) -> tuple[Array, Array]:
    kept = [size for axis, size in enumerate(x.shape) if axis not in along]
    zeros = jnp.zeros((*kept, ranks.shape[-1]), x.dtype)
    return zeros, zeros


@select.def_jvp
def _select_jvp(
    operands: Sequence[Array], tangents: Sequence[Any], *, along: tuple[int, ...]
) -> tuple[Any, Any]:
    """A value changes by the mean of the tangents of all the samples that equal it."""
    results = select(*operands, along=along)
    *kept, count = results[0].shape
    if count == 0:
        return results, None
    shape = (*kept, prod(operands[0].shape[axis] for axis in along))
    keys = _samples_last(order.key(lax.stop_gradient(operands[0])), along).reshape(shape)
    chosen = order.key(lax.stop_gradient(jnp.concatenate(results, -1)))
    table = jnp.sort(chosen)

    def groups(keys: Array) -> Groups:
        slots = searchsorted(table, keys)
        slots = jnp.where(_take(table, slots) == keys, slots, -1)
        split = ((),) * table.ndim
        return Groups(slots[..., None], table.shape, len(kept), split, False, precise=True)

    means = statistics.mean(groups(keys), _samples_last(tangents[0], along).reshape(shape))
    return results, jnp.split(groups(chosen).read(means), 2, -1)


@select.def_sharding
def _select_sharding(x: Any, ranks: Any, *, along: tuple[int, ...]) -> tuple[PartitionSpec, ...]:
    kept = [part for axis, part in enumerate(x.sharding.spec) if axis not in along]
    return (PartitionSpec(*kept, None),) * 2


def _samples_last(x: Array, along: tuple[int, ...]) -> Array:
    return x.transpose([*(axis for axis in range(x.ndim) if axis not in along), *along])


def _take(rows: Array, indices: Array) -> Array:
    return jnp.take_along_axis(rows, indices, -1, mode="clip")
