"""The exact search for nearest neighbours, which never holds the distances of all the pairs.

`x` is `(*batch, n, features)`, `y` is `(*batch, m, features)`, and `mask` is `(*batch, runs, m)`,
with a row for each of some equal runs of `x`. Results are distances and indices, of shape
`(*batch, n, k)`.
"""

from collections.abc import Callable
from math import gcd
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, export, lax

from xops import extend
from xops._compiler import thresholds
from xops._indexing.runs import resized
from xops._indexing.slices import take
from xops._points import pairs
from xops._windows import geometry
from xops.extend._precision import float_dtype
from xops.typing import Metric

_PRODUCT_ROWS = 64  # With fewer, a product would spend its time reading `y`.

Found: TypeAlias = tuple[Array, Array]
Search: TypeAlias = Callable[[Array, Array], Found]
"""A function of some rows of `x`, and of their mask."""


def nothing_found(x: Array, y: Array, mask: Array, *, k: int, **_: Any) -> Found:
    """The results if `y` is empty."""
    shape = (*x.shape[:-1], k)
    return jnp.full(shape, jnp.inf, float_dtype(x)), jnp.full(shape, -1, jnp.int32)


def nearest(
    x: Array, y: Array, mask: Array, *, k: int, metric: Metric, on_cpu: bool = False
) -> Found:
    """The `k` nearest, for a few rows of `x` at a time."""
    count = y.shape[-2]
    if 0 in (k, count, *x.shape[:-1]):
        return nothing_found(x, y, mask, k=k)
    # Masked points fill up the last group, and make at least `k`.
    group = thresholds.NEIGHBOR_GROUP
    width = count + k if export.is_symbolic_dim(count) else -(-max(count, k) // group) * group
    mask = resized(mask, width, mask.ndim - 1)
    most = thresholds.PAIRS if on_cpu else thresholds.ACCELERATOR_PAIRS

    def search(careful: bool) -> Found:
        if not careful and _suits_screening(y, k, metric):
            on_rows, at_once = (
                _screened(y, width, k, metric, on_cpu),
                max(most, _PRODUCT_ROWS * width),
            )
        else:
            on_rows, at_once = _directly(y, width, k, metric, careful, on_cpu), most
        if mask.shape[-2] == 1:
            return pairs.by_rows(lambda x: on_rows(x, mask), [x], width, at_once)
        run = x.shape[-2] // mask.shape[-2]
        if extend.may_be_split(mask) or export.is_symbolic_dim(run):  # A gather would communicate.
            each = geometry.repeat(mask, run, -2)
            return pairs.by_rows(on_rows, [x, each], width, at_once)
        runs = lax.broadcasted_iota(jnp.int32, (*x.shape[:-1], 1), x.ndim - 2) // run

        def on_runs(x: Array, runs: Array) -> Found:
            return on_rows(x, take(mask, runs, x.ndim - 2))

        return pairs.by_rows(on_runs, [x, runs], width, at_once)

    is_scaled = metric in ("euclidean", "squared")
    return pairs.by_range(search, x, y) if is_scaled else search(False)


def _directly(y: Array, width: int, k: int, metric: Metric, careful: bool, on_cpu: bool) -> Search:
    """Measure every pair."""
    # Squares that are out of range would tie, so those are ranked by their roots.
    ranking: Metric = "euclidean" if careful else metric
    columns = pairs.as_columns(resized(y, width, y.ndim - 2))

    def search(x: Array, mask: Array) -> Found:
        rows = pairs.as_rows(x)
        found = pairs.distances(rows, columns, ranking, careful=careful, axis=0, on_cpu=on_cpu)
        found, indices = _least(_masked(found, mask), k)
        if ranking != metric:
            found = _measured(x, y, indices, metric)
        return found, indices

    return search


def _suits_screening(y: Array, k: int, metric: Metric) -> bool:
    """On a mesh it does not, since devices would have to agree on a branch."""
    count, features = y.shape[-2:]
    if metric == "manhattan" or export.is_symbolic_dim(count * features) or extend.may_be_split(y):
        return False
    is_float = jnp.issubdtype(y.dtype, jnp.floating)
    return is_float and features >= thresholds.SCREENED_FEATURES and count >= 32 * _candidates(k)


def _candidates(k: int) -> int:
    return k + k // 4 + 2


def _screened(y: Array, width: int, k: int, metric: Metric, on_cpu: bool) -> Search:
    """Measure only the few candidates that a matrix product finds nearest.

    The product's squared distances are lowered by a bound on their error. So if that of the last
    candidate exceeds the `k`-th true one, no other point can be nearer. Otherwise every pair is
    measured after all.
    """
    slack = 1 - (y.shape[-1] + 8) * float(jnp.finfo(y.dtype).eps)
    sizes = (y * y).sum(-1)[..., None, :]

    def search(x: Array, mask: Array) -> Found:
        products = jnp.matmul(x, y.mT, precision=lax.Precision.HIGHEST)
        bounds = slack * ((x * x).sum(-1, keepdims=True) + sizes) - 2 * products
        bounds = resized(bounds, width, bounds.ndim - 1)
        bounds, candidates = _least(_masked(bounds, mask), _candidates(k))
        candidates = lax.sort(candidates, is_stable=False)  # In order, for the ties.
        found, places = _least(_masked(_measured(x, y, candidates, metric), candidates >= 0), k)
        indices = jnp.where(places < 0, -1, take(candidates, places[..., None], x.ndim - 1))

        farthest, bound = found[..., -1], bounds[..., -1]
        squares = {"euclidean": farthest**2, "squared": farthest, "cosine": 2 * farthest}[metric]
        is_certain = (squares < slack * bound) | (bound == jnp.inf)
        return lax.cond(is_certain.all(), lambda *_: (found, indices), directly, x, mask)

    def directly(x: Array, mask: Array) -> Found:
        return _directly(y, width, k, metric, False, on_cpu)(x, mask)

    return search


def _measured(x: Array, y: Array, indices: Array, metric: Metric) -> Array:
    """The distances to the points at `indices`, which are infinite at -1."""
    neighbors = take(y, indices[..., None], y.ndim - 2)
    found = pairs.distances(x[..., None, :], neighbors, metric, careful=False, axis=-1)
    return jnp.where(indices < 0, jnp.inf, found)


def _masked(distances: Array, mask: Array) -> Array:
    return extend.materialize(jnp.where(mask & (distances == distances), distances, jnp.inf))


def _least(values: Array, k: int) -> Found:
    """The `k` least of each row, and their places. Ties go to the first, and infinity is at -1.

    They lie in the `k` groups of adjacent values whose minima are least.
    """
    *rows, count = values.shape
    size = _group_size(count, k)
    if size < 8:
        least, places = _top(values, k)
    else:
        groups = values.reshape(*rows, count // size, size)
        chosen = lax.sort(_top(groups.min(-1), k)[1], is_stable=False)  # In order, for the ties.
        least, places = _top(take(groups, chosen[..., None], len(rows)).reshape(*rows, k * size), k)
        places = take(chosen, places[..., None] // size, len(rows)) * size + places % size
    return least, jnp.where(least < jnp.inf, places, -1)


def _group_size(count: int, k: int) -> int:
    """A divisor of `count` that leaves about as many groups as the chosen ones have values."""
    if export.is_symbolic_dim(count):
        return 1
    return gcd(count, thresholds.NEIGHBOR_GROUP, 2 ** ((count // k).bit_length() // 2))


def _top(values: Array, k: int) -> Found:
    if extend.may_be_split(values):  # XLA would bring all the rows to each device for a `top_k`.
        places = lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
        values, places = lax.sort((values, places), num_keys=1)
        return values[..., :k], places[..., :k]
    negated, places = lax.top_k(-values, k)
    return -negated, places
