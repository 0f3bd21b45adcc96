"""Patches and their norms, against loops over the cells of each window in NumPy."""

import jax.numpy as jnp
import numpy as np

from tests.table.indexing import float_dtype, wide
from tests.table.spec import FLOATS, Case, Entry, Raises, draw
from tests.table.windows import cells_of, from_planes, sliding_windows, to_planes


def places(size, window, strides, padding, dilation):
    """The shape of the patches, and pairs of a place in them and its cell of the image."""
    windows = sliding_windows(size, window, strides, padding, dilation)
    pairs = [
        (position + tap, cell)
        for position, cells, inside in cells_of(windows, size)
        for tap, cell in zip(np.ndindex(*window), cells, strict=True)
        if cell in inside
    ]
    return (*map(len, windows), *window), pairs


def unfold(x, window, strides=1, padding="valid", dilation=1, channels_first=False):
    rank = len(window)
    x = to_planes(x, rank, channels_first)
    shape, pairs = places(x.shape[:rank], window, strides, padding, dilation)
    patches = np.zeros(shape + x.shape[rank:], x.dtype)
    for place, cell in pairs:
        patches[place] = x[cell]
    return from_planes(patches, 2 * rank, channels_first)


def fold(patches, size, strides=1, padding="valid", dilation=1, channels_first=False):
    rank = len(size)
    terms = wide(to_planes(patches, 2 * rank, channels_first))
    x = np.zeros((*size, *terms.shape[2 * rank :]), terms.dtype)
    for place, cell in places(size, terms.shape[rank : 2 * rank], strides, padding, dilation)[1]:
        x[cell] += terms[place]
    return from_planes(x.astype(patches.dtype), rank, channels_first)


def lp_pool(x, p, window, strides=None, padding="valid", ceil_mode=False, channels_first=False):
    rank = len(window)
    planes = to_planes(x, rank, channels_first).astype(np.float64)
    windows = sliding_windows(planes.shape[:rank], window, strides, padding, 1, ceil_mode)
    y = np.zeros((*map(len, windows), *planes.shape[rank:]))
    for position, _, inside in cells_of(windows, planes.shape[:rank]):
        if inside:
            y[position] = np.linalg.norm([planes[cell] for cell in inside], p, 0)
    return from_planes(y.astype(float_dtype(x)), rank, channels_first)


DTYPES = (*FLOATS, np.int32, np.uint8, np.int64)
UNEVEN = {"strides": (2, 1), "padding": ((1, 0), 2), "dilation": (1, 2)}

ENTRIES = [
    Entry(
        "xops.unfold",
        unfold,
        [
            Case(draw(2, 5, 4, 2), window=(3, 2), **UNEVEN),
            Case(draw(2, 7, 6), window=(2, 3), strides=(2, 3), channels_first=True),
            Case(draw(5, 7, 4, 1), window=(2, 6, 3), padding="same", strides=(1, 4, 3)),
            Case(draw(110, 2), window=(28,), strides=2, padding=3, dilation=2),
            Case(draw(0, 4, 2), window=(2,)),
        ],
        [
            Raises(ValueError, "must fit", Case(draw(2, 1), window=(3,))),
            Raises(ValueError, "a tuple of 1 to 3", Case(draw(4, 1), window=3)),
            Raises(ValueError, r"2\*\*31 cells", Case(draw(4, 1), window=(2,), padding=2**30)),
        ],
        DTYPES,
        exact=True,
    ),
    Entry(
        "xops.fold",
        fold,
        [
            Case(draw(2, 2, 6, 3, 2, 2), size=(5, 4), **UNEVEN),
            Case(draw(2, 3, 2, 2, 3), size=(7, 6), strides=(2, 3), channels_first=True),
            Case(draw(5, 2, 2, 2, 6, 3, 1), size=(5, 7, 4), padding="same", strides=(1, 4, 3)),
            Case(draw(31, 28, 2), size=(110,), strides=2, padding=3, dilation=2),
            Case(draw(0, 3, 2, 2), size=(4,)),
        ],
        [
            Raises(ValueError, r"must hold \(3,\) windows", Case(draw(2, 2, 1), size=(4,))),
            Raises(ValueError, "a tuple of 1 to 3", Case(draw(3, 2, 1), size=4)),
            Raises(ValueError, "axes of windows", Case(draw(3, 2), size=(4,))),
        ],
        DTYPES,
    ),
    Entry(
        "xops.lp_pool",
        lp_pool,
        [
            Case(draw(2, 5, 4, 2), p=3, window=(2, 2), strides=(2, 1), padding=((1, 0), 0)),
            Case(draw(2, 7), p=2, window=(3,), ceil_mode=True, channels_first=True),
            Case(draw(7, 8, 2), p=1.5, window=(6, 5), strides=2, padding=1, ceil_mode=True),
            Case(draw(3, 2, 3, 1), p=1, window=(2, 1, 2), padding="same"),
            Case(draw(4, 2), p=np.inf, window=(2,), padding=2),
            Case(draw(0, 4, 2), p=2, window=(2,)),
        ],
        [
            Raises(ValueError, "at least 1", Case(draw(4, 1), p=0.5, window=(2,))),
            Raises(ValueError, "at least 1", Case(draw(4, 1), p=(2,), window=(2,))),
            Raises(TypeError, "must be real", Case(np.complex64([[1]]), p=2, window=(1,))),
        ],
        (np.float32, jnp.bfloat16, np.float16, np.float64, np.int8, np.int64),
    ),
]
