"""The integer convolution on a CPU, by whichever way suits the sizes."""

from dataclasses import replace
from functools import partial
from itertools import product
from math import ceil, prod

import jax.numpy as jnp
from jax import Array, lax

from quant._compiler import thresholds
from quant._products.bands import band_height, cut_band
from quant._products.cpu_matmul import column_sums, dot_on_cpu
from quant._products.integer_conv import (
    conv_body,
    conv_op,
    dense_by_patches,
    sum_taps,
    sum_taps_op,
    weigh,
    zero_total,
)
from quant._products.patches import batch_shape
from xops.extend import Window, materialize


def _dense_on_cpu(x: Array, matrix: Array, window: Window, groups: int) -> Array:
    """One of so many `groups`, which all run at once."""
    cells, terms = prod(window.shape), len(matrix)
    if cells > 1 and terms <= thresholds.SMALL_WINDOW and matrix.size <= thresholds.SMALL_KERNEL:
        return _dense_by_slices(x, matrix, window)
    if (count := _neighbours(x, matrix, window)) > 1:
        return _dense_by_neighbours(x, matrix, window, groups, count)
    return _dense_in_bands(x, matrix, window, groups)


def _dense_by_slices(x: Array, matrix: Array, window: Window) -> Array:
    """Multiply each channel at each tap by its row of weights, in one fused loop."""
    terms = []
    for (tap, channel), row in zip(product(window.taps, range(x.shape[-1])), matrix, strict=True):
        terms.append(weigh(window.read(x[..., channel, None], tap), row))
    return sum(terms[1:], terms[0])


def _neighbours(x: Array, matrix: Array, window: Window) -> int:
    """How many windows side by side to take as one, so that its rows are long runs of codes."""
    channels, outputs, across = x.shape[-1], matrix.shape[1], window.output[-1]
    if prod(window.shape) == 1 or window.dilation[-1] > 1 or not isinstance(across, int):
        return 1
    count = 1
    while (window.shape[-1] + (count - 1) * window.strides[-1]) * channels < thresholds.LONG_RUN:
        count *= 2
    if count * outputs > 2 * thresholds.DOT_COLUMNS:  # Too many products would be of zeros.
        count = thresholds.DOT_COLUMNS // outputs
    return count if count <= across else 1


def _dense_by_neighbours(x: Array, matrix: Array, window: Window, groups: int, count: int) -> Array:
    """Take `count` windows as one wide one, with a shifted copy of the kernel for each."""
    stride, width, across = window.strides[-1], window.shape[-1], window.output[-1]
    wide, blocks = width + (count - 1) * stride, ceil(across / count)
    size = max((blocks - 1) * count * stride + wide, window.size[-1])
    if size > window.size[-1]:
        x = materialize(jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, size - x.shape[-2]), (0, 0)]))
    merged = replace(
        window,
        size=(*window.size[:-1], size),
        shape=(*window.shape[:-1], wide),
        strides=(*window.strides[:-1], count * stride),
        output=(*window.output[:-1], blocks),
    )
    kernel = matrix.reshape(-1, width, x.shape[-1], matrix.shape[1])
    copies = [
        jnp.pad(kernel, [(0, 0), (shift, wide - width - shift), (0, 0), (0, 0)])
        for shift in range(0, count * stride, stride)
    ]
    columns = jnp.concatenate(copies, -1).reshape(-1, count * matrix.shape[1])
    total = _dense_in_bands(x, columns, merged, groups)
    return total.reshape(*total.shape[:-2], blocks * count, matrix.shape[1])[..., :across, :]


def _dense_in_bands(x: Array, matrix: Array, window: Window, groups: int) -> Array:
    """`dense_by_patches` in a loop over bands, of which the last may overlap the one before."""
    rows, axis = window.output[0], len(batch_shape(x, window))
    height = band_height(x, matrix, window, groups, thresholds.BAND_BYTES)
    if height == rows:
        return dense_by_patches(dot_on_cpu, x, matrix, window)

    def step(i: Array, total: Array) -> Array:
        first = jnp.minimum(i * height, rows - height)
        part, over_band = cut_band(x, window, first, height)
        band = dense_by_patches(dot_on_cpu, materialize(part), matrix, over_band)
        return lax.dynamic_update_slice_in_dim(total, band, first, axis)

    total = zero_total(x, shape=matrix.shape, window=window)
    return lax.fori_loop(0, ceil(rows / height), step, total)


@sum_taps_op.def_lowering("cpu")
def _sum_taps_on_cpu(kernel: Array, zero_point: Array, *, shape: tuple[int, ...]) -> Array:
    taps = prod(shape[:-1])
    if taps <= thresholds.SHORT_SUM:
        return jnp.asarray(sum_taps(kernel, zero_point, shape=shape))
    return column_sums(kernel.reshape(taps, shape[-1]))[0] - taps * zero_point


conv_op.def_lowering("cpu")(partial(conv_body, _dense_on_cpu))
