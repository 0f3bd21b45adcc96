"""The integer products on a GPU and on a TPU. Importing registers them."""

from collections.abc import Sequence
from functools import partial
from math import ceil, prod

import jax.numpy as jnp
from jax import Array, lax

from quant._compiler import thresholds
from quant._numerics import at_rank
from quant._products.bands import band_height, cut_band
from quant._products.integer_conv import conv_body, conv_op, dense_by_patches, zero_total
from quant._products.integer_matmul import dot, expand, matmul_op
from quant._products.patches import batch_shape, pad
from xops.extend import Window, materialize


@matmul_op.def_lowering("cuda")
def _matmul_on_gpu(
    a: Array, b: Array, za: Array, zb: Array, *, offset: Sequence[bool], **_: bool
) -> Array:
    if offset[0] and not offset[1] and za.shape[-2] == 1:
        # XLA applies a stored vector inside the product's kernel, but not one that it must compute.
        return dot(a, b) - materialize(za * b.sum(-2, jnp.int32, keepdims=True))
    return expand(dot, a, b, za, zb, offset=offset)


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
        return conv_body(_dense_by_slices, *operands, shape=shape, window=window, offset=offset)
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


def _dense_by_slices(x: Array, matrix: Array, window: Window, _: int) -> Array:
    return dot(jnp.concatenate([window.read(x, tap) for tap in window.taps], -1), matrix)
