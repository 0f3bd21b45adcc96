"""Work that is done a band at a time, which bounds the memory that it takes.

A convolution's bands run along the first spatial axis, so they leave a split batch alone.
"""

from dataclasses import replace
from math import ceil, prod

from jax import Array, lax

from quant._compiler import thresholds
from quant._products.patches import batch_shape
from xops.extend import Window


def in_whole_tiles(size: int, bands: int) -> int:
    """The length of so many bands over a product's axis, in whole tiles of a GPU's kernel.

    A short band takes a smaller tile, so that rounding adds at most a quarter.
    """
    length = ceil(size / bands)
    tile = min(thresholds.GPU_TILE, 2 ** max(length.bit_length() - 3, 0))
    return min(tile * ceil(length / tile), size)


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
