"""Reading slices of an array by their coordinates."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from xops import extend
from xops._indexing import arguments, primitives
from xops._indexing.indices import (
    check_in_range,
    in_range,
    indexed_sizes,
    resolve,
    saturate,
    slice_shape,
)
from xops._indexing.sharding import OutSharding, Placement, merge, split_of
from xops.extend import ArrayLike
from xops.typing import IndexMode


def gather_nd(
    x: ArrayLike,
    indices: ArrayLike,
    *,
    fill_value: ArrayLike = 0,
    batch_dims: int = 0,
    mode: IndexMode = "drop",
    wrap_negative: bool = True,
    deterministic: bool = False,
    precise: bool = True,
    out_sharding: OutSharding = None,
) -> Array:
    """Read slices by their coordinates: `out[*b, *p] = x[*b, *indices[*b, *p]]`.

    The gradient in `x` is `scatter_nd` of the cotangent, under the same options.

    Args:
        x: The table, of shape `(*batch, *indexed, *slice)`. It may hold PRNG keys.
        indices: Integers of shape `(*batch, *points, len(indexed))`.
        fill_value: The scalar that a dropped index reads. For keys it is a key, by default one
            whose bits are zero.
        batch_dims: The number of leading axes that `x` and `indices` share.
        mode: For an index out of range, `"drop"`, `"clip"` to the nearest edge, or `"error"`.
        wrap_negative: Whether a negative coordinate counts from the end, once, before `mode`
            applies.
        deterministic: Whether the gradient has the same bits on every run on an accelerator.
        precise: Whether the gradient's sums stay within 1e-3 however many terms they have.
            `False` is faster where thousands of terms meet in one slot, and lets their sum drift.
        out_sharding: A `PartitionSpec` or `NamedSharding` for the result.

    Returns:
        An array of shape `(*batch, *points, *slice)` with the dtype of `x`.

    Raises:
        IndexError: With `mode="error"`, if an index is out of range. Traced indices need
            `jax.experimental.checkify`, which reports it.

    Examples:
        >>> x = jnp.array([[1, 2], [3, 4]])
        >>> xops.gather_nd(x, [[0, 1], [-1, 0], [2, 0]], fill_value=-9)
        Array([ 2,  3, -9], dtype=int32)
        >>> xops.gather_nd(x, [[1], [0]], batch_dims=1)
        Array([2, 3], dtype=int32)
    """
    fill = None if type(fill_value) is int and fill_value == 0 else fill_value
    options = batch_dims, mode, wrap_negative, deterministic, precise, out_sharding
    result = _gather_nd(x, saturate(indices), fill, *options)
    if fill is not None and not arguments.is_key(result):
        arguments.check_fill("gather_nd", fill, result.dtype)
    if mode == "error":
        shape = x.shape if hasattr(x, "shape") else jnp.asarray(x).shape
        check_in_range("gather_nd", indices, shape, batch_dims, wrap_negative)
    return result


@extend.public("x", "indices", "fill_value")
def _gather_nd(
    x: Any,
    indices: Any,
    fill_value: Any,
    batch_dims: int,
    mode: IndexMode,
    wrap_negative: bool,
    deterministic: bool,
    precise: bool,
    out_sharding: OutSharding,
) -> Array:
    x = jnp.asarray(x)
    if fill_value is not None:
        arguments.check_alike("gather_nd", x, "fill_value", fill_value)
    indices = arguments.as_indices("gather_nd", indices, x.shape, batch_dims, mode)
    sizes, split = indexed_sizes(x.shape, indices, batch_dims), split_of(x)

    def gather(x: Array, indices: Array, fill_value: Array | None) -> Array:
        indices = resolve(indices, sizes, mode, wrap_negative)
        result = primitives.gather(
            x,
            indices,
            batch_dims=batch_dims,
            split=split,
            deterministic=deterministic,
            precise=precise,
        )
        if fill_value is None:
            return result
        return arguments.fill("gather_nd", in_range(indices, sizes), result, fill_value)

    window = slice_shape(x.shape, indices, batch_dims)
    like_indices = split_of(indices)[:-1] + ((),) * len(window)
    points = ((),) * (indices.ndim - 1 - batch_dims)
    like_x = split[:batch_dims] + points + slice_shape(split, indices, batch_dims)
    default = merge(like_indices, like_x)
    shape = indices.shape[:-1] + window
    placement = Placement("gather_nd", [x, indices], shape, default, out_sharding)
    return placement.run(arguments.word_by_word(gather), x, indices, fill_value)
