"""Maps of an xops op, against NumPy on the whole batch."""

from functools import partial

import numpy as np

import xops
from tests.table.spec import Case, Entry, Raises, draw


def _call(mapper, x, y, **options):
    def f(row):
        return {"floor": xops.floor(row["x"]), "product": row["x"] * row["y"][0]}

    return mapper(f, {"x": x, "y": (y,)}, **options)


def _reference(x, y, **_):
    return {"floor": np.floor(x), "product": x * y[:, None]}


def _entry(name, errors=(), **options):
    return Entry(
        f"xops.{name}",
        _reference,
        [Case(draw(10, 3), draw(10), **options), Case(draw(0, 2), draw(0), **options)],
        [
            Raises(ValueError, r"one size, got \[2, 3\]", Case(draw(2), draw(3))),
            Raises(ValueError, "must have an axis 0", Case(draw(2), draw())),
            *errors,
        ],
        (np.float32, np.int8, np.float64),
        call=partial(_call, getattr(xops, name)),
        exact=True,
        batch=(0, 1),
    )


_ERRORS = [
    Raises(error, match, Case(draw(2), draw(2), **options))
    for error, match, options in [
        (ValueError, "must be positive", {"chunk_size": 0}),
        (TypeError, "static integer", {"chunk_size": 1.5}),
        (ValueError, "`in_axes` must be an axis or a prefix", {"in_axes": (0, 0)}),
        (TypeError, "`in_axes` must hold static integers", {"in_axes": "x"}),
        (ValueError, "must hold an array", {"in_axes": None}),
        (ValueError, "`out_axes` must be from -1 to 0", {"out_axes": 1}),
    ]
]

ENTRIES = [_entry("vectorized_map", _ERRORS)]
LOOPS = [_entry("map"), _entry("vectorized_map", chunk_size=4)]
