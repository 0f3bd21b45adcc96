"""A depthwise convolution of floats and its two transposes, each as one of XLA's convolutions.

Accelerators have kernels for these. `kernel` has the shape `(*window, channels)`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import TypeAlias

import jax
from jax import Array, lax
from jax.custom_batching import custom_vmap

from xops._windows import geometry
from xops.extend._window_axis import WindowAxis

Bilinear: TypeAlias = Callable[[Array, Array], Array]

_convolve = partial(lax.conv_general_dilated, precision=lax.Precision.HIGHEST)


def with_stand_in(convolution: Bilinear, stand_in: Bilinear) -> Bilinear:
    """`convolution`, or `stand_in` under a `vmap` of both operands.

    JAX would merge that batch with the channels, after which it could be neither split across
    devices nor of a symbolic size.
    """
    chosen = custom_vmap(convolution)

    @chosen.def_vmap
    def mapped(_: int, batched: Sequence[bool], a: Array, b: Array) -> tuple[Array, bool]:
        axes = tuple(0 if is_batched else None for is_batched in batched)
        first, second = jax.vmap(convolution, axes), jax.vmap(stand_in, axes)
        return (second if all(batched) else with_stand_in(first, second))(a, b), True

    return chosen


def convolve(x: Array, kernel: Array, spatial: Sequence[WindowAxis]) -> Array:
    """Correlate each channel of `x` with its own column of `kernel`."""
    return _slide(x, kernel, spatial, spread=[1] * len(spatial))


def convolve_back(y: Array, kernel: Array, spatial: Sequence[WindowAxis]) -> Array:
    """The transpose of `convolve` in `x`."""
    flipped = lax.rev(kernel, range(len(spatial)))
    back = [axis.transposed() for axis in spatial]
    return _slide(y, flipped, back, spread=[axis.stride for axis in spatial])


def correlate(x: Array, y: Array, spatial: Sequence[WindowAxis]) -> Array:
    """The transpose of `convolve` in `kernel`, where strides and dilation trade places."""
    batch, channel, *cells = _image_axes(spatial)
    summed_over_batch = (channel, batch, *cells)
    rank = len(spatial)
    layout = lax.ConvDimensionNumbers(
        summed_over_batch, summed_over_batch, (rank, rank + 1, *range(rank))
    )
    x, y = _as_images(x, spatial), _as_images(y, spatial)
    kernel = _convolve(
        x,
        y,
        [axis.dilation for axis in spatial],
        [axis.reach for axis in spatial],
        rhs_dilation=[axis.stride for axis in spatial],
        dimension_numbers=layout,
        batch_group_count=x.shape[channel],
    )
    return kernel.squeeze(rank)


def _slide(x: Array, kernel: Array, spatial: Sequence[WindowAxis], spread: Sequence[int]) -> Array:
    """Slide `kernel` over `x`, whose cells lie `spread` apart with zeros between them."""
    images, rank = _image_axes(spatial), len(spatial)
    y = _convolve(
        _as_images(x, spatial),
        kernel[..., None, :],
        [axis.stride for axis in spatial],
        [axis.reach for axis in spatial],
        lhs_dilation=spread,
        rhs_dilation=[axis.dilation for axis in spatial],
        dimension_numbers=lax.ConvDimensionNumbers(images, (rank + 1, rank, *range(rank)), images),
        feature_group_count=kernel.shape[-1],
    )
    return y.reshape(geometry.output_shape(x, spatial))


def _as_images(x: Array, spatial: Sequence[WindowAxis]) -> Array:
    """`x` with exactly one batch axis."""
    rank = len(spatial) + 1
    return x.reshape(prod(x.shape[:-rank]), *x.shape[-rank:])


def _image_axes(spatial: Sequence[WindowAxis]) -> tuple[int, ...]:
    """Where the batch, the channels and each spatial axis lie in the result of `_as_images`."""
    ndim = len(spatial) + 2
    return 0, ndim + geometry.channel_dim(spatial), *(ndim + axis.dim for axis in spatial)
