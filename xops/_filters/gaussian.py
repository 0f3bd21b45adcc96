"""`gaussian_filter`: a blur along each spatial axis in turn."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from xops import extend
from xops._indexing.segments import segment_reduce
from xops._windows.depthwise.conv import depthwise_conv
from xops.extend import ArrayLike
from xops.extend._precision import accumulator, float_dtype
from xops.extend._window import spatial_dims
from xops.typing import FilterPadding, PerAxis

_OP = "gaussian_filter"
_MOST_RADIUS = 2**24
_LEAST_SIGMA = 0.01  # At this, every weight but the middle one is zero, even in float64.


def gaussian_filter(
    x: ArrayLike,
    sigma: ArrayLike,
    *,
    radius: PerAxis | None = None,
    padding: FilterPadding = "symmetric",
    channels_first: bool = False,
) -> Array:
    """Blur each channel with a Gaussian, as `scipy.ndimage.gaussian_filter` does.

    The weights are `exp(-t**2 / (2 * sigma**2))` for `t` from `-radius` to `radius`, over their
    sum. Differentiable in `x` and `sigma`. A `sigma` of 0 leaves its axis as it is.

    Args:
        x: Real array of shape `(*batch, *spatial, channels)`.
        sigma: The standard deviation in cells, for each of 1 to 3 spatial axes. It may be traced
            if `radius` is given, and its sign then does not matter.
        radius: How many cells the weights reach to each side, for all axes or for each. It may
            exceed the image. By default it is `int(4 * sigma + 0.5)`.
        padding: What lies outside the image: `"zeros"`, or `jnp.pad`'s `"symmetric"`, `"reflect"`,
            `"edge"` or `"wrap"`. SciPy calls the first two of those `"reflect"` and `"mirror"`.
        channels_first: Whether `x` and the result are `(*batch, channels, *spatial)`.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Examples:
        >>> xops.gaussian_filter([[0.0], [0.0], [8.0], [0.0], [0.0]], (1.0,))[:, 0]
        Array([0.46..., 1.93..., 3.19..., 1.93..., 0.46...], dtype=float32)
    """
    widths = extend.known(sigma)
    if widths is not None and widths.dtype.kind in "biufV":
        widths = widths.astype(np.float64)
        if not (np.isfinite(widths) & (widths >= 0)).all():
            raise ValueError(
                f"{_OP}: `sigma` must be finite and at least 0, got {widths.tolist()}."
            )
        if radius is None:
            radius = tuple(int(4 * width + 0.5) for width in widths.ravel())
    return _gaussian_filter(x, sigma, radius, padding, channels_first)


@extend.public("x", "sigma")
def _gaussian_filter(
    x: Any, sigma: Any, radius: Any, padding: FilterPadding, channels_first: bool
) -> Array:
    x, sigma = jnp.asarray(x), jnp.asarray(sigma)
    extend.check_real(_OP, "x", x)
    extend.check_real(_OP, "sigma", sigma)
    extend.check_choice(_OP, "padding", padding, get_args(FilterPadding))
    if sigma.ndim != 1 or not 1 <= len(sigma) <= 3:
        raise ValueError(
            f"{_OP}: `sigma` must have an entry for each of 1 to 3 spatial axes, got shape "
            f"{sigma.shape}. Write (2.0, 2.0) to blur an image."
        )
    if x.ndim <= len(sigma):
        raise ValueError(
            f"{_OP}: `x` must have a spatial axis for each of {len(sigma)} sigmas, and a channel "
            f"axis, got x.shape={x.shape}. Add a channel axis of size 1, or give the channels "
            "no sigma."
        )
    dims = spatial_dims(len(sigma), channels_first)
    if any(map(export.is_symbolic_dim, x.shape[dims[0] :])):
        raise ValueError(f"{_OP}: only the batch of `x` may be symbolic, got x.shape={x.shape}.")
    radii, dtype = _checked_radii(radius, len(sigma)), float_dtype(x)
    y, sigma = x.astype(accumulator(dtype)), sigma.astype(accumulator(dtype))
    for i, dim in enumerate(dims):
        if radii[i] > 0 and x.size != 0:
            y = _blur(y, sigma[i], dim=dim, radius=radii[i], padding=padding)
    return y.astype(dtype)


def _checked_radii(radius: Any, rank: int) -> tuple[int, ...]:
    if radius is None:
        raise ValueError(
            f"{_OP}: a traced `sigma` needs a `radius`, got None. Pass about four times the "
            "largest sigma."
        )
    radii = radius if isinstance(radius, tuple) else (radius,) * rank
    if len(radii) != rank or not all(type(r) is int and 0 <= r <= _MOST_RADIUS for r in radii):
        raise ValueError(
            f"{_OP}: `radius`, by default 4 * sigma, must be an integer from 0 to 2**24, or one "
            f"for each of the {rank} axes, got {radius!r}."
        )
    return radii


@extend.op("gaussian_filter")
def _blur(x: Array, sigma: Array, *, dim: int, radius: int, padding: FilterPadding) -> Array:
    """The blur along one negative axis."""
    blurred = _correlate(x, _weights(sigma, radius, x.shape[dim], padding), dim, padding)
    return jnp.where(sigma == 0, x, blurred)  # Weights of zero would still spread a NaN.


_blur.def_shape(lambda x, sigma, **_: x)


@_blur.def_jvp
def _blur_jvp(
    operands: Sequence[Array], tangents: Any, *, dim: int, radius: int, padding: FilterPadding
) -> tuple[Array, Array]:
    """The slope in `sigma` is one more blur, where that in each weight would be a pass apiece."""
    (x, sigma), (dx, d_sigma) = operands, tangents
    weigh = partial(_weights, radius=radius, size=x.shape[dim], padding=padding)
    blur = partial(_blur, dim=dim, radius=radius, padding=padding)
    terms = [] if dx is None else [blur(dx, sigma)]
    if d_sigma is not None:
        slopes = jax.jvp(weigh, (sigma,), (jnp.ones_like(sigma),))[1]
        terms.append(d_sigma * _correlate(x, slopes, dim, padding))
    return blur(x, sigma), sum(terms[1:], terms[0])


@_blur.def_transpose(0)
def _blur_transpose(
    cotangent: Array, x: Any, sigma: Array, *, dim: int, radius: int, padding: FilterPadding
) -> Array:
    if padding in ("symmetric", "wrap", "zeros"):  # Then any two cells weigh each other alike.
        return _blur(cotangent, sigma, dim=dim, radius=radius, padding=padding)
    weights = _weights(sigma, radius, x.shape[dim], padding)
    pad = partial(_padded, reach=len(weights) // 2, dim=dim)
    spread = _correlate(pad(cotangent, padding="zeros"), weights, dim, "zeros")
    return jax.vjp(partial(pad, padding=padding), cotangent)[1](spread)[0]


def _weights(sigma: Array, radius: int, size: int, padding: FilterPadding) -> Array:
    """The weights for an axis of this size. Those that always read the same cell are merged."""
    offsets = np.arange(-radius, radius + 1)
    steps = offsets.astype(sigma.dtype) / jnp.maximum(abs(sigma), _LEAST_SIGMA)
    weights = jnp.exp(-0.5 * steps * steps)
    weights /= weights.sum()
    period = {"symmetric": 2 * size, "reflect": max(2 * size - 2, 1), "wrap": size}.get(padding)
    reach = size - 1 if period is None else period // 2
    if radius <= reach:
        return weights
    if period is not None:
        offsets = (offsets + reach) % period - reach
    elif padding == "edge":
        offsets = np.clip(offsets, -reach, reach)
    merged = segment_reduce(weights, offsets + reach, 2 * reach + 1)
    return (merged + merged[::-1]) / 2


def _correlate(x: Array, weights: Array, dim: int, padding: FilterPadding) -> Array:
    """The later axes are joined with this one, so that few channels still fill a vector."""
    axis, padded = x.ndim + dim, _padded(x, len(weights) // 2, dim, padding)
    rows = extend.materialize(lax.collapse(padded, axis))[..., None, :]
    step = prod(x.shape[axis + 1 :])
    y = depthwise_conv(rows, weights[:, None, None], dilation=step, channels_first=True)
    return y.reshape(x.shape)


def _padded(x: Array, reach: int, dim: int, padding: FilterPadding) -> Array:
    widths = [(reach, reach) if i == dim else (0, 0) for i in range(-x.ndim, 0)]
    return jnp.pad(x, widths, "constant" if padding == "zeros" else padding)
