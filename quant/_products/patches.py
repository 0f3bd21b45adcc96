"""The cells under a sliding window, side by side as the rows of a matrix."""

from math import prod

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._compiler import thresholds
from quant._numerics import INT32_MAX
from xops.extend import Window, materialize


def batch_shape(x: Array, window: Window) -> tuple[int, ...]:
    """The axes of `x` before the spatial ones."""
    return x.shape[: -len(window.shape) - 1]


def pad(x: Array, zero_point: Array, window: Window) -> tuple[Array, Window]:
    """Pad `x` with its zero point, and return it with the same windows over that.

    The result is stored, or whatever computes `x` would be repeated for each cell of the window.
    """
    if np.any(window.padding):
        # Padding costs nothing in the loop that computes `x`, if that loop can still use vectors.
        x = x if x.shape[-1] >= thresholds.VECTOR_CODES else materialize(x)
        code = zero_point.astype(jnp.int8)  # It may differ between examples, and a fill cannot.
        x, window = window.pad(x ^ code)
        x ^= code
    return materialize(x) if prod(window.shape) > 1 else x, window


def patches(x: Array, window: Window) -> Array:
    """The cells of every unpadded window on the last axis, which may end in some spare codes."""
    taps, channels = window.taps, x.shape[-1]
    size = prod(x.shape[len(batch_shape(x, window)) :])
    too_large = isinstance(size, int) and size > INT32_MAX  # For a gather's int32 offsets.
    if len(taps) == 1 or too_large:
        return jnp.concatenate([window.read(x, tap) for tap in taps], -1)

    # Cells that lie side by side are gathered as one run, unless each is whole vectors already.
    adjacent = window.shape[-1] if window.dilation[-1] == 1 else 1
    if channels % thresholds.VECTOR_CODES == 0 and adjacent * channels < thresholds.LONG_RUN:
        adjacent = 1
    taps, run = taps[::adjacent], adjacent * channels
    while run < thresholds.VECTOR_CODES and len(taps) * run % thresholds.DOT_TERMS:
        taps.append(taps[0])
    return _gather_runs(x, np.array(taps, np.int32), run, window)


def _gather_runs(x: Array, taps: np.ndarray, run: int, window: Window) -> Array:
    """For every window, the `run` consecutive codes from each of some taps, on the last axis."""
    batch = batch_shape(x, window)
    sizes = x.shape[len(batch) :]
    origins, offsets = jnp.int32(0), np.zeros(len(taps), np.int32)
    for axis, index in enumerate(jnp.indices(window.output, jnp.int32, sparse=True)):
        pitch = prod(sizes[axis + 1 :])
        origins = origins + index * (window.strides[axis] * pitch)
        offsets = offsets + taps[:, axis] * (window.dilation[axis] * pitch)
    starts = materialize((origins.reshape(-1, 1) + offsets[None]).reshape(-1, 1))
    rank = len(batch)
    axes = lax.GatherDimensionNumbers((*range(rank), rank + 1), (), (rank,))
    flat = x.reshape(*batch, prod(sizes))
    runs = lax.gather(flat, starts, axes, (*batch, run), mode="promise_in_bounds")
    if run >= thresholds.LONG_RUN or run % thresholds.VECTOR_CODES:
        # Stored as a row for each run, or every code would work out which run it is in.
        apart = [n for n in batch if n != 1][:-1]
        runs = materialize(runs.reshape(*apart, -1, run))
    return runs.reshape(*batch, *window.output, len(taps) * run)
