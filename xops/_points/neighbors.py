"""`nearest_neighbors`: an exact search that never holds the distances of all the pairs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, export, lax

from xops import extend
from xops._compiler import thresholds
from xops._indexing.arguments import check_count, check_size
from xops._indexing.gather import gather_nd
from xops._indexing.primitives import map_all
from xops._indexing.sharding import Placement
from xops._indexing.slices import take
from xops._points import pairs
from xops._points.norm import direction
from xops.extend import ArrayLike
from xops.extend._precision import float_dtype
from xops.typing import Metric


@extend.public("x", "y", "radius", "mask")
def nearest_neighbors(
    x: ArrayLike,
    y: ArrayLike,
    k: int,
    *,
    metric: Metric = "euclidean",
    radius: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """For each point of `x`, the `k` nearest points of `y`, nearest first.

    Ties go to the lowest index. A neighbour that is missing, masked or beyond `radius` has index -1
    and an infinite distance, with no gradient. A point that is not finite has no neighbours and is
    no one's. The other distances, and their gradients, are those of `pairwise_distance`.

    Args:
        x: Real array of shape `(*batch, n, features)`.
        y: Real array of shape `(*batch, m, features)`. The batch axes broadcast.
        k: The number of neighbours. It is static, and may exceed `m`.
        metric: As for `pairwise_distance`.
        radius: A scalar: the greatest distance of a neighbour, under `metric`.
        mask: Bools that are true for the points of `y` that may be found, of shape `(*batch, m)`.
            With as many axes as `(*batch, n, m)`, it says so for each point of `x`.

    Returns:
        The distances and the int32 indices into `y`, both of shape `(*batch, n, k)`.

    Examples:
        >>> distances, indices = xops.nearest_neighbors([[0.0]], [[3.0], [-1.0], [1.0]], 3, radius=2)
        >>> distances.tolist(), indices.tolist()
        ([[1.0, 1.0, inf]], [[1, 2, -1]])
    """
    op = "nearest_neighbors"
    x, y = pairs.checked_points(op, x, y, metric)
    check_size(op, "k", k)
    check_count(op, "the points in `y`", y.shape[-2])
    batch = jnp.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    mask = _checked_mask(mask, (*batch, x.shape[-2], y.shape[-2]))
    if radius is not None:
        extend.check_real(op, "radius", radius := jnp.asarray(radius))
        if radius.ndim != 0:
            raise ValueError(f"{op}: `radius` must be a scalar, got shape {radius.shape}.")

    def compute(x: Array, y: Array, mask: Array, radius: Array | None) -> tuple[Array, Array]:
        points = pairs.prepared(x, metric), pairs.prepared(y, metric)
        search = partial(_search, k=k, metric=metric)
        found, indices = pairs.broadcast_over_batch(search, *points, mask)
        if radius is not None:
            is_near = found <= radius
            found, indices = jnp.where(is_near, found, jnp.inf), jnp.where(is_near, indices, -1)
        return found.astype(float_dtype(x)), indices

    placement = Placement(op, [x, y], (*batch, x.shape[-2], k), pairs.split_of_rows(x, y))
    return placement.run(compute, x, y, mask, radius)


def _checked_mask(mask: Any, shape: tuple[int, ...]) -> Array:
    """The mask, with the rank of `shape`, which is that of all the pairs."""
    op, (*batch, _, count) = "nearest_neighbors", shape
    given = jnp.ones(count, bool) if mask is None else jnp.asarray(mask)
    if given.dtype != jnp.bool_ and given.size != 0:
        raise TypeError(f"{op}: `mask` must hold bools, got dtype {given.dtype}. Pass mask != 0.")
    mask = given
    if 0 < given.ndim < len(shape):
        mask = lax.broadcast_to_rank(given[..., None, :], len(shape))
    sizes = zip(mask.shape, shape, strict=False)
    if mask.ndim != len(shape) or mask.shape[-1] != count or any(n not in (1, m) for n, m in sizes):
        raise ValueError(
            f"{op}: `mask` must have shape {(*batch, count)} for the points of `y`, or {shape} for "
            f"the pairs, got shape {given.shape}."
        )
    return mask.astype(bool)


def _nearest(
    x: Array, y: Array, mask: Array, *, k: int, metric: Metric, on_cpu: bool = False
) -> tuple[Array, Array]:
    """The search, for a `mask` of shape `(*batch, 1, m)` or `(*batch, n, m)`."""
    count = y.shape[-2]
    if 0 in (k, count, *x.shape[:-1]):
        return _nothing_found(x, y, mask, k=k)
    group = thresholds.NEIGHBOR_GROUP
    by_groups = not export.is_symbolic_dim(count) and count > 2 * k * group
    width = -(-count // group) * group if by_groups else count
    padding = [(0, 0)] * (y.ndim - 2), (0, max(k, width) - count if isinstance(count, int) else k)
    padded = jnp.pad(y, [*padding[0], padding[1], (0, 0)])

    def search(careful: bool) -> tuple[Array, Array]:
        # Squares that are out of range would tie, so those are ranked by their roots.
        is_rooted = careful and metric == "squared"
        from_points = pairs.distances(padded, "euclidean" if is_rooted else metric, careful, on_cpu)

        def on_rows(x: Array, mask: Array = mask) -> tuple[Array, Array]:
            found = from_points(x)
            is_open = jnp.pad(mask, [*padding[0], (0, 0), padding[1]]) & (found == found)
            found = jnp.where(is_open, found, jnp.inf)
            found, indices = (_least_by_groups if by_groups else _least)(found, k)
            return found, jnp.where(found < jnp.inf, indices, -1)

        most = thresholds.PAIRS if on_cpu else thresholds.ACCELERATOR_PAIRS
        found, indices = pairs.by_rows(
            on_rows, [x] if mask.shape[-2] == 1 else [x, mask], count, most
        )
        if is_rooted:
            gaps = x[..., None, :] - take(y, indices[..., None], y.ndim - 2)
            found = jnp.where(indices < 0, jnp.inf, (gaps * gaps).sum(-1))
        return found, indices

    return pairs.by_range(search, x, y) if metric in ("euclidean", "squared") else search(False)


def _least(values: Array, k: int) -> tuple[Array, Array]:
    """The `k` least of each row and their places. Ties go to the first."""
    if extend.may_be_split(values):  # XLA would bring all the rows to each device for a `top_k`.
        places = lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
        values, places = lax.sort((values, places), num_keys=1)
        return values[..., :k], places[..., :k]
    negated, places = lax.top_k(-values, k)
    return -negated, places


def _least_by_groups(values: Array, k: int) -> tuple[Array, Array]:
    """`_least`, among only the `k` groups of adjacent values whose minima are least."""
    size, rows = thresholds.NEIGHBOR_GROUP, values.shape[:-1]
    groups = values.reshape(*rows, values.shape[-1] // size, size)
    chosen = lax.sort(_least(groups.min(-1), k)[1], is_stable=False)  # In order, for the ties.
    least, places = _least(take(groups, chosen[..., None], len(rows)).reshape(*rows, k * size), k)
    return least, take(chosen, places[..., None] // size, len(rows)) * size + places % size


def _nothing_found(x: Array, y: Array, mask: Array, *, k: int, **_: Any) -> tuple[Array, Array]:
    shape = (*x.shape[:-1], k)
    return jnp.full(shape, jnp.inf, float_dtype(x)), jnp.full(shape, -1, jnp.int32)


_search = extend.Op("nearest_neighbors", _nearest, multiple_results=True)
_search.def_lowering("cpu")(partial(_nearest, on_cpu=True))
_search.def_shape(_nothing_found)


@_search.def_batch
def _search_batch(operands: Sequence[Array], mapped: Sequence[bool], **params: Any) -> Any:
    x, y, mask = operands
    if tuple(mapped) == (True, False, False) and mask.shape[-2] == 1:
        return pairs.as_more_rows(lambda x: _search(x, y, mask, **params), x)
    return _search(*map_all("nearest_neighbors", operands, mapped), **params)


@_search.def_jvp
def _search_jvp(operands: Sequence[Array], tangents: Any, *, k: int, metric: Metric) -> Any:
    """Only the pairs that were found take part."""
    (x, y, _), (dx, dy, _) = operands, tangents
    found, indices = _search(*operands, k=k, metric=metric)
    is_found = indices[..., None] >= 0
    neighbors = partial(
        gather_nd, indices=indices[..., None], batch_dims=y.ndim - 2, wrap_negative=False
    )
    gaps = jnp.where(is_found, x[..., None, :] - neighbors(y), 0)
    if metric == "euclidean":
        slopes = direction(gaps, found[..., None])
    else:
        slopes = jnp.sign(gaps) if metric == "manhattan" else gaps * (1 + (metric == "squared"))
    terms = [] if dx is None else [dx[..., None, :]]
    terms += [] if dy is None else [neighbors(-dy)]
    change = jnp.where(is_found, slopes * sum(terms[1:], terms[0]), 0).sum(-1)
    return (found, indices), (change, None)
