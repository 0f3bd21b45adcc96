"""How kernels with hybrid weights quantize their float input as they run.

Each function gives every row, along the last axis, int8 codes and parameters of its own. They
follow the runtimes to the last bit, since a code that differs changes every later layer's ranges.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic import pairs
from quant._numerics import AnyArray, at_rank, moderating_power
from xops import extend
from xops.extend import exact_divide, exact_multiply

_VECTOR = 8
"""How many values LiteRT rounds at once."""


class Rows(NamedTuple):
    """int8 `codes`, with a float32 `scale` and an int32 `zero_point` for each row."""

    codes: Array
    scale: Array
    zero_point: AnyArray


def symmetric(x: Array) -> Rows:
    """LiteRT's `SymmetricQuantizeFloats`: the largest magnitude becomes 127."""
    largest = abs(x).max(-1, keepdims=True)
    largest = jnp.where(largest == 0, 127, largest)
    steps = _round_as_litert(exact_multiply(x, exact_divide(127, largest)))
    codes = jnp.clip(steps, -127, 127).astype(jnp.int8)
    return Rows(codes, exact_divide(largest, 127), np.zeros((1,) * x.ndim, np.int32))


def asymmetric(x: Array) -> Rows:
    """LiteRT's `AsymmetricQuantizeFloats`: the range, widened to hold zero, fills int8."""
    low, high = _range(x)
    scale, zero_point = exact_divide(high - low, 255), _zero_point(low, high)
    steps = _round_as_litert(exact_multiply(x, exact_divide(1, scale)))
    return _shifted(steps, scale, zero_point)


def as_xnnpack(x: Array) -> Rows:
    """XNNPACK's `qd8`: like `asymmetric`, but all in float32 and with ties to even."""
    low, high = _range(x)
    factor = exact_divide(255, high - low)
    low, high = exact_multiply(low, factor), exact_multiply(high, factor)
    leans_up = pairs.rounded(low - 128) + pairs.rounded(high + 127) > 0
    zero_point = jnp.rint(jnp.clip(jnp.where(leans_up, -128 - low, 127 - high), -128, 127))
    steps = jnp.rint(exact_multiply(x, factor))
    return _shifted(steps, exact_divide(1, factor), zero_point)


def _range(x: Array) -> tuple[Array, Array]:
    """The ends of each row's range, which holds zero. Any range will do for a row of zeros."""
    low, high = x.min(-1, keepdims=True, initial=0), x.max(-1, keepdims=True, initial=0)
    return low, jnp.where(low == high, 255, high)


def _shifted(steps: Array, scale: Array, zero_point: Array) -> Rows:
    codes = jnp.clip(steps + zero_point, -128, 127).astype(jnp.int8)
    return Rows(codes, scale, zero_point.astype(jnp.int32))


def _round_as_litert(x: Array) -> Array:
    """Round with ties away from zero. Whole vectors add a half, and so round 0.49999997 up."""
    count = x.shape[-1]
    half = jnp.float32(0.5)
    if rest := count % _VECTOR:
        under_half = np.nextafter(np.float32(0.5), np.float32(0))
        half = at_rank(jnp.where(jnp.arange(count) < count - rest, half, under_half), x.ndim)
    return jnp.trunc(x + jnp.where(x < 0, -half, half))


@extend.op("dynamic_zero_point")
def _zero_point(low: Array, high: Array) -> Array:
    """What `_zero_point_in_float64` gives, without float64.

    The nearer end of the range lies `255 * end / width` steps from zero. Exact products show on
    which side of a half that falls, and float64's own rounding matters only at a tie.
    """
    power = moderating_power(high - low)
    low, high = exact_multiply(low, power), exact_multiply(high, power)
    width = high - low
    from_low = high + low > width / 255
    end = jnp.where(from_low, -low, high)
    halves = 2 * jnp.floor(255 * (end / width)) + 1
    tie = jnp.where(from_low, halves / 2 - 128, 127 - halves / 2)

    found, at_tie = pairs.exact_product(end, np.float32(510)), pairs.exact_product(width, halves)
    excess = jnp.where(found.high == at_tie.high, found.low - at_tie.low, found.high - at_tie.high)
    excess = jnp.where(excess == 0, _error_at_tie(width, halves, tie), excess)
    return lax.round(tie + jnp.sign(jnp.where(from_low, excess, -excess)) / 2)


def _error_at_tie(width: Array, halves: Array, tie: Array) -> Array:
    """A number with the sign of the error that float64 leaves in `halves / 2` steps, or zero."""
    # The mantissa of `width / 255` is `dividend * 2**32 / 255`, less `rest / 255` once rounded.
    mantissa = width.view(jnp.int32) & 0x7FFFFF | 0x800000
    dividend = jnp.where(mantissa < 255 << 16, mantissa << 5, mantissa << 4)
    rest = (dividend + 127) % 255 - 127
    # The steps must be off by over half their last bit, and the zero point must keep that bit.
    exponent = jnp.where(halves > 128, 6, 5)
    moves = (halves.astype(jnp.int32) * abs(rest)) << (20 - exponent) > dividend
    return jnp.where(moves & (abs(tie) < 2 << exponent), rest, 0).astype(jnp.float32)


@_zero_point.def_lowering("cpu")
def _zero_point_in_float64(low: Array, high: Array) -> Array:
    """The code of zero, counted from the nearer end of the range."""
    with jax.enable_x64(True):
        width = (high - low).astype(jnp.float64)
        # XLA would multiply by the reciprocal of a constant, and merge the two divisions.
        scale = lax.optimization_barrier(width / jnp.where(width == width, 255, width))
        below, above = -low.astype(jnp.float64) / scale, high.astype(jnp.float64) / scale
        zero_point = jnp.where(128 + below < 127 + above, below - 128, 127 - above)
        return lax.round(zero_point).astype(jnp.float32)


_zero_point.def_shape(jnp.add)
