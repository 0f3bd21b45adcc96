"""LiteRT's table for a function of int16 codes: 513 entries, with straight lines between them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._numerics import AnyArray, namespace
from quant._ops.core.tables import CodeRule, tabulate
from quant._tensor.params import QParams
from xops import extend

ENTRIES = 513
_LOWEST, _HIGHEST = -(2**15), 2**15 - 1


def interpolated(f: Callable[[Array], Array]) -> CodeRule:
    """The rule of a kernel that fills its table from the float32 function `f`."""

    def fill(index: Array, params: QParams, out: QParams) -> Array:
        leaves = params.scale, params.zero_point, out.scale, out.zero_point
        return jnp.asarray(entries(f, index, *leaves))

    def rule(codes: Array, params: QParams, out: QParams) -> Array:
        return interpolate(lambda i: tabulate(fill, i, range(ENTRIES), params, out), codes)

    return rule


def interpolate(entry: Callable[[Array], Array], codes: Array) -> Array:
    """Read between the two int32 entries around each code. As in LiteRT, int16 sums wrap around."""
    index, offset = (codes - _LOWEST) >> 7, codes & 127
    base, following = entry(jnp.stack([index, index + 1]))
    return _wrap(base + ((_wrap(following - base) * offset + 64) >> 7))


def entries(
    f: Callable[[Any], Any],
    index: AnyArray,
    scale: AnyArray,
    zero_point: AnyArray | int,
    out_scale: AnyArray,
    out_zero_point: AnyArray | int = 0,
) -> AnyArray:
    """The int32 entries at `index`, worked out in the dtype of the scales. NaN gives zero.

    Each is `f` at its position, less half the error that the line to the next makes half way.
    """
    xp = namespace(index, scale, zero_point, out_scale, out_zero_point)
    multiply, divide = (
        (np.multiply, np.divide) if xp is np else (extend.exact_multiply, extend.exact_divide)
    )
    real = partial(xp.asarray, dtype=scale.dtype)

    def ends(scale: AnyArray, zero_point: AnyArray | int) -> list[AnyArray]:
        return [multiply(scale, real(code - zero_point)) for code in (_LOWEST, _HIGHEST)]

    def nearest(x: AnyArray) -> AnyArray:
        whole = xp.trunc(x)
        return xp.where(xp.isinf(x), x, whole + xp.trunc(2 * (x - whole)))

    (first, last), (low, high) = ends(scale, zero_point), ends(out_scale, out_zero_point)
    step, is_last = (last - first) / (ENTRIES - 1), index == ENTRIES - 1
    start = xp.where(is_last, last, first + multiply(real(index), step))
    positions = xp.stack([start, start + step / 2, first + multiply(real(index + 1), step)])
    per_unit = divide(real(2**16), high - low)
    value, middle, following = multiply(f(positions), per_unit[None])
    error = nearest((following + nearest(value)) / 2) - nearest(middle)
    code = nearest(value) - xp.where(is_last, 0, nearest(error / 2)) + real(out_zero_point)
    return xp.where(code == code, xp.clip(code, _LOWEST, _HIGHEST), 0).astype(np.int32)


def _wrap(x: Array) -> Array:
    return x << 16 >> 16
