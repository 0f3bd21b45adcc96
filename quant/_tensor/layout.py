"""What happens to a parameter, kept at the rank of the values, when the values are rearranged."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from quant._arithmetic.host import AnyArray
from quant._tensor.params import broadcast
from xops import extend

Key: TypeAlias = Any
"""Whatever NumPy takes between square brackets, or one item of that."""


def repeat(leaf: AnyArray, values: Array, axis: int) -> AnyArray:
    """`leaf` at the values' full size along `axis`, and split as they are on an Explicit mesh."""
    shape = list(leaf.shape)
    shape[axis] = values.shape[axis]
    leaf, sharding = broadcast(leaf, shape), jax.typeof(values).sharding
    if sharding.spec[axis] is None:
        return leaf
    spec = PartitionSpec(
        *(None if n == 1 else s for n, s in zip(shape, sharding.spec, strict=True))
    )
    if isinstance(values, jax.core.Tracer):
        return jax.sharding.reshard(leaf, sharding.update(spec=spec))
    return jax.device_put(leaf, values.sharding.update(spec=spec))  # type: ignore[attr-defined]


def reshape(leaf: AnyArray, old: Sequence[int], new: Sequence[int]) -> AnyArray:
    """The parameter for values reshaped from `old` to `new`."""
    if 0 in old and leaf.size != 1:  # No value is left for a parameter to describe.
        return np.ones([1] * len(new), leaf.dtype)

    # Axes form runs along which the parameter varies, or does not. Each run must end at an axis.
    ends, size, varies = [], 1, False
    for own, n in zip(leaf.shape, old, strict=True):
        if n != 1 and (own != 1) != varies:
            ends.append(size)
            varies = not varies
        size *= n
    shape, size, varies = [], 1, False
    for n in new:
        if ends and ends[0] == size:
            ends.pop(0)
            varies = not varies
        shape.append(n if varies else 1)
        size *= n
    if ends:
        raise ValueError(
            f"reshape: channels must keep axes of their own, got {tuple(old)} to {tuple(new)} with "
            f"parameters of shape {leaf.shape}. Requantize per tensor, or dequantize, first."
        )
    return leaf.reshape(shape)


def normalize(key: Key) -> tuple[Key, ...]:
    """An index as a tuple, with lists as arrays. An integer that JAX would wrap raises."""
    items = key if isinstance(key, tuple) else (key,)
    for item in items:
        if isinstance(item, list | tuple | np.ndarray | np.integer):
            extend.check_fits("QArray", "index", item)
    return tuple(np.array(k, None if k else np.int32) if isinstance(k, list) else k for k in items)


def index(leaf: AnyArray, key: tuple[Key, ...], rank: int) -> AnyArray:
    """The parameter for `values[key]`, which has this rank."""
    if leaf.size == 1:
        return leaf.reshape([1] * rank)
    items = [item for k in key for item in (np.nonzero(np.asarray(k)) if _is_mask(k) else [k])]
    skipped = leaf.ndim - sum(map(_takes_axis, items))
    axis = 0
    for i, item in enumerate(items):
        # Along an axis of size 1, read that one element by an index of the same kind and rank.
        if _takes_axis(item) and leaf.shape[axis] == 1:
            is_slice = isinstance(item, slice)
            items[i] = slice(None) if is_slice else np.zeros([1] * np.ndim(item), np.int32)
        axis += skipped if item is ... else _takes_axis(item)
    return jnp.asarray(leaf)[tuple(items)]


def _is_boolean(item: Key) -> bool:
    return isinstance(item, bool) or getattr(item, "dtype", None) == np.dtype(bool)


def _is_mask(item: Key) -> bool:
    return _is_boolean(item) and np.ndim(item) > 0


def _takes_axis(item: Key) -> bool:
    return item is not None and item is not ... and not _is_boolean(item)
