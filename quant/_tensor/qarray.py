"""`QArray`: codes together with their parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey

import xops_grad
from quant._tensor.params import QParams, fit, map_leaves
from xops import extend
from xops.extend import ArrayLike


@jax.tree_util.register_pytree_with_keys_class
class QArray:
    """An 8-bit tensor that stands for `(values - zero_point) * scale`."""

    # The parameters always have the rank of the values, so that whichever axis a transformation
    # adds or removes, the two stay aligned. The carrier is None in the stored form. Otherwise it
    # holds float32 zeros whose tangent is that of the real values.
    __slots__ = ("__weakref__", "_carrier", "_params", "_values")
    _values: Array
    _params: QParams
    _carrier: Array | None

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

    def __jax_array__(self) -> Array:
        return self.dequantize()

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        leaves, static = self._params.tree_flatten_with_keys()
        carrier = () if self._carrier is None else ((_CARRIER, self._carrier),)
        return ((_VALUES, self._values), *leaves, *carrier), static

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "QArray":
        values, scale, zero_point, *carrier = leaves
        params = QParams.tree_unflatten(static, (scale, zero_point))
        return assemble(values, params, carrier[0] if carrier else None)


_VALUES, _CARRIER = GetAttrKey("values"), GetAttrKey("carrier")


def dequantize(q: QArray) -> Array:
    """The real values of `q`: `float32(values - zero_point) * scale`, rounded once.

    The gradient goes to whatever `q` was computed from. A stored `QArray` gets none.

    Examples:
        >>> quant.dequantize(quant.QArray([-1, 0, 3], quant.QParams(0.5, -1)))
        Array([0. , 0.5, 2. ], dtype=float32)
    """
    if not isinstance(q, QArray):
        raise TypeError(
            f"dequantize: `q` must be a QArray, got {type(q).__name__}. Pair codes with their "
            "parameters by `quant.QArray(values, params)`."
        )
    return _dequantize(q)


def assemble(values: Array, params: QParams, carrier: Array | None) -> QArray:
    """A `QArray` from parts that already fit together, `params` at the rank of `values`."""
    q = object.__new__(QArray)
    q._values, q._params, q._carrier = values, params, carrier
    return q


def is_qarray(x: Any) -> bool:
    return isinstance(x, QArray)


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
    if not hasattr(values, "dtype") and (listed := extend.known(values)) is not None:
        if listed.dtype.kind in "iu" or listed.size == 0:
            values = listed.astype(dtype)
            if (bad := values != listed).any():
                raise ValueError(f"QArray: `values` must fit {dtype}, got {listed[bad][0]}.")
    if not hasattr(values, "dtype"):
        values = jnp.asarray(values)
    if values.dtype != dtype:
        raise TypeError(
            f"QArray: `values` must have the parameters' dtype, {dtype}, got {values.dtype}. "
            "Convert codes with `astype`, and real values with `quant.quantize`."
        )
    return jnp.asarray(values)
