"""Depthwise convolution."""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops import extend
from xops._windows import folding, geometry
from xops._windows.geometry import Sliding
from xops.extend import ArrayLike

UNROLL = 49
"""The most taps that one fused loop spells out."""

Axes = tuple[Sliding, ...]


@extend.public("x", "kernel")
def depthwise_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    strides: Any = 1,
    padding: Any = "valid",
    *,
    dilation: Any = 1,
    channels_first: bool = False,
) -> Array:
    """Correlate each channel with filters of its own.

    `out[o, c * multiplier + m] = sum(x[o * stride + t * dilation, c] * kernel[t, c, m] for t)`,
    where `x` is padded with zeros. Differentiable in `x` and in `kernel`.

    Args:
        x: Real array of shape `(*batch, *spatial, channels)`.
        kernel: Real array of shape `(*window, channels, multiplier)`, with 1 to 3 window axes.
        strides: The step between windows, for all axes or for each.
        padding: `"valid"`, `"same"`, an int, or an int or `(before, after)` pair for each axis.
        dilation: The step between the cells of a window, for all axes or for each.
        channels_first: Whether `x` and the result are `(*batch, channels, *spatial)`.

    Returns:
        Array of shape `(*batch, *windows, channels * multiplier)`, in the common dtype of `x`
        and `kernel`. As in `jnp.sum`, bools and narrow integers widen to 32 bits.

    Examples:
        >>> kernel = np.int8([[[100, 1]], [[100, -1]]])  # A scaled sum, and a difference.
        >>> xops.depthwise_conv(np.int8([[1], [2], [4]]), kernel)
        Array([[300,  -1],
               [600,  -2]], dtype=int32)
    """
    x, kernel = jnp.asarray(x), jnp.asarray(kernel)
    extend.check_real("depthwise_conv", "x", x)
    extend.check_real("depthwise_conv", "kernel", kernel)
    if not 3 <= kernel.ndim <= 5 or 0 in kernel.shape[:-2]:
        raise ValueError(
            "depthwise_conv: `kernel` must be (*window, channels, multiplier) with 1 to 3 window "
            f"axes that are not empty, got kernel.shape={kernel.shape}."
        )
    *window, channels, multiplier = kernel.shape
    layout = extend.Window.over(
        "depthwise_conv", x.shape, window, strides, padding, dilation, channels_first=channels_first
    )
    spatial = geometry.sliding(layout, channels_first)
    dim = _channel_dim(spatial)
    if x.shape[dim] != channels:
        raise ValueError(
            f"depthwise_conv: `kernel` must be (*window, channels, multiplier) for the "
            f"{x.shape[dim]} channels of `x`, got kernel.shape={kernel.shape} and "
            f"x.shape={x.shape}. Check `channels_first`."
        )

    dtype = jnp.result_type(x, kernel)
    if jnp.issubdtype(dtype, jnp.floating):
        wide = dtype if dtype.itemsize >= 4 else np.dtype(np.float32)
    else:
        wide = dtype = np.dtype(f"{'u' if dtype.kind == 'u' else 'i'}{max(dtype.itemsize, 4)}")
    x = geometry.repeat(x.astype(wide), multiplier, dim)
    if x.size == 0:
        return jnp.zeros(geometry.output_shape(x, spatial), dtype)
    kernel = kernel.astype(wide).reshape(*window, channels * multiplier)
    return _conv(x, kernel, spatial=spatial).astype(dtype)


def _channel_dim(spatial: Axes) -> int:
    return -1 if spatial[-1].dim == -2 else spatial[0].dim - 1


def _weigh(cells: Array, weights: Array, spatial: Axes) -> Array:
    return cells * geometry.along(_channel_dim(spatial), weights, cells.ndim)


def _sum_by_channel(x: Array, spatial: Axes) -> Array:
    return x.sum([dim for dim in range(-x.ndim, 0) if dim != _channel_dim(spatial)], x.dtype)


def _read_nth_tap(padded: Array, spatial: Axes, n: Array) -> Array:
    """`geometry.read_tap` for the traced row-major number of a tap, from a padded input."""
    for axis in reversed(spatial):
        n, tap = lax.div(n, np.int32(axis.width)), lax.rem(n, np.int32(axis.width))
        dim, length = padded.ndim + axis.dim, (axis.output - 1) * axis.stride + 1
        padded = lax.dynamic_slice_in_dim(padded, tap * axis.dilation, length, dim)
        padded = lax.slice_in_dim(padded, 0, length, axis.stride, dim)
    return padded


def _as_images(x: Array, spatial: Axes) -> Array:
    """`x` as `(batch, channels, *spatial)`."""
    rank = len(spatial) + 1
    x = jnp.moveaxis(x, _channel_dim(spatial), -rank)
    return x.reshape(prod(x.shape[:-rank]), *x.shape[-rank:])


@extend.op("depthwise_conv")
def _conv(x: Array, kernel: Array, *, spatial: Axes) -> Array:
    """The convolution with a kernel of shape `(*window, channels)`."""
    if geometry.cells(spatial) <= UNROLL:
        return _conv_by_slices(x, kernel, spatial)
    if jnp.issubdtype(x.dtype, jnp.integer):
        return _conv_by_patches(x, kernel, spatial)
    y = lax.conv_general_dilated(
        _as_images(geometry.pad_to_reach(x, spatial, 0), spatial),
        jnp.moveaxis(kernel, -1, 0)[:, None],
        [axis.stride for axis in spatial],
        "VALID",
        rhs_dilation=[axis.dilation for axis in spatial],
        feature_group_count=kernel.shape[-1],
        precision=lax.Precision.HIGHEST,
    )
    rank = len(spatial) + 1
    return jnp.moveaxis(y.reshape(*x.shape[:-rank], *y.shape[1:]), -rank, _channel_dim(spatial))


@_conv.def_lowering("cpu")
def _conv_on_cpu(x: Array, kernel: Array, *, spatial: Axes) -> Array:
    if geometry.cells(spatial) <= UNROLL:
        return _conv_by_slices(x, kernel, spatial)
    padded, weights = geometry.pad_to_reach(x, spatial, 0), kernel.reshape(-1, kernel.shape[-1])

    def term(n: Any) -> Array:
        return _weigh(_read_nth_tap(padded, spatial, n), weights[n], spatial)

    later = np.arange(1, len(weights), dtype=np.int32)
    return lax.scan(lambda total, n: (total + term(n), None), term(np.int32(0)), later)[0]


def _conv_by_slices(x: Array, kernel: Array, spatial: Axes) -> Array:
    def term(taps: tuple[int, ...]) -> Array:
        weigh = partial(_weigh, weights=kernel[taps], spatial=spatial)
        return geometry.map_tap(weigh, spatial, taps, np.zeros((), x.dtype), x)

    return reduce(lax.add, map(term, folding.taps(spatial)))


def _conv_by_patches(x: Array, kernel: Array, spatial: Axes) -> Array:
    """One gather, product and sum for the compiler to fuse, where it cannot convolve."""
    rank = len(spatial)
    index = []
    for i, axis in enumerate(spatial):
        starts = geometry.along(i - 2 * rank, lax.iota(jnp.int32, axis.output), 2 * rank)
        taps = geometry.along(i - rank, lax.iota(jnp.int32, axis.width), 2 * rank)
        index.append(starts * axis.stride + taps * axis.dilation)
    padded = jnp.moveaxis(geometry.pad_to_reach(x, spatial, 0), _channel_dim(spatial), -1)
    patches = padded.at[..., *index, :].get(mode="promise_in_bounds")
    y = (patches * lax.broadcast_to_rank(kernel, patches.ndim)).sum(range(-rank - 1, -1), x.dtype)
    return jnp.moveaxis(y, -1, _channel_dim(spatial))


@extend.op("depthwise_conv_kernel_transpose")
def _correlate(x: Array, y: Array, *, spatial: Axes) -> Array:
    """For each tap and channel, the inner product of `y` with the cells of `x` at that tap."""
    if geometry.cells(spatial) <= UNROLL:
        taps = folding.taps(spatial)
        sums = [_sum_by_channel(geometry.read_tap(x, spatial, t, 0) * y, spatial) for t in taps]
        return jnp.stack(sums).reshape(_kernel_shape(x, spatial))
    # The batch is contracted, and strides and dilation trade places.
    kernel = lax.conv_general_dilated(
        _as_images(geometry.pad_to_reach(x, spatial, 0), spatial).swapaxes(0, 1),
        _as_images(y, spatial).swapaxes(0, 1),
        [axis.dilation for axis in spatial],
        "VALID",
        rhs_dilation=[axis.stride for axis in spatial],
        batch_group_count=x.shape[_channel_dim(spatial)],
        precision=lax.Precision.HIGHEST,
    )
    return jnp.moveaxis(kernel[0], 0, -1)


@_correlate.def_lowering("cpu")
def _correlate_on_cpu(x: Array, y: Array, *, spatial: Axes) -> Array:
    padded = geometry.pad_to_reach(x, spatial, 0)

    # XLA stores what it sums. So the product is folded first, and all taps share one buffer.
    def tap(n: Array) -> Array:
        product = _read_nth_tap(padded, spatial, n) * y
        folded = folding.shorten(product, spatial[0].dim, np.zeros((), x.dtype), lax.add)
        return _sum_by_channel(folded, spatial)

    sums = lax.map(tap, lax.iota(jnp.int32, geometry.cells(spatial)))
    return sums.reshape(_kernel_shape(x, spatial))


def _kernel_shape(x: Array, spatial: Axes) -> Sequence[int]:
    return (*(axis.width for axis in spatial), x.shape[_channel_dim(spatial)])


def _conv_transpose(y: Array, kernel: Array, spatial: Axes) -> Array:
    flipped = lax.rev(kernel, range(len(spatial)))
    return _conv(
        geometry.unstride(y, spatial), flipped, spatial=tuple(a.transposed() for a in spatial)
    )


_conv.def_shape(lambda x, _, *, spatial: jnp.zeros(geometry.output_shape(x, spatial), x.dtype))
_conv.def_transpose(0)(lambda y, _, kernel, *, spatial: _conv_transpose(y, kernel, spatial))
_conv.def_transpose(1)(lambda y, x, _, *, spatial: _correlate(x, y, spatial=spatial))

_correlate.def_shape(lambda x, _, *, spatial: jnp.zeros(_kernel_shape(x, spatial), x.dtype))
_correlate.def_transpose(0)(lambda kernel, _, y, *, spatial: _conv_transpose(y, kernel, spatial))
_correlate.def_transpose(1)(lambda kernel, x, _, *, spatial: _conv(x, kernel, spatial=spatial))
