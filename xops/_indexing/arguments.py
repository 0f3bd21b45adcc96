"""What the indexing ops share: checks of arguments and of integer totals, dtypes, and PRNG keys."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export
from jax.typing import DTypeLike

from xops import extend
from xops._indexing.indices import HIGHEST, as_int32, check_integers
from xops.extend import ArrayLike
from xops.extend._host import check_result, is_known, magnitude
from xops.extend._precision import widen
from xops.typing import IndexMode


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


def as_indices(
    op: str, indices: Any, shape: Sequence[Any], batch_dims: int, mode: IndexMode
) -> Array:
    """`indices` as int32, having checked that they address a table of this shape."""
    extend.check_choice(op, "mode", mode, get_args(IndexMode))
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


def check_rows(op: str, x: Array, ids: Array) -> None:
    """Raise unless `ids` holds an integer for each row of `x`."""
    check_integers(op, "ids", ids)
    check_not_keys(op, "x", x)
    if x.shape[: ids.ndim] != ids.shape:
        raise ValueError(
            f"{op}: `ids` must have the shape of the leading axes of `x`, one id for each row, "
            f"got ids.shape={ids.shape} and x.shape={x.shape}."
        )
    check_count(op, "the `ids`", ids.size)


def scatter_name(reduce: str) -> Any:
    """A reduction as a scatter names it: `"sum"` is `"add"`, and `"prod"` is `"mul"`."""
    return "add" if reduce == "sum" else "mul" if reduce == "prod" else reduce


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


def check_totals(
    op: str,
    name: str,
    result: Array,
    rerun: Callable[[np.ndarray, np.ndarray], Array],
    terms: ArrayLike,
    *,
    places: list[ArrayLike],
    count: int = 1,
    reduce: str = "add",
    start: ArrayLike = 1,
) -> None:
    """Raise a `ValueError` if `result` has wrapped a sum or a product of known `terms`.

    Args:
        op: The op's name.
        name: Its name for `terms`.
        result: What it returned.
        rerun: The op, as a function of `terms` and `start`.
        terms: The integers that it combined.
        places: The arguments that say which terms meet. If one is traced, nothing is checked.
        count: How many times a scalar `terms` is used.
        reduce: `"add"` or `"mul"`.
        start: The table that the terms were combined into. The default bounds either identity.
    """
    if not is_known(places):
        return

    def bound(terms: np.ndarray, table: np.ndarray) -> float:
        repeats = count if terms.ndim == 0 else 1
        if reduce == "add":
            loose = magnitude(table) + repeats * terms.size * magnitude(terms)
            if loose < 2**31:  # The usual case, which takes no copy of the terms.
                return loose
            return magnitude(table) + repeats * np.abs(terms, dtype=np.float64).sum()
        bits = repeats * np.log2(np.abs(terms[terms != 0].astype(np.float64))).sum()
        return magnitude(table) * 2.0 ** min(bits + 1, 64)  # One more bit covers the rounding.

    def compute(terms: np.ndarray, table: np.ndarray) -> Array:
        # A product can pass 64 bits too. As a float it is exact until it is far out of range.
        wide = np.int64 if reduce == "add" else np.float64
        return rerun(terms.astype(wide), table.astype(wide))

    subject = f"the {'sums' if reduce == 'add' else 'products'} of `{name}`"
    check_result(op, subject, result, [terms, start], bound=bound, compute=compute)


def has_infinity(dtype: DTypeLike) -> bool:
    """Whether a float or complex dtype has infinities. Most of 8 bits or fewer do not."""
    return bool(np.isinf(np.array(np.inf).astype(dtype)))


def has_nan(dtype: DTypeLike) -> bool:
    """Whether a dtype has a NaN. Floats of fewer than 8 bits do not."""
    return jnp.issubdtype(dtype, jnp.inexact) and bool(np.isnan(np.array(np.nan).astype(dtype)))


def identity(reduce: str, dtype: DTypeLike) -> np.ndarray:
    """The value that a reduction other than `"set"` leaves everything unchanged with."""
    if reduce in ("add", "mul"):
        return np.array(reduce == "mul", np.int8).astype(dtype)
    if dtype == jnp.bool_:
        return np.array(reduce == "min")
    if jnp.issubdtype(dtype, jnp.floating) and has_infinity(dtype):
        return np.array(np.inf if reduce == "min" else -np.inf, dtype)
    limits = jnp.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype)
    return np.array(limits.max if reduce == "min" else limits.min, dtype)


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


def is_key(x: object) -> bool:
    """Whether `x` is an array of PRNG keys."""
    return isinstance(x, Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def check_not_keys(op: str, name: str, x: Array) -> None:
    """Raise a `TypeError` if the argument `name` of `op`, which it computes with, holds keys."""
    if is_key(x):
        raise TypeError(
            f"{op}: `{name}` must hold numbers, got dtype {x.dtype}. Keys can only be gathered, "
            "or written with reduce='set'."
        )


def check_alike(op: str, x: Array, name: str, other: Array) -> None:
    """Raise a `TypeError` if one of `x` and the argument `name` holds keys unlike the other."""
    if (is_key(x) or is_key(other)) and x.dtype != other.dtype:
        raise TypeError(
            f"{op}: `x` and `{name}` must have the same dtype if one holds keys, got {x.dtype} "
            f"and {other.dtype}."
        )


def word_by_word(move: Callable[..., Array]) -> Callable[..., Array]:
    """`move`, which only copies elements of its operands, extended to operands that are keys.

    Keys have no arithmetic, so they move as the words that they are made of.
    """

    def move_keys(*operands: Array | None) -> Array:
        keys = [x for x in operands if x is not None and is_key(x)]
        if not keys:
            return move(*operands)
        words = [jax.random.key_data(x) if x is not None and is_key(x) else x for x in operands]
        axes = tuple(-1 if is_key(x) else None for x in operands)
        moved = jax.vmap(move, axes, -1)(*words)
        return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(keys[0]))

    return move_keys
