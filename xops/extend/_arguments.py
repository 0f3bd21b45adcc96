"""Turning what users pass into arrays and static parameters, or into a clear error."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

ArrayLike: TypeAlias = jax.typing.ArrayLike | Sequence[Any]
"""An array, a scalar, or nested lists of them."""

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN = frozenset({int, float, bool, str, type(None)})


def public(*arrays: str) -> Callable[[Function], Function]:
    """Decorate the function that users call, naming its array arguments.

    Those accept lists, scalars and anything with `__jax_array__`. All other arguments are
    static: lists become tuples, and NumPy scalars become Python's. The function is jitted, so
    its checks run once for each signature and an eager call is one dispatch. An integer that
    JAX would wrap is refused, by `check_fits`.

    Examples:
        >>> @xops.extend.public("x")
        ... def tile(x, repeats):
        ...     return jnp.tile(x, repeats)
        >>> tile([1, 2], [np.int64(2)])
        Array([1, 2, 1, 2], dtype=int32)
    """

    def decorate(f: Function) -> Function:
        names = list(inspect.signature(f).parameters)
        jitted = jax.jit(f, static_argnames=[n for n in names if n not in arrays], inline=True)
        op = f.__name__.lstrip("_")
        convert = {n: functools.partial(_array if n in arrays else _static, op, n) for n in names}
        by_position = list(convert.values())

        @functools.wraps(f)
        def call(*args: Any, **kwargs: Any) -> Any:
            if len(args) > len(names) or (kwargs and not kwargs.keys() <= convert.keys()):
                return f(*args, **kwargs)  # Python words this TypeError best.
            for name, value in kwargs.items():
                kwargs[name] = convert[name](value)
            return jitted(*[to(arg) for to, arg in zip(by_position, args, strict=False)], **kwargs)

        return cast(Function, call)

    return decorate


def _array(op: str, name: str, x: Any) -> Any:
    if x is None or isinstance(x, Array):
        return x
    check_fits(op, name, x)
    if isinstance(x, int | float) or (type(x) is np.ndarray and x.dtype.kind in "biuf"):
        return x
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{op}: `{name}` must be a numeric array, a scalar or a rectangular list, got "
            f"{type(x).__name__} ({error})"
        ) from None


def _static(op: str, name: str, value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if type(value) is tuple and _PLAIN.issuperset(map(type, value)):
        return value
    if isinstance(value, list | tuple):
        return tuple(_static(op, name, item) for item in value)
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{op}: `{name}` must be known when the function is traced, got a traced value. "
            "Pass a Python value, or name it in jit's `static_argnames`."
        )
    if isinstance(value, np.generic | np.ndarray | Array):
        return _static(op, name, value.tolist())
    return value


def known(x: Any) -> np.ndarray | None:
    """The value of `x` on the host, or `None` if it is traced or spans other processes."""
    for leaf in jax.tree.leaves(x):
        if isinstance(leaf, jax.core.Tracer):
            return None
        if isinstance(leaf, Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            return None
    return np.asarray(x)


def promote(*arrays: ArrayLike) -> list[Array]:
    """Convert arrays to their common dtype by JAX's rules. Weak types stay weak if all are."""
    xs = [jnp.asarray(x) for x in arrays]
    dtype, weak = jax.dtypes.result_type(*xs, return_weak_type_flag=True)
    if not weak:
        return [jax.lax.convert_element_type(x, dtype) for x in xs]
    one = np.ones((), dtype).item()  # Only arithmetic with a Python scalar gives a weak type.
    return [x if x.dtype == dtype and jax.typeof(x).weak_type else x * one for x in xs]


def check_choice(op: str, name: str, value: Any, choices: Collection[Any]) -> None:
    """Raise a `ValueError` unless the argument `name` of `op` is one of `choices`."""
    if value not in tuple(choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{op}: `{name}` must be one of {listed}, got {value!r}.")


def check_fits(op: str, name: str, x: object) -> None:
    """Raise a `ValueError` if the argument `name` of `op` holds an integer that JAX would wrap.

    With x64 off, JAX keeps the low 32 bits of a NumPy int64 or uint64 and says nothing. Call
    this on the argument as it arrived, before `jnp.asarray` or `jit` has seen it.

    Examples:
        >>> xops.extend.check_fits("tile", "x", np.array([2**32]))
        Traceback (most recent call last):
        ValueError: tile: `x` must fit in int32 while x64 is off, got 4294967296. ...
    """
    if type(x) is float or (type(x) is int and -(2**31) <= x < 2**31):
        return
    integers = _wide_integers(x)
    if integers is None or not integers.size:
        return
    dtype = jax.dtypes.canonicalize_dtype(np.uint64 if integers.dtype == np.uint64 else np.int64)
    limits = np.iinfo(dtype)
    for value in int(integers.min()), int(integers.max()):
        if limits.min <= value <= limits.max:
            continue
        if dtype.itemsize == 8:
            raise ValueError(
                f"{op}: `{name}` must fit in {dtype}, got {value}. Convert it to floats."
            )
        raise ValueError(
            f"{op}: `{name}` must fit in {dtype} while x64 is off, got {value}. Turn on "
            "`jax_enable_x64`, or convert it to floats."
        )


def _wide_integers(x: object) -> np.ndarray | None:
    """`x` as a NumPy array, if it is on the host and holds integers of more than 32 bits."""
    if isinstance(x, Array) or hasattr(x, "__jax_array__"):
        return None
    try:
        host = known(x)
    except (TypeError, ValueError):  # It is no array at all, which converting it will report.
        return None
    if host is None:
        return None
    if host.dtype == object:  # How NumPy holds Python integers past 64 bits.
        return host if all(isinstance(value, int) for value in host.flat) else None
    return host if host.dtype.kind in "iu" and host.itemsize == 8 else None


def check_real(op: str, name: str, x: Array) -> None:
    """Raise a `TypeError` unless the argument `name` of `op` holds bools, integers or floats."""
    if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating)):
        raise TypeError(
            f"{op}: `{name}` must be real, got dtype {x.dtype}. Convert it to a float or "
            "integer dtype."
        )
