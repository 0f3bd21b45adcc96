"""`scatter_nd` and `scatter_nd_update`: writing slices into an array by their coordinates."""

from collections.abc import Sequence
from math import prod
from typing import Any, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array

from xops import extend
from xops._indexing import arguments, primitives, statistics
from xops._indexing.indices import (
    check_in_range,
    indexed_sizes,
    resolve,
    saturate,
    slice_shape,
)
from xops._indexing.primitives import Groups
from xops._indexing.sharding import OutSharding, Placement, merge, split_of
from xops._indexing.slices import count_points
from xops.extend import ArrayLike
from xops.extend._host import is_narrowed
from xops.typing import IndexMode, ScatterReduction


def scatter_nd(
    indices: ArrayLike,
    updates: ArrayLike,
    shape: int | Sequence[int],
    *,
    batch_dims: int = 0,
    mode: IndexMode = "drop",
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
        arguments.check_totals(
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
    mode: IndexMode,
    wrap_negative: bool,
    deterministic: bool,
    precise: bool,
    out_sharding: OutSharding,
) -> Array:
    arguments.check_not_keys("scatter_nd", "updates", updates)
    options = batch_dims, mode, wrap_negative, deterministic, precise, out_sharding
    return scatter_into_zeros("scatter_nd", "updates", indices, updates, shape, *options)


def scatter_into_zeros(
    op: str,
    name: str,
    indices: Any,
    updates: Any,
    shape: Any,
    batch_dims: int = 0,
    mode: IndexMode = "drop",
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

    return placement.run(arguments.word_by_word(scatter), indices, updates)


def scatter_nd_update(
    x: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    *,
    reduce: ScatterReduction = "set",
    batch_dims: int = 0,
    mode: IndexMode = "drop",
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
        reduce: `"set"`, `"add"`, `"mul"`, `"min"`, `"max"` or `"mean"`. `"sum"` and `"prod"` are
            other names for `"add"` and `"mul"`.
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
    reduce = arguments.scatter_name(reduce)
    options = reduce, batch_dims, mode, wrap_negative, deterministic, precise
    coordinates = saturate(indices)
    result = _scatter_nd_update(x, coordinates, updates, *options, out_sharding)
    check_promotion(op, x, updates, result.dtype, reduce)
    if reduce in ("add", "mul") and is_narrowed(x, updates):
        arguments.check_totals(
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
    reduce: ScatterReduction,
    batch_dims: int,
    mode: IndexMode,
    wrap_negative: bool,
    deterministic: bool,
    precise: bool,
    out_sharding: OutSharding,
) -> Array:
    op = "scatter_nd_update"
    x, updates = as_operands(op, x, updates, reduce)
    indices = arguments.as_indices(op, indices, x.shape, batch_dims, mode)
    updates = _as_updates(op, "updates", updates, indices, x.shape, batch_dims)
    default = merge(split_of(x), split_of(updates)[:batch_dims], split_of(indices)[:batch_dims])
    placement = Placement(op, [x, indices, updates], x.shape, default, out_sharding)

    def update(x: Array, indices: Array, updates: Array) -> Array:
        indices = resolve(indices, indexed_sizes(x.shape, indices, batch_dims), mode, wrap_negative)
        groups = Groups(indices, x.shape, batch_dims, placement.split, deterministic, precise)
        return combine(groups, x, updates, reduce)

    return placement.run(arguments.word_by_word(update), x, indices, updates)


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


def as_operands(op: str, x: Any, updates: Any, reduce: ScatterReduction) -> list[Array]:
    """The table and the updates in their common dtype, having checked that `reduce` takes it."""
    extend.check_choice(op, "reduce", reduce, get_args(ScatterReduction))
    x, updates = jnp.asarray(x), jnp.asarray(updates)
    arguments.check_alike(op, x, "updates", updates)
    if reduce == "set" and arguments.is_key(x):
        return [x, updates]
    arguments.check_not_keys(op, "x", x)
    if reduce in ("min", "max"):
        extend.check_real(op, "x", x)
        extend.check_real(op, "updates", updates)
    return extend.promote(x, updates)


def check_promotion(
    op: str, x: ArrayLike, updates: ArrayLike, dtype: np.dtype, reduce: ScatterReduction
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
    groups: Groups, x: Array, updates: Array, reduce: ScatterReduction, include_self: bool = True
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
