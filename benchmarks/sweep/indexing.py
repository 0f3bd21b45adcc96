"""Recipes for gathers, scatters, segments and points."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import xops
from benchmarks import groups, points
from benchmarks.sweep.recipes import Work, sweeps

TORCH_NAMES = {"add": "sum", "sum": "sum", "mean": "mean", "prod": "prod", "max": "amax"}


def rows_and_ids(draw):
    """Rows, an id for each, and the number of slots, which holds about 2 to 50 rows apiece."""
    count, width = draw.rows()
    slots = max(count // draw.between(2, 50), 2)
    return draw.floats(count, width), draw.ids(slots, count), slots


@sweeps("xops.gather_nd")
def gather_nd(draw, _):
    rows, ids, slots = rows_and_ids(draw)
    return Work(
        [rows[:slots], ids],
        lambda x, ids: xops.gather_nd(x, ids[:, None]),
        lambda x, ids: x[ids],
        lambda torch, x, ids: x.index_select(0, ids),
    )


@sweeps("xops.scatter_nd")
def scatter_nd(draw, _):
    rows, ids, slots = rows_and_ids(draw)
    shape = slots, rows.shape[1]
    return Work(
        [rows, ids],
        lambda x, ids: xops.scatter_nd(ids[:, None], x, shape),
        lambda x, ids: jnp.zeros(shape, x.dtype).at[ids].add(x),
        lambda torch, x, ids: x.new_zeros(shape).index_add_(0, ids, x),
    )


@sweeps("xops.scatter_nd_update", options=["set", "add", "max"])
def scatter_nd_update(draw, reduce):
    rows, ids, slots = rows_and_ids(draw)

    def theirs(torch, x, ids, table):
        if reduce == "max":
            return table.index_reduce(0, ids, x, "amax")
        return table.index_add(0, ids, x) if reduce == "add" else table.index_copy(0, ids, x)

    return Work(
        [rows, ids, draw.floats(slots, rows.shape[1])],
        lambda x, ids, table: xops.scatter_nd_update(table, ids[:, None], x, reduce=reduce),
        lambda x, ids, table: getattr(table.at[ids], reduce)(x),
        theirs,
        unlike=reduce == "set",  # The rivals let any duplicate win.
    )


@sweeps("xops.scatter_along_axis", options=["axis 0", "axis 1"])
def scatter_along_axis(draw, option):
    axis, side = int(option[-1]), int(draw.size() ** 0.5)

    def stock(x, ids, table):
        index = list(jnp.indices(ids.shape, sparse=True))
        index[axis] = ids
        return table.at[*index].add(x)

    return Work(
        [draw.floats(side, side), draw.ids(side, side, side), draw.floats(side, side)],
        lambda x, ids, table: xops.scatter_along_axis(table, ids, x, axis, reduce="add"),
        stock,
        lambda torch, x, ids, table: table.scatter_add(axis, ids, x),
    )


@sweeps("xops.segment_reduce", options=["sum", "mean", "prod", "max", "var", "logsumexp", "argmax"])
def segment_reduce(draw, reduce):
    rows, ids, slots = rows_and_ids(draw)

    def stock(x, ids):
        total = partial(jax.ops.segment_sum, segment_ids=ids, num_segments=slots)
        counts = jnp.maximum(total(jnp.ones_like(x[:, :1])), 1)
        peaks = jax.ops.segment_max(lax.stop_gradient(x), ids, slots)
        if reduce == "argmax":
            places = jnp.where(x == peaks[ids], jnp.arange(len(x))[:, None], len(x))
            return jax.ops.segment_min(places, ids, slots)
        if reduce == "logsumexp":
            return peaks + jnp.log(total(jnp.exp(x - peaks[ids])))
        if reduce == "var":
            return total((x - (total(x) / counts)[ids]) ** 2) / counts
        if reduce == "mean":
            return total(x) / counts
        return getattr(jax.ops, f"segment_{reduce}")(x, ids, slots)

    def theirs(torch, x, ids):
        zeros, spread = x.new_zeros(slots, x.shape[1]), ids[:, None].expand_as(x)
        return zeros.scatter_reduce(0, spread, x, TORCH_NAMES[reduce], include_self=False)

    ids[:slots] = np.arange(slots)  # The contenders fill an empty segment differently.
    return Work(
        [rows, ids],
        partial(xops.segment_reduce, num_segments=slots, reduce=reduce),
        None if reduce == "prod" and draw.gradient else stock,  # JAX has no such gradient.
        theirs if reduce in TORCH_NAMES else None,
        () if reduce == "argmax" else (0,),
    )


@sweeps("xops.segment_softmax")
def segment_softmax(draw, _):
    rows, ids, slots = rows_and_ids(draw)

    def stock(x, ids):
        terms = jnp.exp(x - jax.ops.segment_max(lax.stop_gradient(x), ids, slots)[ids])
        return terms / jax.ops.segment_sum(terms, ids, slots)[ids]

    return Work([rows, ids], partial(xops.segment_softmax, num_segments=slots), stock)


@sweeps("xops.segment_scan", options=["sum", "max", "sum in any order"])
def segment_scan(draw, option):
    size, reduce = draw.size(500_000), option[:3]
    ids = draw.ids(size // 50, size)
    stock = groups.stock_scan if option == reduce else groups.stock_unsorted_scan
    return Work(
        [draw.floats(size), np.sort(ids) if option == reduce else ids],
        partial(xops.segment_scan, reduce=reduce),
        partial(stock, reduce=reduce),
    )


@sweeps("xops.embedding_bag", options=["sum", "max"])
def embedding_bag(draw, reduce):
    width, length = draw.between(16, 128), draw.between(5, 60)
    rows, bags = draw.size() // width, draw.size(3_000_000) // width // length + 1
    return Work(
        [draw.floats(rows, width), draw.ids(rows, bags, length)],
        partial(xops.embedding_bag, reduce=reduce),
        lambda table, ids: getattr(table[ids], reduce)(1),
        lambda torch, table, ids: torch.nn.functional.embedding_bag(ids, table, mode=reduce),
    )


@sweeps("xops.remove_padding", "xops.restore_padding")
def padding(name, draw, _):
    width = draw.between(16, 128)
    x = draw.floats(4, draw.size() // width // 4 + 1, width)
    mask = draw.rng.random(x.shape[:2]) < 0.5
    size = int(mask.sum())
    if name == "remove_padding":
        return Work(
            [x, mask],
            lambda x, mask: xops.remove_padding(x, mask, size)[0],
            lambda x, mask: x[jnp.nonzero(mask, size=size)],
            lambda torch, x, mask: x[mask],
        )
    return Work(
        [x[mask], np.int32(np.argwhere(mask))],
        partial(xops.restore_padding, shape=x.shape),
        lambda rows, at: jnp.zeros(x.shape, rows.dtype).at[*at.T].set(rows),
        lambda torch, rows, at: rows.new_zeros(x.shape).index_put_(tuple(at.T), rows),
    )


@sweeps("xops.norm")
def norm(draw, _):
    theirs = lambda torch, x: torch.linalg.vector_norm(x, dim=-1)  # noqa: E731
    return Work([draw.floats(*draw.rows())], xops.norm, partial(jnp.linalg.norm, axis=-1), theirs)


def two_clouds(draw, kind):
    count, features = int(draw.size() ** 0.5), 3 if kind == "3 features" else draw.between(32, 128)
    return [draw.normal(count, features), draw.normal(count + 9, features)]


@sweeps("xops.pairwise_distance", options=["3 features", "many features"])
def pairwise_distance(draw, kind):
    theirs = lambda torch, x, y: torch.cdist(x, y)  # noqa: E731
    return Work(
        two_clouds(draw, kind), xops.pairwise_distance, points.stock_distance, theirs, (0, 1)
    )


@sweeps("xops.nearest_neighbors", options=["3 features", "many features"])
def nearest_neighbors(draw, kind):
    k = draw.between(1, 16)
    return Work(
        two_clouds(draw, kind),
        lambda x, y: xops.nearest_neighbors(x, y, k)[0],
        lambda x, y: -lax.top_k(-points.stock_distance(x, y), k)[0],
        lambda torch, x, y: torch.cdist(x, y).topk(k, largest=False)[0],
        (0, 1),
        unlike=draw.gradient,  # The rivals' rounding can swap two neighbours.
    )
