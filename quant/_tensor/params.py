"""`QParams`: the map between codes and real values, with `encode` and `decode` under it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey
from jax.typing import DTypeLike

from quant._numerics import AnyArray, broadcast, moderating_power
from quant._tensor import blocks, storage
from quant._tensor.blocks import Block
from quant._tensor.formats import code_dtype, format_of
from quant._tensor.storage import KeyedLeaves, Leaf, Static
from quant._tensor.validity import checked_scale, checked_zero_point
from xops import extend
from xops.extend import ArrayLike

Runtime: TypeAlias = Literal["litert_reference", "litert_xnnpack", "tflite_micro", "onnxruntime"]
"""A runtime whose arithmetic `quant` reproduces. The arithmetic of a name never changes."""

RUNTIMES: tuple[Runtime, ...] = get_args(Runtime)


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, init=False, repr=False, eq=False)
class QParams:
    """How codes stand for real values: `real = (code - zero_point) * scale`.

    A pytree whose leaves are `scale` and `zero_point`, broadcast to one shape. Scalars cover a
    whole tensor. Arrays broadcast against it as in NumPy, so per-channel parameters have size 1
    on every other axis. Values that are not traced are checked, and kept as NumPy arrays.
    Under a traced scale that is not positive and finite, real values and gradients are NaN.

    Args:
        scale: The size of a step, positive and finite. Stored as float32.
        zero_point: The code of real zero. Stored as int32.
        dtype: The dtype of the codes: int4, int8, uint8 or int16.
        narrow: Whether to leave out the lowest code.
        runtime: Whose arithmetic to reproduce: `"litert_reference"`, `"litert_xnnpack"`,
            `"tflite_micro"` or `"onnxruntime"`.
        block: The shape of a run of elements that share their parameters, such as `(32, 1)`.
            Along its one long axis there are parameters for each run, of which the last may be
            shorter. An integer `n` means `(n,)`.

    Examples:
        >>> params = quant.QParams(0.5, 0, narrow=True)
        >>> params.qmin, params.qmax
        (-127, 127)
    """

    scale: AnyArray
    zero_point: AnyArray
    dtype: np.dtype
    narrow: bool
    runtime: Runtime
    block: Block | None = None

    # Calibration gives valid parameters, so ops need not check them although they are traced.
    # This is no part of the pytree, and is forgotten wherever the leaves could be replaced.
    _calibrated = False

    def __init__(
        self,
        scale: ArrayLike,
        zero_point: ArrayLike,
        dtype: DTypeLike = jnp.int8,
        *,
        narrow: bool = False,
        runtime: Runtime = "litert_reference",
        block: int | Sequence[int] | None = None,
    ):
        dtype = code_dtype("QParams", dtype)
        extend.check_choice("QParams", "runtime", runtime, RUNTIMES)
        vars(self).update(dtype=dtype, narrow=bool(narrow), runtime=runtime)
        vars(self).update(block=blocks.checked_block("QParams", block))
        scale, zero_point = checked_scale(scale), checked_zero_point(zero_point, dtype)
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
        return format_of(self.dtype).lowest + self.narrow

    @property
    def qmax(self) -> int:
        """The highest code."""
        return format_of(self.dtype).highest

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QParams):
            return NotImplemented
        pairs = ((getattr(self, name), getattr(other, name)) for name in _FIELDS)
        return all(a is b or np.array_equal(a, b) for a, b in pairs)

    def __hash__(self) -> int:
        return hash((self.dtype, self.narrow, self.runtime))

    def __repr__(self) -> str:
        return f"QParams({describe(self)})"

    def __reduce__(self) -> storage.Reduced:
        return storage.reduce_to(QParams, to_fields(self))

    def __setstate__(self, fields: storage.Fields) -> None:
        storage.check_format("QParams", fields)
        vars(self).update(vars(from_fields(fields)))

    def __copy__(self) -> "QParams":
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> "QParams":
        return storage.copy_arrays(self, memo)

    def tree_flatten_with_keys(self) -> tuple[KeyedLeaves, Static]:
        leaves = (_SCALE, self.scale), (_ZERO_POINT, self.zero_point)
        return leaves, _static(self)

    @classmethod
    def tree_unflatten(cls, static: Static, leaves: Iterable[Leaf]) -> "QParams":
        self = object.__new__(cls)
        vars(self).update(zip(_FIELDS, (*leaves, *static), strict=False))
        return self


QParams.__module__ = "quant"  # Pickles name the class, and must outlive this file.
_FIELDS = "scale", "zero_point", "dtype", "narrow", "runtime", "block"
_SCALE, _ZERO_POINT = GetAttrKey("scale"), GetAttrKey("zero_point")


def encode(x: Array, params: QParams) -> Array:
    """The codes of `x`, not yet clamped. Integer ones are int32."""
    return format_of(params.dtype).encode(x, params.scale, params.zero_point, params.runtime)


def encode_covered(x: Array, params: QParams) -> Array:
    """`encode` under parameters that were chosen to cover the finite values of `x`.

    Rounding the zero point can push the maximum a code too far. That is no clipping.
    """
    codes = encode(x, params)
    return jnp.where(jnp.isfinite(x), jnp.clip(codes, params.qmin, params.qmax), codes)


def decode(codes: Array, params: QParams, dtype: DTypeLike = jnp.float32) -> Array:
    """The real values of codes, computed in float32 and saturated to the float `dtype`."""
    return format_of(params.dtype).decode(codes, params.scale, params.zero_point, dtype)


def steps(codes: Array, params: QParams) -> Array:
    """How far each code is from the zero point, in int32."""
    return codes.astype(jnp.int32) - params.zero_point


def moderate(params: QParams) -> QParams:
    """`params` with a scale far from the ends of float32, for an op that is linear in the values.

    Decoding, computing and encoding under these gives the same codes, and no sum overflows.
    """
    return with_scale(params, params.scale * moderating_power(params.scale))


def common_runtime(op: str, *params: QParams | None) -> Runtime:
    """The one runtime that these parameters name, skipping `None`."""
    names = sorted({p.runtime for p in params if p is not None})
    if len(names) > 1:
        raise ValueError(
            f"{op}: all parameters must name one runtime, got {' and '.join(map(repr, names))}. "
            "Give them the same `runtime`."
        )
    return names[0] if names else "litert_reference"


def check_params(op: str, name: str, params: object) -> None:
    """Raise a `TypeError` unless the argument `name` is a `QParams`."""
    if not isinstance(params, QParams):
        raise TypeError(
            f"{op}: `{name}` must be a QParams, got {kind(params)}. Make one with "
            "`quant.QParams` or `quant.calibrate`."
        )


def kind(x: object) -> str:
    """What an argument is. A jit makes tracers of arrays and numbers alike."""
    return "a plain array or number" if isinstance(x, jax.Array | np.ndarray) else type(x).__name__


def unchecked_params(
    scale: AnyArray,
    zero_point: AnyArray,
    dtype: np.dtype,
    narrow: bool,
    runtime: Runtime,
    block: Block | None = None,
) -> QParams:
    """`QParams` of fields that are taken as they are, with no check and no conversion."""
    return QParams.tree_unflatten((dtype, narrow, runtime, block), (scale, zero_point))


def map_leaves(f: Callable[[AnyArray], AnyArray], params: QParams) -> QParams:
    """`params` with `f`, which changes no value, applied to the scale and to the zero point."""
    return _replace(params, scale=f(params.scale), zero_point=f(params.zero_point))


def with_scale(params: QParams, scale: AnyArray) -> QParams:
    """`params` with another scale of the same shape."""
    return params if scale is params.scale else _replace(params, scale=scale, _calibrated=False)


def with_leaves(params: QParams, scale: AnyArray, zero_point: AnyArray) -> QParams:
    """`params` with another scale and zero point, which nothing has checked."""
    return _replace(params, scale=scale, zero_point=zero_point, _calibrated=False)


def with_block(params: QParams, block: Block | None) -> QParams:
    """The same leaves, with another block."""
    return _replace(params, block=block)


def with_narrow(params: QParams, narrow: bool) -> QParams:
    """The same leaves, with or without the lowest code."""
    return _replace(params, narrow=narrow)


def mark_calibrated(params: QParams) -> QParams:
    """`params`, marked as valid whatever their traced values turn out to be."""
    return _replace(params, _calibrated=True)


def _replace(params: QParams, **changes: object) -> QParams:
    changed = object.__new__(QParams)
    vars(changed).update(vars(params), **changes)
    return changed


def describe(params: QParams) -> str:
    """The fields of `params` as keyword arguments, without the defaults."""
    fields = [f"scale={_show(params.scale)}", f"zero_point={_show(params.zero_point)}"]
    fields += [f"dtype={params.dtype}"] + ["narrow=True"] * params.narrow
    if params.runtime != "litert_reference":
        fields.append(f"runtime={params.runtime!r}")
    if params.block is not None:
        fields.append(f"block={params.block}")
    return ", ".join(fields)


def _show(leaf: Leaf) -> str:
    """A leaf on one line. Transformations put any object there."""
    if not isinstance(leaf, np.ndarray | jax.Array) or (value := extend.known(leaf)) is None:
        return repr(leaf)
    if value.ndim == 0:
        return str(value[()])
    text = np.array2string(value, separator=", ", threshold=8, edgeitems=2, formatter={"all": str})
    return " ".join(text.split())


def _static(params: QParams) -> Static:
    static = params.dtype, params.narrow, params.runtime
    return static if params.block is None else (*static, params.block)


def to_fields(params: QParams) -> storage.Fields:
    """What a pickle holds of `params`."""
    static = storage.params_static_to_fields(_static(params))
    return {"scale": params.scale, "zero_point": params.zero_point, **static}


def from_fields(fields: storage.Fields) -> QParams:
    """The inverse of `to_fields`. It checks no leaf, since an optimizer's state has others."""
    leaves = fields["scale"], fields["zero_point"]
    return QParams.tree_unflatten(storage.params_static_from_fields(fields), leaves)


storage.register_for_export(
    QParams, storage.params_static_to_fields, storage.params_static_from_fields
)
