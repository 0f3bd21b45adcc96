"""Turning what users pass into arrays and static parameters, or into a clear error."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xops.extend._host import check_fits, check_promotes, unwrap
from xops.extend._nested import classic_scan


class _HasArray(Protocol):
    def __jax_array__(self) -> Array: ...


ArrayLike: TypeAlias = jax.typing.ArrayLike | _HasArray | Sequence[Any]
"""An array, a scalar, anything with `__jax_array__` such as a `QArray`, or nested lists of them."""

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN = frozenset({int, float, bool, str, type(None)})


def public(*arrays: str) -> Callable[[Function], Function]:
    """Decorate the function that users call, naming its array arguments.

    Those accept lists, scalars and anything with `__jax_array__`. All other arguments are
    static: lists become tuples, and NumPy scalars become Python's. The function is jitted, so
    its checks run once for each signature and an eager call is one dispatch. An integer that
    JAX would wrap is refused, by `check_fits`.

    Args:
        *arrays: The names of the parameters that are arrays.

    Examples:
        >>> @xops.extend.public("x")
        ... def tile(x, repeats):
        ...     return jnp.tile(x, repeats)
        >>> tile([1, 2], [np.int64(2)])
        Array([1, 2, 1, 2], dtype=int32)
    """
    if not all(isinstance(name, str) for name in arrays):
        raise TypeError(
            f"public: each argument must be the name of a parameter, got {arrays}. Write "
            '`@public("x", "y")`.'
        )

    def decorate(f: Function) -> Function:
        names = list(inspect.signature(f).parameters)
        if unknown := [name for name in arrays if name not in names]:
            raise ValueError(
                f"public: each name must be a parameter of `{f.__name__}`, got {unknown}. Choose "
                f"from {names}."
            )
        # With `inline`, older JAX would run an eager gradient one equation at a time.
        jitted = jax.jit(classic_scan()(f), static_argnames=[n for n in names if n not in arrays])
        op = f.__name__.lstrip("_")
        convert = {
            n: functools.partial(_array if n in arrays else static_value, op, n) for n in names
        }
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


def _array(op: str, name: str, x: object) -> object:
    if x is None or isinstance(x, Array):
        return x
    x = unwrap(x)
    check_fits(op, name, x)
    if isinstance(x, int | float) or (type(x) is np.ndarray and x.dtype.kind in "biuf"):
        return x
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            f"{op}: `{name}` must be a numeric array, a scalar or a rectangular list, got "
            f"{type(x).__name__} ({error})"
        ) from None


def static_value(op: str, name: str, value: object) -> Any:
    """Return a static argument in a form that `jit` can hash, as `public` does for each one.

    Lists and arrays become tuples, and NumPy scalars become Python's. A traced value raises a
    `TypeError`.

    Args:
        op: The op's name, for the error.
        name: The argument's name, for the error.
        value: The argument.

    Examples:
        >>> xops.extend.static_value("tile", "repeats", [np.int64(2), 3])
        (2, 3)
    """
    if type(value) in _PLAIN:
        return value
    if type(value) is tuple and _PLAIN.issuperset(map(type, value)):
        return value
    value = unwrap(value)
    if isinstance(value, list | tuple):
        return tuple(static_value(op, name, item) for item in value)
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{op}: `{name}` must be known when the function is traced, got a traced value. "
            "Pass a Python value, or name it in jit's `static_argnames`."
        )
    if isinstance(value, np.generic | np.ndarray | Array):
        return static_value(op, name, value.tolist())
    return value


def promote(*arrays: ArrayLike) -> list[Array]:
    """Convert arrays to their common dtype by JAX's rules. Weak types stay weak if all are.

    A NumPy or Python integer that would wrap in that dtype raises a `ValueError`.

    Args:
        *arrays: Arrays, scalars or lists.

    Examples:
        >>> xops.extend.promote(np.int8([1, 2]), 3)
        [Array([1, 2], dtype=int8), Array(3, dtype=int8)]
    """
    arrays = unwrap(arrays)
    named = {f"arrays[{i}]": x for i, x in enumerate(arrays)}
    for name, x in named.items():
        check_fits("promote", name, x)
    xs = [jnp.asarray(x) for x in arrays]
    dtype, weak = jax.dtypes.result_type(*xs, return_weak_type_flag=True)
    check_promotes("promote", named, dtype)
    if not weak:
        return [jax.lax.convert_element_type(x, dtype) for x in xs]
    one = np.ones((), dtype).item()  # Only arithmetic with a Python scalar gives a weak type.
    return [x if x.dtype == dtype and jax.typeof(x).weak_type else x * one for x in xs]


def check_choice(op: str, name: str, value: object, choices: Collection[object]) -> None:
    """Raise a `ValueError` unless the argument `name` of `op` is one of `choices`.

    Args:
        op: The op's name, for the error.
        name: The argument's name, for the error.
        value: The argument.
        choices: The values that it may have.

    Examples:
        >>> xops.extend.check_choice("blur", "edge", "wrap", ["zeros", "border"])
        Traceback (most recent call last):
        ValueError: blur: `edge` must be one of 'zeros', 'border', got 'wrap'.
    """
    if value not in tuple(choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{op}: `{name}` must be one of {listed}, got {value!r}.")


def checked_axes(op: str, axis: object, shape: Sequence[int]) -> tuple[int, ...]:
    """The axes of `x` that an `axis` argument names, in rising order. `None` names all."""
    rank = len(shape)
    given = range(rank) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = {a % rank for a in given if type(a) is int and -rank <= a < rank}
    if len(axes) != len(given):
        raise ValueError(
            f"{op}: `axis` must name distinct axes of `x`, got {axis!r} and shape {tuple(shape)}."
        )
    return tuple(sorted(axes))


def check_real(op: str, name: str, x: Array) -> None:
    """Raise a `TypeError` unless the argument `name` of `op` holds bools, integers or floats.

    Args:
        op: The op's name, for the error.
        name: The argument's name, for the error.
        x: The argument, as an array.

    Examples:
        >>> xops.extend.check_real("blur", "x", jnp.array([1j]))
        Traceback (most recent call last):
        TypeError: blur: `x` must be real, got dtype complex64. ...
    """
    if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating)):
        raise TypeError(
            f"{op}: `{name}` must be real, got dtype {x.dtype}. Convert it to a float or "
            "integer dtype."
        )
