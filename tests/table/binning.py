"""Binning, against NumPy."""

import jax.numpy as jnp
import numpy as np

from tests.table.spec import FLOATS, INTS, Case, Entry, Raises, draw


def exact(x):
    """`x` in a dtype that NumPy can sort."""
    return x.astype(np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x


def edges(*shape, falling=False):
    """Rows of monotonic edges in the dtype under test."""

    def make(rng, dtype):
        rising = np.sort(exact(draw(*shape)(rng, dtype))).astype(dtype)
        return np.ascontiguousarray(rising[..., ::-1] if falling else rising)

    return make


def digitize(x, bins, right=False):
    return np.asarray(np.digitize(exact(x), exact(bins), right), np.int32)


def searchsorted(table, x, side="left"):
    found = np.zeros(x.shape, np.int32)
    for row in np.ndindex(table.shape[:-1]):
        found[row] = np.searchsorted(exact(table[row]), exact(x[row]), side)
    return found


def quantile_bins(x, num_bins, axis=None):
    quantiles = np.nanquantile(x.astype(np.float64), np.arange(1, num_bins) / num_bins, axis)
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else np.float32
    return np.moveaxis(quantiles, 0, -1).astype(dtype)


def quantile(x, q, axis=None, method="linear", keepdims=False):
    keeps = jnp.issubdtype(x.dtype, jnp.floating) or method not in ("linear", "midpoint")
    dtype = x.dtype if keeps else np.float64 if x.itemsize == 8 else np.float32
    result = np.quantile(x.astype(np.float64), q, axis, method=method, keepdims=keepdims)
    return np.asarray(result).astype(dtype)


def discretize(x, bins, output="int"):
    if bins.ndim == 1:
        indices = digitize(x, bins)
    else:
        indices = np.stack([digitize(x[..., i], row) for i, row in enumerate(bins)], -1)
    if output == "int":
        return indices
    hot = np.eye(bins.shape[-1] + 1, dtype=np.float32)[np.atleast_1d(indices)]
    if output == "one_hot":
        return hot[..., 0, :] if x.ndim > 1 and x.shape[-1] == 1 else hot
    counts = hot.sum(1 if x.ndim > 1 else 0)
    return counts if output == "count" else np.minimum(counts, 1)


def histogram(x, bins, weights=None):
    step = -1 if bins[0] > bins[-1] else 1
    if weights is None:
        return np.histogram(exact(x), exact(bins)[::step])[0][::step].astype(np.int32)
    totals = np.histogram(exact(x), exact(bins)[::step], weights=exact(weights))[0]
    return totals[::step].astype(weights.dtype)


def edge_errors(*, swap=False, **kwargs):
    """What every op with values and edges rejects."""

    def case(x, bins):
        return Case(bins, x, **kwargs) if swap else Case(x, bins, **kwargs)

    return [
        Raises(TypeError, "`x` must be real", case(np.complex64([1j]), edges(2))),
        Raises(ValueError, "must (have one axis|be one row)", case(draw(4), edges(2, 3))),
        Raises(ValueError, "must (have one axis|be one row)", case(draw(4), 3)),
        Raises(ValueError, "Sort it", case(draw(4), [1.0, 3.0, 2.0]), traced=False),
    ]


ENTRIES = [
    Entry(
        "xops.digitize",
        digitize,
        [
            Case(draw(4, 5), edges(6)),
            Case(draw(50), edges(100, falling=True), right=True),
            Case(draw(), edges(1)),
            Case(draw(0, 2), edges(3)),
            Case(draw(3), edges(0)),
        ],
        [*edge_errors(), Raises(ValueError, "`right`", Case(draw(1), edges(2), right="left"))],
        FLOATS + INTS,
    ),
    Entry(
        "xops.searchsorted",
        searchsorted,
        [
            Case(edges(4, 33), draw(4, 5)),
            Case(edges(2, 3, 4), draw(2, 3, 5), side="right"),
            Case(edges(5), draw(2, 3)),
            Case(edges(0, 3), draw(0, 2)),
        ],
        [
            *edge_errors(swap=True),
            Raises(ValueError, "rising order", Case([2.0, 1.0], draw(1)), traced=False),
            Raises(ValueError, "'left', 'right'", Case(edges(2), draw(1), side="up")),
        ],
        (np.float32, jnp.bfloat16, np.uint8, np.float64, np.int64),
        batch=(0, 1),
    ),
    Entry(
        "xops.quantile",
        quantile,
        [
            Case(draw(4, 9), [0.296875, 0.8125], axis=1),
            Case(draw(3, 4), np.linspace(0, 1, 20, dtype=np.float32).reshape(4, 5)),
            Case(draw(3, 2, 4), 0.3, axis=(-1, 0), method="nearest", keepdims=True),
            Case(draw(9, 2), [0.0, 0.7], axis=0, method="midpoint", keepdims=True),
            Case(np.arange(7, dtype=np.int8) * 20, 0.6, method="lower"),
            Case(draw(), 1.0, method="higher"),
            Case(draw(0, 5), [0.5], axis=1),
            Case(draw(5), np.zeros(0, np.float32)),
        ],
        [
            Raises(ValueError, "from 0 to 1, got 50", Case(draw(3), [0.5, 50.0]), traced=False),
            Raises(ValueError, "'linear', 'lower'", Case(draw(3), 0.5, method="hazen")),
            Raises(ValueError, "distinct axes", Case(draw(3), 0.5, axis=1)),
            Raises(ValueError, "must hold a sample", Case(draw(0, 2), 0.5, axis=0)),
            Raises(TypeError, "`x` must be real", Case(np.complex64([1j]), 0.5)),
        ],
        (*FLOATS, np.int32, np.uint8, np.uint32, np.int64),
    ),
    Entry(
        "xops.quantile_bins",
        quantile_bins,
        [
            Case(draw(4, 9), num_bins=5, axis=1),
            Case(draw(3, 4), num_bins=20),
            Case(draw(3, 2, 4), num_bins=3, axis=(-1, 0)),
            Case(draw(), num_bins=3),
            Case(np.arange(7, dtype=np.int8) * 20, num_bins=4),
        ],
        [
            Raises(ValueError, "from 1 to", Case(draw(3), num_bins=0)),
            Raises(TypeError, "must be an integer", Case(draw(3), num_bins=2.5)),
            Raises(ValueError, "distinct axes", Case(draw(3), num_bins=2, axis=1)),
            Raises(ValueError, "distinct axes", Case(draw(3), num_bins=2, axis=(0, -1))),
            Raises(ValueError, "must hold a sample", Case(draw(0, 2), num_bins=2, axis=0)),
        ],
    ),
    Entry(
        "xops.discretize",
        discretize,
        [
            Case(draw(4, 3), edges(3, 5), output="count"),
            Case(draw(2, 4, 3), edges(3, 5, falling=True)),
            *[
                Case(draw(*shape), edges(3), output=output)
                for output in ["one_hot", "multi_hot"]
                for shape in [(), (4, 1), (2, 4, 3), (0, 2)]
            ],
        ],
        [*edge_errors(), Raises(ValueError, "'one_hot'", Case(draw(1), edges(2), output="hot"))],
        (np.float32, np.int8, np.float64),
        exact=True,
    ),
    Entry(
        "xops.histogram",
        histogram,
        [
            Case(draw(4, 5), edges(6), draw(4, 5)),
            Case(draw(200), edges(40, falling=True)),
            Case(draw(0), edges(3)),
            Case(draw(), edges(1), draw()),
        ],
        [*edge_errors(), Raises(ValueError, "shape of `x`", Case(draw(3), edges(2), draw(2)))],
        batch=(),
    ),
]
