"""`norm`: the length of a vector, with no overflow and a gradient at zero."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from xops import extend
from xops._compiler import loops, thresholds
from xops._indexing.arguments import check_not_keys
from xops.extend import ArrayLike
from xops.extend._arguments import checked_axes
from xops.extend._precision import float_dtype, power_of_two, widen


@extend.public("x")
def norm(x: ArrayLike, axis: int | Sequence[int] | None = -1, *, keepdims: bool = False) -> Array:
    """The Euclidean length `sqrt(sum(abs(x) ** 2, axis))`, even if the squares are out of range.

    A length of zero has gradient zero, where `jnp.linalg.norm` has NaN. So has one that is not
    finite.

    Args:
        x: Real or complex array.
        axis: The axis or axes of a vector, or `None` for all.
        keepdims: Whether those axes stay, with length 1.

    Returns:
        Floats, in the dtype of `x` if that is a real float.

    Examples:
        >>> xops.norm([[3.0, 4.0], [3e30, 4e30]])
        Array([5.e+00, 5.e+30], dtype=float32)
        >>> jax.grad(xops.norm)(jnp.zeros(2))
        Array([0., 0.], dtype=float32)
    """
    x = jnp.asarray(x)
    check_not_keys("norm", "x", x)
    along = checked_axes("norm", axis, x.shape)
    parts, axes = x, along
    if jnp.iscomplexobj(x):
        parts, axes = jnp.stack([x.real, x.imag], -1), (*along, x.ndim)
    dtype = float_dtype(parts)
    lengths = _length(widen(parts.astype(dtype)), along=axes).astype(dtype)
    return jnp.expand_dims(lengths, along) if keepdims else lengths


def extreme_scale(dtype: np.dtype) -> float:
    """A sum of squares below the inverse of this may have lost terms to underflow.

    It is also a factor that brings such values into range, and a divisor for those that overflow.
    """
    return 2.0 ** (jnp.finfo(dtype).maxexp * 5 // 8)


def _scaled_length(x: Array, *, along: tuple[int, ...]) -> Array:
    """The norm of real floats, each vector of which is first brought near 1."""
    unit = power_of_two(abs(x).max(along, keepdims=True, initial=0))
    scaled = x * (1 / unit)
    return jnp.sqrt((scaled * scaled).sum(along)) * unit.squeeze(along)


_length = extend.Op("norm", _scaled_length)


@_length.def_lowering("cpu")
def _length_on_cpu(x: Array, *, along: tuple[int, ...]) -> Array:
    """One pass, and two more only if some sum is out of range."""
    carefully = partial(_scaled_length, x, along=along)
    if extend.may_be_split(x):  # To agree on a branch, devices would communicate.
        return carefully()
    size = x.shape[along[0]] if len(along) == 1 else 0
    if isinstance(size, int) and 0 < size <= thresholds.FEW_TERMS:
        squares = reduce(lax.add, [part * part for part in jnp.unstack(x, axis=along[0])])
    else:
        squares = (x * x).sum(along)
    small, large = loops.any_of_each([squares < 1 / extreme_scale(x.dtype), squares == jnp.inf])
    return lax.cond(small | large, carefully, lambda: jnp.sqrt(squares))


_length.def_batch(lambda operands, _, along: _length(*operands, along=tuple(a + 1 for a in along)))


@_length.def_jvp
def _length_jvp(operands: Sequence[Array], tangents: Any, *, along: tuple[int, ...]) -> Any:
    lengths = _length(*operands, along=along)
    slopes = direction(operands[0], jnp.expand_dims(lengths, along))
    return lengths, (slopes * tangents[0]).sum(along)


@_length.def_sharding
def _length_sharding(x: Any, *, along: tuple[int, ...]) -> PartitionSpec:
    return PartitionSpec(*[part for axis, part in enumerate(x.sharding.spec) if axis not in along])


def direction(x: Array, lengths: Array) -> Array:
    """`x / lengths`, or zero where a length is zero or not finite. No derivative overflows."""
    has_one = (lengths > 0) & (lengths < jnp.inf)
    lengths = jnp.where(has_one, lengths, 1)
    shrink = 1 / power_of_two(lax.stop_gradient(lengths))
    return jnp.where(has_one, x, 0) * shrink * (1 / (lengths * shrink))
