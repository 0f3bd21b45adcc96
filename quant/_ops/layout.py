"""Padding and concatenation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arithmetic import nearest_away
from quant._ops.common import axis_index, elementwise, fit_output, params_of
from quant._ops.elementwise import requantize
from quant._runtimes import RUNTIMES
from quant._tensor.dispatch import public
from quant._tensor.encoding import encode
from quant._tensor.gradient import finish
from quant._tensor.params import QParams, check_shared
from quant._tensor.qarray import QArray, decode
from xops import extend
from xops.extend import ArrayLike, exact_divide, exact_multiply

_COPYING = "constant", "edge", "reflect", "symmetric", "wrap", "empty"
_COMPUTING = "maximum", "minimum", "mean", "median", "linear_ramp"


@public("x", "constant_values")
def pad(
    x: QArray,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: ArrayLike | None = None,
    stat_length: Any = None,
    end_values: Any = None,
    reflect_type: str | None = None,
) -> QArray:
    """`jnp.pad` of a `QArray`, with its arguments and derivative. Parameters are kept.

    The default padding is real zero, which is the zero point. Any value that is not a copy of a
    cell is quantized, so `constant_values=-jnp.inf` pads with the lowest code.

    Args:
        x: A `QArray` whose parameters do not vary along a padded axis.
        pad_width: The cells to add: an int or a `(before, after)` pair, for all axes or for each.
        mode: The name of a mode of `jnp.pad`, whose options the other arguments are.

    Examples:
        >>> quant.pad(quant.QArray([1, 2], quant.QParams(0.5, 10)), (1, 2)).values
        Array([10,  1,  2, 10, 10], dtype=int8)
    """
    params = params_of("pad", x)
    extend.check_choice("pad", "mode", mode, _COPYING + _COMPUTING)
    widths = _widths(pad_width, x.ndim)
    check_shared("pad", params, [axis for axis, width in enumerate(widths) if any(width)])
    static = {"stat_length": stat_length, "end_values": end_values, "reflect_type": reflect_type}
    options = {name: value for name, value in static.items() if value is not None}
    traced = {} if constant_values is None else {"constant_values": constant_values}

    def twin(x: Array, traced: dict[str, Any]) -> Array:
        for value in traced.values():  # JAX cannot transpose a pad in its constant alone.
            x = jnp.where(True, x, jnp.sum(value, dtype=x.dtype))
        return jnp.pad(x, widths or 0, mode, **options, **traced)

    try:
        if mode in _COPYING and not options and not traced:
            codes = pad_with_zero_point(x.values, params, widths or 0, mode).astype(jnp.int32)
        else:
            codes = encode(twin(decode(x.values, params), traced), params)
    except (TypeError, ValueError) as error:
        raise type(error)(f"pad: {error}") from None
    return finish(codes, params, twin, x, traced)


def pad_with_zero_point(
    values: Array, params: QParams, widths: Any, mode: str = "constant"
) -> Array:
    """`jnp.pad` of codes. The differences wrap around in 8 bits, and the sums wrap back."""
    zero_point = params.zero_point.astype(values.dtype)
    return jnp.pad(values - zero_point, widths, mode) + zero_point


def _widths(pad_width: Any, rank: int) -> tuple[tuple[int, int], ...]:
    try:
        widths = np.broadcast_to(pad_width, (rank, 2))
    except ValueError:
        widths = np.array(-1)
    if widths.size and (widths.dtype.kind not in "iu" or (widths < 0).any()):
        raise ValueError(
            "pad: `pad_width` must be a non-negative integer or (before, after) pair, for all "
            f"axes or for each of the {rank}, got {pad_width!r}."
        )
    return tuple((before, after) for before, after in widths.tolist())


def concatenate(arrays: Sequence[QArray], axis: int | None = 0) -> QArray:
    """`jnp.concatenate` of `QArray`s, with its derivative and the parameters of the first.

    The others are rescaled to those if theirs differ, which may clip them. That follows the
    runtime's concatenation kernel where it rescales, and `quant.requantize` where it does not.

    Args:
        arrays: `QArray`s whose shapes differ only along `axis`. The parameters of the first must
            not vary along it.
        axis: The axis to join, or `None` to flatten each array first.

    Examples:
        >>> a = quant.quantize([1.0], quant.QParams(0.5, 0))
        >>> b = quant.quantize([2.0, 100.0], quant.QParams(1.0, 0))
        >>> quant.concatenate([a, b]).dequantize()
        Array([ 1. ,  2. , 63.5], dtype=float32)
    """
    if not isinstance(arrays, list | tuple):
        raise TypeError(
            f"concatenate: `arrays` must be a list of QArrays, got {type(arrays).__name__}."
        )
    if not arrays:
        raise ValueError("concatenate: `arrays` must hold at least one QArray, got none.")
    for i, x in enumerate(arrays):
        params_of("concatenate", x, f"arrays[{i}]")
    if axis is None:
        arrays, axis = [x.reshape(-1) for x in arrays], 0
    return concatenation_layer(arrays, axis, None)


def concatenation_layer(arrays: Sequence[QArray], axis: int, out: QParams | None) -> QArray:
    """LiteRT's CONCATENATION: rescale each array to `out` or like the first, and join them."""
    target = arrays[0]._params if out is None else out
    return _concatenate(list(arrays), out, axis, tuple(_same(x._params, target) for x in arrays))


def _same(a: QParams, b: QParams) -> bool:
    """Whether two sets of parameters are known to be equal."""

    def equal(x: Any, y: Any) -> bool:
        if x is y:
            return True
        x, y = extend.known(x), extend.known(y)
        if x is None or y is None or not (x.shape == y.shape or x.size == y.size == 1):
            return False
        return bool((x == y).all())

    return a.dtype == b.dtype and equal(a.scale, b.scale) and equal(a.zero_point, b.zero_point)


@public("arrays", "out")
def _concatenate(arrays: list[QArray], out: Any, axis: int, same: tuple[bool, ...]) -> QArray:
    axis = axis_index("concatenate", axis, arrays[0].ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in arrays}) > 1:
        raise ValueError(
            f"concatenate: the shapes must differ only along axis {axis}, got "
            f"{[x.shape for x in arrays]}."
        )
    first = params_of("concatenate", arrays[0])
    out = fit_output("concatenate", first, first if out is None else out, arrays[0].shape)
    check_shared("concatenate", out, [axis], "arrays[0]")
    parts = []
    for x, unchanged in zip(arrays, same, strict=True):
        fit_output("concatenate", x.params, out, x.shape)
        parts.append(x if unchanged else _rescale(x, out))
    codes = jnp.concatenate([part.values for part in parts], axis).astype(jnp.int32)
    return finish(codes, out, partial(jnp.concatenate, axis=axis), parts)


def _rescale(x: QArray, out: QParams) -> QArray:
    rule, dtypes = _RULES[RUNTIMES[out.runtime].concatenate]
    if x.params.dtype != out.dtype or out.dtype not in dtypes:
        return requantize(x, out)
    return finish(elementwise(rule, x, out), out, jnp.asarray, x)


def _affine(codes: Array, params: QParams, out: QParams) -> Array:
    slope = exact_multiply(params.scale, exact_divide(1.0, out.scale))
    shifted = exact_multiply(codes, slope) - exact_multiply(params.zero_point, slope)
    return nearest_away(shifted) + out.zero_point


def _float32(codes: Array, params: QParams, out: QParams) -> Array:
    return encode(decode(codes, params), out)


# Each kernel, and the dtypes for which it rescales.
_RULES: dict[str, Any] = {
    "affine": (_affine, [np.uint8]),
    "float32": (_float32, [np.int8, np.uint8]),
}
