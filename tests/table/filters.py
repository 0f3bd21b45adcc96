"""Filters, against SciPy in float64."""

import numpy as np
from scipy import ndimage, signal

import xops
from tests.table.indexing import float_dtype
from tests.table.spec import FLOATS, Case, Entry, Raises, draw

MODES = {
    "symmetric": "reflect",
    "reflect": "mirror",
    "edge": "nearest",
    "wrap": "wrap",
    "zeros": "constant",
}


def gaussian_filter(x, sigma, radius=None, padding="symmetric", channels_first=False):
    axes = tuple(range(x.ndim - len(sigma) - 1 + channels_first, x.ndim - 1 + channels_first))
    options = {"mode": MODES[padding], "radius": radius, "axes": axes}
    y = ndimage.gaussian_filter(x.astype(np.float64), np.float64(sigma), **options)
    return y.astype(float_dtype(x))


def linear_filter(x, b, a, state=None, axis=-1):
    wide = [np.atleast_1d(v).astype(np.float64) for v in (b, a, x)]
    if x.size == 0:
        return x
    if state is None:
        return signal.lfilter(*wide, axis).astype(x.dtype)
    y, state = signal.lfilter(*wide, axis, state.astype(np.float64))
    return y.astype(x.dtype), state.astype(x.dtype)


def filter_call(x, b, a, state=None, **options):
    return xops.linear_filter(x, b, a, state=state, **options)


def row(*values):
    return lambda rng, dtype: np.array(values).astype(dtype)


POLES = row(2.0, -1.0, 0.5)

ENTRIES = [
    Entry(
        "xops.gaussian_filter",
        gaussian_filter,
        [
            Case(draw(2, 4, 5, 2), [0.8, 1.3], radius=(2, 1)),
            Case(draw(3, 2), [2.0], radius=9, padding="reflect", laws=True),
            Case(draw(2, 3, 2, 4), [1.0, 0.0, 2.0], radius=3, padding="wrap", channels_first=True),
            Case(draw(3, 30, 1), [1.0, 9.0], radius=(4, 27), padding="edge"),
            Case(draw(1, 4, 1), [1.0, 3.0], radius=5, padding="zeros"),
            Case(draw(0, 4, 1), [1.0], radius=2),
        ],
        [
            Raises(ValueError, r"Write \(2.0, 2.0\)", Case(draw(4, 4, 1), 2.0, radius=1)),
            Raises(ValueError, "at least 0", Case(draw(4, 1), [-1.0], radius=1), traced=False),
            Raises(ValueError, "a channel axis", Case(draw(4, 4), [1.0, 1.0], radius=1)),
            Raises(ValueError, "each of the 1 axes", Case(draw(4, 1), [1.0], radius=(1, 1))),
            Raises(ValueError, "from 0 to", Case(draw(4, 1), [1.0], radius=-1)),
            Raises(ValueError, "'symmetric'", Case(draw(4, 1), [1.0], radius=1, padding="mirror")),
        ],
        (*FLOATS, np.uint8),
    ),
    Entry(
        "xops.linear_filter",
        linear_filter,
        [
            Case(draw(2, 7), draw(2), POLES),
            Case(draw(200, 2), draw(4), POLES, draw(3, 2), axis=0),
            Case(draw(600), draw(2), POLES, laws=True),
            Case(draw(2), draw(4), row(4.0), draw(3)),
            Case(draw(0, 5), draw(), POLES),
        ],
        [
            Raises(ValueError, "must not be zero", Case(draw(4), [1.0], [0.0, 1.0]), traced=False),
            Raises(ValueError, "one row", Case(draw(4), draw(2, 6), POLES)),
            Raises(ValueError, "one row", Case(draw(4), [1.0], draw(0))),
            Raises(ValueError, "must be an axis", Case(draw(4), [1.0], POLES, axis=1)),
            Raises(ValueError, r"shape \(3, 2\)", Case(draw(3, 4), [1.0], POLES, draw(3, 1))),
            Raises(TypeError, "`x` must be real", Case(np.complex64([1]), [1.0], POLES)),
        ],
        call=filter_call,
    ),
]
