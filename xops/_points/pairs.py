"""What the ops on pairs of points share: their arguments, their batches and the distances.

Distances come from the differences of the features. The usual `|x|^2 - 2 x.y + |y|^2` is faster for
many features, but it cancels for points that are close.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from xops import extend
from xops._compiler import loops, thresholds, tricks
from xops._indexing import statistics
from xops._indexing.sharding import Split, merge, split_of
from xops._mapping import chunks
from xops._points.norm import extreme_scale
from xops.extend._precision import float_dtype, widen
from xops.typing import Metric


def checked_points(op: str, x: Any, y: Any, metric: Metric) -> tuple[Array, Array, np.dtype]:
    """Both sets of points, in one dtype and with one rank, and the dtype of their distances."""
    extend.check_choice(op, "metric", metric, get_args(Metric))
    x, y = jnp.asarray(x), jnp.asarray(y)
    extend.check_real(op, "x", x)
    extend.check_real(op, "y", y)
    shapes = f"got x.shape={x.shape} and y.shape={y.shape}"
    if min(x.ndim, y.ndim) < 2 or x.shape[-1] != y.shape[-1]:
        raise ValueError(
            f"{op}: `x` and `y` must be (*batch, count, features) with the same features, "
            f"{shapes}. Pass one point as x[None], and numbers on a line as x[:, None]."
        )
    try:
        jnp.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    except ValueError:
        raise ValueError(f"{op}: the batch axes of `x` and `y` must broadcast, {shapes}.") from None
    dtype, rank = float_dtype(extend.promote(x, y)[0]), max(x.ndim, y.ndim)
    x, y = extend.promote(widen(x), widen(y))  # Or integers would be rounded to half precision.
    return lax.broadcast_to_rank(x, rank), lax.broadcast_to_rank(y, rank), dtype


def split_of_rows(x: Array, y: Array) -> Split:
    """How a result with a row for each point of `x` is split."""
    return merge((*split_of(x)[:-1], ()), split_of(y)[:-2])


def prepared(points: Array, metric: Metric) -> Array:
    """Points as `distances` takes them: floats of at least 32 bits, or integers too long for one.

    For a cosine they are unit vectors, whose squared distance is twice the cosine distance.
    """
    if metric != "cosine" and jnp.issubdtype(points.dtype, jnp.integer) and points.itemsize >= 4:
        return points
    points = points.astype(float_dtype(points))
    if metric != "cosine":
        return points
    # Over its largest feature first, so that nothing overflows and exact multiples tie exactly.
    peaks = abs(lax.stop_gradient(points)).max(-1, keepdims=True, initial=0)
    is_zero, is_finite = peaks == 0, jnp.isfinite(points).all(-1, keepdims=True)
    is_plain = is_finite & ~is_zero
    scaled = extend.exact_divide(jnp.where(is_plain, points, 1), jnp.where(is_plain, peaks, 1))
    units = scaled / jnp.sqrt((scaled * scaled).sum(-1, keepdims=True))
    return jnp.where(is_plain, units, jnp.where(is_finite, 0, np.nan).astype(units.dtype))


def difference(a: Array, b: Array) -> Array:
    """`a - b`, or for integers its size, which is rounded to a float only afterwards."""
    if jnp.issubdtype(a.dtype, jnp.floating):
        return a - b
    return statistics.distances(jnp.maximum(a, b), jnp.minimum(a, b))


def distances(
    x: Array, y: Array, metric: Metric, *, careful: bool, axis: int, on_cpu: bool = False
) -> Array:
    """The distances between points that broadcast, and that have their features along `axis`.

    With `careful`, a Euclidean distance is right even if its square is out of range.
    """
    dtype = float_dtype(y)
    scale, careful = extreme_scale(dtype), careful and metric == "euclidean"
    factors = tricks.hidden_weights(jnp.array([1 / scale, scale], dtype))

    def terms(a: Array, b: Array) -> list[Array]:
        gap = difference(a, b)
        if metric == "manhattan":
            return [abs(gap)]
        gaps = [gap, gap * factors[0], gap * factors[1]] if careful else [gap]
        return [gap * gap for gap in gaps]

    if axis == 0 and is_spelled_out(x.shape[0], on_cpu):
        sums = loops.sum_terms(lambda i: terms(loops.at(x, i), loops.at(y, i)), x.shape[0])
    else:
        sums = [term.sum(axis) for term in terms(x, y)]
    if metric == "cosine":
        has_zero = (x == 0).all(axis) | (y == 0).all(axis)
        return jnp.where(has_zero & (sums[0] == sums[0]), 1, jnp.minimum(sums[0] / 2, 2))
    if not careful:
        return jnp.sqrt(sums[0]) if metric == "euclidean" else sums[0]
    plain, large, small = sums
    is_large, is_small = plain == jnp.inf, plain < 1 / scale
    roots = jnp.sqrt(jnp.where(is_large, large, jnp.where(is_small, small, plain)))
    return roots * jnp.where(is_large, factors[1], jnp.where(is_small, factors[0], 1))


def as_rows(x: Array) -> Array:
    """Points with their features first, to meet each of some `as_columns` along a last axis."""
    return jnp.moveaxis(x, -1, 0)[..., None]


def as_columns(y: Array) -> Array:
    """Points with their features first. They are stored so, since every row reads them."""
    return extend.materialize(jnp.moveaxis(y, -1, 0))[..., None, :]


def is_spelled_out(count: int, on_cpu: bool) -> bool:
    """Whether a sum of so many terms goes by `loops.sum_terms`. It is then no loop off a CPU."""
    return (
        not export.is_symbolic_dim(count)
        and count > 0
        and (on_cpu or count <= thresholds.SUM_UNROLL)
    )


def by_range(f: Callable[[bool], Any], x: Array, y: Array) -> Any:
    """`f(careful)`, which is careful only if a square of a difference could be out of range."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return f(False)
    if extend.may_be_split(x, y):  # To agree on a branch, devices would communicate.
        return f(True)
    info = jnp.finfo(x.dtype)
    low, high = 2.0 ** (info.minexp // 2 + info.nmant + 1), 2.0 ** (info.maxexp // 2 - 16)

    def has_extremes(points: Array) -> Array:
        size = abs(points)
        flags = [(size > 0) & (size < low), (size > high) & (size < jnp.inf)]
        return jnp.logical_or(*loops.any_of_each(flags))

    return lax.cond(has_extremes(x) | has_extremes(y), partial(f, True), partial(f, False))


def by_rows(f: Callable[..., Any], arrays: Sequence[Array], columns: int, pairs: int) -> Any:
    """`f` on so few rows of `arrays` at a time that they make about `pairs` pairs with `columns`.

    The rows are the second last axis, of the results too.
    """
    *batch, count, _ = arrays[0].shape
    per_row = prod(batch) * columns
    if export.is_symbolic_dim(count * per_row) or count * per_row <= pairs:
        return f(*arrays)

    def on_chunk(chunk: Sequence[Array]) -> Any:
        results = f(*[jnp.moveaxis(x, 0, -2) for x in chunk])
        return jax.tree.map(lambda y: jnp.moveaxis(y, -2, 0), results)

    rows = [jnp.moveaxis(x, -2, 0) for x in arrays]
    results = chunks.over_chunks(on_chunk, rows, pairs // per_row, chunks.count_shards(rows))
    return jax.tree.map(lambda y: jnp.moveaxis(y, 0, -2), results)


def as_more_rows(f: Callable[..., Any], *arrays: Array) -> Any:
    """Map `f` over the first axis of `arrays` by making that more rows, which share all else."""
    size, *batch, count, _ = arrays[0].shape
    results = f(*[lax.collapse(jnp.moveaxis(x, 0, -3), x.ndim - 3, x.ndim - 1) for x in arrays])
    return jax.tree.map(
        lambda y: jnp.moveaxis(y.reshape(*batch, size, count, y.shape[-1]), -3, 0), results
    )


def broadcast_over_batch(f: Callable[..., Any], *arrays: Array) -> Any:
    """Map `f` over all but the last two axes. An array is shared along those of length 1."""
    if arrays[0].ndim == 2:
        return f(*arrays)
    is_mapped = [x.shape[0] != 1 or all(other.shape[0] == 1 for other in arrays) for x in arrays]
    mapped = jax.vmap(partial(broadcast_over_batch, f), [0 if m else None for m in is_mapped])
    return mapped(*[x if m else x[0] for x, m in zip(arrays, is_mapped, strict=True)])
