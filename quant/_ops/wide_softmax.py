"""The steps of LiteRT's softmax of int16 codes, which reads two interpolated tables."""

from collections.abc import Callable
from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic import Multiplier, round_twice, wide
from quant._ops.core.interpolated import ENTRIES, entries, interpolate
from xops.extend import materialize

LONGEST_ROW = 2**16
"""How many exponentials of 15 bits are sure to fit the int32 sum."""

_SPAN = 2**16 - 1


def exponentials(gaps: Array, scale: Array, beta: np.float32, dtype: type) -> Array:
    """`exp(-beta * scale * gaps)` with 15 fractional bits, and never less than `exp(-10)`.

    `dtype` is the float type in which the runtime fills its tables.
    """
    position = round_twice(-gaps, _onto_table(scale, beta)) + 2**15 - 1
    return _read(_table(_exp, 10, 2**15 - 1, dtype), position)


def shares(powers: Array, dtype: type) -> Array:
    """Each of the `exponentials` over their sum along the last axis, with 15 fractional bits."""
    total = jnp.maximum(powers.sum(-1, jnp.int32, keepdims=True), 1)
    headroom = lax.clz(total)
    fraction = (((total << (headroom - 1)) >> 13) + 1) >> 1
    inverse = _read(_table(_one_over_one_plus, 1, -(2**15), dtype), fraction - 3 * 2**15)
    halves = (powers * materialize(inverse)) >> (30 - headroom)
    return jnp.minimum((halves + 1) >> 1, 2**15 - 1)


def _onto_table(scale: Array, beta: np.float32) -> Multiplier:
    """`scale * beta * 65535 / 10`. Its three factors have up to 62 bits between them."""
    fraction, power = np.frexp(np.float64(beta) * _SPAN / 10)
    high, low = divmod(int(fraction * 2**38), 2**32)
    bits = lax.bitcast_convert_type(scale, jnp.int32)
    product = wide.multiply(wide.Wide(jnp.int32(high), jnp.uint32(low)), bits & 0x7FFFFF | 0x800000)
    spare = wide.leading_zeros(product)
    top = wide.shift_left(product, spare).high.astype(jnp.uint32)
    mantissa = (top >> 1) + (top & 1)
    carry = mantissa >> 31
    exponent = (bits >> 23) + int(power) - 124 - spare + carry.astype(jnp.int32)
    parts = (mantissa >> carry).astype(jnp.int32), exponent
    return Multiplier(*(materialize(jnp.where(exponent < -31, 0, part)) for part in parts))


def _read(table: np.ndarray, position: Array) -> Array:
    return interpolate(jnp.asarray(table).__getitem__, jnp.clip(position, -(2**15), 2**15 - 1))


@cache
def _table(
    f: Callable[[np.ndarray], np.ndarray], width: int, zero_point: int, dtype: type
) -> np.ndarray:
    """`f` over an interval of that `width`, for results between -1 and 1."""
    scale, out_scale = (np.asarray(dtype(n) / dtype(_SPAN)) for n in (width, 2))
    return np.asarray(entries(f, np.arange(ENTRIES), scale, zero_point, out_scale))


def _exp(x: np.ndarray) -> np.ndarray:
    """Correctly rounded, which NumPy's float32 function is not."""
    return np.exp(x, dtype=np.float64).astype(x.dtype)


def _one_over_one_plus(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + x)
