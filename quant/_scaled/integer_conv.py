"""Exact convolution of 8-bit codes, as integer dots over patches or as shifted slices."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._scaled.integer_matmul import dot, dot_on_cpu, is_zero, signed
from quant._scaled.operands import namespace, on_host
from xops import extend
from xops.extend import Window, materialize

# Up to this many cells, a window is unrolled or copied whole. Past it the CPU loops over the
# window, so that neither compile time nor memory grows with it.
SMALL_WINDOW = 49
_PATCH_BYTES = 256

Method = Callable[[Array, Array, Window], Array]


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
    return total - x_zero * sums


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
        weights = (kernel - kernel_zero).astype(jnp.int16)
        x = _pad(jnp.repeat(x, outputs // groups, -1), x_zero, window)
        return depthwise(x, weights.reshape(-1, outputs), window)

    def group(x: Array, kernel: Array) -> Array:
        if offset:  # A channel of ones sums each patch.
            kernel = jnp.concatenate([kernel, jnp.ones_like(kernel[..., :1])], -1)
        return dense(_pad(x, x_zero, window), kernel.reshape(-1, kernel.shape[-1]), window)

    if groups == 1:
        total = group(x, kernel)
    else:
        x = x.reshape(*x.shape[:-1], groups, inputs)
        total = jax.vmap(group, -2, -2)(x, kernel.reshape(*cells, inputs, groups, -1))
        kernel_zero = jnp.broadcast_to(kernel_zero, (outputs,)).reshape(groups, -1)
    if offset:
        total = total[..., :-1] - kernel_zero * total[..., -1:]
    return total.reshape(result.shape)


def _zeros(x: Array, *_: Array, shape: tuple[int, ...], window: Window, **__: Any) -> Array:
    return jnp.zeros((*batch_shape(x, window), *window.output, shape[-1]), jnp.int32)


def batch_shape(x: Array, window: Window) -> tuple[int, ...]:
    """The axes of `x` before the spatial ones."""
    return x.shape[: -len(window.shape) - 1]


def _pad(x: Array, zero_point: Array, window: Window) -> Array:
    """Stored, or whatever computes `x` would be repeated for each cell of the window."""
    if not np.any(window.padding):
        return materialize(x) if prod(window.shape) > 1 else x
    widths = [(0, 0)] * len(batch_shape(x, window)) + [*window.padding, (0, 0)]
    return _padded(x, zero_point.astype(jnp.int8), widths=tuple(widths))


def _pad_with(x: Array, code: Array, *, widths: Any) -> Array:
    return jnp.pad(x ^ code, widths) ^ code


_padded = extend.Op("padded", lambda *xs, widths: materialize(_pad_with(*xs, widths=widths)))


@_padded.def_lowering("cpu")
def _padded_on_cpu(x: Array, code: Array, *, widths: Any) -> Array:
    """Padding inside the branch that `materialize` would use spares its copies."""
    pad = partial(_pad_with, widths=widths)
    return lax.cond(lax.optimization_barrier(jnp.array(True)), pad, lambda *xs: ~pad(*xs), x, code)


def cell_corners(window: Window) -> np.ndarray:
    """Where each cell of the first window lies, as a row of coordinates."""
    cells = np.indices(window.shape).reshape(len(window.shape), -1).T
    return (cells * window.dilation).astype(np.int32)


def cell(x: Array, corner: Any, window: Window) -> Array:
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


def _patches(x: Array, corners: Any, run: int, window: Window) -> Array:
    """For every window, the `run` consecutive elements from each corner, all on the last axis."""
    batch = batch_shape(x, window)
    sizes = x.shape[len(batch) :]
    pitches = [prod(sizes[i + 1 :]) for i in range(len(window.shape))]
    grid = jnp.indices(window.output, jnp.int32, sparse=True)
    origins: Any = sum(
        i * s * pitch for i, s, pitch in zip(grid, window.strides, pitches, strict=True)
    )
    offsets = sum(corners[:, i] * pitch for i, pitch in enumerate(pitches))
    starts = materialize((origins[..., None] + offsets).reshape(-1, 1))
    rank = len(batch)
    axes = lax.GatherDimensionNumbers((*range(rank), rank + 1), (), (rank,))
    flat = x.reshape(*batch, prod(sizes))
    runs = lax.gather(flat, starts, axes, (*batch, run), mode="promise_in_bounds")
    return runs.reshape(*batch, *window.output, len(corners) * run)


def _dense(dot: Any, x: Array, matrix: Array, window: Window) -> Array:
    corners = cell_corners(window)
    if len(corners) == 1:
        return dot(cell(x, corners[0], window), matrix)
    adjacent = window.shape[-1] if window.dilation[-1] == 1 else 1
    return dot(_patches(x, corners[::adjacent], adjacent * x.shape[-1], window), matrix)


def _dense_on_cpu(x: Array, matrix: Array, window: Window) -> Array:
    corners, channels = cell_corners(window), x.shape[-1]
    if len(corners) <= SMALL_WINDOW or len(matrix) <= _PATCH_BYTES:
        return _dense(dot_on_cpu, x, matrix, window)
    block = max(_PATCH_BYTES // channels, 8)
    spare = -len(corners) % block
    corners = np.pad(corners, [(0, spare), (0, 0)]).reshape(-1, block, len(window.shape))
    matrices = jnp.pad(matrix, [(0, spare * channels), (0, 0)])

    def term(corners: Any, matrix: Array) -> Array:
        return dot_on_cpu(_patches(x, corners, channels, window), matrix)

    return _sum_in_a_loop(term, corners, matrices.reshape(len(corners), block * channels, -1), 1)


def _shifted(x: Array, window: Window, corner: Any, weights: Array) -> Array:
    return cell(x, corner, window).astype(jnp.int32) * weights.astype(jnp.int32)


def _depthwise(x: Array, weights: Array, window: Window) -> Array:
    corners = cell_corners(window)
    if len(corners) <= SMALL_WINDOW:
        terms = [_shifted(x, window, corner, weights[i]) for i, corner in enumerate(corners)]
        return sum(terms[1:], terms[0])
    patches = _patches(x, corners, x.shape[-1], window).astype(jnp.int32)
    return (patches.reshape(*patches.shape[:-1], *weights.shape) * weights).sum(-2, jnp.int32)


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
_conv = extend.Op("integer_conv", partial(_body, partial(_dense, dot), _depthwise))
_conv.def_lowering("cpu")(partial(_body, _dense_on_cpu, _depthwise_on_cpu))
_conv.def_shape(_zeros)
