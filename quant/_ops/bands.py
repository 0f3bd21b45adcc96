"""A convolution a few rows of windows at a time, which bounds the memory that patches take.

Bands run along the first spatial axis, so they leave a split batch alone.
"""

from dataclasses import replace
from math import ceil, prod

from jax import Array, lax

from quant._ops.patches import batch_shape
from xops.extend import Window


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
