"""Pooling boxes of images to a fixed size."""

from collections.abc import Sequence
from math import prod

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops import extend
from xops._indexing.arguments import check_count
from xops._indexing.indices import as_int32, saturate
from xops._indexing.sharding import Placement, merge, split_of
from xops._sampling import arguments, taps
from xops._sampling.blend import blend
from xops._sampling.taps import Taps
from xops.extend import ArrayLike
from xops.extend._precision import float_dtype


def roi_align(
    x: ArrayLike,
    boxes: ArrayLike,
    image_ids: ArrayLike,
    size: Sequence[int],
    *,
    scale: float = 1.0,
    samples: int = 2,
    aligned: bool = True,
    channels_first: bool = False,
) -> Array:
    """Cut each box into bins, and average linear samples in each, as torchvision does.

    A sample within a cell's width of the outer cells' centers reads the border. One that is
    farther out, or NaN, reads zero. It has derivatives of every order in `x` and `boxes`.

    Args:
        x: Real array of shape `(images, height, width, channels)`.
        boxes: Array of shape `(*n, 4)`, each `(x1, y1, x2, y2)`.
        image_ids: Integers of shape `n`: the image that each box lies in. A box whose id is
            outside `[0, images)`, such as -1, gives zeros.
        size: The number of bins, as `(height, width)`.
        scale: What takes the boxes to cells of `x`, such as 1 / 16 for a map of stride 16.
        samples: The number of samples in a bin along each axis.
        aligned: Whether cell `i` spans `i` to `i + 1`. An empty box then reads one point, and an
            inverted box is mirrored. Otherwise `i` is the cell's center, and each side of a box
            is made at least one cell long.
        channels_first: Whether `x` is `(images, channels, height, width)`, and the result
            `(*n, channels, *size)`.

    Returns:
        Floats of shape `(*n, *size, channels)`, in the dtype of `x` if that is a float.

    Examples:
        >>> images = jnp.arange(16.0).reshape(1, 4, 4, 1)
        >>> xops.roi_align(images, [[0, 0, 4, 2], [0, 0, 4, 2]], [0, -1], (1, 2))[:, 0, :, 0]
        Array([[2.5, 4.5],
               [0. , 0. ]], dtype=float32)
    """
    return _roi_align(x, boxes, saturate(image_ids), size, scale, samples, aligned, channels_first)


@extend.public("x", "boxes", "image_ids")
def _roi_align(
    x: ArrayLike,
    boxes: ArrayLike,
    image_ids: ArrayLike,
    size: Sequence[int],
    scale: float,
    samples: int,
    aligned: bool,
    channels_first: bool,
) -> Array:
    op = "roi_align"
    x, boxes, ids = jnp.asarray(x), jnp.asarray(boxes), as_int32(op, "image_ids", image_ids)
    _check_arrays(x, boxes, ids)
    _check_options(size, scale, samples)
    if channels_first:
        x = jnp.moveaxis(x, 1, -1)
    images, height, width, channels = x.shape
    dtype = arguments.working_dtype(x, boxes)
    arguments.check_image(op, (height, width), dtype)
    check_count(op, "the cells of all the images", prod(x.shape[:-1]))

    def pool(x: Array, boxes: Array, ids: Array) -> Array:
        corners = extend.exact_multiply(boxes.astype(dtype), scale) - (0.5 if aligned else 0)
        left, top, right, bottom = jnp.unstack(corners, axis=-1)
        rows = _taps_along(top, bottom, height, size[0], samples, aligned)
        columns = _taps_along(left, right, width, size[1], samples, aligned)
        image = taps.within(ids, images)[None, ..., None, None]
        axes = [
            Taps(image, jnp.full(image.shape, 1 / samples**2, dtype)),
            Taps(rows.cells[..., :, None], rows.weights[..., :, None]),
            Taps(columns.cells[..., None, :], columns.weights[..., None, :]),
        ]
        cells, weights = taps.combine(axes, (images, height, width))
        values = blend(lax.collapse(x, 0, 3), cells, weights.astype(arguments.working_dtype(x)))
        return values.astype(float_dtype(x))

    like_x = (*[()] * (ids.ndim + 2), split_of(x)[-1])
    split = merge((*split_of(boxes)[:-1], (), (), ()), split_of(ids), like_x)
    placement = Placement(op, [x, boxes, ids], (*ids.shape, *size, channels), split)
    y = placement.run(pool, x, boxes, ids)
    return jnp.moveaxis(y, -1, -3) if channels_first else y


def _check_arrays(x: Array, boxes: Array, ids: Array) -> None:
    op = "roi_align"
    extend.check_real(op, "x", x)
    arguments.check_boxes(op, boxes)
    if x.ndim != 4:
        raise ValueError(
            f"{op}: `x` must have an axis of images, two spatial axes and a channel axis, got "
            f"x.shape={x.shape}. For a single image, pass x[None]."
        )
    if ids.shape != boxes.shape[:-1]:
        raise ValueError(
            f"{op}: `image_ids` must have shape {boxes.shape[:-1]}, one id for each box, got "
            f"image_ids.shape={ids.shape}."
        )


def _check_options(size: Sequence[int], scale: float, samples: int) -> None:
    op = "roi_align"
    arguments.check_size(op, size, (2,))
    if type(scale) not in (int, float) or not 0 < scale < np.inf:
        raise ValueError(f"{op}: `scale` must be a positive number, got {scale!r}.")
    if type(samples) is not int or samples < 1:
        raise ValueError(
            f"{op}: `samples` must be a positive integer, got {samples!r}. It cannot follow the "
            "size of each box, since shapes are static."
        )


def _taps_along(
    start: Array, end: Array, size: int, bins: int, samples: int, aligned: bool
) -> Taps:
    """The taps of all the samples in each bin along one axis, of shape `(taps, *n, bins)`."""
    length = end - start
    if not aligned:
        length = jnp.where(length < 1, 1, length)
    offsets = np.arange(bins) + (np.arange(samples)[:, None] + 0.5) / samples
    offsets = offsets.reshape(samples, *[1] * start.ndim, bins).astype(start.dtype)
    step = extend.exact_divide(length, bins)[None, ..., None]
    position = start[None, ..., None] + extend.exact_multiply(step, offsets)

    cells, weights = taps.linear(taps.clamp(position, 0, size - 1))
    is_near = (position >= -1) & (position <= size)
    cells = jnp.where(is_near[None], taps.within(cells, size), -1)
    return Taps(lax.collapse(cells, 0, 2), lax.collapse(weights, 0, 2))
