"""Sampling and suppression, against loops over points and boxes in NumPy."""

import itertools
import math

import numpy as np

import xops
from tests.table.indexing import float_dtype
from tests.table.spec import FLOATS, Case, Entry, Raises, draw


def keys(distance):
    if distance <= 1:
        return 1.25 * distance**3 - 2.25 * distance**2 + 1
    return -0.75 * (distance**3 - 5 * distance**2 + 8 * distance - 4)


def padded(position, n, padding, align_corners):
    if padding in ("zeros", "wrap"):
        return position
    low, high = (0, n - 1) if align_corners else (-0.5, n - 0.5)
    while padding == "reflection" and low < high and not low <= position <= high:
        position = 2 * (low if position < low else high) - position
    return min(max(position, 0), n - 1)


def taps(coordinate, n, method, padding, align_corners, coordinates):
    """Pairs of a cell and its weight."""
    at = (coordinate + 1) / 2 * (n - 1) if align_corners else ((coordinate + 1) * n - 1) / 2
    pairs = taps_at(
        coordinate if coordinates == "pixels" else at, n, method, padding, align_corners
    )
    return [(cell % n if padding == "wrap" else cell, weight) for cell, weight in pairs]


def taps_at(at, n, method, padding, align_corners):
    if method == "cubic":
        cells = range(math.floor(at) - 1, math.floor(at) + 3)
        return [(int(padded(i, n, padding, align_corners)), keys(abs(at - i))) for i in cells]
    at = padded(at, n, padding, align_corners)
    if method == "nearest":
        return [(round(at), 1)]
    return [(i, 1 - abs(at - i)) for i in (math.floor(at), math.floor(at) + 1)]


def read(image, axes):
    total = np.zeros(image.shape[-1])
    for choice in itertools.product(*axes):
        cell, weights = zip(*choice, strict=True)
        if all(0 <= i < n for i, n in zip(cell, image.shape, strict=False)):
            total += math.prod(weights) * image[cell].astype(np.float64)
    return total


def grid_sample(
    x,
    grid,
    method="linear",
    padding="zeros",
    coordinates="normalized",
    align_corners=False,
    channels_first=False,
):
    batch = x.ndim - grid.shape[-1] - 1
    x = np.moveaxis(x, batch, -1) if channels_first else x
    y = np.zeros((*grid.shape[:-1], x.shape[-1]))
    for point in np.ndindex(grid.shape[:-1]):
        pairs = zip(grid[point].astype(np.float64)[::-1], x.shape[batch:-1], strict=True)
        axes = [taps(c, n, method, padding, align_corners, coordinates) for c, n in pairs]
        y[point] = read(x[point[:batch]], axes)
    y = y.astype(x.dtype if method == "nearest" else float_dtype(x))
    return np.moveaxis(y, -1, batch) if channels_first else y


def affine_grid(theta, size, align_corners=False):
    ends = [0 if n == 1 else 1 if align_corners else 1 - 1 / n for n in size]
    lines = [np.linspace(-end, end, n) for end, n in zip(ends, size, strict=True)]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(size)], -1)
    grid = points.reshape(-1, len(size) + 1) @ theta.astype(np.float64).swapaxes(-1, -2)
    dtype = np.float64 if theta.itemsize == 8 else np.float32
    return grid.reshape(*theta.shape[:-2], *size, len(size)).astype(dtype)


def roi_align(x, boxes, image_ids, size, scale=1, samples=2, aligned=True, channels_first=False):
    x = np.moveaxis(x, 1, -1) if channels_first else x
    y = np.zeros((*image_ids.shape, *size, x.shape[-1]))

    def along(start, end, index, bins, n):
        step = (end - start if aligned else max(end - start, 1)) / bins
        points = [start + step * (index + (i + 0.5) / samples) for i in range(samples)]
        points = [min(max(at, 0), n - 1) for at in points if -1 <= at <= n]
        return [(int(at) + i, abs(1 - i - at % 1) / samples) for at in points for i in (0, 1)]

    for box in np.ndindex(image_ids.shape):
        left, top, right, bottom = boxes[box].astype(np.float64) * scale - 0.5 * aligned
        for i, j in np.ndindex(*size) if 0 <= image_ids[box] < len(x) else ():
            rows = along(top, bottom, i, size[0], x.shape[1])
            columns = along(left, right, j, size[1], x.shape[2])
            y[(*box, i, j)] = read(x[image_ids[box]], [rows, columns])
    y = y.astype(float_dtype(x))
    return np.moveaxis(y, -1, -3) if channels_first else y


def overlap(a, b):
    a, b = (np.sort(box.astype(np.float64).reshape(2, 2), 0) for box in (a, b))
    shared = np.maximum(np.minimum(a[1], b[1]) - np.maximum(a[0], b[0]), 0).prod()
    return shared / ((a[1] - a[0]).prod() + (b[1] - b[0]).prod() - shared)


def non_max_suppression(boxes, scores, max_count, iou_threshold=0.5, score_threshold=None):
    indices = np.full((*scores.shape[:-1], max_count), -1, np.int32)
    for image in np.ndindex(scores.shape[:-1]):
        kept, values = [], scores[image].tolist()
        for i in sorted(range(len(values)), key=lambda i, values=values: -values[i]):
            struck = any(overlap(boxes[image][i], boxes[image][k]) > iou_threshold for k in kept)
            if not struck and (score_threshold is None or values[i] > score_threshold):
                kept.append(i)
        indices[image][: len(kept)] = kept[:max_count]
    return indices, (indices >= 0).sum(-1, dtype=np.int32)


def embedding_bag(table, ids, weights=None, reduce="sum"):
    result = np.zeros((*ids.shape[:-1], table.shape[1]))
    for bag in np.ndindex(ids.shape[:-1]):
        is_row = (ids[bag] >= 0) & (ids[bag] < len(table))
        if len(rows := table[ids[bag][is_row]].astype(np.float64)):
            factors = np.ones(len(rows)) if weights is None else np.float64(weights[bag][is_row])
            pooled = rows.max(0) if reduce == "max" else factors @ rows
            result[bag] = pooled / factors.sum() if reduce == "mean" else pooled
    return result.astype(float_dtype(table))


def bag_call(table, ids, weights=None, **options):
    return xops.embedding_bag(table, ids, weights=weights, **options)


def points(*shape, reach=1.3):
    """A float32 grid, whatever the dtype of the image, unless that is wider."""

    def make(rng, dtype):
        wide = np.float64 if np.dtype(dtype).itemsize == 8 else np.float32
        return rng.uniform(-reach, reach, shape).astype(wide)

    return make


def fixed(values):
    """These numbers, as floats no narrower than float32."""
    return lambda rng, dtype: np.array(values, points()(rng, dtype).dtype)


DTYPES = (*FLOATS, np.uint8)
# Inside, over the edge, inverted and empty. No sample lies on a cell's center, which is a kink.
BOXES = [[0.7, 1.1, 3.3, 4.2], [-2.1, 2.4, 6.4, 7.1], [3.1, 3.6, 0.8, 1.3], [2.2, 1.7, 2.2, 1.7]]
IDS = [1, 0, 1, 0]
ONE_BOX = draw(1, 4, 4, 1), [[0.0, 0, 1, 1]], [0]
SCORED = draw(3, 4), draw(3)
BAGS = [[0, 2, 2], [1, -1, 9], [-1, -1, -1], [3, 1, 0]]

ENTRIES = [
    Entry(
        "xops.embedding_bag",
        embedding_bag,
        [
            Case(draw(4, 3), BAGS, draw(4, 3)),
            Case(draw(4, 3), BAGS, reduce="max", laws=True),
            Case(draw(4, 3), [BAGS, BAGS], draw(2, 4, 3, low=1), reduce="mean"),
            Case(draw(4, 3), [0, 3, 1, -1, 2] * 7, reduce="mean"),
            Case(np.uint8([[200], [100]]), [0, 1, 0], reduce="add"),
            Case(draw(4, 3), np.zeros((2, 0), np.int32), reduce="max"),
            Case(draw(0, 3), BAGS),
        ],
        [
            Raises(ValueError, r"\(rows, features\)", Case(draw(4), BAGS)),
            Raises(ValueError, r"\(\*bags, length\)", Case(draw(4, 3), 1)),
            Raises(TypeError, "must hold integers", Case(draw(4, 3), [0.0])),
            Raises(ValueError, "shape of `ids`", Case(draw(4, 3), BAGS, draw(3))),
            Raises(ValueError, "must be None", Case(draw(4, 3), BAGS, draw(4, 3), reduce="max")),
            Raises(ValueError, "'sum', 'mean'", Case(draw(4, 3), BAGS, reduce="min")),
        ],
        call=bag_call,
        batch=(1, 2),
    ),
    Entry(
        "xops.grid_sample",
        grid_sample,
        [
            Case(draw(2, 4, 5, 2), points(2, 3, 2, 2)),
            Case(draw(3, 4, 2), points(9, 2, reach=5), method="cubic", padding="reflection"),
            Case(draw(2, 3, 1, 4), points(2, 5, 3), padding="border", channels_first=True),
            Case(draw(2, 3, 2, 1), points(6, 3), method="cubic", align_corners=True),
            Case(draw(4, 3, 2), points(9, 2, reach=2), method="nearest"),
            Case(
                draw(2, 5, 2),
                points(2, 7, 1, reach=9),
                coordinates="pixels",
                padding="wrap",
                laws=True,
            ),
            Case(draw(4, 3, 2), points(9, 2, reach=3), method="cubic", padding="wrap"),
            Case(draw(4, 3, 2), points(9, 2, reach=9), coordinates="pixels", padding="reflection"),
            Case(draw(0, 4, 3, 2), points(0, 5, 2)),
            Case(draw(4, 3, 2), points(0, 2)),
        ],
        [
            Raises(ValueError, r"must hold \(x,\), ", Case(draw(4, 4, 1), draw(5, 4))),
            Raises(ValueError, "'pixels'", Case(draw(4, 1), draw(1), coordinates="cells")),
            Raises(ValueError, "batch axes of `x`", Case(draw(2, 4, 4, 1), draw(3, 5, 2))),
            Raises(ValueError, "a channel axis", Case(draw(4, 4), draw(5, 2))),
            Raises(ValueError, r"1 to 2\*\*24 cells", Case(draw(0, 4, 1), draw(5, 2))),
            Raises(ValueError, "'linear'", Case(draw(4, 4, 1), draw(2), method="bilinear")),
            Raises(ValueError, "'border'", Case(draw(4, 4, 1), draw(2), padding="edge")),
            Raises(TypeError, "must be real", Case(np.complex64([[[1]]]), draw(2))),
        ],
        DTYPES,
        batch=(0, 1),
    ),
    Entry(
        "xops.affine_grid",
        affine_grid,
        [
            Case(draw(2, 2, 3), size=(3, 4)),
            Case(draw(3, 4), size=(2, 1, 3), align_corners=True),
            Case(draw(0, 2, 3), size=(1, 2)),
        ],
        [
            Raises(ValueError, "2 or 3 positive", Case(draw(2, 3), size=(1, 3, 4, 4))),
            Raises(ValueError, r"\(\*batch, 2, 3\)", Case(draw(3, 3), size=(4, 4))),
        ],
        (*FLOATS, np.int8),
    ),
    Entry(
        "xops.roi_align",
        roi_align,
        [
            Case(draw(2, 5, 4, 2), fixed(BOXES), IDS, size=(2, 3), samples=1),
            Case(draw(2, 5, 4, 2), BOXES, [1, -1, 2, 0], size=(2, 2), aligned=False),
            Case(draw(2, 2, 1, 3), BOXES[0], 1, size=(1, 2), scale=0.5, channels_first=True),
            Case(draw(2, 5, 4, 1), [BOXES], [IDS], size=(2, 1), samples=3),
            Case(draw(2, 5, 4, 2), draw(0, 4), np.int32([]), size=(2, 2)),
        ],
        [
            Raises(ValueError, "x1, y1, x2, y2", Case(ONE_BOX[0], draw(1, 5), [0], size=(2, 2))),
            Raises(ValueError, "one id for each", Case(*ONE_BOX[:2], [0, 0], size=(2, 2))),
            Raises(ValueError, "axis of images", Case(draw(4, 4, 1), *ONE_BOX[1:], size=(2, 2))),
            Raises(ValueError, "2 positive integers", Case(*ONE_BOX, size=7)),
            Raises(ValueError, "`samples` must", Case(*ONE_BOX, size=(2, 2), samples=0)),
            Raises(ValueError, "`scale` must", Case(*ONE_BOX, size=(2, 2), scale=0)),
        ],
        DTYPES,
        batch=(1, 2),
    ),
    Entry(
        "xops.non_max_suppression",
        non_max_suppression,
        [
            Case(draw(2, 12, 4), draw(2, 12), max_count=8, iou_threshold=0.1),
            Case(draw(20, 4), draw(20), max_count=25, iou_threshold=0.2, score_threshold=-3.0),
            Case(draw(2, 0, 4), draw(2, 0), max_count=2),
            Case(*SCORED, max_count=0),
        ],
        [
            Raises(ValueError, "must have shapes", Case(draw(3, 4), draw(2), max_count=2)),
            Raises(ValueError, "at least 0", Case(*SCORED, max_count=-1)),
            Raises(ValueError, "from 0 to 1", Case(*SCORED, max_count=1, iou_threshold=50)),
            Raises(ValueError, "a scalar", Case(*SCORED, max_count=1, score_threshold=[0, 1])),
        ],
        (np.float32, np.float16, np.float64, np.int8),
        batch=(0, 1),
        loops=True,
    ),
]
