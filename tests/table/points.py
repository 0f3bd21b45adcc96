"""Norms, distances and neighbours, against NumPy and SciPy in float64."""

import numpy as np
from scipy.spatial.distance import cdist

import xops
from tests.table.indexing import float_dtype
from tests.table.spec import FLOATS, Case, Entry, Raises, draw

METRICS = {
    "euclidean": "euclidean",
    "squared": "sqeuclidean",
    "manhattan": "cityblock",
    "cosine": "cosine",
}


def norm(x, axis=-1, keepdims=False):
    squares = abs(x.astype(np.complex128)) ** 2
    return np.asarray(np.sqrt(squares.sum(axis, keepdims=keepdims))).astype(float_dtype(x.real))


def exact_distances(x, y, metric="euclidean"):
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    x, y = (np.broadcast_to(p.astype(np.float64), batch + p.shape[-2:]) for p in (x, y))
    result = np.zeros((*batch, x.shape[-2], y.shape[-2]))
    for index in np.ndindex(batch):
        result[index] = cdist(x[index], y[index], METRICS[metric])
    return result


def pairwise_distance(x, y, metric="euclidean"):
    return exact_distances(x, y, metric).astype(float_dtype(x))


def nearest_neighbors(x, y, mask=None, *, k, metric="euclidean", radius=np.inf):
    found = exact_distances(x, y, metric)
    if mask is not None:
        found = np.where(mask if mask.ndim == found.ndim else mask[..., None, :], found, np.inf)
    found = np.where(found <= radius, found, np.inf)
    found = np.pad(found, [(0, 0)] * (found.ndim - 1) + [(0, k)], constant_values=np.inf)
    indices = np.argsort(found, -1, kind="stable")[..., :k]
    found = np.take_along_axis(found, indices, -1)
    return found.astype(float_dtype(x)), np.where(found < np.inf, indices, -1).astype(np.int32)


def neighbors_call(x, y, mask=None, **options):
    return xops.nearest_neighbors(x, y, mask=mask, **options)


def point_errors(**options):
    return [
        Raises(ValueError, "the same features", Case(draw(2, 3), draw(2, 4), **options)),
        Raises(ValueError, r"one point as x\[None\]", Case(draw(3), draw(2, 3), **options)),
        Raises(ValueError, "must broadcast", Case(draw(2, 1, 3), draw(3, 1, 3), **options)),
        Raises(ValueError, "'squared'", Case(draw(2, 3), draw(2, 3), metric="l2", **options)),
        Raises(TypeError, "`y` must be real", Case(draw(1, 1), np.complex64([[1]]), **options)),
    ]


DTYPES = (*FLOATS, np.uint8, np.int32, np.int64)
MASK = np.array([[True, False, True, True, True], [False, True, True, False, True]])

ENTRIES = [
    Entry(
        "xops.norm",
        norm,
        [
            Case(draw(4, 3)),
            Case(draw(2, 3, 4), axis=(0, -1), keepdims=True),
            Case(draw(2, 3), axis=None),
            Case(np.complex64([[3 + 4j, 12], [0, 0]])),
            Case(draw(2, 0)),
            Case(draw(), axis=None),
        ],
        [
            Raises(ValueError, "distinct axes", Case(draw(3), axis=1)),
            Raises(ValueError, "distinct axes", Case(draw())),
        ],
        DTYPES,
    ),
    Entry(
        "xops.pairwise_distance",
        pairwise_distance,
        [
            Case(draw(2, 3, 2), draw(2, 4, 2)),
            Case(draw(3, 2), draw(4, 2), metric="cosine", laws=True),
            Case(draw(3, 2), draw(2, 2, 2), metric="manhattan", laws=True),
            Case(draw(2, 1, 3, 35), draw(3, 2, 35), metric="squared"),
            Case(draw(0, 2), draw(4, 2)),
            Case(draw(3, 0), draw(4, 0)),
        ],
        point_errors(),
        DTYPES,
        batch=(0, 1),
    ),
    Entry(
        "xops.nearest_neighbors",
        nearest_neighbors,
        [
            Case(draw(2, 3, 2), draw(2, 5, 2), MASK, k=2),
            Case(draw(3, 2), draw(4, 2), k=2, metric="cosine", laws=True),
            Case(draw(2, 3), draw(5, 3), MASK, k=7, metric="manhattan"),
            Case(draw(2, 3, 2), draw(150, 2), k=2, metric="squared", radius=0.5),
            Case(draw(3, 2), draw(0, 2), k=2),
            Case(draw(3, 2), draw(4, 2), k=0),
        ],
        [
            *point_errors(k=1),
            Raises(ValueError, "`k` must be at least 0", Case(draw(2, 3), draw(2, 3), k=-1)),
            Raises(ValueError, r"shape \(4,\) for", Case(draw(2, 3), draw(4, 3), MASK[0], k=1)),
            Raises(TypeError, "must hold bools", Case(draw(2, 3), draw(2, 3), [0, 1], k=1)),
            Raises(ValueError, "a scalar", Case(draw(2, 3), draw(2, 3), k=1, radius=(1, 2))),
        ],
        DTYPES,
        call=neighbors_call,
        batch=(0, 1, 2),
    ),
]
