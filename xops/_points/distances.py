"""`pairwise_distance`: the distance from each of some points to each of some others."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xops import extend
from xops._compiler import loops, thresholds
from xops._indexing.sharding import Placement, merge, split_of
from xops._points import pairs
from xops.extend import ArrayLike
from xops.extend._precision import float_dtype
from xops.typing import Metric


@extend.public("x", "y")
def pairwise_distance(x: ArrayLike, y: ArrayLike, *, metric: Metric = "euclidean") -> Array:
    """The distance between every pair: `out[..., i, j] = metric(x[..., i, :], y[..., j, :])`.

    Equal points are exactly 0 apart, with gradient zero, and close points keep their distance
    however far they lie from the origin. A point that is not finite gives and gets no gradient.

    Args:
        x: Real array of shape `(*batch, n, features)`.
        y: Real array of shape `(*batch, m, features)`. The batch axes broadcast.
        metric: `"euclidean"`, its square `"squared"`, `"manhattan"`, or `"cosine"`, which is one
            minus the cosine of the angle. A vector of zeros has a cosine distance of 1 from all.

    Returns:
        Floats of shape `(*batch, n, m)`, in the common dtype of `x` and `y` if that is a float.

    Examples:
        >>> xops.pairwise_distance([[1e6, 0.0]], [[1e6, 0.0], [1e6 + 3, 4.0]])
        Array([[0., 5.]], dtype=float32)
    """
    op = "pairwise_distance"
    x, y, dtype = pairs.checked_points(op, x, y, metric)

    def compute(x: Array, y: Array) -> Array:
        points = pairs.prepared(x, metric), pairs.prepared(y, metric)
        found = pairs.broadcast_over_batch(partial(_distances, metric=metric), *points)
        return found.astype(dtype)

    shape = (*jnp.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-2])
    split = merge(pairs.split_of_rows(x, y), (*[()] * (y.ndim - 1), split_of(y)[-2]))
    return Placement(op, [x, y], shape, split).run(compute, x, y)


def _all_pairs(x: Array, y: Array, *, metric: Metric, on_cpu: bool = False) -> Array:
    if on_cpu and _is_thin(x, y):
        return _all_pairs(y, x, metric=metric, on_cpu=True).mT
    columns = pairs.as_columns(y)

    def compute(careful: bool) -> Array:
        def from_points(x: Array) -> Array:
            options = {"careful": careful, "on_cpu": on_cpu}
            return pairs.distances(pairs.as_rows(x), columns, metric, axis=0, **options)

        if pairs.is_spelled_out(x.shape[-1], on_cpu=False) or not on_cpu:  # It is one pass.
            return from_points(x)
        return pairs.by_rows(from_points, [x], y.shape[-2], thresholds.PAIRS)

    return pairs.by_range(compute, x, y) if metric == "euclidean" else compute(False)


def _is_thin(x: Array, y: Array) -> bool:
    """Whether a CPU's vectors, which run along `y`, would be better filled along `x`."""
    n, m = x.shape[-2], y.shape[-2]
    return isinstance(n * m, int) and m < min(n, thresholds.NEIGHBOR_GROUP)


_distances = extend.Op("pairwise_distance", _all_pairs)
_distances.def_lowering("cpu")(partial(_all_pairs, on_cpu=True))
_distances.def_shape(lambda x, y, metric: jnp.zeros((*x.shape[:-1], y.shape[-2]), float_dtype(x)))


@_distances.def_batch
def _distances_batch(operands: Sequence[Array], mapped: Sequence[bool], *, metric: Metric) -> Array:
    if all(mapped):
        return _distances(*operands, metric=metric)
    moving, shared = operands if mapped[0] else operands[::-1]
    found = pairs.as_more_rows(lambda points: _distances(points, shared, metric=metric), moving)
    return found if mapped[0] else found.mT


@_distances.def_vjp
def _distances_vjp(cotangent: Array, x: Array, y: Array, *, metric: Metric) -> tuple[Array, Array]:
    x_counts, y_counts = (jnp.isfinite(points).all(-1, keepdims=True) for points in (x, y))
    counts = x_counts & y_counts.mT
    if metric == "euclidean":
        found = _distances(x, y, metric=metric)
        counts &= found > 0
        cotangent /= jnp.where(counts, found, 1)
    weights = jnp.where(counts, cotangent, 0)
    # No difference of halves overflows.
    x, y = jnp.where(x_counts, x / 2, 0), jnp.where(y_counts, y / 2, 0)
    factor = {"euclidean": 2, "squared": 4, "manhattan": 1, "cosine": 2}[metric]
    pull = partial(_pull, signs=metric == "manhattan")
    return factor * pull(weights.mT, x, y), factor * pull(weights, y, x)


def _pulls(weights: Array, x: Array, y: Array, *, signs: bool, on_cpu: bool = False) -> Array:
    """`out[i] = sum(weights[j, i] * (x[i] - y[j]) for j)`, or that with the differences' signs."""
    own = extend.materialize(x.mT)
    weights, others = jnp.moveaxis(weights, -2, 0)[..., None, :], jnp.moveaxis(y, -2, 0)[..., None]

    def term(weight: Array, other: Array, own: Array) -> Array:
        return weight * (jnp.sign(own - other) if signs else own - other)

    if not (on_cpu and pairs.is_spelled_out(y.shape[-2], on_cpu)):
        return term(weights, others, own[None]).sum(0).mT
    total = loops.sum_terms(
        lambda j: term(loops.at(weights, j), loops.at(others, j), own), len(others)
    )
    return extend.materialize(total).mT


_pull = extend.Op("pairwise_distance_transpose", _pulls)
_pull.def_lowering("cpu")(partial(_pulls, on_cpu=True))
_pull.def_shape(lambda weights, x, y, signs: x)


@_pull.def_jvp
def _pull_jvp(operands: Sequence[Array], tangents: Sequence[Any], *, signs: bool) -> Any:
    """It is linear in the weights, and in the two sets of points together."""
    (weights, x, y), (d_weights, dx, dy) = operands, tangents
    terms = [] if d_weights is None else [_pull(d_weights, x, y, signs=signs)]
    if dx is not None and not signs:
        terms.append(weights.sum(-2)[..., None] * dx)
    if dy is not None and not signs:
        terms.append(-jnp.matmul(weights.mT, dy, precision=jax.lax.Precision.HIGHEST))
    return _pull(*operands, signs=signs), sum(terms[1:], terms[0]) if terms else None


@_pull.def_transpose(0)
def _pull_transpose(cotangent: Array, weights: Any, x: Array, y: Array, *, signs: bool) -> Array:
    gaps = x[..., None, :, :] - y[..., None, :]
    return (cotangent[..., None, :, :] * (jnp.sign(gaps) if signs else gaps)).sum(-1)
