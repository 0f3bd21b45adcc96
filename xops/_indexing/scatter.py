"""Writing slices into an array by their coordinates."""

from collections.abc import Sequence
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from xops import extend
from xops._indexing import arguments, keys, overflow, primitives, updating
from xops._indexing.groups import Groups
from xops._indexing.indices import check_in_range, indexed_sizes, resolve, saturate, slice_shape
from xops._indexing.sharding import OutSharding, Placement, merge, split_of
from xops._indexing.slices import count_points
from xops.extend import ArrayLike
from xops.extend._host import is_narrowed


def scatter_nd(
    indices: ArrayLike,
    updates: ArrayLike,
    shape: int | Sequence[int],
    *,
    batch_dims: int = 0,
    mode: str = "drop",
    wrap_negative: bool = True,
    deterministic: bool = False,
    precise: bool = True,
    out_sharding: OutSharding = None,
) -> Array:
    """Add slices into zeros by their coordinates: `out[*b, *indices[*b, *p]] += updates[*b, *p]`.

    Duplicates are summed, half precision in float32. This is the transpose of `gather_nd`, which
    is its gradient.

    Args:
        indices: Integers of shape `(*batch, *points, len(indexed))`.
        updates: An array of shape `(*batch, *points, *slice)`, or a scalar.
        shape: The whole shape of the result, `(*batch, *indexed, *slice)`.
        batch_dims: The number of leading axes that `indices` and the result share.
        mode: For an index out of range, `"drop"`, `"clip"` to the nearest edge, or `"error"`.
        wrap_negative: Whether a negative coordinate counts from the end, once, before `mode`
            applies.
        deterministic: Whether sums have the same bits on every run on an accelerator.
        precise: Whether float sums stay within 1e-3 however many terms they have.
            `False` is faster where thousands of terms meet in one slot, and lets their sum drift.
        out_sharding: A `PartitionSpec` or `NamedSharding` for the result.

    Returns:
        An array of shape `shape` with the dtype of `updates`.

    Raises:
        IndexError: With `mode="error"`, if an index is out of range. Traced indices need
            `jax.experimental.checkify`, which reports it.
        ValueError: If 64-bit integers from the host give a result past 32 bits while x64 is off.

    Examples:
        >>> xops.scatter_nd([[1], [-1], [1], [9]], [10, 20, 30, 40], [4])
        Array([ 0, 40,  0, 20], dtype=int32)
    """
    options = batch_dims, mode, wrap_negative, deterministic, precise
    coordinates = saturate(indices)
    result = _scatter_nd(coordinates, updates, shape, *options, out_sharding)
    if is_narrowed(updates):
        overflow.check_totals(
            "scatter_nd",
            "updates",
            result,
            lambda updates, _: _scatter_nd(coordinates, updates, shape, *options, None),
            updates,
            places=[coordinates],
            count=_count_updates(coordinates, batch_dims),
        )
    if mode == "error":
        check_in_range("scatter_nd", indices, result.shape, batch_dims, wrap_negative)
    return result


@extend.public("indices", "updates")
def _scatter_nd(
    indices: Any,
    updates: Any,
    shape: Any,
    batch_dims: int,
    mode: str,
    wrap_negative: bool,
    deterministic: bool,
    precise: bool,
    out_sharding: OutSharding,
) -> Array:
    keys.check_not_keys("scatter_nd", "updates", updates)
    options = batch_dims, mode, wrap_negative, deterministic, precise, out_sharding
    return scatter_into_zeros("scatter_nd", "updates", indices, updates, shape, *options)


def scatter_into_zeros(
    op: str,
    name: str,
    indices: Any,
    updates: Any,
    shape: Any,
    batch_dims: int = 0,
    mode: str = "drop",
    wrap_negative: bool = False,
    deterministic: bool = False,
    precise: bool = True,
    out_sharding: OutSharding = None,
) -> Array:
    """`scatter_nd` for an `op` whose updates are called `name`."""
    shape = arguments.as_shape(op, shape)
    indices = arguments.as_indices(op, indices, shape, batch_dims, mode)
    updates = _as_updates(op, name, jnp.asarray(updates), indices, shape, batch_dims)
    split = split_of(updates)
    like_updates = split[:batch_dims] + ((),) * indices.shape[-1] + split[indices.ndim - 1 :]
    default = merge(like_updates, split_of(indices)[:batch_dims])
    placement = Placement(op, [indices, updates], shape, default, out_sharding)

    def scatter(indices: Array, updates: Array) -> Array:
        return primitives.scatter(
            resolve(indices, indexed_sizes(shape, indices, batch_dims), mode, wrap_negative),
            updates,
            shape=shape,
            batch_dims=batch_dims,
            split=placement.split,
            deterministic=deterministic,
            precise=precise,
        )

    return placement.run(keys.word_by_word(scatter), indices, updates)


def scatter_nd_update(
    x: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    *,
    reduce: str = "set",
    batch_dims: int = 0,
    mode: str = "drop",
    wrap_negative: bool = True,
    deterministic: bool = False,
    precise: bool = True,
    out_sharding: OutSharding = None,
) -> Array:
    """A copy of `x` with each `updates[*b, *p]` combined into `x[*b, *indices[*b, *p]]`.

    With `"set"`, the last duplicate in row-major order wins and alone gets the gradient. With
    `"min"` and `"max"`, tied extremes, `x` among them, share it equally. The derivatives of
    `"mul"` are right with zeros. `"mean"` counts `x` as one of the terms. `"set"` takes PRNG keys.

    Args:
        x: The table, of shape `(*batch, *indexed, *slice)`.
        indices: Integers of shape `(*batch, *points, len(indexed))`.
        updates: An array of shape `(*batch, *points, *slice)`, or a scalar.
        reduce: `"set"`, `"add"`, `"mul"`, `"min"`, `"max"` or `"mean"`.
        batch_dims: The number of leading axes that `x` and `indices` share.
        mode: For an index out of range, `"drop"`, `"clip"` to the nearest edge, or `"error"`.
        wrap_negative: Whether a negative coordinate counts from the end, once, before `mode`
            applies.
        deterministic: Whether results have the same bits on every run on an accelerator.
        precise: Whether float sums stay within 1e-3 however many terms they have.
            `False` is faster where thousands of terms meet in one slot, and lets their sum drift.
        out_sharding: A `PartitionSpec` or `NamedSharding` for the result.

    Returns:
        An array with the shape of `x`, in the dtype that `x` and `updates` promote to. A mean
        of integers is a float.

    Raises:
        IndexError: With `mode="error"`, if an index is out of range. Traced indices need
            `jax.experimental.checkify`, which reports it.
        ValueError: If 64-bit integers from the host give a result past 32 bits while x64 is off.

    Examples:
        >>> xops.scatter_nd_update([1, 2, 3], [[0], [2], [0]], [7, 8, 5])
        Array([5, 2, 8], dtype=int32)
        >>> xops.scatter_nd_update([1, 2, 3], [[0], [2], [0]], [7, 8, 5], reduce="mul")
        Array([35,  2, 24], dtype=int32)
    """
    op = "scatter_nd_update"
    options = reduce, batch_dims, mode, wrap_negative, deterministic, precise
    coordinates = saturate(indices)
    result = _scatter_nd_update(x, coordinates, updates, *options, out_sharding)
    updating.check_promotion(op, x, updates, result.dtype, reduce)
    if reduce in ("add", "mul") and is_narrowed(x, updates):
        overflow.check_totals(
            op,
            "updates",
            result,
            lambda updates, x: _scatter_nd_update(x, coordinates, updates, *options, None),
            updates,
            places=[coordinates],
            count=_count_updates(coordinates, batch_dims),
            reduce=reduce,
            start=x,
        )
    if mode == "error":
        check_in_range(op, indices, result.shape, batch_dims, wrap_negative)
    return result


@extend.public("x", "indices", "updates")
def _scatter_nd_update(
    x: Any,
    indices: Any,
    updates: Any,
    reduce: str,
    batch_dims: int,
    mode: str,
    wrap_negative: bool,
    deterministic: bool,
    precise: bool,
    out_sharding: OutSharding,
) -> Array:
    op = "scatter_nd_update"
    x, updates = updating.as_operands(op, x, updates, reduce)
    indices = arguments.as_indices(op, indices, x.shape, batch_dims, mode)
    updates = _as_updates(op, "updates", updates, indices, x.shape, batch_dims)
    default = merge(split_of(x), split_of(updates)[:batch_dims], split_of(indices)[:batch_dims])
    placement = Placement(op, [x, indices, updates], x.shape, default, out_sharding)

    def update(x: Array, indices: Array, updates: Array) -> Array:
        indices = resolve(indices, indexed_sizes(x.shape, indices, batch_dims), mode, wrap_negative)
        groups = Groups(indices, x.shape, batch_dims, placement.split, deterministic, precise)
        return updating.combine(groups, x, updates, reduce)

    return placement.run(keys.word_by_word(update), x, indices, updates)


def _count_updates(indices: ArrayLike, batch_dims: int) -> int:
    """How many updates each table takes, for indices that may still be a list."""
    shape = indices.shape if isinstance(indices, Array | np.ndarray) else jnp.asarray(indices).shape
    return prod(shape[int(batch_dims) : -1])


def _as_updates(
    op: str, name: str, updates: Array, indices: Array, shape: Sequence[Any], batch_dims: int
) -> Array:
    arguments.check_count(op, "the indices into one table", count_points(indices, batch_dims))
    expected = indices.shape[:-1] + slice_shape(shape, indices, batch_dims)
    if updates.ndim == 0:
        return arguments.spread(updates, expected, updates.dtype)
    if updates.shape != expected:
        raise ValueError(
            f"{op}: `{name}` must have shape {expected}, one slice of shape {shape} for each "
            f"index in indices.shape={indices.shape}, got shape {updates.shape}."
        )
    return updates
