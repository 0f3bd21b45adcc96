"""Convolving signals with one row of taps, along their last axis."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops import extend
from xops._compiler import loops, thresholds
from xops._indexing.runs import in_blocks, resized
from xops._windows.depthwise.conv import depthwise_conv
from xops.extend._sharding import vary_together

_RUN = 256  # How many products are added up in a row, for the gradient of the taps.


def window(x: Array, start: int, length: int) -> Array:
    """So many samples from `start` on, with zeros where `x` has none."""
    return resized(x, length, -1, start)


def _convolved(x: Array, taps: Array) -> Array:
    """`y[n] = sum(taps[k] * x[n - k] for k)`."""
    lag = len(taps) - 1
    padded = window(x, -lag, x.shape[-1] + lag)
    if len(taps) > thresholds.FEW_TERMS:
        padded = extend.materialize(padded)
    y = depthwise_conv(padded[..., None, :], taps[::-1, None, None], channels_first=True)
    return y.squeeze(-2)


convolve = extend.Op("convolve", _convolved)
convolve.def_shape(lambda x, taps: x)
convolve.def_transpose(0)(lambda y, _, taps: convolve(y[..., ::-1], taps)[..., ::-1])


@convolve.def_transpose(1)
def _taps_transpose(y: Array, x: Array, taps: Any) -> Array:
    """For a few taps, the products at every lag are summed in one pass."""
    count, size = taps.shape[0], x.shape[-1]

    def plainly(y: Array, x: Array) -> Array:
        zeros = vary_together([jnp.zeros(count, x.dtype), x])[0]
        return jax.vjp(lambda taps: _convolved(x, taps), zeros)[1](y)[0]

    if not (1 < count <= thresholds.SUM_UNROLL and isinstance(size, int) and size > 2 * _RUN):
        return plainly(y, x)
    start = count + (size - count) % _RUN  # From here on there are whole runs, and no padding.
    products = [y[..., start:] * x[..., start - lag : size - lag] for lag in range(count)]
    reductions = [(lax.add, in_blocks(terms, _RUN, x.ndim - 1), 0) for terms in products]
    sums = jnp.stack([runs.sum() for runs in loops.reduce_together(reductions, [x.ndim])])
    return sums + plainly(y[..., :start], x[..., :start])
