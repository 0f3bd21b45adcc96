"""The cells under a sliding window, one at a time or side by side as the rows of a matrix."""

from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic.host import AnyArray
from xops.extend import Window, materialize

SMALL_WINDOW = 49
"""Up to this many cells a window is unrolled. Past it, compile time and memory would grow."""

_LANES = 16
"""The fewest codes that a CPU moves as one vector."""

_LONG_RUN = 80
"""A CPU copies a run of this many codes as vectors, and a shorter one code by code."""

_MOST_OFFSETS = 2**31 - 1
"""A gather reaches this many codes of an example, since its offsets are int32."""


def batch_shape(x: Array, window: Window) -> tuple[int, ...]:
    """The axes of `x` before the spatial ones."""
    return x.shape[: -len(window.shape) - 1]


def pad(x: Array, zero_point: Array, window: Window) -> Array:
    """Pad `x` with its zero point.

    The result is stored, or whatever computes `x` would be repeated for each cell of the window.
    """
    if np.any(window.padding):
        code = zero_point.astype(jnp.int8)
        widths = [(0, 0)] * len(batch_shape(x, window)) + [*window.padding, (0, 0)]
        # Padding costs nothing in the loop that computes `x`, if that loop can still use vectors.
        x = x if x.shape[-1] >= _LANES else materialize(x)
        x = jnp.pad(x ^ code, widths) ^ code
    return materialize(x) if prod(window.shape) > 1 else x


def cell_corners(window: Window) -> np.ndarray:
    """Where each cell of the first window lies, as a row of coordinates."""
    cells = np.indices(window.shape).reshape(len(window.shape), -1).T
    return (cells * window.dilation).astype(np.int32)


def cell(x: Array, corner: AnyArray, window: Window) -> Array:
    """One cell of every window."""
    first = len(batch_shape(x, window))
    for i, (count, stride) in enumerate(zip(window.output, window.strides, strict=True)):
        span = (count - 1) * stride + 1
        if isinstance(corner, np.ndarray):
            x = lax.slice_in_dim(x, int(corner[i]), int(corner[i]) + span, stride, first + i)
        else:
            x = lax.dynamic_slice_in_dim(x, corner[i], span, first + i)
            x = lax.slice_in_dim(x, 0, span, stride, first + i)
    return x


def whole_patches(x: Array, window: Window) -> Array:
    """The cells of every window on the last axis, which may end in some spare codes."""
    corners, channels = cell_corners(window), x.shape[-1]
    if len(corners) == 1:
        return cell(x, corners[0], window)
    adjacent = window.shape[-1] if window.dilation[-1] == 1 else 1
    if channels % _LANES == 0 and adjacent * channels < _LONG_RUN:
        adjacent = 1
    corners, run = corners[::adjacent], adjacent * channels
    while run < _LANES and len(corners) * run % 4:  # A dot is faster on a multiple of 4 terms.
        corners = np.concatenate([corners, corners[:1]])
    return patches(x, corners, run, window)


def patches(x: Array, corners: AnyArray, run: int, window: Window) -> Array:
    """For every window, the `run` consecutive elements from each corner, all on the last axis."""
    batch = batch_shape(x, window)
    sizes = x.shape[len(batch) :]
    if isinstance(prod(sizes), int) and prod(sizes) > _MOST_OFFSETS:
        return _sliced_patches(x, corners, run, window)
    pitches = [prod(sizes[i + 1 :]) for i in range(len(window.shape))]
    grid = jnp.indices(window.output, jnp.int32, sparse=True)
    origins: Any = sum(
        i * s * pitch for i, s, pitch in zip(grid, window.strides, pitches, strict=True)
    )
    offsets: Any = sum(corners[:, i] * pitch for i, pitch in enumerate(pitches))
    starts = materialize((origins.reshape(-1, 1) + offsets[None]).reshape(-1, 1))
    rank = len(batch)
    axes = lax.GatherDimensionNumbers((*range(rank), rank + 1), (), (rank,))
    flat = x.reshape(*batch, prod(sizes))
    runs = lax.gather(flat, starts, axes, (*batch, run), mode="promise_in_bounds")
    if run >= _LONG_RUN or run % _LANES:
        # Stored as a row for each run, or every code would work out which run it is in.
        apart = [n for n in batch if n != 1][:-1]
        runs = materialize(runs.reshape(*apart, -1, run))
    return runs.reshape(*batch, *window.output, len(corners) * run)


def _sliced_patches(x: Array, corners: AnyArray, run: int, window: Window) -> Array:
    """`patches` from a slice for each cell, which needs no offset into the whole example."""
    along_last_axis = np.eye(len(window.shape), dtype=np.int32)[-1]
    shifts = [i * along_last_axis for i in range(run // x.shape[-1])]
    cells = [cell(x, corner + shift, window) for corner in corners for shift in shifts]
    return jnp.concatenate(cells, -1)
