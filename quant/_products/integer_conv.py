"""Exact convolution of 8-bit codes, as integer dots over patches."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import xops
from quant._compiler import thresholds
from quant._numerics import AnyArray, at_rank, namespace, on_host
from quant._products.integer_matmul import Dot, dot, is_zero, signed
from quant._products.patches import batch_shape, pad, patches
from xops import extend
from xops.extend import Window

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
