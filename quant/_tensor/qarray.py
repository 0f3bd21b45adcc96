"""`QArray`: codes together with their parameters."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey

import xops
import xops_grad
from quant._tensor import layout, operators
from quant._tensor.params import QParams, describe, fit, kind, map_leaves, rebuilds, to_host
from xops import extend
from xops.extend import ArrayLike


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
        return _dequantize(self)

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

    def reshape(self, *shape: Any, **numpy_options: Any) -> Any:
        """Reshape, unless that would merge a channel axis with an axis of another kind."""
        if numpy_options:  # Only `jnp.reshape` passes these, and like its kin it dequantizes.
            return self.dequantize().reshape(*shape, **numpy_options)
        new = self._values.reshape(*shape).shape
        return self._rearrange(
            lambda x: x.reshape(new), lambda leaf: layout.reshape(leaf, self.shape, new)
        )

    def transpose(self, *axes: Any) -> "QArray":
        """Permute the axes, by default into reverse order."""
        return self._rearrange(lambda x: x.transpose(*axes), lambda leaf: leaf.transpose(*axes))

    @property
    def T(self) -> "QArray":
        return self.transpose()

    def __getitem__(self, key: Any) -> "QArray":
        key = layout.normalize(key)
        values = jnp.asarray(self._values)[key]
        params = map_leaves(lambda leaf: layout.index(leaf, key, values.ndim), self._params)
        carrier = None if self._carrier is None else jnp.asarray(self._carrier)[key]
        return assemble(values, params, carrier)

    def _rearrange(self, f: Callable[[Any], Any], on_params: Callable[[Any], Any]) -> "QArray":
        carrier = None if self._carrier is None else f(self._carrier)
        return assemble(f(self._values), map_leaves(on_params, self._params), carrier)

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator["QArray"]:
        return (self[i] for i in range(len(self)))

    __add__, __radd__ = operators.arithmetic(jnp.add, "add")
    __sub__, __rsub__ = operators.arithmetic(jnp.subtract, "sub")
    __mul__, __rmul__ = operators.arithmetic(jnp.multiply, "mul")
    __matmul__, __rmatmul__ = operators.arithmetic(operators.matmul, "matmul")
    __truediv__, __rtruediv__ = operators.arithmetic(operators.dividing(extend.exact_divide))
    __mod__, __rmod__ = operators.arithmetic(operators.dividing(xops.remainder))
    __neg__, __abs__ = operators.unary(jnp.negative), operators.unary(jnp.abs)
    __eq__, __ne__ = operators.comparison(jnp.equal), operators.comparison(jnp.not_equal)
    __lt__, __le__ = operators.comparison(jnp.less), operators.comparison(jnp.less_equal)
    __gt__, __ge__ = operators.comparison(jnp.greater), operators.comparison(jnp.greater_equal)

    def __bool__(self) -> bool:
        return bool(self.dequantize())

    def __float__(self) -> float:
        return float(self.dequantize())

    def __jax_array__(self) -> Array:
        return self.dequantize()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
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

    def __reduce__(self) -> Any:
        q = to_host(self)
        if rebuilds(
            QArray, (q.values, q.params), [q.values, q._params.scale, q._params.zero_point]
        ):
            return QArray, (q.values, q.params)
        leaves, static = q.tree_flatten_with_keys()
        return QArray.tree_unflatten, (static, [leaf for _, leaf in leaves])

    def __copy__(self) -> "QArray":
        return self

    def __deepcopy__(self, _: Any) -> "QArray":
        return self

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        leaves, static = self._params.tree_flatten_with_keys()
        carrier = () if self._carrier is None else ((_CARRIER, self._carrier),)
        return ((_VALUES, self._values), *leaves, *carrier), static

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "QArray":
        values, scale, zero_point, *carrier = leaves
        params = QParams.tree_unflatten(static, (scale, zero_point))
        return assemble(values, params, carrier[0] if carrier else None)


QArray.__module__ = "quant"  # Pickles name the class, and must outlive this file.
_VALUES, _CARRIER = GetAttrKey("values"), GetAttrKey("carrier")


def dequantize(q: QArray) -> Array:
    """The real values of `q`: `float32(values - zero_point) * scale`, rounded once.

    The gradient goes to whatever `q` was computed from. A stored `QArray` gets none.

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


def is_qarray(x: Any) -> bool:
    return isinstance(x, QArray)


def check_quantized(op: str, name: str, x: Any) -> None:
    """Raise a `TypeError` unless the argument `name` is a `QArray`."""
    if not isinstance(x, QArray):
        raise TypeError(
            f"{op}: `{name}` must be a QArray, got {kind(x)}. Use `quant.quantize` on real "
            "values, or `quant.QArray(values, params)` on codes."
        )


def reals(tree: Any) -> Any:
    """`tree` with every `QArray` dequantized."""
    return jax.tree.map(lambda x: x.dequantize() if is_qarray(x) else x, tree, is_leaf=is_qarray)


def decode(codes: Array, params: QParams) -> Array:
    """The real values of codes."""
    steps = codes.astype(jnp.int32) - params.zero_point
    return extend.exact_multiply(steps.astype(jnp.float32), params.scale)


@jax.jit
def _dequantize(q: QArray) -> Array:
    def source(*_: Any) -> ArrayLike:
        return np.float32(0) if q._carrier is None else q._carrier

    return xops_grad.surrogate(decode, source)(q._values, fit("dequantize", q._params, q.shape))


def _squeeze(leaf: Any) -> Any:
    shape = leaf.shape if isinstance(leaf, np.ndarray | Array) else ()
    return leaf.reshape(()) if shape and all(n == 1 for n in shape) else leaf


def _codes(values: Any, dtype: np.dtype) -> Array:
    if not hasattr(values, "dtype"):
        listed = extend.known(values)
        values = jnp.asarray(values) if listed is None else listed
        if listed is not None and (listed.dtype.kind in "iu" or listed.size == 0):
            values = listed.astype(dtype)
            if (bad := values != listed).any():
                raise ValueError(f"QArray: `values` must fit {dtype}, got {listed[bad][0]}.")
    if values.dtype != dtype:
        raise TypeError(
            f"QArray: `values` must have the parameters' dtype, {dtype}, got {values.dtype}. "
            "Convert codes with `astype`, and real values with `quant.quantize`."
        )
    return jnp.asarray(values)
