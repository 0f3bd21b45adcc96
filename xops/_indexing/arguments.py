"""The checks that the indexing ops share, and their handling of dtypes."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, export

from xops import extend
from xops._indexing.indices import HIGHEST, MODES, as_int32, indexed_sizes


def check_size(op: str, name: str, size: Any) -> None:
    """Raise unless `size` can be the length of an indexed axis."""
    if export.is_symbolic_dim(size):
        return
    if type(size) is not int:
        raise TypeError(f"{op}: `{name}` must be an integer, got {size!r}.")
    if not 0 <= size <= HIGHEST:
        raise ValueError(f"{op}: `{name}` must be at least 0 and below 2**31, got {size}.")


def as_shape(op: str, shape: Any) -> tuple[Any, ...]:
    """`shape` as a tuple of sizes."""
    shape = shape if isinstance(shape, tuple) else (shape,)
    for axis, size in enumerate(shape):
        check_size(op, f"shape[{axis}]", size)
    return shape


def as_indices(op: str, indices: Any, shape: Sequence[Any], batch_dims: int, mode: str) -> Array:
    """`indices` as int32, having checked that they address a table of this shape."""
    extend.check_choice(op, "mode", mode, MODES)
    check_size(op, "batch_dims", batch_dims)
    indices = as_int32(op, "indices", indices)
    if indices.ndim <= batch_dims or indices.shape[:batch_dims] != shape[:batch_dims]:
        raise ValueError(
            f"{op}: `indices` must start with the {batch_dims} batch axes of shape {shape} and "
            f"end with an axis of coordinates, got indices.shape={indices.shape}."
        )
    if not 1 <= indices.shape[-1] <= len(shape) - batch_dims:
        raise ValueError(
            f"{op}: the last axis of `indices` must hold 1 to {len(shape) - batch_dims} "
            f"coordinates for shape {shape} and batch_dims={batch_dims}, got "
            f"indices.shape={indices.shape}. To index one axis, pass indices[..., None]."
        )
    for axis, size in enumerate(indexed_sizes(shape, indices, batch_dims), batch_dims):
        check_size(op, f"x.shape[{axis}]", size)
    return indices


def check_fill(op: str, fill_value: Any, dtype: Any) -> None:
    """Raise unless a result of this dtype can hold `fill_value`."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return
    if (value := extend.known(fill_value)) is None:
        if jnp.issubdtype(fill_value.dtype, jnp.inexact):
            raise TypeError(
                f"{op}: a traced `fill_value` must be an integer when `x` has dtype {dtype}, got "
                f"dtype {fill_value.dtype}. Convert one of them."
            )
    elif not (np.isfinite(value) and value.astype(dtype) == value):
        raise ValueError(
            f"{op}: `fill_value` must fit the dtype of `x`, {dtype}, got {value}. Convert `x` to "
            "a dtype that holds it."
        )


def widen(x: Array) -> Array:
    """`x` in the dtype that it accumulates in."""
    narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if narrow else x


def spread(scalar: Array, shape: Sequence[Any], dtype: Any) -> Array:
    """Broadcast `scalar` so that its gradient, a sum, accumulates in at least float32."""
    return jnp.broadcast_to(widen(scalar), shape).astype(dtype)


def per_slice(x: Array, like: Array) -> Array:
    """Give `x`, which has one value for each slice of `like`, the rank of `like`."""
    return jnp.expand_dims(x, range(x.ndim, like.ndim))


def fill(op: str, keep: Array, x: Array, fill_value: Array) -> Array:
    """`x`, with `fill_value` in each slice that is not to be kept."""
    if fill_value.ndim != 0:
        raise ValueError(f"{op}: `fill_value` must be a scalar, got shape {fill_value.shape}.")
    return jnp.where(per_slice(keep, x), x, spread(fill_value, x.shape, x.dtype))
