"""Sampling an image at a grid of points, and the grid of an affine map."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from xops import extend
from xops._arithmetic.division import fmod
from xops._indexing.gather import gather_nd
from xops._indexing.sharding import Placement, merge, split_of
from xops._sampling import arguments, taps
from xops._sampling.blend import blend
from xops._sampling.taps import Taps
from xops._windows import geometry
from xops.extend import ArrayLike
from xops.extend._precision import LONG_SUM, float_dtype
from xops.typing import GridCoordinates, GridPadding, Interpolation

_METHODS: dict[Interpolation, Callable[[Array], Taps]] = {
    "nearest": taps.nearest,
    "linear": taps.linear,
    "cubic": taps.cubic,
}
_MARGIN = 3  # From this many cells outside an image, no method reads any of it.


@extend.public("x", "grid")
def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    *,
    method: Interpolation = "linear",
    padding: GridPadding = "zeros",
    coordinates: GridCoordinates = "normalized",
    align_corners: bool = False,
    channels_first: bool = False,
) -> Array:
    """Read an image at the points of `grid`, as PyTorch does.

    It has derivatives of every order in `x` and `grid`. On a cell's center, the slope of
    `"linear"` is that towards the next cell. A coordinate that is NaN counts as minus infinity,
    and `"reflection"` and `"wrap"` take either infinity to the start of the image. Their gradient
    is zero.

    Args:
        x: Real array of shape `(*batch, *spatial, channels)`, with 1 to 3 spatial axes.
        grid: Array of shape `(*batch, *out, len(spatial))`. A point is `(x,)`, `(x, y)` or
            `(x, y, z)`, so its first coordinate runs along the last spatial axis.
        method: `"nearest"`, `"linear"` or `"cubic"`.
        padding: What lies outside the image: `"zeros"`, its `"border"`, its `"reflection"`, or
            with `"wrap"` more copies of it.
        coordinates: With `"normalized"` the image spans -1 to 1. With `"pixels"`, cell `i` has its
            center at `i`.
        align_corners: Whether the image ends at the centers of the end cells, or at their outer
            edges. That is where -1 and 1 lie, and where it is reflected.
        channels_first: Whether `x` and the result are `(*batch, channels, *spatial)`.

    Returns:
        Array of shape `(*batch, *out, channels)` with the dtype of `x`, except that linear and
        cubic sampling turn integers into floats.

    Examples:
        >>> image = jnp.array([[1.0, 2.0], [3.0, 4.0]])[..., None]
        >>> points = [[0.0, 0.0], [0.5, -0.5], [1.0, -0.5]]
        >>> xops.grid_sample(image, points)[:, 0]
        Array([2.5, 2. , 1. ], dtype=float32)
        >>> xops.grid_sample(image, points, padding="border")[:, 0]
        Array([2.5, 2. , 2. ], dtype=float32)
        >>> xops.grid_sample(image, [[1.5, 0.0]], coordinates="pixels", padding="wrap")[:, 0]
        Array([1.5], dtype=float32)
    """
    op = "grid_sample"
    x, grid = jnp.asarray(x), jnp.asarray(grid)
    extend.check_choice(op, "method", method, get_args(Interpolation))
    extend.check_choice(op, "padding", padding, get_args(GridPadding))
    extend.check_choice(op, "coordinates", coordinates, get_args(GridCoordinates))
    batch_dims = _check_grid(x, grid)
    if channels_first:
        x = jnp.moveaxis(x, batch_dims, -1)
    size, dtype = x.shape[batch_dims:-1], arguments.working_dtype(x, grid)
    arguments.check_image(op, size, dtype)
    geometry.check_int32(op, "an image", prod(size))

    def sample(x: Array, grid: Array) -> Array:
        if coordinates == "pixels" and padding in ("reflection", "wrap"):
            grid = _within_a_period(grid, size, padding == "reflection", align_corners)
        locate = _from_pixels if coordinates == "pixels" else _from_normalized
        axes = [
            _taps_along(locate(along, n, padding, align_corners), n, method, padding, align_corners)
            for along, n in zip(jnp.unstack(grid.astype(dtype), axis=-1)[::-1], size, strict=True)
        ]
        cells, weights = taps.combine(axes, size)
        table = lax.collapse(x, batch_dims, x.ndim - 1)
        if method == "nearest":
            return gather_nd(table, cells[0, ..., None], batch_dims=batch_dims, wrap_negative=False)
        values = blend(table, cells, weights.astype(arguments.working_dtype(x)))
        return values.astype(float_dtype(x))

    points = ((),) * (grid.ndim - 1 - batch_dims)
    like_x = (*split_of(x)[:batch_dims], *points, split_of(x)[-1])
    split = merge((*split_of(grid)[:-1], ()), like_x)
    y = Placement(op, [x, grid], (*grid.shape[:-1], x.shape[-1]), split).run(sample, x, grid)
    return jnp.moveaxis(y, -1, batch_dims) if channels_first else y


def _check_grid(x: Array, grid: Array) -> int:
    """Raise unless `grid` has points for each image of `x`. Returns the number of batch axes."""
    op = "grid_sample"
    extend.check_real(op, "x", x)
    extend.check_real(op, "grid", grid)
    if grid.shape[-1:] not in ((1,), (2,), (3,)):
        raise ValueError(
            f"{op}: the last axis of `grid` must hold (x,), (x, y) or (x, y, z), got "
            f"grid.shape={grid.shape}."
        )
    if x.ndim <= grid.shape[-1]:
        raise ValueError(
            f"{op}: `x` must have a spatial axis for each coordinate, and a channel axis, got "
            f"x.shape={x.shape} and grid.shape={grid.shape}. Add a channel axis of size 1, or for "
            "points on a line pass grid[..., None]."
        )
    batch = x.shape[: -grid.shape[-1] - 1]
    if grid.shape[:-1][: len(batch)] != batch:
        raise ValueError(
            f"{op}: `grid` must start with the batch axes of `x`, {batch}, got x.shape={x.shape} "
            f"and grid.shape={grid.shape}. To share a grid, broadcast it."
        )
    return len(batch)


def _within_a_period(
    grid: Array, size: Sequence[int], reflects: bool, align_corners: bool
) -> Array:
    """Long integers, brought near the image before they are rounded to floats."""
    if not jnp.issubdtype(grid.dtype, jnp.integer) or grid.itemsize < 4:
        return grid
    periods = [max(2 * (n - align_corners), 1) if reflects else n for n in reversed(size)]
    return grid % lax.broadcast_to_rank(jnp.array(periods, grid.dtype), grid.ndim)


def _from_normalized(
    coordinate: Array, size: int, padding: GridPadding, align_corners: bool
) -> Array:
    """The position in cells. One that is reflected lies in the image."""
    if padding == "reflection":
        coordinate = _reflect(coordinate)
    # Rounded here, or a point's cells and its weights could come from different roundings.
    if align_corners:
        return extend.exact_multiply(coordinate + 1, (size - 1) / 2)
    return extend.exact_multiply(coordinate + 1, size / 2) - 0.5


def _from_pixels(position: Array, size: int, padding: GridPadding, align_corners: bool) -> Array:
    """The position, reflected into the image if that is asked for."""
    if padding != "reflection":
        return position
    low, high = (0, size - 1) if align_corners else (-0.5, size - 0.5)
    if low == high:
        return jnp.zeros_like(position)
    position = fmod(jnp.where(jnp.isfinite(position), position, low), 2 * (high - low))
    position = jnp.where(position < low, 2 * low - position, position)
    position = jnp.where(position > high, 2 * high - position, position)
    return jnp.where(position < low, 2 * low - position, position)


def _taps_along(
    position: Array, size: int, method: Interpolation, padding: GridPadding, align_corners: bool
) -> Taps:
    """The taps of a grid along one axis of the image."""
    if padding == "wrap":  # Two periods, so that a tie still goes to the same cell.
        position = fmod(jnp.where(jnp.isfinite(position), position, 0), 2 * size)
        cells, weights = _METHODS[method](position)
        return Taps(cells % size, weights)

    # PyTorch pads each tap of a cubic, but moves any other point into the image.
    if padding == "zeros" or method == "cubic":
        position = taps.clamp(position, -_MARGIN, size - 1 + _MARGIN)
    else:
        position = taps.clamp(position, 0, size - 1)
    cells, weights = _METHODS[method](position)
    if padding == "zeros" or method != "cubic":
        return Taps(taps.within(cells, size), weights)
    if padding == "border":
        return Taps(jnp.clip(cells, 0, size - 1), weights)
    return Taps(_reflect_cells(cells, size, align_corners), weights)


def _reflect(coordinate: Array) -> Array:
    """Fold a coordinate into [-1, 1]. No step rounds, however far out it lies."""
    coordinate = jnp.where(jnp.isfinite(coordinate), coordinate, -1)
    turn = coordinate - 4 * jnp.round(coordinate / 4)
    return jnp.where(turn > 1, 2 - turn, jnp.where(turn < -1, -2 - turn, turn))


def _reflect_cells(cells: Array, size: int, align_corners: bool) -> Array:
    """Mirror cells about the centers of the end cells, or else about their outer edges."""
    period = max(2 * size - 2, 1) if align_corners else 2 * size
    cells %= period
    return jnp.minimum(cells, (period if align_corners else period - 1) - cells)


@extend.public("theta")
def affine_grid(theta: ArrayLike, size: Sequence[int], *, align_corners: bool = False) -> Array:
    """The grid for `grid_sample` that takes each cell `(x, y)` to `theta @ (x, y, 1)`.

    So `theta` maps the result's coordinates to those of the image that is read. An axis of one
    cell has it at 0, as in PyTorch.

    Args:
        theta: Real array of shape `(*batch, 2, 3)`, or `(*batch, 3, 4)` for volumes.
        size: The result's `(height, width)` or `(depth, height, width)`.
        align_corners: As for `grid_sample`, which should be given the same.

    Returns:
        Floats of shape `(*batch, *size, len(size))`: float32, or float64 for a 64-bit `theta`.
        Half precision could not place a point between the cells of a large image.

    Examples:
        >>> xops.affine_grid([[1, 0, 0], [0, 1, 0]], (1, 2))
        Array([[[-0.5,  0. ],
                [ 0.5,  0. ]]], dtype=float32)
    """
    op, theta = "affine_grid", jnp.asarray(theta)
    extend.check_real(op, "theta", theta)
    arguments.check_size(op, size, (2, 3))
    rank = len(size)
    if theta.shape[-2:] != (rank, rank + 1):
        raise ValueError(
            f"{op}: `theta` must have shape (*batch, {rank}, {rank + 1}) for size={size}, got "
            f"theta.shape={theta.shape}. `size` leaves out the batch and the channels."
        )
    theta = theta.astype(arguments.working_dtype(theta))
    return _affine_grid(theta, size=size, align_corners=bool(align_corners))


def _centers(size: Sequence[int], align_corners: bool, ndim: int, dtype: np.dtype) -> list[Array]:
    """The cells' x, y and z, each ready to broadcast against a grid of rank `ndim`."""
    centers = []
    for i, n in enumerate(reversed(size)):
        center = (2 * np.arange(n) + 1 - n) / (max(n - 1, 1) if align_corners else n)
        centers.append(geometry.along(-2 - i, center.astype(dtype), ndim))
    return centers


@extend.op("affine_grid")
def _affine_grid(theta: Array, *, size: tuple[int, ...], align_corners: bool) -> Array:
    matrix = jnp.expand_dims(theta, range(theta.ndim - 2, theta.ndim - 2 + len(size)))
    *columns, grid = jnp.unstack(matrix, axis=-1)
    centers = _centers(size, align_corners, grid.ndim, grid.dtype)
    for column, center in zip(columns, centers, strict=True):
        grid = grid + column * center
    return grid


@_affine_grid.def_transpose(0)
def _affine_grid_transpose(
    cotangent: Array, theta: Any, *, size: tuple[int, ...], align_corners: bool
) -> Array:
    spatial = tuple(range(-1 - len(size), -1))
    *inner, outer = _centers(size, align_corners, cotangent.ndim, cotangent.dtype)
    rows, moments = cotangent, cotangent * outer
    if size[0] <= LONG_SUM:  # A product takes whole rows, and a CPU's sums one element at a time.
        weights = jnp.stack([jnp.ones_like(outer.ravel()), outer.ravel()])
        both = jnp.tensordot(weights, cotangent, (1, spatial[0]), precision="highest")
        rows, moments = jnp.expand_dims(both, spatial[0])
    terms = [*(rows * center for center in inner), moments, rows]
    return jnp.stack([term.sum(spatial) for term in terms], -1)


@_affine_grid.def_sharding
def _affine_grid_sharding(theta: Any, **_: Any) -> PartitionSpec:
    return PartitionSpec(*theta.sharding.spec[: theta.ndim - 2])
