"""The checks that the indexing ops share, and their handling of dtypes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export

from xops import extend
from xops._indexing.dtypes import has_infinity, has_nan
from xops._indexing.indices import HIGHEST, MODES, as_int32
from xops.extend import ArrayLike
from xops.extend._precision import widen


def check_size(op: str, name: str, size: Any) -> None:
    """Raise unless `size` can be the length of an indexed axis."""
    if export.is_symbolic_dim(size):
        return
    if type(size) is not int:
        raise TypeError(f"{op}: `{name}` must be an integer, got {size!r}.")
    if not 0 <= size <= HIGHEST:
        raise ValueError(f"{op}: `{name}` must be at least 0 and below 2**31, got {size}.")


def check_count(op: str, what: str, count: int) -> None:
    """Raise unless int32 can count `what`, such as "the edges in `bins`". A symbolic count can."""
    if not export.is_symbolic_dim(count) and count > HIGHEST:
        raise ValueError(
            f"{op}: {what} must number fewer than 2**31, got {count}. Work on smaller parts."
        )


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
    for axis, size in enumerate(shape[: batch_dims + indices.shape[-1]]):
        check_size(op, f"x.shape[{axis}]", size)
    return indices


def check_fill(op: str, fill_value: ArrayLike, dtype: np.dtype) -> None:
    """Raise unless a result of this dtype can hold `fill_value`."""
    if (value := extend.known(fill_value)) is not None:
        check_holds(op, "fill_value", value, dtype)
        return
    given = jnp.asarray(fill_value).dtype
    if jnp.issubdtype(given, jnp.inexact) and not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(
            f"{op}: a traced `fill_value` must be an integer when `x` has dtype {dtype}, got "
            f"dtype {given}. Convert one of them."
        )


def check_holds(op: str, name: str, values: np.ndarray, dtype: np.dtype) -> None:
    """Raise unless `dtype` holds the values. A float dtype may round them, to infinity too."""
    inexact = jnp.issubdtype(dtype, jnp.inexact)
    if values.dtype in (dtype, object) or (inexact and has_infinity(dtype)):
        return
    if values.dtype.kind not in "biufc":  # NumPy cannot compare one small dtype with another.
        values = values.astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        stored = values.astype(jax.dtypes.canonicalize_dtype(values.dtype)).astype(dtype)
    if not inexact:
        fits = stored == values
    elif has_nan(dtype):
        fits = np.isnan(stored) == np.isnan(values)
    else:
        fits = abs(values) <= float(jnp.finfo(dtype).max)
    if not fits.all():
        raise ValueError(
            f"{op}: `{name}` must fit the dtype of the result, {dtype}, got {values[~fits][0]}. "
            "Convert the arguments to a dtype that holds it."
        )


def spread(x: Array, shape: Sequence[Any], dtype: Any) -> Array:
    """Broadcast `x` so that its gradient, a sum, accumulates in at least float32."""
    return jnp.broadcast_to(widen(x), shape).astype(dtype)


def per_slice(x: Array, like: Array) -> Array:
    """Give `x`, which has one value for each slice of `like`, the rank of `like`."""
    return jnp.expand_dims(x, range(x.ndim, like.ndim))


def fill(op: str, keep: Array, x: Array, fill_value: Array) -> Array:
    """`x`, with `fill_value` in each slice that is not to be kept."""
    if fill_value.ndim != 0:
        raise ValueError(f"{op}: `fill_value` must be a scalar, got shape {fill_value.shape}.")
    return jnp.where(per_slice(keep, x), x, spread(fill_value, x.shape, x.dtype))
