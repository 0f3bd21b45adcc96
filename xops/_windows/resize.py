"""Resizing by nearest, linear and cubic interpolation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TypedDict, Unpack, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from xops import extend
from xops._compiler import loops, thresholds, tricks
from xops._windows import geometry, overflow
from xops._windows.overflow import Guard
from xops.extend import ArrayLike
from xops.extend._precision import may_overflow, widen
from xops.extend._window import spatial_dims
from xops.typing import Coordinates, Interpolation

HEADROOM = 4
"""A power of two above 1.375**3, the most by which a cubic's partial sums exceed its cells."""


class Params(TypedDict):
    """The primitive's parameters: those of `resize`, with `size` and `coordinates` filled in."""

    size: tuple[int, ...]
    scale: Sequence[float] | None
    method: Interpolation
    coordinates: Coordinates
    antialias: bool
    channels_first: bool


@extend.public("x")
def resize(
    x: ArrayLike,
    size: Sequence[int] | None = None,
    *,
    scale: Sequence[float] | None = None,
    method: Interpolation = "linear",
    coordinates: Coordinates | None = None,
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
    extend.check_choice("resize", "method", method, get_args(Interpolation))
    if coordinates is None:
        coordinates = "asymmetric" if method == "nearest" else "half_pixel"
    extend.check_choice("resize", "coordinates", coordinates, get_args(Coordinates))
    if antialias and method == "nearest":
        raise ValueError("resize: `antialias` needs method 'linear' or 'cubic', got 'nearest'.")
    if (size is None) == (scale is None):
        raise ValueError(
            f"resize: exactly one of `size` and `scale` must be given, got {size=} and {scale=}."
        )
    if size is None:
        size = _scaled_size(x, scale, channels_first)
    dims = geometry.checked_dims("resize", x, size, channels_first)
    geometry.check_filled("resize", x, dims)

    if method != "nearest" and not jnp.issubdtype(x.dtype, jnp.floating):
        x = x.astype(jnp.float64 if x.dtype.itemsize > 4 else jnp.float32)
    params = Params(
        size=tuple(size),
        scale=scale,
        method=method,
        coordinates=coordinates,
        antialias=bool(antialias),
        channels_first=bool(channels_first),
    )
    geometry.check_gatherable("resize", _steps(x.shape, params))
    return _resize(x, **params)


def _scaled_size(x: Array, scale: Sequence[float] | None, channels_first: bool) -> tuple[int, ...]:
    if not (
        isinstance(scale, tuple)
        and 1 <= len(scale) <= 3
        and all(type(s) in (int, float) and 0 < s < math.inf for s in scale)
    ):
        raise ValueError(
            "resize: `scale` must be a tuple of 1 to 3 positive numbers, one for each spatial "
            f"axis, got {scale!r}. Write (2, 2) to double an image."
        )
    geometry.check_rank("resize", x, len(scale))
    dims = spatial_dims(len(scale), channels_first)
    size = tuple(_scaled(x.shape[dim], s) for dim, s in zip(dims, scale, strict=True))
    if 0 in size:
        raise ValueError(
            f"resize: `scale` must leave a cell on each axis, got {scale=} for x.shape={x.shape}."
        )
    return size


def _scaled(n: int, scale: float) -> int:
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


Table = tuple[np.ndarray, np.ndarray]
"""Indices and weights, both of shape `(outputs, taps)`. Rows are filled up with weights of zero."""


@dataclass(frozen=True)
class _Resampling:
    """A resize along the negative axis `dim`. `scale` is the one the user gave, if any."""

    dim: int
    size: int
    output: int
    scale: float | None
    method: Interpolation
    coordinates: Coordinates
    antialias: bool

    @property
    def step(self) -> float:
        """The distance between two outputs, in cells of the input."""
        if self.coordinates == "align_corners":
            return (self.size - 1) / (self.output - 1) if self.output > 1 else 0.0
        return self.size / self.output if self.scale is None else 1 / self.scale

    @property
    def copies(self) -> bool:
        """Whether the axis stays as it is. PyTorch ignores some scales too small to add a cell."""
        ignores_scale = self.method == "linear" or self.antialias
        return self.size == self.output and (ignores_scale or self.step == 1 or self.size == 1)

    def table(self) -> Table:
        """The cells that each output reads."""
        if self.method == "nearest":
            indices, weights = self._nearest()[:, None], np.ones((self.output, 1))
        else:
            indices, weights = self._filtered() if self.antialias else self._interpolated()
        return indices.clip(0, self.size - 1), weights

    def transposed_table(self) -> Table:
        """The outputs that read each cell."""
        indices, weights = self.table()
        outputs, taps = np.nonzero(weights)
        pairs, pair = np.unique(indices[outputs, taps] * self.output + outputs, return_inverse=True)
        cells, readers = np.divmod(pairs, self.output)
        slots = np.arange(pairs.size) - np.searchsorted(cells, cells)
        shape = (self.size, slots.max() + 1)
        table = np.zeros(shape, int), np.zeros(shape)
        table[0][cells, slots] = readers
        table[1][cells, slots] = np.bincount(pair, weights[outputs, taps])
        return table

    def _nearest(self) -> np.ndarray:
        outputs = np.arange(self.output)
        if self.coordinates == "align_corners":
            gaps = max(self.output - 1, 1)
            return (2 * outputs * (self.size - 1) + gaps) // (2 * gaps)
        centers = outputs + (0.5 if self.coordinates == "half_pixel" else 0)
        if max(self.size, self.output) > 2**22:  # Here float32 would miss by whole cells.
            return (centers * self.step).astype(int)
        # PyTorch works in float32, which decides some exact ties.
        return (centers.astype(np.float32) * np.float32(self.step)).astype(int)

    def _interpolated(self) -> Table:
        shift = 0.5 if self.coordinates == "half_pixel" else 0
        centers = (np.arange(self.output)[:, None] + shift) * self.step - shift
        if self.method == "linear":
            centers = centers.clip(0, self.size - 1)
            indices = np.floor(centers).astype(int) + np.arange(2)
            return indices, _triangle(indices - centers)
        indices = np.floor(centers).astype(int) + np.arange(-1, 3)
        return indices, _cubic(indices - centers, -0.75)

    def _filtered(self) -> Table:
        """Pillow's filter: stretched when shrinking, cut off at the edges and normalized."""
        shift = 0 if self.coordinates == "asymmetric" else 0.5  # PyTorch shifts corners too.
        centers = (np.arange(self.output)[:, None] + shift) * self.step - shift
        stretch = max(self.step, 1)
        radius = stretch * (1 if self.method == "linear" else 2)
        taps = np.arange(min(int(np.ceil(2 * radius)), self.size))
        indices = np.maximum(np.floor(centers - radius).astype(int) + 1, 0) + taps
        distances = (indices - centers) / stretch
        weights = _triangle(distances) if self.method == "linear" else _cubic(distances, -0.5)
        weights *= indices < self.size
        return indices, weights / weights.sum(1, keepdims=True)


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - abs(distance), 0)


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """Keys's kernel, whose slope at a distance of one is `a`."""
    d = np.minimum(abs(distance), 2)
    return np.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2)


def _steps(x_shape: tuple[int, ...], params: Params) -> list[_Resampling]:
    """The axes that change, in the order in which they are resampled."""
    size = params["size"]
    dims = spatial_dims(len(size), params["channels_first"])
    factors = params["scale"] or (None,) * len(size)
    options = params["method"], params["coordinates"], params["antialias"]
    steps = [
        _Resampling(dim, x_shape[dim], n, factor, *options)
        for dim, n, factor in zip(dims, size, factors, strict=True)
    ]
    # Shrinking comes first, so that no step is larger than both the input and the result.
    if all(isinstance(axis.output - axis.size, int) for axis in steps):
        steps.sort(key=lambda axis: (1, -axis.dim) if axis.output > axis.size else (0, axis.dim))
    return [axis for axis in steps if not axis.copies]


def _mix(x: Array, table: Table, dim: int, shrink: bool = False) -> Array:
    """Weighted sums of cells along one axis. A weight of zero hides even a NaN.

    With `shrink`, each term is divided by `HEADROOM`.
    """

    def term(indices: np.ndarray, weights: np.ndarray) -> Array:
        cells = geometry.take(x, indices, dim)
        factors = geometry.along(dim, weights.astype(x.dtype), cells.ndim)
        if shrink:
            factors = tricks.hidden_weights(factors / HEADROOM)
        scaled = cells * factors
        if weights.all():
            return scaled
        return jnp.where(geometry.along(dim, weights != 0, cells.ndim), scaled, 0)

    indices, weights = table
    if indices.shape[1] > thresholds.RESIZE_UNROLL:
        return lax.platform_dependent(
            cpu=lambda: _mix_in_loops(x, indices, weights / (HEADROOM if shrink else 1), dim),
            default=lambda: term(indices, weights).sum(dim),
        )
    return reduce(lax.add, map(term, indices.T, weights.T))


def _mix_in_loops(x: Array, indices: np.ndarray, weights: np.ndarray, dim: int) -> Array:
    """`_mix` of many taps on a CPU, which would store the cells of them all before it summed."""
    cells, factors = jnp.asarray(indices.T, np.int32), jnp.asarray(weights.T, x.dtype)

    def term(tap: loops.Index) -> Array:
        factor = geometry.along(dim, loops.at(factors, tap), x.ndim)
        return jnp.where(factor != 0, geometry.take(x, loops.at(cells, tap), dim) * factor, 0)

    return loops.sum_terms(term, len(cells))


def _resized(x: Array, **params: Unpack[Params]) -> Array:
    steps = _steps(x.shape, params)
    if params["method"] == "nearest" or not steps:
        return reduce(lambda x, axis: geometry.take(x, axis.table()[0][:, 0], axis.dim), steps, x)
    y = widen(x)
    scaled = may_overflow(x.dtype, HEADROOM)
    for axis in steps:
        if axis is not steps[0] and params["method"] == "cubic" and axis.output > axis.size:
            # Stored, or a CPU would mix the earlier axis anew for each tap of each new cell.
            y = lax.platform_dependent(y, cpu=extend.materialize, default=lambda y: y)
        y = _mix(y, axis.table(), axis.dim, shrink=scaled and axis is steps[0])
    return (overflow.scale_back(y, HEADROOM) if scaled else y).astype(x.dtype)


def _resized_on_cpu(x: Array, **params: Unpack[Params]) -> Array:
    resized = partial(_resized, **params)
    if params["method"] == "nearest":
        return resized(x)
    return _from_stored_if_growing(resized, x, params["size"], params["channels_first"])


def _from_stored_if_growing(
    f: Callable[[Array], Array], x: Array, size: tuple[int, ...], channels_first: bool
) -> Array:
    """`f(x)` on a CPU. It mixes each cell into many if its result has a larger `size`."""
    cells = math.prod(_with_size(x, size, channels_first))
    grows = isinstance(cells * x.size, int) and cells > x.size
    return geometry.from_stored(f, x) if grows else f(x)


_resize = extend.Op("resize", _resized)
_resize.def_lowering("cpu")(_resized_on_cpu)


def _spread(guard: Guard, y: Array, *, x_size: tuple[int, ...], **params: Unpack[Params]) -> Array:
    steps = _steps(_with_size(y, x_size, params["channels_first"]), params)
    tables = {axis.dim: axis.transposed_table() for axis in reversed(steps)}

    def spread(x: Array) -> Array:
        for dim, table in tables.items():
            x = _mix(x, table, dim)
        return tricks.opaque(x)  # Or a CPU stores it transposed, and copies it for the guard.

    gain = math.prod(max(abs(weights).sum(1).max(), 1) for _, weights in tables.values())
    if not may_overflow(y.dtype, math.ceil(gain)):
        return spread(widen(y)).astype(y.dtype)
    return guard(spread, widen(y), gain).astype(y.dtype)


_resize_transpose = extend.Op("resize_transpose", partial(_spread, overflow.sum_twice))


@_resize_transpose.def_lowering("cpu")
def _spread_on_cpu(y: Array, *, x_size: tuple[int, ...], **params: Unpack[Params]) -> Array:
    spread = partial(_spread, overflow.sum_again_if_needed, x_size=x_size, **params)
    return _from_stored_if_growing(spread, y, x_size, params["channels_first"])


def _with_size(x: Array, size: tuple[int, ...], channels_first: bool) -> tuple[int, ...]:
    """The shape of `x` with another spatial size."""
    dims = spatial_dims(len(size), channels_first)
    return geometry.resized(x.shape, dict(zip(dims, size, strict=True)))


@_resize.def_shape
def _resize_shape(x: Array, *, size: tuple[int, ...], channels_first: bool, **_: object) -> Array:
    return jnp.zeros(_with_size(x, size, channels_first), x.dtype)


@_resize_transpose.def_shape
def _resize_transpose_shape(
    y: Array, *, x_size: tuple[int, ...], channels_first: bool, **_: object
) -> Array:
    return jnp.zeros(_with_size(y, x_size, channels_first), y.dtype)


@_resize.def_transpose(0)
def _resize_pullback(y: Array, x: Array, **params: Unpack[Params]) -> Array:
    dims = spatial_dims(len(params["size"]), params["channels_first"])
    return _resize_transpose(y, x_size=tuple(x.shape[dim] for dim in dims), **params)


_resize_transpose.def_transpose(0)(lambda x, _, *, x_size, **params: _resize(x, **params))
