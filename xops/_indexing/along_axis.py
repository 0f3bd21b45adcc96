"""Writing elements into an array by their positions along one axis."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from xops import extend
from xops._indexing import arguments, keys, overflow, updating
from xops._indexing.groups import Groups
from xops._indexing.indices import MODES, as_int32, check_in_range, resolve, saturate
from xops._indexing.sharding import OutSharding, Placement, merge, split_of
from xops.extend import ArrayLike
from xops.extend._host import is_narrowed

_OP = "scatter_along_axis"


def scatter_along_axis(
    x: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    axis: int,
    *,
    reduce: str = "set",
    include_self: bool = True,
    mode: str = "drop",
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
        reduce: `"set"`, `"add"`, `"mul"`, `"min"`, `"max"` or `"mean"`.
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
    options = axis, reduce, include_self, mode, wrap_negative, deterministic, precise
    positions = saturate(indices)
    result = _scatter_along_axis(x, positions, updates, *options, out_sharding)
    updating.check_promotion(_OP, x, updates, result.dtype, reduce)
    if reduce in ("add", "mul") and is_narrowed(x, updates):
        overflow.check_totals(
            _OP,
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
        check_in_range(_OP, coordinates, [result.shape[axis]], 0, wrap_negative)
    return result


@extend.public("x", "indices", "updates")
def _scatter_along_axis(
    x: Any,
    indices: Any,
    updates: Any,
    axis: int,
    reduce: str,
    include_self: bool,
    mode: str,
    wrap_negative: bool,
    deterministic: bool,
    precise: bool,
    out_sharding: OutSharding,
) -> Array:
    extend.check_choice(_OP, "mode", mode, MODES)
    x, updates = updating.as_operands(_OP, x, updates, reduce)
    indices = as_int32(_OP, "indices", indices)
    _check_shapes(x, indices, updates, axis)
    axis %= x.ndim
    if updates.ndim == 0:
        updates = arguments.spread(updates, indices.shape, updates.dtype)
    # The other axes go first, and are batch axes.
    order = [*range(axis), *range(axis + 1, x.ndim), axis]
    like_updates = [
        tuple(() if i == axis else names for i, names in enumerate(split_of(operand)))
        for operand in (updates, indices)
        if all(operand.shape[i] == x.shape[i] for i in order[:-1])
    ]
    default = merge(split_of(x), *like_updates)
    placement = Placement(_OP, [x, indices, updates], x.shape, default, out_sharding)

    def update(x: Array, indices: Array, updates: Array) -> Array:
        x, indices, updates = (operand.transpose(order) for operand in (x, indices, updates))
        indices = resolve(indices[..., None], x.shape[-1:], mode, wrap_negative)
        if indices.shape[:-2] != x.shape[:-1]:
            missing = [(0, n - m) for n, m in zip(x.shape[:-1], indices.shape, strict=False)]
            indices = jnp.pad(indices, [*missing, (0, 0), (0, 0)], constant_values=-1)
            updates = jnp.pad(updates, [*missing, (0, 0)])
        split = tuple(placement.split[i] for i in order)
        groups = Groups(indices, x.shape, x.ndim - 1, split, deterministic, precise)
        result = updating.combine(groups, x, updates, reduce, include_self)
        return result.transpose(np.argsort(order).tolist())

    return placement.run(keys.word_by_word(update), x, indices, updates)


def _check_shapes(x: Array, indices: Array, updates: Array, axis: int) -> None:
    if type(axis) is not int or not -x.ndim <= axis < x.ndim:
        raise ValueError(f"{_OP}: `axis` must be an axis of x.shape={x.shape}, got {axis!r}.")
    others = [i for i in range(x.ndim) if i != axis % x.ndim]
    if indices.ndim != x.ndim or not all(indices.shape[i] <= x.shape[i] for i in others):
        raise ValueError(
            f"{_OP}: `indices` must have the rank of `x`, and be no longer than it along any axis "
            f"but {axis}, got indices.shape={indices.shape} and x.shape={x.shape}."
        )
    if indices.size != 0 and any(indices.shape[i] == 1 and x.shape[i] != 1 for i in others):
        raise ValueError(
            f"{_OP}: `indices` must not have length 1 along an axis other than {axis} where `x` is "
            f"longer, got indices.shape={indices.shape} and x.shape={x.shape}. To write all along "
            "that axis, use jnp.broadcast_to on `indices` and `updates`. To write only its start, "
            "scatter into that slice of `x`."
        )
    if updates.shape not in ((), indices.shape):
        raise ValueError(
            f"{_OP}: `updates` must be a scalar or have the shape of `indices`, {indices.shape}, "
            f"got shape {updates.shape}. To scatter whole rows, use scatter_nd_update."
        )
    for i, size in enumerate(x.shape):
        arguments.check_size(_OP, f"x.shape[{i}]", size)
    arguments.check_count(_OP, "the `indices` along `axis`", indices.shape[axis])
