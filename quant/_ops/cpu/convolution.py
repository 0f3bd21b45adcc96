"""The integer convolution on a CPU, by whichever way suits the sizes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from math import ceil, prod

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic.host import AnyArray
from quant._ops.cpu.matmul import dot_on_cpu
from quant._ops.integer_conv import (
    CONV_OPS,
    conv_body,
    dense_by_patches,
    depthwise_by_cells,
    shifted,
    zero_total,
)
from quant._ops.patches import (
    SMALL_WINDOW,
    batch_shape,
    cell_corners,
    patches,
)
from xops.extend import Window, materialize

_SMALL_KERNEL = 256
"""Up to this many weights, a CPU multiplies slices faster than it gathers patches for a dot."""

_PATCH_BYTES = 256
"""How much of a large window a CPU gathers at a time."""

_BAND_BYTES = 8 * 2**20
"""About how many bytes of patches a CPU gathers at a time, in whole rows of windows."""


def _dense_on_cpu(x: Array, matrix: Array, window: Window, groups: int) -> Array:
    """One of so many `groups`, which all run at once."""
    corners, channels = cell_corners(window), x.shape[-1]
    if len(corners) > 1 and len(matrix) <= SMALL_WINDOW and matrix.size <= _SMALL_KERNEL:
        taps = zip(product(corners, range(channels)), matrix, strict=True)
        terms = [shifted(x[..., c, None], window, corner, row) for (corner, c), row in taps]
        return sum(terms[1:], terms[0])
    if len(corners) <= SMALL_WINDOW or len(matrix) <= _PATCH_BYTES:
        return _dense_in_bands(x, matrix, window, groups)
    block = max(_PATCH_BYTES // channels, 8)
    spare = -len(corners) % block
    corners = np.pad(corners, [(0, spare), (0, 0)]).reshape(-1, block, len(window.shape))
    matrices = jnp.pad(matrix, [(0, spare * channels), (0, 0)])

    def term(corners: AnyArray, matrix: Array) -> Array:
        return dot_on_cpu(patches(x, corners, channels, window), matrix)

    return _sum_in_a_loop(term, corners, matrices.reshape(len(corners), block * channels, -1), 1)


def _dense_in_bands(x: Array, matrix: Array, window: Window, groups: int) -> Array:
    """`dense_by_patches` in bands of the first spatial axis, which leaves a split batch alone."""
    batch, (rows, *rest), stride = batch_shape(x, window), window.output, window.strides[0]
    size = prod((*batch, *window.output, groups, len(matrix)))
    if prod(window.shape) == 1 or not isinstance(size, int) or size <= _BAND_BYTES:
        return dense_by_patches(dot_on_cpu, x, matrix, window)
    height = ceil(rows / ceil(size / _BAND_BYTES))
    span = (height - 1) * stride + (window.shape[0] - 1) * window.dilation[0] + 1

    def step(i: Array, total: Array) -> Array:
        first = jnp.minimum(i * height, rows - height)
        part = materialize(lax.dynamic_slice_in_dim(x, first * stride, span, len(batch)))
        band = dense_by_patches(dot_on_cpu, part, matrix, replace(window, output=(height, *rest)))
        return lax.dynamic_update_slice_in_dim(total, band, first, len(batch))

    total = zero_total(x, shape=matrix.shape, window=window)
    return lax.fori_loop(0, ceil(rows / height), step, total)


def _depthwise_on_cpu(x: Array, weights: Array, window: Window) -> Array:
    if len(weights) <= SMALL_WINDOW:
        return depthwise_by_cells(x, weights, window)
    return _sum_in_a_loop(partial(shifted, x, window), cell_corners(window), weights, 4)


def _sum_in_a_loop(
    term: Callable[..., Array], corners: AnyArray, weights: Array, unroll: int
) -> Array:
    def step(total: Array, pair: tuple[AnyArray, Array]) -> tuple[Array, None]:
        return total + term(*pair), None

    first = term(corners[0], weights[0])
    return lax.scan(step, first, (corners[1:], weights[1:]), unroll=unroll)[0]


for _op in CONV_OPS:
    _op.def_lowering("cpu")(partial(conv_body, _dense_on_cpu, _depthwise_on_cpu))
