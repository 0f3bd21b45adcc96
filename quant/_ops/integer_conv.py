"""Exact convolution of 8-bit codes, as integer dots over patches or as shifted slices."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import ceil, prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._ops.integer_matmul import Dot, dot, dot_on_cpu, is_zero, signed
from quant._ops.operands import at_rank, namespace, on_host
from quant._ops.patches import (
    SMALL_WINDOW,
    batch_shape,
    cell,
    cell_corners,
    pad,
    patches,
    whole_patches,
)
from xops import extend
from xops.extend import Window, materialize

_SMALL_KERNEL = 256
"""Up to this many weights, a CPU multiplies slices faster than it gathers patches for a dot."""

_PATCH_BYTES = 256
"""How much of a large window a CPU gathers at a time."""

_BAND_BYTES = 8 * 2**20
"""About how many bytes of patches a CPU gathers at a time, in whole rows of windows."""

Method = Callable[..., Array]


def convolve(
    x: Any, x_zero: Any, kernel: Any, kernel_zero: Any, shape: tuple[int, ...], window: Window
) -> Array:
    """The int32 convolution of `x - x_zero` with `kernel - kernel_zero`, padded with real zeros.

    The kernel is read as `shape`, `(*window, in // groups, out)`. Its zero point is a vector.
    """
    (x, x_zero), (kernel, kernel_zero) = signed(x, x_zero), signed(on_host(kernel), kernel_zero)
    on_the_host = namespace(kernel, kernel_zero) is np
    sums = (_sum_taps if on_the_host else _traced_sum_taps)(kernel, kernel_zero, shape=shape)
    offset = not is_zero(kernel_zero)
    total = _conv(x, kernel, x_zero, kernel_zero, shape=shape, window=window, offset=offset)
    return total - x_zero * at_rank(sums, total.ndim)


def _sum_taps(kernel: Any, zero_point: Any, *, shape: tuple[int, ...]) -> Any:
    taps = prod(shape[:-1])
    return kernel.reshape(taps, shape[-1]).sum(0, np.int32) - taps * zero_point


def _body(
    dense: Method,
    depthwise: Method,
    x: Array,
    kernel: Array,
    x_zero: Array,
    kernel_zero: Array,
    *,
    shape: tuple[int, ...],
    window: Window,
    offset: bool,
) -> Array:
    """The convolution of `x`, padded with its zero point, with `kernel - kernel_zero`."""
    kernel = kernel.reshape(shape)
    result = _zeros(x, shape=shape, window=window)
    if 0 in (*result.shape, *kernel.shape):
        return result
    *cells, inputs, outputs = kernel.shape
    groups = x.shape[-1] // inputs
    if inputs == 1 and groups > 1:
        weights = kernel.reshape(-1, outputs).astype(jnp.int32) - kernel_zero[None]
        x = pad(jnp.repeat(x, outputs // groups, -1), x_zero, window)
        return depthwise(x, weights.astype(jnp.int16), window)

    def group(x: Array, kernel: Array) -> Array:
        if offset:  # A channel of ones sums each patch.
            kernel = jnp.concatenate([kernel, jnp.ones_like(kernel[..., :1])], -1)
        return dense(pad(x, x_zero, window), kernel.reshape(-1, kernel.shape[-1]), window, groups)

    if groups == 1:
        total = group(x, kernel)
    else:
        x = x.reshape(*x.shape[:-1], groups, inputs)
        total = jax.vmap(group, -2, -2)(x, kernel.reshape(*cells, inputs, groups, -1))
        kernel_zero = jnp.broadcast_to(kernel_zero, (outputs,)).reshape(groups, -1)
    if offset:
        total = total[..., :-1] - at_rank(kernel_zero, total.ndim) * total[..., -1:]
    return total.reshape(result.shape)


def _zeros(x: Array, *_: Array, shape: tuple[int, ...], window: Window, **__: Any) -> Array:
    return jnp.zeros((*batch_shape(x, window), *window.output, shape[-1]), jnp.int32)


def _dense(dot: Dot, x: Array, matrix: Array, window: Window, *_: int) -> Array:
    rows = whole_patches(x, window)
    return dot(rows, jnp.pad(matrix, [(0, rows.shape[-1] - len(matrix)), (0, 0)]))


def _dense_on_cpu(x: Array, matrix: Array, window: Window, groups: int) -> Array:
    """One of so many `groups`, which all run at once."""
    corners, channels = cell_corners(window), x.shape[-1]
    if len(corners) > 1 and len(matrix) <= SMALL_WINDOW and matrix.size <= _SMALL_KERNEL:
        taps = zip(product(corners, range(channels)), matrix, strict=True)
        terms = [_shifted(x[..., c, None], window, corner, row) for (corner, c), row in taps]
        return sum(terms[1:], terms[0])
    if len(corners) <= SMALL_WINDOW or len(matrix) <= _PATCH_BYTES:
        return _dense_in_bands(x, matrix, window, groups)
    block = max(_PATCH_BYTES // channels, 8)
    spare = -len(corners) % block
    corners = np.pad(corners, [(0, spare), (0, 0)]).reshape(-1, block, len(window.shape))
    matrices = jnp.pad(matrix, [(0, spare * channels), (0, 0)])

    def term(corners: Any, matrix: Array) -> Array:
        return dot_on_cpu(patches(x, corners, channels, window), matrix)

    return _sum_in_a_loop(term, corners, matrices.reshape(len(corners), block * channels, -1), 1)


def _dense_in_bands(x: Array, matrix: Array, window: Window, groups: int) -> Array:
    """`_dense`, along the first spatial axis a band at a time, which leaves a split batch alone."""
    batch, (rows, *rest), stride = batch_shape(x, window), window.output, window.strides[0]
    size = prod((*batch, *window.output, groups, len(matrix)))
    if prod(window.shape) == 1 or not isinstance(size, int) or size <= _BAND_BYTES:
        return _dense(dot_on_cpu, x, matrix, window)
    height = ceil(rows / ceil(size / _BAND_BYTES))
    span = (height - 1) * stride + (window.shape[0] - 1) * window.dilation[0] + 1

    def step(i: Array, total: Array) -> Array:
        first = jnp.minimum(i * height, rows - height)
        part = materialize(lax.dynamic_slice_in_dim(x, first * stride, span, len(batch)))
        band = _dense(dot_on_cpu, part, matrix, replace(window, output=(height, *rest)))
        return lax.dynamic_update_slice_in_dim(total, band, first, len(batch))

    total = _zeros(x, shape=matrix.shape, window=window)
    return lax.fori_loop(0, ceil(rows / height), step, total)


def _shifted(x: Array, window: Window, corner: Any, weights: Array) -> Array:
    return cell(x, corner, window).astype(jnp.int32) * at_rank(weights, x.ndim).astype(jnp.int32)


def _depthwise(x: Array, weights: Array, window: Window) -> Array:
    corners = cell_corners(window)
    if len(corners) <= SMALL_WINDOW:
        terms = [_shifted(x, window, corner, weights[i]) for i, corner in enumerate(corners)]
        return sum(terms[1:], terms[0])
    rows = patches(x, corners, x.shape[-1], window).astype(jnp.int32)
    rows = rows.reshape(*rows.shape[:-1], *weights.shape)
    return (rows * at_rank(weights, rows.ndim).astype(jnp.int32)).sum(-2, jnp.int32)


def _depthwise_on_cpu(x: Array, weights: Array, window: Window) -> Array:
    if len(weights) <= SMALL_WINDOW:
        return _depthwise(x, weights, window)
    return _sum_in_a_loop(partial(_shifted, x, window), cell_corners(window), weights, 4)


def _sum_in_a_loop(term: Any, corners: Any, weights: Array, unroll: int) -> Array:
    def step(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        return total + term(*pair), None

    first = term(corners[0], weights[0])
    return lax.scan(step, first, (corners[1:], weights[1:]), unroll=unroll)[0]


_traced_sum_taps = extend.Op("sum_taps", _sum_taps)
_conv, _conv_each = (
    extend.Op(name, partial(_body, partial(_dense, dot), _depthwise))
    for name in ("integer_conv", "integer_conv_each")
)
for _op in (_conv, _conv_each):
    _op.def_lowering("cpu")(partial(_body, _dense_on_cpu, _depthwise_on_cpu))
    _op.def_shape(_zeros)


@_conv.def_batch
def _conv_batch(operands: Sequence[Array], mapped: Sequence[bool], **params: Any) -> Array:
    """With one kernel, it is one more batch axis, which the bands can then count."""
    x, kernel, x_zero, kernel_zero = operands
    if mapped[0] and not mapped[1] and not mapped[3]:
        return _conv(x, kernel, x_zero if mapped[2] else x_zero[None], kernel_zero, **params)
    axes = tuple(0 if is_mapped else None for is_mapped in mapped)
    return jax.vmap(partial(_conv_each, **params), axes)(*operands)
