"""Values that are known on the host, and the rule that no integer among them wraps."""

import functools
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_ON_HOST = int, list, tuple, np.ndarray, np.generic


def known(x: object) -> np.ndarray | None:
    """The value of `x` on the host, or `None` if it is traced or spans other processes."""
    for leaf in jax.tree.leaves(x):
        if isinstance(leaf, jax.core.Tracer):
            return None
        if isinstance(leaf, Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            return None
    return np.asarray(x)


def check_fits(op: str, name: str, x: object) -> None:
    """Raise a `ValueError` if the argument `name` of `op` holds an integer that JAX would wrap.

    With x64 off, JAX keeps the low 32 bits of a NumPy int64 or uint64 and says nothing. Call
    this on the argument as it arrived, before `jnp.asarray` or `jit` has seen it.

    Examples:
        >>> xops.extend.check_fits("tile", "x", np.array([2**32]))
        Traceback (most recent call last):
        ValueError: tile: `x` must fit in int32 while x64 is off, got 4294967296. ...
    """
    if isinstance(x, Array | float) or (type(x) is int and -(2**31) <= x < 2**31):
        return
    for wide, value in _extremes(x, least_bits=64):
        _check_value(op, f"`{name}`", value, wide)


def check_promotes(op: str, operands: Mapping[str, object], dtype: DTypeLike) -> None:
    """Raise a `ValueError` if a host integer would wrap in `dtype`, which the operands share."""
    if not jnp.issubdtype(dtype, jnp.integer):
        return
    limits = jnp.iinfo(dtype)
    for name, x in operands.items():
        if isinstance(x, np.ndarray) and x.dtype == dtype:
            continue
        for _, value in _extremes(x, least_bits=8):
            if not limits.min <= value <= limits.max:
                raise ValueError(
                    f"{op}: `{name}` must fit in {np.dtype(dtype)}, the operands' common dtype, "
                    f"got {value}. Convert them to a dtype that holds both."
                )


def never_wraps(
    *names: str, bound: Callable[..., int] | None = None
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorate a `public` function, so that integers from the host give the right result or raise.

    They must fit the result's dtype. And if x64 being off narrowed them, the result must fit too.

    Args:
        names: The function's first parameters, which are its operands.
        bound: Takes the operands as NumPy arrays, and limits the magnitude of the result. `None`
            if the result always fits.
    """

    def decorate(f: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(f)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            result = f(*args, **kwargs)
            values = (*args[: len(names)], *(kwargs[name] for name in names[len(args) :]))
            if not any(isinstance(x, _ON_HOST) for x in values):
                return result
            operands = dict(zip(names, values, strict=True))
            dtype = jax.tree.leaves(result)[0].dtype
            check_promotes(f.__name__, operands, dtype)
            if bound is not None and _may_have_wrapped(list(operands.values()), dtype, bound):
                # Copies, because JAX remembers the dtype that it narrowed a NumPy array to.
                args, kwargs = jax.tree.map(_copy_on_host, (args, kwargs))
                with jax.enable_x64(True), jax.ensure_compile_time_eval():
                    exact = [np.asarray(y) for y in jax.tree.leaves(f(*args, **kwargs))]
                for wide, value in _extremes(exact, least_bits=64):
                    _check_value(f.__name__, "the result", value, wide)
            return result

        return call

    return decorate


def magnitude(x: np.ndarray) -> int:
    """The largest absolute value among some integers."""
    return max(-int(x.min()), int(x.max())) if x.size else 0


def _copy_on_host(x: object) -> object:
    return x.copy() if isinstance(x, np.ndarray) else x


def _may_have_wrapped(operands: list[object], dtype: np.dtype, bound: Callable[..., int]) -> bool:
    if dtype not in (np.int32, np.uint32) or jax.dtypes.canonicalize_dtype(np.int64) == np.int64:
        return False
    if not any(_extremes(x, least_bits=64) for x in operands):
        return False
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(operands)):
        return False
    if any(isinstance(x, int) for x in operands) and any(isinstance(x, Array) for x in operands):
        return False  # A Python scalar takes the array's dtype, with x64 on too.
    values = [known(x) for x in operands]
    if any(x is None or x.dtype == object for x in values):
        return False
    return bound(*values) > np.iinfo(dtype).max


def _extremes(x: object, least_bits: int) -> list[tuple[np.dtype, int]]:
    """The lowest and highest host integers in `x`, each with its dtype. Python's are int64."""
    leaves = jax.tree.leaves(x) if isinstance(x, list | tuple) else [x]
    has_floats = any(isinstance(leaf, float | complex | np.inexact) for leaf in leaves)
    if has_floats and not any(isinstance(leaf, Array) for leaf in leaves):
        return []  # The whole list becomes floats on the host.
    integers = [leaf for leaf in leaves if isinstance(leaf, int) and not isinstance(leaf, bool)]
    int64 = np.dtype(np.int64)
    extremes = [(int64, min(integers)), (int64, max(integers))] if integers else []
    for leaf in leaves:
        if isinstance(leaf, int | float | Array) or hasattr(leaf, "__jax_array__"):
            continue
        try:
            host = np.asarray(leaf)
        except (TypeError, ValueError):  # It is no array at all, which converting it will report.
            continue
        if host.size and host.dtype.kind in "iu" and 8 * host.itemsize >= least_bits:
            extremes += [(host.dtype, int(host.min())), (host.dtype, int(host.max()))]
    return extremes


def _check_value(op: str, subject: str, value: int, wide: np.dtype) -> None:
    """Raise unless `value` fits the dtype that JAX gives to the 64-bit dtype `wide`."""
    dtype = jax.dtypes.canonicalize_dtype(np.uint64 if wide.kind == "u" else np.int64)
    if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        return
    if not np.iinfo(wide).min <= value <= np.iinfo(wide).max:
        raise ValueError(f"{op}: {subject} must fit in {dtype}, got {value}. Convert it to floats.")
    raise ValueError(
        f"{op}: {subject} must fit in {dtype} while x64 is off, got {value}. Turn on "
        "`jax_enable_x64`, or convert it to floats."
    )
