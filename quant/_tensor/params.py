"""`QParams`: the affine map between codes and real values."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey
from jax.typing import DTypeLike

from quant._runtimes import RUNTIMES
from xops import extend
from xops.extend import ArrayLike


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, init=False, repr=False, eq=False)
class QParams:
    """How codes stand for real values: `real = (code - zero_point) * scale`.

    A pytree whose leaves are `scale` and `zero_point`, broadcast to one shape. Scalars cover a
    whole tensor. Arrays broadcast against it as in NumPy, so per-channel parameters have size 1
    on every other axis. Values that are not traced are checked, and kept as NumPy arrays.

    Args:
        scale: The size of a step, positive and finite. Stored as float32.
        zero_point: The code of real zero. Stored as int32.
        dtype: The dtype of the codes, int8 or uint8.
        narrow: Whether to leave out the lowest code.
        runtime: Whose arithmetic to reproduce: `"litert_reference"`, `"litert_xnnpack"`,
            `"tflite_micro"` or `"onnxruntime"`.

    Examples:
        >>> params = quant.QParams(0.5, 0, narrow=True)
        >>> params.qmin, params.qmax
        (-127, 127)
    """

    scale: Any
    zero_point: Any
    dtype: np.dtype
    narrow: bool
    runtime: str

    def __init__(
        self,
        scale: ArrayLike,
        zero_point: ArrayLike,
        dtype: DTypeLike = jnp.int8,
        *,
        narrow: bool = False,
        runtime: str = "litert_reference",
    ):
        dtype = code_dtype("QParams", dtype)
        extend.check_choice("QParams", "runtime", runtime, RUNTIMES)
        vars(self).update(dtype=dtype, narrow=bool(narrow), runtime=runtime)
        scale, zero_point = _scale(scale), _zero_point(zero_point, dtype)
        try:
            shape = jnp.broadcast_shapes(scale.shape, zero_point.shape)
        except ValueError:
            raise ValueError(
                "QParams: `scale` and `zero_point` must broadcast together, got shapes "
                f"{scale.shape} and {zero_point.shape}."
            ) from None
        vars(self).update(scale=broadcast(scale, shape), zero_point=broadcast(zero_point, shape))

    @property
    def qmin(self) -> int:
        """The lowest code."""
        return int(np.iinfo(self.dtype).min) + self.narrow

    @property
    def qmax(self) -> int:
        """The highest code."""
        return int(np.iinfo(self.dtype).max)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QParams):
            return NotImplemented
        pairs = ((value, getattr(other, name)) for name, value in vars(self).items())
        return all(a is b or np.array_equal(a, b) for a, b in pairs)

    def __hash__(self) -> int:
        return hash((self.dtype, self.narrow, self.runtime))

    def __repr__(self) -> str:
        return f"QParams({describe(self)})"

    def __reduce__(self) -> Any:
        leaves, static = (
            to_host((self.scale, self.zero_point)),
            (self.dtype, self.narrow, self.runtime),
        )
        build = partial(QParams, narrow=self.narrow, runtime=self.runtime)
        if rebuilds(build, (*leaves, self.dtype), leaves):
            return build, (*leaves, self.dtype.name)
        return QParams.tree_unflatten, (static, leaves)

    def __copy__(self) -> "QParams":
        return self

    def __deepcopy__(self, _: Any) -> "QParams":
        return self

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        leaves = (_SCALE, self.scale), (_ZERO_POINT, self.zero_point)
        return leaves, (self.dtype, self.narrow, self.runtime)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "QParams":
        self = object.__new__(cls)
        names = "scale", "zero_point", "dtype", "narrow", "runtime"
        vars(self).update(zip(names, (*leaves, *static), strict=True))
        return self


QParams.__module__ = "quant"  # Pickles name the class, and must outlive this file.
_SCALE, _ZERO_POINT = GetAttrKey("scale"), GetAttrKey("zero_point")


def common_runtime(op: str, *params: QParams | None) -> str:
    """The one runtime that these parameters name, skipping `None`."""
    names = sorted({p.runtime for p in params if p is not None})
    if len(names) > 1:
        raise ValueError(
            f"{op}: all parameters must name one runtime, got {' and '.join(map(repr, names))}. "
            "Give them the same `runtime`."
        )
    return names[0] if names else "litert_reference"


def check_params(op: str, name: str, params: Any) -> None:
    """Raise a `TypeError` unless the argument `name` is a `QParams`."""
    if not isinstance(params, QParams):
        raise TypeError(
            f"{op}: `{name}` must be a QParams, got {kind(params)}. Make one with "
            "`quant.QParams` or `quant.calibrate`."
        )


def kind(x: Any) -> str:
    """What an argument is. A jit makes tracers of arrays and numbers alike."""
    return "a plain array or number" if isinstance(x, jax.Array | np.ndarray) else type(x).__name__


def check_fit(op: str, params: QParams, shape: Sequence[Any]) -> None:
    """Raise unless `params` broadcast to `shape`."""
    check_params(op, "params", params)
    for own in map(np.shape, (params.scale, params.zero_point)):
        if not broadcasts_to(own, shape):
            raise ValueError(
                f"{op}: the parameters must broadcast to the shape of the values, got shapes "
                f"{own} and {tuple(shape)}. Give them size 1 on every axis but the channels'."
            )


def broadcasts_to(own: Sequence[Any], shape: Sequence[Any]) -> bool:
    pairs = zip(reversed(own), reversed(shape), strict=False)
    return len(own) <= len(shape) and all(m in (1, n) for m, n in pairs)


def check_shared(op: str, params: QParams, axes: Iterable[int], name: str = "x") -> None:
    """Refuse parameters, at the rank of `name`, that vary along an axis that the op combines."""
    for axis in axes:
        if params.scale.shape[axis] != 1:
            raise ValueError(
                f"{op}: the parameters of `{name}` must not vary along axis {axis}, got shape "
                f"{params.scale.shape}. Quantize per tensor or along another axis, or use "
                "`quant.requantize` first."
            )


def fit(op: str, params: QParams, shape: Sequence[Any]) -> QParams:
    """`params` at the rank of `shape`, to which they must broadcast."""
    check_fit(op, params, shape)

    def lift(leaf: Any) -> Any:
        missing = len(shape) - np.ndim(leaf)
        return np.reshape(leaf, (1,) * missing + np.shape(leaf)) if missing else leaf

    return map_leaves(lift, params)


def map_leaves(f: Callable[[Any], Any], params: QParams) -> QParams:
    """`params` with `f` applied to the scale and to the zero point."""
    static = params.dtype, params.narrow, params.runtime
    return QParams.tree_unflatten(static, (f(params.scale), f(params.zero_point)))


def broadcast(x: Any, shape: Sequence[Any]) -> Any:
    """`x` at `shape`, still a NumPy array if it can be."""
    if x.shape == tuple(shape):
        return x
    if isinstance(x, np.ndarray) and all(isinstance(n, int) for n in shape):
        return np.broadcast_to(x, shape).copy()
    return jnp.broadcast_to(x, shape)


def code_dtype(op: str, dtype: Any) -> np.dtype:
    """`dtype` as a NumPy dtype, which must be int8 or uint8."""
    try:
        dtype = np.dtype(dtype)
    except TypeError:
        dtype = repr(dtype)
    if str(dtype) not in ("int8", "uint8"):
        raise TypeError(f"{op}: `dtype` must be int8 or uint8, got {dtype}.")
    return dtype


def to_host(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, tree)


def rebuilds(build: Callable[..., Any], args: Sequence[Any], leaves: Sequence[Any]) -> bool:
    """Whether a constructor gives these leaves. A gradient or an optimizer state has others."""
    try:
        rebuilt = jax.tree.leaves(build(*args))
    except (TypeError, ValueError):
        return False
    return [(x.shape, x.dtype) for x in rebuilt] == [
        (np.shape(x), np.asarray(x).dtype) for x in leaves
    ]


def describe(params: QParams) -> str:
    """The fields of `params` as keyword arguments, without the defaults."""
    fields = [f"scale={show(params.scale)}", f"zero_point={show(params.zero_point)}"]
    fields += [f"dtype={params.dtype}"] + ["narrow=True"] * params.narrow
    if params.runtime != "litert_reference":
        fields.append(f"runtime={params.runtime!r}")
    return ", ".join(fields)


def show(leaf: Any) -> str:
    """A leaf on one line. Transformations put any object there."""
    if not isinstance(leaf, np.ndarray | jax.Array) or (value := extend.known(leaf)) is None:
        return repr(leaf)
    if value.ndim == 0:
        return str(value[()])
    text = np.array2string(value, separator=", ", threshold=8, edgeitems=2, formatter={"all": str})
    return " ".join(text.split())


def _numbers(name: str, x: ArrayLike) -> Any:
    value = extend.known(x)
    array = jnp.asarray(x) if value is None else value
    if not any(jnp.issubdtype(array.dtype, base) for base in (jnp.integer, jnp.floating)):
        raise TypeError(f"QParams: `{name}` must hold real numbers, got dtype {array.dtype}.")
    return array


def _scale(scale: ArrayLike) -> Any:
    given = _numbers("scale", scale)
    with np.errstate(over="ignore"):
        scale32 = given.astype(np.float32)
    if isinstance(given, np.ndarray):
        # XLA reads a subnormal number as zero.
        bad = ~(np.isfinite(scale32) & (scale32 >= np.finfo(np.float32).tiny))
        if bad.any():
            raise ValueError(
                f"QParams: `scale` must be positive and finite in float32, got {given[bad][0]!s}. "
                "For a tensor of zeros, use 1."
            )
    return scale32


def _zero_point(zero_point: ArrayLike, dtype: np.dtype) -> Any:
    given = _numbers("zero_point", zero_point)
    if not jnp.issubdtype(given.dtype, jnp.integer):
        raise TypeError(
            f"QParams: `zero_point` must be an integer, got dtype {given.dtype}. Round it and "
            "convert it to int32."
        )
    info = np.iinfo(dtype)
    if isinstance(given, np.ndarray) and (bad := (given < info.min) | (given > info.max)).any():
        raise ValueError(
            f"QParams: `zero_point` must lie in [{info.min}, {info.max}] for {dtype}, got "
            f"{given[bad][0]}. Check `dtype`."
        )
    return given.astype(np.int32)
