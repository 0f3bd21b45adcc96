"""Values that are known on the host, and the rule that no integer among them wraps."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export
from jax.typing import DTypeLike

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_ON_HOST = int, list, tuple, np.ndarray, np.generic


def unwrap(x: Any, *, keep: type | tuple[type, ...] = ()) -> Any:
    """Replace an object that has `__jax_array__` with its array, also within lists and tuples.

    Keras and NNX variables and `QArray`s are such objects. Anything else comes back as it is.

    Args:
        x: Any argument.
        keep: Classes whose instances stay as they are, also if a variable holds one.

    Examples:
        >>> q = quant.quantize([0.0, 255.0])
        >>> xops.extend.unwrap(q)
        Array([  0., 255.], dtype=float32)
        >>> xops.extend.unwrap(q, keep=quant.QArray) is q
        True
    """
    if type(x) in (list, tuple):
        is_plain = {int, float}.issuperset(map(type, x))
        return x if is_plain else type(x)(unwrap(item, keep=keep) for item in x)
    if isinstance(x, (Array, type, keep)) or getattr(x, "__jax_array__", None) is None:
        return x
    if export.is_symbolic_dim(x):  # A size stays a size.
        return x
    return unwrap(x.__jax_array__(), keep=keep)


def known(x: object) -> np.ndarray | None:
    """The value of `x` on the host, or `None` if it is traced or spans other processes.

    Args:
        x: An array, a scalar or a list.

    Examples:
        >>> xops.extend.known([1, 2])
        array([1, 2])
        >>> jax.jit(lambda x: xops.extend.known(x) is None)(1.0)
        Array(True, dtype=bool)
    """
    x = unwrap(x)
    return np.asarray(x) if is_known(x) else None


def is_known(x: object) -> bool:
    """Whether `known` has a value for `x`. This fetches nothing from a device."""
    for leaf in jax.tree.leaves(unwrap(x)):
        if isinstance(leaf, jax.core.Tracer):
            return False
        if isinstance(leaf, Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            return False
    return True


def x64_is_on() -> bool:
    """Whether JAX keeps 64-bit dtypes."""
    return jax.dtypes.canonicalize_dtype(np.int64) == np.int64


def is_narrowed(*operands: object) -> bool:
    """Whether the operands would promote to 64-bit integers, were x64 not off."""
    operands = unwrap(operands)
    if all(isinstance(x, Array) for x in operands) or x64_is_on():
        return False
    if all(isinstance(x, int) for x in operands):
        return True
    # Beside an array, a Python integer takes that array's dtype.
    arrays = [known(x) for x in operands if not isinstance(x, Array | int)]
    return any(x is not None and x.dtype in (np.int64, np.uint64) for x in arrays)


def check_fits(op: str, name: str, x: object) -> None:
    """Raise a `ValueError` if the argument `name` of `op` holds an integer that JAX would wrap.

    With x64 off, JAX keeps the low 32 bits of a NumPy int64 or uint64 and says nothing. Call
    this on the argument as it arrived, before `jnp.asarray` or `jit` has seen it.

    Args:
        op: The op's name, for the error.
        name: The argument's name, for the error.
        x: The argument.

    Examples:
        >>> xops.extend.check_fits("tile", "x", np.array([2**32]))
        Traceback (most recent call last):
        ValueError: tile: `x` must fit in int32 while x64 is off, got 4294967296. ...
    """
    if isinstance(x, Array | float) or (type(x) is int and -(2**31) <= x < 2**31):
        return
    for wide, value in _extremes(x, least_bits=64):
        _check_value(op, name, value, wide)


def check_promotes(op: str, operands: Mapping[str, object], dtype: DTypeLike) -> None:
    """Raise a `ValueError` if a host integer would wrap in `dtype`, which the operands share."""
    if not jnp.issubdtype(dtype, jnp.integer):
        return
    limits = jnp.iinfo(dtype)
    for name, given in operands.items():
        x = unwrap(given)
        if isinstance(x, np.ndarray) and x.dtype == dtype:
            continue
        loses_a_bit = isinstance(x, Array) and x.dtype == np.uint32 and dtype == np.int32
        for _, value in _extremes(known(x) if loses_a_bit else x, least_bits=8):
            if not limits.min <= value <= limits.max:
                raise ValueError(
                    f"{op}: `{name}` must fit in {np.dtype(dtype)}, the operands' common dtype, "
                    f"got {value}. Convert them to a dtype that holds both."
                )


def check_result(
    op: str,
    subject: str,
    result: Array,
    operands: Sequence[object],
    *,
    bound: Callable[..., float],
    compute: Callable[..., object],
) -> None:
    """Raise a `ValueError` if a 32-bit `result` of known integers has wrapped.

    Nearly always, `bound` shows that it cannot have. Otherwise the op runs again in 64 bits.

    Args:
        op: The op's name.
        subject: What the error calls the result.
        result: What the op returned.
        operands: The integers that it was given. If any is traced, nothing is checked.
        bound: Takes the operands as NumPy arrays, and limits the magnitude of the result.
        compute: The op, as a function of the operands.
    """
    operands = unwrap(operands)
    if result.dtype not in (np.int32, np.uint32) or not is_known(operands):
        return
    values, limits = [np.asarray(x) for x in operands], np.iinfo(result.dtype)
    if any(x.dtype == object for x in values) or any(map(export.is_symbolic_dim, result.shape)):
        return
    may_pass_zero = limits.min == 0 and any(x.min(initial=0) < 0 for x in values)
    if bound(*values) <= limits.max and not may_pass_zero:
        return
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes:  # Inside `shard_map`, nothing can be computed at once.
        mesh = jax.sharding.AbstractMesh((), ())
    with jax.sharding.use_abstract_mesh(mesh), jax.ensure_compile_time_eval(), jax.enable_x64(True):
        exact = np.asarray(compute(*[x.astype(np.int64) for x in values]))
    outside = exact[(exact < limits.min) | (exact > limits.max)]
    if outside.size:
        raise ValueError(
            f"{op}: {subject} must fit in {result.dtype}, got {outside[0]:.0f}. Use int64 with "
            "`jax_enable_x64` on, or floats."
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
            values = unwrap((*args[: len(names)], *(kwargs[name] for name in names[len(args) :])))
            if not any(isinstance(x, _ON_HOST) for x in values):
                return result
            op, first = f.__name__, jax.tree.leaves(result)[0]
            check_promotes(op, dict(zip(names, values, strict=True)), first.dtype)
            if bound is None or first.dtype.kind not in "iu" or not is_narrowed(*values):
                return result

            def compute(*operands: np.ndarray) -> object:
                options = {name: value for name, value in kwargs.items() if name not in names}
                return f(*operands, *args[len(names) :], **options)  # type: ignore[arg-type]

            check_result(op, "the result", first, values, bound=bound, compute=compute)
            return result

        return call

    return decorate


def magnitude(x: np.ndarray) -> int:
    """The largest absolute value among some integers."""
    return max(-int(x.min()), int(x.max())) if x.size else 0


def _extremes(x: object, least_bits: int) -> list[tuple[np.dtype, int]]:
    """The lowest and highest host integers in `x`, each with its dtype. Python's are int64."""
    x = unwrap(x)
    leaves = jax.tree.leaves(x) if isinstance(x, list | tuple) else [x]
    if any(map(_holds_floats, leaves)):
        return []  # Each integer in the list goes straight to a float.
    integers = [leaf for leaf in leaves if isinstance(leaf, int) and not isinstance(leaf, bool)]
    int64 = np.dtype(np.int64)
    extremes = [(int64, min(integers)), (int64, max(integers))] if integers else []
    for leaf in leaves:
        if isinstance(leaf, int | Array):
            continue
        try:
            host = np.asarray(leaf)
        except (TypeError, ValueError):  # It is no array at all, which converting it will report.
            continue
        if host.size and host.dtype.kind in "iu" and 8 * host.itemsize >= least_bits:
            extremes += [(host.dtype, int(host.min())), (host.dtype, int(host.max()))]
    return extremes


def _holds_floats(leaf: object) -> bool:
    if isinstance(leaf, Array | np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def _check_value(op: str, name: str, value: int, wide: np.dtype) -> None:
    """Raise unless `value` fits the dtype that JAX gives to the 64-bit dtype `wide`."""
    dtype = jax.dtypes.canonicalize_dtype(np.uint64 if wide.kind == "u" else np.int64)
    if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        return
    if not np.iinfo(wide).min <= value <= np.iinfo(wide).max:
        raise ValueError(f"{op}: `{name}` must fit in {dtype}, got {value}. Convert it to floats.")
    raise ValueError(
        f"{op}: `{name}` must fit in {dtype} while x64 is off, got {value}. Turn on "
        "`jax_enable_x64`, or convert it to floats."
    )
