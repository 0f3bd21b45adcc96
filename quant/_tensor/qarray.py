"""`QArray`: codes together with their parameters."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey

import xops_grad
from quant._arithmetic.host import AnyArray
from quant._tensor import layout, storage
from quant._tensor.encoding import decode
from quant._tensor.params import (
    KeyedLeaves,
    Leaf,
    QParams,
    Static,
    checked_array,
    describe,
    fit,
    from_fields,
    kind,
    map_leaves,
    static_from_fields,
    static_to_fields,
    to_fields,
    with_scale,
)
from quant._tensor.validity import bad_scale, bad_zero_point, nan_where
from xops import extend
from xops.extend import ArrayLike

Tree: TypeAlias = Any
"""A pytree, in which a `QArray` counts as one leaf."""


@jax.tree_util.register_pytree_with_keys_class
class QArray:
    """An 8-bit tensor that stands for `(values - zero_point) * scale`.

    A pytree. Its stored form has the leaves `values`, `scale` and `zero_point`, and is frozen:
    no gradient passes through it. A result that may be differentiated has one more leaf, a float
    `carrier`; see `attach` and `detach`.

    Between two of them, `+`, `-`, `*` and `@` are the integer ops. `/`, `%` and arithmetic with
    floats go through `apply`. Comparisons, `jax.numpy`, `xops` and NumPy see the real values.

    Args:
        values: Codes of dtype `params.dtype`, or a list of integers.
        params: Parameters that broadcast to the shape of `values`.

    Examples:
        >>> q = quant.QArray([[1, 2], [3, 4]], quant.QParams([0.5, 2.0], 0))
        >>> q[:, 1]
        QArray([2, 4], scale=2.0, zero_point=0, dtype=int8)
        >>> jnp.sum(q.transpose(), axis=1)
        Array([ 2., 12.], dtype=float32)
    """

    # The parameters always have the rank of the values, so that whichever axis a transformation
    # adds or removes, the two stay aligned. The carrier is None in the stored form. Otherwise it
    # holds float32 zeros whose tangent is that of the real values.
    __slots__ = ("__weakref__", "_carrier", "_params", "_values")
    _values: Array
    _params: QParams
    _carrier: Array | None

    __array_priority__ = 1000  # NumPy's operators defer to ours.
    __hash__ = None  # type: ignore[assignment]  # `==` is elementwise.

    def __init__(self, values: ArrayLike, params: QParams):
        self._params = fit("QArray", params, np.shape(values))
        self._values = _codes(values, params.dtype)
        self._carrier = None

    @property
    def values(self) -> Array:
        """The codes."""
        return self._values

    @property
    def params(self) -> QParams:
        """The parameters: scalars if per tensor, and otherwise at the rank of the values."""
        return map_leaves(_squeeze, self._params)

    @property
    def scale(self) -> Array:
        """`params.scale`."""
        return _squeeze(self._params.scale)

    @property
    def zero_point(self) -> Array:
        """`params.zero_point`."""
        return _squeeze(self._params.zero_point)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._values.shape

    @property
    def ndim(self) -> int:
        return self._values.ndim

    @property
    def size(self) -> int:
        return self._values.size

    def dequantize(self) -> Array:
        """The real values, in float32."""
        return dequantize(self)

    def detach(self) -> "QArray":
        """The stored form, which passes no gradient."""
        return assemble(self._values, self._params, None)

    def attach(self) -> "QArray":
        """The differentiable form, which a `scan` carry or a `cond` branch may have to match."""
        if self._carrier is not None:
            return self
        return assemble(self._values, self._params, jnp.zeros_like(self._values, jnp.float32))

    def batched(self, axis: int = 0) -> "QArray":
        """Repeat the parameters along `axis`, so that `vmap` and `scan` can split every leaf."""
        if not -self.ndim <= operator.index(axis) < self.ndim:
            raise ValueError(
                f"batched: `axis` must be an axis of the array, got axis={axis} and shape "
                f"{self.shape}."
            )
        return self._rearrange(lambda x: x, lambda leaf: layout.repeat(leaf, self._values, axis))

    def reshape(self, *shape: int | Sequence[int], **numpy_options: Any) -> Any:
        """Reshape, unless that would merge a channel axis with an axis of another kind."""
        if numpy_options:  # Only `jnp.reshape` passes these, and like its kin it dequantizes.
            return self.dequantize().reshape(*shape, **numpy_options)
        new = self._values.reshape(*shape).shape
        return self._rearrange(
            lambda x: x.reshape(new), lambda leaf: layout.reshape(leaf, self.shape, new)
        )

    def transpose(self, *axes: int | Sequence[int] | None) -> "QArray":
        """Permute the axes, by default into reverse order."""
        return self._rearrange(lambda x: x.transpose(*axes), lambda leaf: leaf.transpose(*axes))

    @property
    def T(self) -> "QArray":
        return self.transpose()

    def __getitem__(self, key: layout.Key) -> "QArray":
        items = layout.normalize(key)
        try:
            values = jnp.asarray(self._values)[items]
        except OverflowError:  # A wide Python integer is a fault only if the axis is shorter.
            extend.check_fits("QArray", "index", [k for k in items if isinstance(k, int)])
            raise
        params = map_leaves(lambda leaf: layout.index(leaf, items, values.ndim), self._params)
        carrier = None if self._carrier is None else jnp.asarray(self._carrier)[items]
        return assemble(values, params, carrier)

    def _rearrange(
        self, f: Callable[[Array], Array], on_params: Callable[[AnyArray], AnyArray]
    ) -> "QArray":
        carrier = None if self._carrier is None else f(self._carrier)
        return assemble(f(self._values), map_leaves(on_params, self._params), carrier)

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator["QArray"]:
        return (self[i] for i in range(len(self)))

    if TYPE_CHECKING:  # `quant._ops.operators` installs these, since the ops need this class.

        def __add__(self, other: "ArrayLike | QArray") -> "QArray": ...
        def __radd__(self, other: "ArrayLike | QArray") -> "QArray": ...
        def __sub__(self, other: "ArrayLike | QArray") -> "QArray": ...
        def __rsub__(self, other: "ArrayLike | QArray") -> "QArray": ...
        def __mul__(self, other: "ArrayLike | QArray") -> "QArray": ...
        def __rmul__(self, other: "ArrayLike | QArray") -> "QArray": ...
        def __matmul__(self, other: "ArrayLike | QArray") -> "QArray": ...
        def __rmatmul__(self, other: "ArrayLike | QArray") -> "QArray": ...
        def __truediv__(self, other: "ArrayLike | QArray") -> "QArray": ...
        def __rtruediv__(self, other: "ArrayLike | QArray") -> "QArray": ...
        def __mod__(self, other: "ArrayLike | QArray") -> "QArray": ...
        def __rmod__(self, other: "ArrayLike | QArray") -> "QArray": ...
        def __neg__(self) -> "QArray": ...
        def __abs__(self) -> "QArray": ...
        def __eq__(self, other: object) -> Array: ...  # type: ignore[override]
        def __ne__(self, other: object) -> Array: ...  # type: ignore[override]
        def __lt__(self, other: "ArrayLike | QArray") -> Array: ...
        def __le__(self, other: "ArrayLike | QArray") -> Array: ...
        def __gt__(self, other: "ArrayLike | QArray") -> Array: ...
        def __ge__(self, other: "ArrayLike | QArray") -> Array: ...

    def __bool__(self) -> bool:
        return bool(self.dequantize())

    def __float__(self) -> float:
        return float(self.dequantize())

    def __jax_array__(self) -> Array:
        return self.dequantize()

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("QArray: dequantizing makes a copy, got copy=False.")
        return np.array(self.dequantize(), dtype)

    def __repr__(self) -> str:
        codes = extend.known(self._values) if isinstance(self._values, np.ndarray | Array) else None
        if codes is None:
            return f"QArray({self._values!r}, {describe(self.params)})"
        text = np.array2string(codes, separator=", ", prefix="QArray(")
        if not 0 < codes.size <= np.get_printoptions()["threshold"]:
            text += f", shape={codes.shape}"
        gap = "\n       " if "\n" in text else " "
        return f"QArray({text},{gap}{describe(self.params)})"

    def __reduce__(self) -> storage.Reduced:
        carrier = None if _is_tensor(self) else self._carrier
        fields = {"values": self._values, "carrier": carrier, **to_fields(self._params)}
        return storage.reduce_to(QArray, fields)

    def __setstate__(self, fields: storage.Fields) -> None:
        storage.check_format("QArray", fields)
        self._values, self._carrier = fields["values"], fields["carrier"]
        self._params = from_fields(fields)
        if _is_tensor(self):
            self._values = jnp.asarray(self._values)

    def __copy__(self) -> "QArray":
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> "QArray":
        return storage.copy_arrays(self, memo)

    def tree_flatten_with_keys(self) -> tuple[KeyedLeaves, Static]:
        leaves, static = self._params.tree_flatten_with_keys()
        carrier = () if self._carrier is None else ((_CARRIER, self._carrier),)
        return ((_VALUES, self._values), *leaves, *carrier), static

    @classmethod
    def tree_unflatten(cls, static: Static, leaves: Iterable[Leaf]) -> "QArray":
        values, scale, zero_point, *carrier = leaves
        params = QParams.tree_unflatten(static, (scale, zero_point))
        return assemble(values, params, carrier[0] if carrier else None)


QArray.__module__ = "quant"  # Pickles name the class, and must outlive this file.
_VALUES, _CARRIER = GetAttrKey("values"), GetAttrKey("carrier")
storage.register_for_export(QArray, static_to_fields, static_from_fields)


def dequantize(q: QArray) -> Array:
    """The real values of `q`: `float32(values - zero_point) * scale`, rounded once.

    A product past the largest float32 saturates. The gradient goes to whatever `q` was computed
    from. A stored `QArray` gets none.

    Examples:
        >>> quant.dequantize(quant.QArray([-1, 0, 3], quant.QParams(0.5, -1)))
        Array([0. , 0.5, 2. ], dtype=float32)
    """
    check_quantized("dequantize", "q", q)
    return _dequantize(q)


def assemble(values: Array, params: QParams, carrier: Array | None) -> QArray:
    """A `QArray` from parts that already fit together, `params` at the rank of `values`."""
    q = object.__new__(QArray)
    q._values, q._params, q._carrier = values, params, carrier
    return q


def is_qarray(x: object) -> bool:
    """Whether `x` is a `QArray`, for the `is_leaf` of `jax.tree`."""
    return isinstance(x, QArray)


def check_quantized(op: str, name: str, x: object) -> None:
    """Raise a `TypeError` unless the argument `name` is a `QArray` with codes of its dtype."""
    if not isinstance(x, QArray):
        raise TypeError(
            f"{op}: `{name}` must be a QArray, got {kind(x)}. Use `quant.quantize` on real "
            "values, or `quant.QArray(values, params)` on codes."
        )
    if x._values.dtype != x._params.dtype:
        raise TypeError(
            f"{op}: the codes of `{name}` must have its parameters' dtype, {x._params.dtype}, got "
            f"{x._values.dtype}. Restore a checkpoint into a template of the dtype that was saved."
        )


def real_array(op: str, x: ArrayLike | QArray, name: str = "x") -> Array:
    """`x` as an array of real numbers. A `QArray` is dequantized."""
    if x is None or isinstance(x, QParams):
        raise TypeError(f"{op}: `{name}` must be an array, got {type(x).__name__}.")
    x = jnp.asarray(x)
    extend.check_real(op, name, x)
    return x


def reals(tree: Tree) -> Tree:
    """`tree` with every `QArray` dequantized."""
    return jax.tree.map(lambda x: x.dequantize() if is_qarray(x) else x, tree, is_leaf=is_qarray)


def qarrays(tree: Tree) -> list[QArray]:
    """Every `QArray` in `tree`."""
    return [x for x in jax.tree.leaves(tree, is_leaf=is_qarray) if is_qarray(x)]


def faults(q: QArray) -> AnyArray:
    """Where the parameters of `q` stand for no real values, at the shape of those parameters.

    Stored codes whose zero point lies outside their dtype were restored into the wrong template.
    """
    if q._params._calibrated:
        return np.zeros([1] * q.ndim, bool)
    bad = bad_scale(q._params.scale)
    if q._carrier is None:
        bad = bad | bad_zero_point(q._params.zero_point, q._params.dtype)
    return bad


@jax.jit
def _dequantize(q: QArray) -> Array:
    q = assemble(q._values, fit("dequantize", q._params, q.shape), q._carrier)
    bad = faults(q)
    params = with_scale(q._params, nan_where(bad, q._params.scale))
    source = np.float32(0) if q._carrier is None else nan_where(bad, q._carrier)
    return xops_grad.surrogate(decode, lambda *_: source)(q._values, params)


def _is_tensor(q: QArray) -> bool:
    """Whether the leaves are codes and parameters, and not a gradient's or an optimizer's."""
    leaves = q._values, q._params.scale, q._params.zero_point
    arrays = all(isinstance(leaf, Array | np.ndarray) for leaf in leaves)
    return arrays and q._values.dtype == q._params.dtype


def _squeeze(leaf: Leaf) -> Leaf:
    shape = leaf.shape if isinstance(leaf, np.ndarray | Array) else ()
    return leaf.reshape(()) if shape and all(n == 1 for n in shape) else leaf


def _codes(given: ArrayLike, dtype: np.dtype) -> Array:
    values = given if hasattr(given, "dtype") else _listed_codes(given, dtype)
    if values.dtype != dtype:
        raise TypeError(
            f"QArray: `values` must have the parameters' dtype, {dtype}, got {values.dtype}. "
            "Convert codes with `astype`, and real values with `quant.quantize`."
        )
    return jnp.asarray(values)


def _listed_codes(given: ArrayLike, dtype: np.dtype) -> AnyArray:
    """Python integers as codes of this dtype, which they must fit. Other numbers are left."""
    listed = checked_array("QArray", "values", given)
    if not isinstance(listed, np.ndarray) or (listed.dtype.kind not in "iu" and listed.size):
        return listed
    codes = listed.astype(dtype)
    if (bad := codes.astype(np.int64) != listed).any():
        raise ValueError(f"QArray: `values` must fit {dtype}, got {listed[bad][0]}.")
    return codes
