"""Packing the real tokens of a padded batch into rows, and putting them back."""

from collections.abc import Sequence
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from xops import extend
from xops._indexing import arguments
from xops._indexing.arguments import has_nan
from xops._indexing.gather import gather_nd
from xops._indexing.indices import saturate
from xops._indexing.scatter import scatter_into_zeros
from xops._indexing.sharding import Placement
from xops._indexing.slices import running_sum
from xops.extend import ArrayLike
from xops.extend._host import is_narrowed


def remove_padding(x: ArrayLike, mask: ArrayLike, size: int) -> tuple[Array, Array, Array]:
    """Pack the real tokens into a fixed number of rows: `rows[:count] = x[mask]`.

    Each real token gets the cotangent of its row, and padding gets zero. If a traced mask has
    more than `size` real tokens, `count` exceeds `size` and rows are NaN if their dtype has one.

    Args:
        x: An array of shape `(*mask.shape, *features)`.
        mask: Bools or integers, true on real tokens.
        size: The number of rows. Static.

    Returns:
        `rows` of shape `(size, *features)`, zero past the last real token; their int32 `indices`
        in `x`, of shape `(size, mask.ndim)` and -1 past the last; and `count`, the number of real
        tokens.

    Raises:
        ValueError: If the mask is known and has more than `size` real tokens.

    Examples:
        >>> rows, indices, count = xops.remove_padding([[1, 2], [3, 4]], [[1, 0], [1, 1]], 4)
        >>> rows, count
        (Array([1, 3, 4, 0], dtype=int32), Array(3, dtype=int32))
        >>> indices.tolist()
        [[0, 0], [1, 0], [1, 1], [-1, -1]]
    """
    result = _remove_padding(x, saturate(mask), size)
    host = None if export.is_symbolic_dim(size) else extend.known(mask)
    if host is not None and (count := np.count_nonzero(host)) > size:
        raise ValueError(
            f"remove_padding: `size` must be at least the number of real tokens, got size={size} "
            f"and {count} real tokens. Raise `size`."
        )
    return result


@extend.public("x", "mask")
def _remove_padding(x: Any, mask: Any, size: int) -> tuple[Array, Array, Array]:
    op = "remove_padding"
    x, mask = jnp.asarray(x), jnp.asarray(mask)
    arguments.check_size(op, "size", size)
    if jnp.issubdtype(mask.dtype, jnp.inexact) and mask.size != 0:
        raise TypeError(
            f"{op}: `mask` must hold bools or integers, got dtype {mask.dtype}. Pass a comparison "
            "that is true on real tokens."
        )
    if mask.ndim == 0 or x.shape[: mask.ndim] != mask.shape:
        raise ValueError(
            f"{op}: `mask` must have the shape of one or more leading axes of `x`, got "
            f"mask.shape={mask.shape} and x.shape={x.shape}."
        )
    arguments.check_count(op, "the elements of `mask`", mask.size)
    mask = mask.astype(bool)
    placement = Placement(op, [x, mask], (size, mask.ndim), ((), ()))
    indices = placement.run(lambda mask: _coordinates(mask, size), mask)
    rows, count = gather_nd(x, indices, wrap_negative=False), mask.sum(dtype=jnp.int32)
    if has_nan(rows.dtype):
        # A product, where a select would leave the gradient looking sound.
        rows *= jnp.where(count > size, jnp.nan, 1).astype(rows.dtype)
    return rows, indices, count


def _coordinates(mask: Array, size: int) -> Array:
    """The coordinates of the first `size` true elements, then rows of -1."""
    unused = jnp.full((size, mask.ndim), -1, jnp.int32)
    if size == 0 or mask.size == 0:
        return unused
    real, n = mask.ravel(), mask.size
    seen = running_sum(real.astype(jnp.int32))
    row = jnp.where(real, seen - 1, ~jnp.arange(n, dtype=jnp.int32))
    axes = [lax.broadcasted_iota(jnp.int32, mask.shape, axis).ravel() for axis in range(mask.ndim)]
    return unused.at[row].set(
        jnp.stack(axes, -1), mode="drop", unique_indices=True, wrap_negative_indices=False
    )


def restore_padding(rows: ArrayLike, indices: ArrayLike, shape: Sequence[int]) -> Array:
    """Undo `remove_padding`: put each row back at its index, with zeros as padding.

    Rows whose index is -1 are ignored, whatever they hold, and their gradient is zero.

    Args:
        rows: An array of shape `(size, *features)`. The features may differ from the original.
        indices: The indices that `remove_padding` returned.
        shape: The whole shape of the result, `(*mask.shape, *features)`.

    Examples:
        >>> rows, indices, _ = xops.remove_padding([[1, 2], [3, 4]], [[1, 0], [1, 1]], 4)
        >>> xops.restore_padding(rows + 10, indices, (2, 2))
        Array([[11,  0],
               [13, 14]], dtype=int32)
    """
    indices = saturate(indices)
    result = _restore_padding(rows, indices, shape)
    if is_narrowed(rows) and (host := extend.known(indices)) is not None:
        arguments.check_totals(
            "restore_padding",
            "rows",
            result,
            lambda rows, _: _restore_padding(rows, host, shape),
            rows,
            places=[host],
            count=prod(host.shape[:-1]),
        )
    return result


@extend.public("rows", "indices")
def _restore_padding(rows: Any, indices: Any, shape: Any) -> Array:
    return scatter_into_zeros("restore_padding", "rows", indices, rows, shape)
