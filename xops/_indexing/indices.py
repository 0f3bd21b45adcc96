"""From the indices that users pass to int32 coordinates, under each mode."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export

from xops import extend
from xops.typing import IndexMode

LOWEST, HIGHEST = -(2**31), 2**31 - 1


def saturate(indices: Any) -> Any:
    """Clip 64-bit indices on the host to int32, since with x64 off JAX would wrap them."""
    indices = extend.unwrap(indices)
    if isinstance(indices, Array):
        return indices
    try:
        host = indices if type(indices) is np.ndarray else extend.known(indices)
    except (TypeError, ValueError):
        return indices  # Not an array, as `extend.public` will report.
    if host is None:  # A list that holds traced indices may hold known ones too.
        return jax.tree.map(lambda i: i if _is_short(i) else saturate(i), indices)
    if host.dtype.kind in "fO" and not (isinstance(indices, np.ndarray) and host.dtype.kind == "f"):
        host = np.array(indices, object)  # No integer dtype holds some lists of Python integers.
        if host.size and all(isinstance(index, int | np.integer) for index in host.flat):
            return np.asarray(np.clip(host, LOWEST, HIGHEST), np.int32)
    if host.dtype.kind not in "iu":
        return indices
    if host.itemsize < 8:
        return host
    if host.dtype.kind == "i":
        host = np.maximum(host, LOWEST)
    return np.asarray(np.minimum(host, HIGHEST), np.int32)


def _is_short(index: object) -> bool:
    return type(index) is int and LOWEST <= index <= HIGHEST


def check_integers(op: str, name: str, indices: Array) -> None:
    """Raise a `TypeError` unless the indices are integers. An empty list has a float dtype."""
    if indices.size != 0 and not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(
            f"{op}: `{name}` must hold integers, got dtype {indices.dtype}. Convert them "
            "with astype, or a mask with jnp.argwhere."
        )


def as_int32(op: str, name: str, indices: Any) -> Array:
    """Indices of any integer dtype as int32, where those that do not fit stay out of range."""
    indices = jnp.asarray(indices)
    check_integers(op, name, indices)
    is_integer = jnp.issubdtype(indices.dtype, jnp.integer)
    if is_integer and (info := jnp.iinfo(indices.dtype)).max > HIGHEST:
        bounds = np.array([max(info.min, LOWEST), HIGHEST], indices.dtype)
        indices = jnp.clip(indices, bounds[0], bounds[1])
    return jax.lax.convert_element_type(indices, jnp.int32)


def indexed_sizes(shape: Sequence[Any], indices: Any, batch_dims: int) -> tuple[Any, ...]:
    """The sizes of the axes of a table that the coordinates run along."""
    return tuple(shape[batch_dims : batch_dims + indices.shape[-1]])


def slice_shape(shape: Sequence[Any], indices: Any, batch_dims: int) -> tuple[Any, ...]:
    """The shape of what one index selects from a table."""
    return tuple(shape[batch_dims + indices.shape[-1] :])


def resolve(indices: Array, sizes: Sequence[Any], mode: IndexMode, wrap_negative: bool) -> Array:
    """Wrap and clip as asked. What is still out of range is to be dropped."""
    limits = _limits(indices, sizes)
    if wrap_negative:
        indices = jnp.where(indices < 0, indices + limits, indices)
    return jnp.clip(indices, 0, limits - 1) if mode == "clip" else indices


def in_range(indices: Array, sizes: Sequence[Any]) -> Array:
    """Whether each index lies in the table."""
    return ((indices >= 0) & (indices < _limits(indices, sizes))).all(-1)


def _limits(indices: Array, sizes: Sequence[Any]) -> Array:
    return jax.lax.broadcast_to_rank(jnp.array(sizes, jnp.int32), indices.ndim)


def check_in_range(
    op: str, indices: Any, shape: Sequence[Any], batch_dims: Any, wrap_negative: bool
) -> None:
    """Raise an `IndexError` if the indices are known, and otherwise stage a `checkify` check."""
    host = extend.known(indices)
    indices = jnp.asarray(indices) if host is None else host
    sizes = indexed_sizes(shape, indices, int(batch_dims))
    requirement = f"{op}: `indices` must lie within axes of sizes {sizes}"
    fix = "Use mode='drop' or mode='clip' to allow that."

    if host is not None and not any(map(export.is_symbolic_dim, sizes)):
        limits = np.array(sizes, np.int64)
        outside = ((host < (-limits if wrap_negative else 0)) | (host >= limits)).any(-1)
        if outside.any():
            position = np.argwhere(outside)[0].tolist()
            index = host[tuple(position)].tolist()
            raise IndexError(f"{requirement}, got {index} at position {position}. {fix}")
        return

    from jax.experimental import checkify  # Slow to import, and seldom needed.

    indices = as_int32(op, "indices", saturate(indices))
    count = (~in_range(resolve(indices, sizes, "drop", wrap_negative), sizes)).sum()
    checkify.check(count == 0, f"{requirement}, got {{}} out of range. {fix}", count)
