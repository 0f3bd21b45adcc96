"""`scatter_along_axis`: writing elements into an array by their index along one axis."""

from typing import Any, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops import extend
from xops._indexing import arguments
from xops._indexing.indices import (
    HIGHEST,
    as_int32,
    check_in_range,
    resolve,
    saturate,
)
from xops._indexing.primitives import Groups
from xops._indexing.scatter import as_operands, check_promotion, combine
from xops._indexing.sharding import OutSharding, Placement, merge, split_of
from xops.extend import ArrayLike
from xops.extend._host import is_narrowed
from xops.extend._precision import LONG_SUM
from xops.typing import IndexMode, ScatterReduction


def scatter_along_axis(
    x: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    axis: int,
    *,
    reduce: ScatterReduction = "set",
    include_self: bool = True,
    mode: IndexMode = "drop",
    wrap_negative: bool = True,
    deterministic: bool = False,
    precise: bool = True,
    out_sharding: OutSharding = None,
) -> Array:
    """A copy of `x` with each `updates[i, j]` combined into `x[indices[i, j], j]`, for `axis=0`.

    This is PyTorch's `scatter_reduce` and ONNX's ScatterElements. Duplicates, dtypes and gradients
    are those of `scatter_nd_update`.

    Args:
        x: An array.
        indices: Integers with the rank of `x`. Along any axis but `axis` they may be shorter than
            `x`, and then address its start. A length of 1 there is refused, since NumPy would
            broadcast it and PyTorch would not.
        updates: An array with the shape of `indices`, or a scalar.
        axis: The axis that `indices` run along.
        reduce: `"set"`, `"add"`, `"mul"`, `"min"`, `"max"` or `"mean"`. `"sum"` and `"prod"` are
            other names for `"add"` and `"mul"`.
        include_self: Whether an element of `x` takes part in the reduction of its updates. One
            that has none is kept either way.
        mode: For an index out of range, `"drop"`, `"clip"` to the nearest edge, or `"error"`.
        wrap_negative: Whether a negative index counts from the end, once, before `mode` applies.
        deterministic: Whether results have the same bits on every run on an accelerator.
        precise: As for `scatter_nd_update`.
        out_sharding: A `PartitionSpec` or `NamedSharding` for the result.

    Returns:
        An array with the shape of `x`, in the dtype that `x` and `updates` promote to. A mean of
        integers is a float.

    Raises:
        IndexError: With `mode="error"`, if an index is out of range. Traced indices need
            `jax.experimental.checkify`, which reports it.
        ValueError: If 64-bit integers from the host give a result past 32 bits while x64 is off.

    Examples:
        >>> xops.scatter_along_axis([[1, 2, 3]], [[2, 0, 2]], [[10, 20, 30]], 1, reduce="add")
        Array([[21,  2, 43]], dtype=int32)
        >>> xops.scatter_along_axis([9, 9], [0, 0], [1, 2], 0, reduce="mean", include_self=False)
        Array([1.5, 9. ], dtype=float32)
    """
    op = "scatter_along_axis"
    reduce = arguments.scatter_name(reduce)
    options = axis, reduce, include_self, mode, wrap_negative, deterministic, precise
    positions = saturate(indices)
    result = _scatter_along_axis(x, positions, updates, *options, out_sharding)
    check_promotion(op, x, updates, result.dtype, reduce)
    if reduce in ("add", "mul") and is_narrowed(x, updates):
        arguments.check_totals(
            op,
            "updates",
            result,
            lambda updates, x: _scatter_along_axis(x, positions, updates, *options, None),
            updates,
            places=[positions],
            count=jnp.asarray(positions).shape[axis],
            reduce=reduce,
            start=x,
        )
    if mode == "error":
        known = extend.known(indices)
        coordinates = (jnp.asarray(positions) if known is None else known)[..., None]
        check_in_range(op, coordinates, [result.shape[axis]], 0, wrap_negative)
    return result


@extend.public("x", "indices", "updates")
def _scatter_along_axis(
    x: Any,
    indices: Any,
    updates: Any,
    axis: int,
    reduce: ScatterReduction,
    include_self: bool,
    mode: IndexMode,
    wrap_negative: bool,
    deterministic: bool,
    precise: bool,
    out_sharding: OutSharding,
) -> Array:
    op = "scatter_along_axis"
    extend.check_choice(op, "mode", mode, get_args(IndexMode))
    x, updates = as_operands(op, x, updates, reduce)
    indices = as_int32(op, "indices", indices)
    _check_along_axis(x, indices, updates, axis)
    axis %= x.ndim
    if updates.ndim == 0:
        updates = arguments.spread(updates, indices.shape, updates.dtype)
    order = [*range(axis), *range(axis + 1, x.ndim), axis]
    like_updates = [
        tuple(() if i == axis else names for i, names in enumerate(split_of(operand)))
        for operand in (updates, indices)
        if all(operand.shape[i] == x.shape[i] for i in order[:-1])
    ]
    default = merge(split_of(x), *like_updates)
    placement = Placement(op, [x, indices, updates], x.shape, default, out_sharding)

    def by_coordinates(x: Array, indices: Array, updates: Array) -> Array:
        """Each update gets coordinates along the later axes too, so that nothing is transposed."""
        own = resolve(indices[..., None], x.shape[axis : axis + 1], mode, wrap_negative)
        later = [lax.broadcasted_iota(jnp.int32, own.shape, i) for i in range(axis + 1, x.ndim)]
        coordinates = jnp.concatenate([own, *later], -1)
        groups = Groups(coordinates, x.shape, axis, placement.split, deterministic, precise=False)
        return combine(groups, x, updates, reduce, include_self)

    def by_lines(x: Array, indices: Array, updates: Array) -> Array:
        """The other axes go first as batch axes, which devices may split."""
        x, indices, updates = (operand.transpose(order) for operand in (x, indices, updates))
        indices = resolve(indices[..., None], x.shape[-1:], mode, wrap_negative)
        if indices.shape[:-2] != x.shape[:-1]:
            missing = [(0, n - m) for n, m in zip(x.shape[:-1], indices.shape, strict=False)]
            indices = jnp.pad(indices, [*missing, (0, 0), (0, 0)], constant_values=-1)
            updates = jnp.pad(updates, [*missing, (0, 0)])
        split = tuple(placement.split[i] for i in order)
        groups = Groups(indices, x.shape, x.ndim - 1, split, deterministic, precise)
        result = combine(groups, x, updates, reduce, include_self)
        return result.transpose(np.argsort(order).tolist())

    is_short = reduce != "mean" and _is_short_and_whole(x, indices, updates, axis)
    update = by_coordinates if is_short else by_lines
    return placement.run(arguments.word_by_word(update), x, indices, updates)


def _is_short_and_whole(x: Array, indices: Array, updates: Array, axis: int) -> bool:
    """Whether no sum is long enough to drift, and one device has all of the leading axes."""
    if extend.may_be_split(x, indices, updates) or not isinstance(x.size + indices.size, int):
        return False
    is_short = indices.shape[axis] <= LONG_SUM and indices.size <= HIGHEST
    return is_short and indices.shape[:axis] == x.shape[:axis]


def _check_along_axis(x: Array, indices: Array, updates: Array, axis: int) -> None:
    op = "scatter_along_axis"
    if type(axis) is not int or not -x.ndim <= axis < x.ndim:
        raise ValueError(f"{op}: `axis` must be an axis of x.shape={x.shape}, got {axis!r}.")
    others = [i for i in range(x.ndim) if i != axis % x.ndim]
    if indices.ndim != x.ndim or not all(indices.shape[i] <= x.shape[i] for i in others):
        raise ValueError(
            f"{op}: `indices` must have the rank of `x`, and be no longer than it along any axis "
            f"but {axis}, got indices.shape={indices.shape} and x.shape={x.shape}."
        )
    if indices.size != 0 and any(indices.shape[i] == 1 and x.shape[i] != 1 for i in others):
        raise ValueError(
            f"{op}: `indices` must not have length 1 along an axis other than {axis} where `x` is "
            f"longer, got indices.shape={indices.shape} and x.shape={x.shape}. To write all along "
            "that axis, use jnp.broadcast_to on `indices` and `updates`. To write only its start, "
            "scatter into that slice of `x`."
        )
    if updates.shape not in ((), indices.shape):
        raise ValueError(
            f"{op}: `updates` must be a scalar or have the shape of `indices`, {indices.shape}, "
            f"got shape {updates.shape}. To scatter whole rows, use scatter_nd_update."
        )
    for i, size in enumerate(x.shape):
        arguments.check_size(op, f"x.shape[{i}]", size)
    arguments.check_count(op, "the `indices` along `axis`", indices.shape[axis])
