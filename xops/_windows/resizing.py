"""Resizing by nearest, linear and cubic interpolation."""

import math
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, export, lax

from xops import extend
from xops._windows import geometry
from xops._windows.resampling import Resampling, Table
from xops.extend import ArrayLike

UNROLL = 16
"""The most taps that one fused loop spells out."""


@extend.public("x")
def resize(
    x: ArrayLike,
    size: Any = None,
    *,
    scale: Any = None,
    method: str = "linear",
    coordinates: str | None = None,
    antialias: bool = False,
    channels_first: bool = False,
) -> Array:
    """Resample the spatial axes, as PyTorch's `interpolate` does.

    From `n` cells to `m`, with `step = n / m` or `1 / scale`, output `i` samples the input at

    - `(i + 0.5) * step - 0.5` for `"half_pixel"`,
    - `i * (n - 1) / (m - 1)` for `"align_corners"`,
    - `i * step` for `"asymmetric"`.

    The edges extend outward. The op is linear, and its gradient is its exact transpose.

    Args:
        x: Real array of shape `(*batch, *spatial, channels)`.
        size: The result's size along each of the 1 to 3 spatial axes.
        scale: In place of `size`, a factor for each spatial axis: `m = floor(n * scale)`.
        method: `"nearest"`, `"linear"` or `"cubic"`.
        coordinates: By default `"asymmetric"` for nearest, which then rounds down where the
            others round half up, and `"half_pixel"` for linear and cubic.
        antialias: Whether to use Pillow's filters, which widen when shrinking. Not for nearest.
        channels_first: Whether `x` and the result are `(*batch, channels, *spatial)`.

    Returns:
        Array of shape `(*batch, *size, channels)`. Nearest keeps every dtype; the other methods
        turn integers and bools into floats.

    Examples:
        >>> xops.resize([[0], [4]], (4,))[:, 0]
        Array([0., 1., 3., 4.], dtype=float32)
        >>> xops.resize([[0], [4]], scale=(2,), method="nearest")[:, 0]
        Array([0, 0, 4, 4], dtype=int32)
    """
    x = jnp.asarray(x)
    extend.check_real("resize", "x", x)
    extend.check_choice("resize", "method", method, ["nearest", "linear", "cubic"])
    if coordinates is None:
        coordinates = "asymmetric" if method == "nearest" else "half_pixel"
    choices = ["half_pixel", "align_corners", "asymmetric"]
    extend.check_choice("resize", "coordinates", coordinates, choices)
    if antialias and method == "nearest":
        raise ValueError("resize: `antialias` needs method 'linear' or 'cubic', got 'nearest'.")
    if (size is None) == (scale is None):
        raise ValueError(
            f"resize: exactly one of `size` and `scale` must be given, got {size=} and {scale=}."
        )
    if scale is not None:
        size = _scaled_size(x, scale, channels_first)
    dims = geometry.checked_dims("resize", x, size, channels_first)
    geometry.check_filled("resize", x, dims)

    if method != "nearest" and not jnp.issubdtype(x.dtype, jnp.floating):
        x = x.astype(jnp.float64 if x.dtype.itemsize > 4 else jnp.float32)
    spatial = [
        Resampling(dim, x.shape[dim], n, factor, method, coordinates, bool(antialias))
        for dim, n, factor in zip(dims, size, scale or [None] * len(size), strict=True)
    ]
    # Shrinking comes first, so that no step is larger than both the input and the result.
    if all(isinstance(axis.output - axis.size, int) for axis in spatial):
        spatial.sort(key=lambda axis: (1, -axis.dim) if axis.output > axis.size else (0, axis.dim))
    return _resize(x, spatial=tuple(axis for axis in spatial if not axis.copies))


def _scaled_size(x: Array, scale: Any, channels_first: bool) -> tuple[int, ...]:
    ranked = isinstance(scale, tuple) and 1 <= len(scale) <= 3
    if not ranked or not all(type(s) in (int, float) and 0 < s < math.inf for s in scale):
        raise ValueError(
            "resize: `scale` must be a tuple of 1 to 3 positive numbers, one for each spatial "
            f"axis, got {scale!r}. Write (2, 2) to double an image."
        )
    geometry.check_rank("resize", x, len(scale))
    dims = geometry.spatial_dims(len(scale), channels_first)
    size = tuple(_scaled(x.shape[dim], s) for dim, s in zip(dims, scale, strict=True))
    if 0 in size:
        raise ValueError(
            f"resize: `scale` must leave a cell on each axis, got {scale=} for x.shape={x.shape}."
        )
    return size


def _scaled(n: Any, scale: float) -> Any:
    """`floor(n * scale)`. For a symbolic `n`, the product must be one that no float rounds."""
    if not export.is_symbolic_dim(n):
        return math.floor(n * scale)
    numerator, denominator = float(scale).as_integer_ratio()
    if denominator > 1024:
        raise ValueError(
            f"resize: `scale` must be a multiple of 1/1024 along an axis of unknown size, got "
            f"{scale}. Pass `size`."
        )
    return n * numerator // denominator


def _mix(x: Array, table: Table, dim: int) -> Array:
    """Weighted sums of cells along one axis. A weight of zero hides even a NaN."""

    def term(indices: Any, weights: Any) -> Array:
        cells = geometry.take(x, indices, dim)
        scaled = cells * geometry.along(dim, weights.astype(x.dtype), cells.ndim)
        if weights.all():
            return scaled
        return jnp.where(geometry.along(dim, weights != 0, cells.ndim), scaled, 0)

    indices, weights = table
    if indices.shape[1] > UNROLL:
        return term(indices, weights).sum(dim)
    return reduce(lax.add, map(term, indices.T, weights.T))


@extend.op("resize")
def _resize(x: Array, *, spatial: tuple[Resampling, ...]) -> Array:
    if all(axis.method == "nearest" for axis in spatial):
        return reduce(lambda x, axis: geometry.take(x, axis.table()[0][:, 0], axis.dim), spatial, x)
    y = geometry.widen(x)
    for axis in spatial:
        y = _mix(y, axis.table(), axis.dim)
    return y.astype(x.dtype)


@extend.op("resize_transpose")
def _resize_transpose(y: Array, *, spatial: tuple[Resampling, ...]) -> Array:
    x = geometry.widen(y)
    for axis in reversed(spatial):
        x = _mix(x, axis.transposed_table(), axis.dim)
    return x.astype(y.dtype)


_resize.def_shape(lambda x, *, spatial: jnp.zeros(geometry.output_shape(x, spatial), x.dtype))
_resize.def_transpose(0)(lambda y, _, *, spatial: _resize_transpose(y, spatial=spatial))
_resize_transpose.def_shape(
    lambda y, *, spatial: jnp.zeros(geometry.input_shape(y, spatial), y.dtype)
)
_resize_transpose.def_transpose(0)(lambda x, _, *, spatial: _resize(x, spatial=spatial))
