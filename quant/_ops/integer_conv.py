"""Exact convolution of 8-bit codes, as integer dots over patches or as shifted slices."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arithmetic.host import AnyArray, at_rank, namespace, on_host
from quant._ops.integer_matmul import Dot, dot, is_zero, signed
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
from xops.extend import Window

Method = Callable[..., Array]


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
    sums = (_sum_taps if on_the_host else _traced_sum_taps)(kernel, kernel_zero, shape=shape)
    offset = not is_zero(kernel_zero)
    total = _conv(x, kernel, x_zero, kernel_zero, shape=shape, window=window, offset=offset)
    return total - x_zero * at_rank(sums, total.ndim)


def _sum_taps(kernel: AnyArray, zero_point: AnyArray, *, shape: tuple[int, ...]) -> AnyArray:
    taps = prod(shape[:-1])
    return kernel.reshape(taps, shape[-1]).sum(0, np.int32) - taps * zero_point


def conv_body(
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
    result = zero_total(x, shape=shape, window=window)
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


def zero_total(x: Array, *_: Array, shape: tuple[int, ...], window: Window, **__: object) -> Array:
    return jnp.zeros((*batch_shape(x, window), *window.output, shape[-1]), jnp.int32)


def dense_by_patches(dot: Dot, x: Array, matrix: Array, window: Window, *_: int) -> Array:
    rows = whole_patches(x, window)
    return dot(rows, jnp.pad(matrix, [(0, rows.shape[-1] - len(matrix)), (0, 0)]))


def shifted(x: Array, window: Window, corner: AnyArray, weights: Array) -> Array:
    return cell(x, corner, window).astype(jnp.int32) * at_rank(weights, x.ndim).astype(jnp.int32)


def depthwise_by_cells(x: Array, weights: Array, window: Window) -> Array:
    corners = cell_corners(window)
    if len(corners) <= SMALL_WINDOW:
        terms = [shifted(x, window, corner, weights[i]) for i, corner in enumerate(corners)]
        return sum(terms[1:], terms[0])
    rows = patches(x, corners, x.shape[-1], window).astype(jnp.int32)
    rows = rows.reshape(*rows.shape[:-1], *weights.shape)
    return (rows * at_rank(weights, rows.ndim).astype(jnp.int32)).sum(-2, jnp.int32)


_traced_sum_taps = extend.Op("sum_taps", _sum_taps)
_conv, _conv_each = (
    extend.Op(name, partial(conv_body, partial(dense_by_patches, dot), depthwise_by_cells))
    for name in ("integer_conv", "integer_conv_each")
)
CONV_OPS = _conv, _conv_each
for _op in CONV_OPS:
    _op.def_shape(zero_total)


@_conv.def_batch
def _conv_batch(operands: Sequence[Array], mapped: Sequence[bool], **params: object) -> Array:
    """With one kernel, it is one more batch axis, which the bands can then count."""
    x, kernel, x_zero, kernel_zero = operands
    if mapped[0] and not mapped[1] and not mapped[3]:
        return _conv(x, kernel, x_zero if mapped[2] else x_zero[None], kernel_zero, **params)
    axes = tuple(0 if is_mapped else None for is_mapped in mapped)
    return jax.vmap(partial(_conv_each, **params), axes)(*operands)
