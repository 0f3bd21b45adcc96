"""Shapes and dtypes of results, without running anything."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import export

from xops import extend

Dimension = int | str | None

_UNKNOWN = "unknown__"  # The name that `None` goes by while a function is traced.
_LARGE = 2**20


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """The shape and dtype of an array. It is a leaf of a pytree.

    Attributes:
        shape: Each dimension is an int, a name such as `"batch"`, an expression in names such
            as `"2*batch"`, or `None`. Equal names are equal sizes, and so are all the `None`s.
        dtype: A NumPy dtype, or that of a random key.

    Examples:
        >>> xops.Spec([None, 3], "float32")
        Spec(shape=(None, 3), dtype=float32)
    """

    shape: tuple[Dimension, ...]
    dtype: Any

    def __init__(self, shape: Iterable[Any], dtype: Any):
        if isinstance(shape, str) or not np.iterable(shape):
            raise TypeError(f"Spec: `shape` must be a tuple, got {shape!r}. Write ({shape!r},).")
        object.__setattr__(self, "shape", tuple(map(_dimension, shape)))
        object.__setattr__(self, "dtype", _dtype(dtype))

    def __repr__(self) -> str:
        return f"Spec(shape={self.shape}, dtype={self.dtype})"


def output_spec(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What `f(*args, **kwargs)` returns, with a `Spec` in place of each array. Nothing is run.

    A size that depends on names is an expression in them, and one that depends on `None` is
    `None`. If `f` has to know whether an unknown size exceeds a number, as a pool does of its
    window, unknown sizes are taken to be large.

    Args:
        f: A function that `jit` can trace.
        *args: Pytrees. Their arrays, `Spec`s and `jax.ShapeDtypeStruct`s are traced, and all
            other leaves, such as numbers and strings, reach `f` as they are.
        **kwargs: Likewise.

    Examples:
        >>> xops.output_spec(xops.deg2rad, xops.Spec((None, 3), "int32"))
        Spec(shape=(None, 3), dtype=float32)
        >>> xops.output_spec(jnp.concatenate, [xops.Spec(("n", 3), "int8")] * 2, axis=0)
        Spec(shape=('2*n', 3), dtype=int8)
    """
    if not callable(f):
        raise TypeError(f"output_spec: `f` must be callable, got {type(f).__name__}.")
    leaves, structure = jax.tree.flatten((args, kwargs))
    leaves = extend.unwrap(leaves)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if _is_array(leaf)}

    def call(traced: dict[int, Any]) -> Any:
        filled = [traced.get(i, leaf) for i, leaf in enumerate(leaves)]
        args, kwargs = jax.tree.unflatten(structure, filled)
        result = jax.tree.map(extend.unwrap, f(*args, **kwargs))
        for leaf in jax.tree.leaves(result):
            extend.check_fits("output_spec", "f(...)", leaf)
        return result

    def trace(constraints: Sequence[str]) -> Any:
        scope = export.SymbolicScope(constraints)
        results = jax.eval_shape(call, {i: _abstract(x, scope) for i, x in arrays.items()})
        return jax.tree.map(lambda y: Spec(y.shape, y.dtype), results)

    try:
        return trace([])
    except jax.errors.InconclusiveDimensionOperation:
        return trace([f"{name} >= {_LARGE}" for name in _names(arrays.values())])


def _dimension(size: Any) -> Dimension:
    if export.is_symbolic_dim(size):
        return None if _UNKNOWN in str(size) else str(size)
    if size is None or isinstance(size, str):
        return size
    if isinstance(size, bool) or not isinstance(size, int | np.integer):
        raise TypeError(f"Spec: a dimension must be an int, a name or None, got {size!r}.")
    if size < 0:
        raise ValueError(
            f"Spec: a dimension must not be negative, got {size}. Write None for an unknown size."
        )
    return int(size)


def _dtype(dtype: Any) -> Any:
    try:
        if dtype is not None:
            return dtype if jax.dtypes.issubdtype(dtype, jax.dtypes.extended) else np.dtype(dtype)
    except TypeError:
        pass
    raise TypeError(f"Spec: `dtype` must be a dtype such as 'float32', got {dtype!r}.")


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, Spec | jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _names(arrays: Iterable[Any]) -> list[str]:
    """The unknown sizes that these arrays mention."""
    sizes = [size for x in arrays if isinstance(x, Spec) for size in x.shape]
    text = " ".join(_UNKNOWN if size is None else str(size) for size in sizes)
    return sorted(set(re.findall(r"[^\W\d]\w*\b(?!\()", text)))


def _abstract(x: Any, scope: export.SymbolicScope) -> Any:
    if not isinstance(x, Spec):
        return x
    dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct([_symbolic(size, scope) for size in x.shape], dtype)


def _symbolic(size: Dimension, scope: export.SymbolicScope) -> Any:
    if isinstance(size, int):
        return size
    try:
        (symbol,) = export.symbolic_shape(_UNKNOWN if size is None else size, scope=scope)
    except ValueError:
        raise ValueError(
            "output_spec: a named dimension must be an identifier or an expression such as "
            f"'2*n + 1', got {size!r}."
        ) from None
    return symbol
