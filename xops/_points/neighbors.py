"""`nearest_neighbors`: its arguments, its batches and its derivative. `search` finds them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from xops import extend
from xops._indexing.arguments import check_count, check_size
from xops._indexing.gather import gather_nd
from xops._indexing.primitives import map_all
from xops._indexing.sharding import Placement
from xops._points import pairs, search
from xops._points.norm import direction
from xops.extend import ArrayLike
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
        >>> y = [[3.0], [-1.0], [1.0]]
        >>> distances, indices = xops.nearest_neighbors([[0.0]], y, 3, radius=2)
        >>> distances.tolist(), indices.tolist()
        ([[1.0, 1.0, inf]], [[1, 2, -1]])
    """
    op = "nearest_neighbors"
    x, y, dtype = pairs.checked_points(op, x, y, metric)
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
        find = partial(_search, k=k, metric=metric)
        found, indices = pairs.broadcast_over_batch(find, *points, mask)
        if radius is not None:
            is_near = found <= radius
            found, indices = jnp.where(is_near, found, jnp.inf), jnp.where(is_near, indices, -1)
        return found.astype(dtype), indices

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


_search = extend.Op("nearest_neighbors", search.nearest, multiple_results=True)
_search.def_lowering("cpu")(partial(search.nearest, on_cpu=True))
_search.def_shape(search.nothing_found)


@_search.def_batch
def _search_batch(operands: Sequence[Array], mapped: Sequence[bool], **params: Any) -> Any:
    x, y, mask = operands
    if mapped[1]:
        return _search(*map_all("nearest_neighbors", operands, mapped), **params)
    if not mapped[2] and mask.shape[-2] == 1:
        return pairs.as_more_rows(lambda x: _search(x, y, mask, **params), x)
    x, mask = map_all("nearest_neighbors", [x, mask], [mapped[0], mapped[2]])
    return pairs.as_more_rows(lambda x, mask: _search(x, y, mask, **params), x, mask)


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
