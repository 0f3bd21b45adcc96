"""Exact convolution of 8-bit codes, as integer dots over patches, on each platform.

A patch is the cells under one window, side by side as a row of a matrix. Patches are gathered in
bands, which bounds their memory. Bands run along the first spatial axis, so they leave a split
batch alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import ceil, prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import xops
from quant._compiler import thresholds
from quant._numerics import INT32_MAX, AnyArray, at_rank, namespace, on_host
from quant._products.float_conv import batch_shape
from quant._products.integer_matmul import Dot, column_sums, dot, dot_on_cpu, is_zero, signed
from xops import extend
from xops.extend import Window, materialize

Dense = Callable[[Array, Array, Window, int], Array]
"""Convolves padded codes with a matrix of `(*window, in)` by `out`, as one of so many groups."""


def convolve(
    x: AnyArray,
    x_zero: AnyArray,
    kernel: AnyArray,
    kernel_zero: AnyArray,
    shape: tuple[int, ...],
    window: Window,
) -> Array:
    """The int32 convolution of `x - x_zero` with `kernel - kernel_zero`, padded with real zeros.

    The kernel is read as `shape`, `(*window, in // groups, out)`. Its zero point is a vector.
    """
    (x, x_zero), (kernel, kernel_zero) = signed(x, x_zero), signed(on_host(kernel), kernel_zero)
    on_the_host = namespace(kernel, kernel_zero) is np
    sums = (sum_taps if on_the_host else sum_taps_op)(kernel, kernel_zero, shape=shape)
    offset = not is_zero(kernel_zero)
    total = conv_op(x, kernel, x_zero, kernel_zero, shape=shape, window=window, offset=offset)
    return total - x_zero * at_rank(sums, total.ndim)


def sum_taps(kernel: AnyArray, zero_point: AnyArray, *, shape: tuple[int, ...]) -> AnyArray:
    taps = prod(shape[:-1])
    return kernel.reshape(taps, shape[-1]).sum(0, np.int32) - taps * zero_point


def conv_body(
    dense: Dense,
    x: Array,
    kernel: Array,
    x_zero: Array,
    kernel_zero: Array,
    *,
    shape: tuple[int, ...],
    window: Window,
    offset: bool,
    **_: object,
) -> Array:
    """The convolution of `x`, padded with its zero point, with `kernel - kernel_zero`."""
    kernel = kernel.reshape(shape)
    result = zero_total(x, shape=shape, window=window)
    if 0 in (*result.shape, *kernel.shape):
        return result
    *cells, inputs, outputs = kernel.shape
    groups = x.shape[-1] // inputs
    if inputs == 1 and groups > 1:
        weights = kernel.reshape(-1, outputs).astype(jnp.int32) - kernel_zero[None]
        padded, inner = pad(jnp.repeat(x, outputs // groups, -1), x_zero, window)
        return _depthwise(padded, weights.astype(jnp.int16), inner)

    def group(x: Array, kernel: Array) -> Array:
        if offset:  # A channel of ones sums each patch.
            kernel = jnp.concatenate([kernel, jnp.ones_like(kernel[..., :1])], -1)
        padded, inner = pad(x, x_zero, window)
        return dense(padded, kernel.reshape(-1, kernel.shape[-1]), inner, groups)

    if groups == 1:
        total = group(x, kernel)
    else:
        x = x.reshape(*x.shape[:-1], groups, inputs)
        total = jax.vmap(group, -2, -2)(x, kernel.reshape(*cells, inputs, groups, -1))
        kernel_zero = jnp.broadcast_to(kernel_zero, (outputs,)).reshape(groups, -1)
    if offset:
        total = total[..., :-1] - at_rank(kernel_zero, total.ndim) * total[..., -1:]
    return total.reshape(result.shape)


def zero_total(x: Array, *_: Array, shape: tuple[int, ...], window: Window, **__: object) -> Array:
    """Zeros in the shape of the convolution."""
    return jnp.zeros((*batch_shape(x, window), *window.output, shape[-1]), jnp.int32)


def dense_by_patches(dot: Dot, x: Array, matrix: Array, window: Window, *_: int) -> Array:
    """A `Dense` that multiplies all patches at once."""
    rows = patches(x, window)
    return dot(rows, jnp.pad(matrix, [(0, rows.shape[-1] - len(matrix)), (0, 0)]))


def weigh(cells: Array, weights: Array) -> Array:
    """The int32 products of codes with a weight for each channel."""
    return cells.astype(jnp.int32) * at_rank(weights, cells.ndim).astype(jnp.int32)


def _depthwise(x: Array, weights: Array, window: Window) -> Array:
    """Convolve each channel of padded codes with its column of `weights`."""
    if len(weights) > thresholds.SMALL_WINDOW:
        kernel = weights.reshape(*window.shape, -1, 1)
        return xops.depthwise_conv(x, kernel, window.strides, dilation=window.dilation)
    # `xops.depthwise_conv` would widen all of `x` first, which XLA may then store.
    terms = [weigh(window.read(x, tap), weights[i]) for i, tap in enumerate(window.taps)]
    return sum(terms[1:], terms[0])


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


def band_height(x: Array, matrix: Array, window: Window, groups: int, most_bytes: int) -> int:
    """How many rows of windows have about `most_bytes` of patches, in all `groups` together."""
    rows = window.output[0]
    size = prod((*batch_shape(x, window), *window.output, groups, len(matrix)))
    if prod(window.shape) == 1 or not isinstance(size, int) or size <= most_bytes:
        return rows
    return ceil(rows / ceil(size / most_bytes))


def cut_band(x: Array, window: Window, first: Array | int, height: int) -> tuple[Array, Window]:
    """The part of padded `x` under `height` rows of windows from `first`, and those windows."""
    stride, axis = window.strides[0], len(batch_shape(x, window))
    span = (height - 1) * stride + (window.shape[0] - 1) * window.dilation[0] + 1
    over_band = replace(window, size=(span, *window.size[1:]), output=(height, *window.output[1:]))
    return lax.dynamic_slice_in_dim(x, first * stride, span, axis), over_band


sum_taps_op = extend.Op("sum_taps", sum_taps)
conv_op = extend.Op("integer_conv", partial(conv_body, partial(dense_by_patches, dot)))
conv_op.def_shape(zero_total)


@conv_op.def_batch
def _conv_batch(operands: Sequence[Array], mapped: Sequence[bool], **params: object) -> Array:
    """With one kernel, it is one more batch axis, which the bands can then count.

    Otherwise the body is mapped, and `mapped_body` tells a lowering so.
    """
    x, kernel, x_zero, kernel_zero = operands
    maps_x, maps_kernel, maps_x_zero, maps_kernel_zero = mapped
    if maps_x and not maps_kernel and not maps_kernel_zero:
        return conv_op(x, kernel, x_zero if maps_x_zero else x_zero[None], kernel_zero, **params)
    if "mapped_body" in params:
        return NotImplemented
    axes = tuple(0 if is_mapped else None for is_mapped in mapped)
    return jax.vmap(partial(conv_op, **params, mapped_body=True), axes)(*operands)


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


@extend.classic_scan()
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


def _dense_on_gpu(x: Array, matrix: Array, window: Window, groups: int) -> Array:
    """Dots over bands of patches, since cuDNN has no convolution with an int32 result."""
    rows = window.output[0]
    height = band_height(x, matrix, window, groups, thresholds.GPU_BAND_BYTES)
    if height == rows:
        return dense_by_patches(dot, x, matrix, window)
    height, totals = max(height, ceil(rows / thresholds.GPU_BANDS)), []
    for first in range(0, rows, height):
        part, over_band = cut_band(x, window, first, min(height, rows - first))
        # The barrier makes the next band wait for this one, and so reuse its memory.
        x, total = lax.optimization_barrier((x, dense_by_patches(dot, part, matrix, over_band)))
        totals.append(total)
    return jnp.concatenate(totals, len(batch_shape(x, window)))


conv_op.def_lowering("cuda")(partial(conv_body, _dense_on_gpu))


@conv_op.def_lowering("tpu")
def _conv_on_tpu(
    x: Array,
    kernel: Array,
    x_zero: Array,
    kernel_zero: Array,
    *,
    shape: tuple[int, ...],
    window: Window,
    offset: bool,
    mapped_body: bool = False,
) -> Array:
    """The matrix unit's own int8 convolution. A gather of patches would become a loop."""
    if mapped_body:  # JAX would merge that batch with the channels, and lose its sharding.
        operands = x, kernel, x_zero, kernel_zero
        return conv_body(
            _dense_by_joined_slices, *operands, shape=shape, window=window, offset=offset
        )
    result = zero_total(x, shape=shape, window=window)
    if 0 in (*result.shape, *shape):
        return result
    rank, groups = len(window.shape), x.shape[-1] // shape[-2]
    padded, _ = pad(x, x_zero, window)
    images = padded.reshape(prod(batch_shape(x, window)), *padded.shape[-rank - 1 :])
    channels_last = (0, rank + 1, *range(1, rank + 1))
    layout = lax.ConvDimensionNumbers(channels_last, (rank + 1, rank, *range(rank)), channels_last)

    def convolve(kernel: Array) -> Array:
        return lax.conv_general_dilated(
            images,
            kernel,
            window.strides,
            "VALID",
            rhs_dilation=window.dilation,
            dimension_numbers=layout,
            feature_group_count=groups,
            preferred_element_type=jnp.int32,
        )

    total = convolve(kernel.reshape(shape))
    if offset:
        sums = convolve(jnp.ones((*shape[:-1], groups), jnp.int8))
        total -= at_rank(kernel_zero, total.ndim) * jnp.repeat(sums, shape[-1] // groups, -1)
    return total.reshape(result.shape)


def _dense_by_joined_slices(x: Array, matrix: Array, window: Window, _: int) -> Array:
    return dot(jnp.concatenate([window.read(x, tap) for tap in window.taps], -1), matrix)
