"""`depthwise_conv`, its two transposes, and the lowering that each platform gets."""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops import extend
from xops._compiler import loops, thresholds, tricks
from xops._windows import geometry
from xops._windows.depthwise import kernel_gradient, native
from xops._windows.depthwise.native import with_stand_in
from xops._windows.geometry import channel_dim
from xops.extend import ArrayLike, Window
from xops.extend._host import magnitude, never_wraps
from xops.extend._precision import accumulator
from xops.extend._window import axes_of, window_of
from xops.extend._window_axis import WindowAxis, map_tap, pad_to_reach
from xops.typing import Padding, PerAxis

Axes: TypeAlias = tuple[WindowAxis, ...]


def _largest_sum(x: np.ndarray, kernel: np.ndarray) -> int:
    return magnitude(x) * magnitude(kernel) * prod(kernel.shape[:-2])


@never_wraps("x", "kernel", bound=_largest_sum)
@extend.public("x", "kernel")
def depthwise_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    strides: PerAxis = 1,
    padding: Padding = "valid",
    *,
    dilation: PerAxis = 1,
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
    layout = Window.over(
        "depthwise_conv", x.shape, window, strides, padding, dilation, channels_first=channels_first
    )
    spatial = axes_of(layout, channels_first)
    dim = channel_dim(spatial)
    if x.shape[dim] != channels:
        raise ValueError(
            f"depthwise_conv: `kernel` must be (*window, channels, multiplier) for the "
            f"{x.shape[dim]} channels of `x`, got kernel.shape={kernel.shape} and "
            f"x.shape={x.shape}. Check `channels_first`."
        )

    for axis in spatial:
        geometry.check_int32("depthwise_conv", "the span of a window", axis.span)
        if geometry.cells(spatial) > thresholds.DEPTHWISE_UNROLL:
            geometry.check_int32("depthwise_conv", "an axis under a large kernel", axis.extent)

    dtype = jnp.result_type(x, kernel)
    if jnp.issubdtype(dtype, jnp.floating):
        wide = accumulator(dtype)
    else:
        wide = dtype = np.dtype(f"{'u' if dtype.kind == 'u' else 'i'}{max(dtype.itemsize, 4)}")
    x = geometry.repeat(x.astype(wide), multiplier, dim)
    if x.size == 0:
        return jnp.zeros(geometry.output_shape(x, spatial), dtype)
    kernel = kernel.astype(wide).reshape(*window, channels * multiplier)
    return _conv(x, kernel, window=layout, channels_first=bool(channels_first)).astype(dtype)


def _weigh(cells: Array, weights: Array, spatial: Axes) -> Array:
    return cells * geometry.along(channel_dim(spatial), weights, cells.ndim)


def _sum_by_channel(x: Array, spatial: Axes) -> Array:
    return x.sum([dim for dim in range(-x.ndim, 0) if dim != channel_dim(spatial)], x.dtype)


@extend.op("depthwise_conv")
def _conv(x: Array, kernel: Array, *, window: Window, channels_first: bool) -> Array:
    """The convolution with a kernel of shape `(*window, channels)`."""
    spatial = axes_of(window, channels_first)
    if geometry.cells(spatial) <= thresholds.DEPTHWISE_UNROLL:
        return _conv_by_slices(x, kernel, spatial)
    return _conv_natively(x, kernel, window=window, channels_first=channels_first)


@_conv.def_lowering("tpu")
def _conv_natively(x: Array, kernel: Array, *, window: Window, channels_first: bool) -> Array:
    spatial = axes_of(window, channels_first)
    small = geometry.cells(spatial) <= thresholds.DEPTHWISE_UNROLL
    by_hand = partial(_conv_by_slices if small else _conv_by_patches, spatial=spatial)
    if jnp.issubdtype(x.dtype, jnp.integer):
        return by_hand(x, kernel)
    return with_stand_in(partial(native.convolve, spatial=spatial), by_hand)(x, kernel)


@_conv.def_lowering("cpu")
def _conv_on_cpu(x: Array, kernel: Array, *, window: Window, channels_first: bool) -> Array:
    """The input is padded once and stored, so that no tap has to test for the edges."""
    spatial = axes_of(window, channels_first)
    is_small = geometry.cells(spatial) <= thresholds.DEPTHWISE_UNROLL
    is_padded = any(max(axis.reach) > 0 for axis in spatial)
    is_split = extend.may_be_split(x, kernel)  # Devices would have to agree on the branch below.
    if is_small and (is_split or not geometry.pays_to_pad(spatial)):
        return geometry.from_stored(partial(_conv_by_slices, spatial=spatial), x, kernel)
    padded, inner = window.pad(x, channels_first=channels_first)
    padded = extend.materialize(padded) if is_padded else padded
    weights = kernel.reshape(-1, kernel.shape[-1])
    read = partial(inner.read, channels_first=channels_first)

    def term(n: loops.Index) -> Array:
        return _weigh(read(padded, n), loops.at(weights, n), spatial)

    def term_within_image(n: loops.Index) -> Array:
        image = np.ones(x.ndim, int)
        image[[axis.dim for axis in spatial]] = window.size
        is_cell = pad_to_reach(jnp.ones(image.tolist(), bool), spatial, False)
        return jnp.where(read(is_cell, n), term(n), 0)

    if is_padded and is_split:
        return loops.sum_terms(term_within_image, len(weights))
    if is_small:
        y = _conv_by_slices(padded, kernel, axes_of(inner, channels_first))
    else:
        y = loops.sum_terms(term, len(weights))
    if not is_padded or jnp.issubdtype(x.dtype, jnp.integer):
        return y

    is_needed = ~jnp.isfinite(kernel).all()

    def without_padding(y: Array) -> Array:
        """Padding adds nothing, even under an infinite weight."""
        taps = lax.iota(jnp.int32, len(weights))
        start = jnp.zeros_like(y)
        return lax.scan(lambda y, n: (y + term_within_image(n), None), start, taps)[0]

    return tricks.seldom(is_needed, without_padding, y)


def _conv_by_slices(x: Array, kernel: Array, spatial: Axes) -> Array:
    def term(tap: tuple[int, ...]) -> Array:
        weigh = partial(_weigh, weights=kernel[tap], spatial=spatial)
        return map_tap(weigh, spatial, tap, np.zeros((), x.dtype), x)

    return reduce(lax.add, map(term, window_of(spatial).taps))


def _conv_by_patches(x: Array, kernel: Array, spatial: Axes) -> Array:
    """One gather, product and sum for the compiler to fuse, where it cannot convolve."""
    rank = len(spatial)
    index = []
    for i, axis in enumerate(spatial):
        starts = geometry.along(i - 2 * rank, lax.iota(jnp.int32, axis.output), 2 * rank)
        taps = geometry.along(i - rank, lax.iota(jnp.int32, axis.width), 2 * rank)
        index.append(starts * axis.stride + taps * axis.dilation)
    padded = jnp.moveaxis(pad_to_reach(x, spatial, 0), channel_dim(spatial), -1)
    patches = padded.at[..., *index, :].get(mode="promise_in_bounds")
    y = (patches * lax.broadcast_to_rank(kernel, patches.ndim)).sum(range(-rank - 1, -1), x.dtype)
    return jnp.moveaxis(y, -1, channel_dim(spatial))


@extend.op("depthwise_conv_kernel_transpose")
def _correlate(x: Array, y: Array, *, window: Window, channels_first: bool) -> Array:
    """For each tap and channel, the inner product of `y` with the cells of `x` at that tap."""
    spatial = axes_of(window, channels_first)
    natively = partial(native.correlate, spatial=spatial)
    if geometry.cells(spatial) > thresholds.DEPTHWISE_UNROLL:
        return natively(x, y)

    def by_taps(x: Array, y: Array) -> Array:
        read = partial(window.read, x, channels_first=channels_first)
        sums = [_sum_by_channel(read(tap) * y, spatial) for tap in window.taps]
        return jnp.stack(sums).reshape(_kernel_shape(x, spatial))

    return with_stand_in(natively, by_taps)(x, y)


@_correlate.def_lowering("cpu")
def _correlate_on_cpu(x: Array, y: Array, *, window: Window, channels_first: bool) -> Array:
    padded, inner = window.pad(x, channels_first=channels_first)
    spatial = axes_of(inner, channels_first)
    return kernel_gradient.by_rows(padded, y, spatial).reshape(_kernel_shape(x, spatial))


def _kernel_shape(x: Array, spatial: Axes) -> Sequence[int]:
    return (*(axis.width for axis in spatial), x.shape[channel_dim(spatial)])


def _conv_of_unstrided(y: Array, kernel: Array, *, window: Window, channels_first: bool) -> Array:
    """The transpose in `x`, as a convolution of `y` with zeros where the strides skipped."""
    spatial = axes_of(window, channels_first)
    flipped = lax.rev(kernel, range(len(spatial)))
    back = window_of([axis.transposed() for axis in spatial])
    return _conv(geometry.unstride(y, spatial), flipped, window=back, channels_first=channels_first)


_strided_transpose = extend.Op("depthwise_conv_transpose", _conv_of_unstrided)


@_strided_transpose.def_lowering("tpu")
def _transpose_on_tpu(y: Array, kernel: Array, *, window: Window, channels_first: bool) -> Array:
    natively = partial(native.convolve_back, spatial=axes_of(window, channels_first))
    unstrided = partial(_conv_of_unstrided, window=window, channels_first=channels_first)
    return with_stand_in(natively, unstrided)(y, kernel)


def _conv_transpose(y: Array, kernel: Array, *, window: Window, channels_first: bool) -> Array:
    transpose = _strided_transpose if max(window.strides) > 1 else _conv_of_unstrided
    return transpose(y, kernel, window=window, channels_first=channels_first)


@_conv.def_shape
def _conv_shape(x: Array, _: Array, *, window: Window, channels_first: bool) -> Array:
    return jnp.zeros(geometry.output_shape(x, axes_of(window, channels_first)), x.dtype)


@_correlate.def_shape
def _correlate_shape(x: Array, _: Array, *, window: Window, channels_first: bool) -> Array:
    return jnp.zeros(_kernel_shape(x, axes_of(window, channels_first)), x.dtype)


_conv.def_transpose(0)(lambda y, _, kernel, **params: _conv_transpose(y, kernel, **params))
_conv.def_transpose(1)(lambda y, x, _, **params: _correlate(x, y, **params))
_correlate.def_transpose(0)(lambda kernel, _, y, **params: _conv_transpose(y, kernel, **params))
_correlate.def_transpose(1)(lambda kernel, x, _, **params: _conv(x, kernel, **params))
_strided_transpose.def_transpose(0)(lambda x, _, kernel, **params: _conv(x, kernel, **params))
_strided_transpose.def_transpose(1)(lambda x, y, _, **params: _correlate(x, y, **params))
