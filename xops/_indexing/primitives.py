"""The primitives under every indexing op: a gather, its transpose, an update in place, and a mean.

They take int32 coordinates, drop those out of range, and share four parameters: `batch_dims`,
`deterministic`, `precise`, and `split`, which says how the table lies on the mesh. A mean is
always precise. `Groups` applies them for one set of indices and one table.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xops import extend
from xops._indexing import kernels
from xops._indexing.arguments import check_count, identity, per_slice, spread
from xops._indexing.indices import in_range, indexed_sizes
from xops._indexing.sharding import Split, gather_by_shard, update_by_shard
from xops._indexing.slices import count_points, positions
from xops.extend._precision import accumulator, widen


def _gather(
    kernel: Callable[..., Array],
    x: Array,
    indices: Array,
    *,
    deterministic: bool,
    precise: bool,
    **params: Any,
) -> Array:
    return gather_by_shard(kernel, x, indices, **params)


gather = extend.Op("gather_nd", partial(_gather, kernels.gather))
gather.def_lowering("cpu")(partial(_gather, kernels.gather_on_cpu))


@gather.def_shape
def _gather_shape(x: Array, indices: Array, *, batch_dims: int, **_: Any) -> Array:
    return kernels.gather(x, indices, batch_dims)


@gather.def_transpose(0)
def _gather_transpose(cotangent: Array, x: Any, indices: Array, **params: Any) -> Array:
    points = count_points(indices, params["batch_dims"])
    check_count("gather_nd", "the indices into one table, for its gradient,", points)
    return scatter(indices, cotangent, shape=x.shape, **params)


@gather.def_batch
def _gather_batch(operands: Sequence[Array], mapped: Sequence[bool], **params: Any) -> Array:
    if mapped[0]:
        return gather(*map_all("gather_nd", operands, mapped), **_one_more_batch_axis(**params))
    # The mapped axis becomes one more axis of points, so that all of them share the table.
    (x, indices), axis = operands, params["batch_dims"]
    return jnp.moveaxis(gather(x, jnp.moveaxis(indices, 0, axis), **params), axis, 0)


def map_all(op: str, operands: Sequence[Array], mapped: Sequence[bool]) -> list[Array]:
    """The operands of a batching rule, with those that are not mapped repeated along axis 0."""
    size = operands[mapped.index(True)].shape[0]
    check_count(op, "the entries that `vmap` maps over", size)
    return [
        x if is_mapped else spread(x, (size, *x.shape), x.dtype)
        for x, is_mapped in zip(operands, mapped, strict=True)
    ]


def _one_more_batch_axis(batch_dims: int, split: Split, **params: Any) -> dict[str, Any]:
    return {"batch_dims": batch_dims + 1, "split": ((), *split), **params}


def _scatter(
    kernel: Callable[..., Array], indices: Array, updates: Array, *, shape: Any, **params: Any
) -> Array:
    zeros = jnp.zeros(shape, accumulator(updates.dtype))
    totals = update_by_shard(kernel, zeros, indices, updates, reduce="add", **params)
    return totals.astype(updates.dtype)


scatter = extend.Op("scatter_nd", partial(_scatter, kernels.update_in_parallel))
scatter.def_lowering("cpu")(partial(_scatter, kernels.update_serially))
scatter.def_shape(lambda indices, updates, *, shape, **_: jnp.zeros(shape, updates.dtype))


@scatter.def_transpose(1)
def _scatter_transpose(
    cotangent: Array, indices: Array, updates: Any, *, shape: Any, **params: Any
) -> Array:
    return gather(cotangent, indices, **params)


@scatter.def_batch
def _scatter_batch(
    operands: Sequence[Array], mapped: Sequence[bool], *, shape: Any, **params: Any
) -> Array:
    indices, updates = map_all("scatter_nd", operands, mapped)
    shape = (indices.shape[0], *shape)
    return scatter(indices, updates, shape=shape, **_one_more_batch_axis(**params))


mean = extend.Op("segment_mean", partial(update_by_shard, kernels.mean))
mean.def_lowering("cpu")(partial(update_by_shard, kernels.mean_on_cpu))
mean.def_shape(lambda counts, indices, updates, **_: jnp.zeros(counts.shape, updates.dtype))


@mean.def_transpose(2)
def _mean_transpose(
    cotangent: Array, counts: Array, indices: Array, updates: Any, **params: Any
) -> Array:
    shares = widen(cotangent) / counts.astype(accumulator(cotangent.dtype))
    return gather(shares, indices, precise=True, **params)


@mean.def_batch
def _mean_batch(operands: Sequence[Array], mapped: Sequence[bool], **params: Any) -> Array:
    return mean(*map_all("segment_reduce", operands, mapped), **_one_more_batch_axis(**params))


def _update(
    kernel: Callable[..., Array], *operands: Array, x_can_tie: bool = True, **params: Any
) -> Array:
    """With `x_can_tie=False`, `x` is only the identity, and takes no share of a gradient."""
    x, indices, updates = operands
    return update_by_shard(kernel, x, indices, updates, **params)


update = extend.Op("scatter_nd_update", partial(_update, kernels.update_in_parallel))
update.def_lowering("cpu")(partial(_update, kernels.update_serially))
update.def_shape(lambda x, *_, **__: x)


@update.def_batch
def _update_batch(operands: Sequence[Array], mapped: Sequence[bool], **params: Any) -> Array:
    return update(*map_all("scatter_nd_update", operands, mapped), **_one_more_batch_axis(**params))


@update.def_jvp
def _update_jvp(
    operands: Sequence[Array], tangents: Any, *, reduce: str, x_can_tie: bool = True, **params: Any
) -> tuple[Array, Array | None]:
    """Each rule weighs the tangents of `x` and of the updates, which are then added up."""
    x, indices, updates = operands
    result = update(*operands, reduce=reduce, x_can_tie=x_can_tie, **params)
    dx, _, du = (None if t is None else widen(t) for t in tangents)
    if reduce == "set":
        dx, du = _weigh_last(x, indices, dx, du, **params)
    elif reduce == "mul":
        dx, du = _weigh_factors(widen(x), indices, widen(updates), dx, du, **params)
    elif reduce != "add":
        dx, du = _weigh_ties(x, indices, updates, dx, du, result, x_can_tie, **params)
    if du is None:
        return result, dx
    scattered = scatter(indices, du, shape=x.shape, **params)
    return result, scattered if dx is None else dx + scattered


def _where(keep: Array, tangent: Array | None) -> Array | None:
    return None if tangent is None else jnp.where(per_slice(keep, tangent), tangent, 0)


def _weigh_last(x: Array, indices: Array, dx: Any, du: Any, *, split: Split, **params: Any) -> Any:
    rank = params["batch_dims"] + indices.shape[-1]
    position = positions(indices, params["batch_dims"])
    unset = jnp.full(x.shape[:rank], -1, jnp.int32)
    last = update(unset, indices, position, reduce="max", split=split[:rank], **params)
    wins = gather(last, indices, split=split[:rank], **params) == position
    return _where(last < 0, dx), _where(wins, du)


def _weigh_factors(
    x: Array, indices: Array, updates: Array, dx: Any, du: Any, **params: Any
) -> Any:
    if dx is not None:
        dx *= update(jnp.ones_like(x), indices, updates, reduce="mul", **params)
    if du is not None:
        batch_dims = params["batch_dims"]
        valid = in_range(indices, indexed_sizes(x.shape, indices, batch_dims))
        factors = jnp.where(per_slice(valid, updates), updates, 1)  # A dropped NaN stays out.
        du *= gather(x, indices, **params) * kernels.product_of_others(indices, factors, batch_dims)
    return dx, du


def _weigh_ties(
    x: Array,
    indices: Array,
    updates: Array,
    dx: Any,
    du: Any,
    result: Array,
    x_can_tie: bool,
    **params: Any,
) -> Any:
    # Where any candidate is NaN, so is the result.
    x_wins = ((x == result) | jnp.isnan(x)) & x_can_tie
    wins = (updates == gather(result, indices, **params)) | jnp.isnan(updates)
    ties = update(x_wins.astype(jnp.int32), indices, wins.astype(jnp.int32), reduce="add", **params)
    share = 1 / jnp.maximum(ties, 1).astype(widen(x).dtype)
    return (
        None if dx is None else _where(x_wins, dx * share),
        None if du is None else _where(wins, du * gather(share, indices, **params)),
    )


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["indices"],
    meta_fields=["shape", "batch_dims", "split", "deterministic", "precise"],
)
@dataclass(frozen=True)
class Groups:
    """Rows, grouped by the slot of a table that each one's index names.

    Attributes:
        indices: int32 coordinates. A row whose index is out of range is in no group.
        shape: The shape of the table.
    """

    indices: Array
    shape: tuple[Any, ...]
    batch_dims: int
    split: Split
    deterministic: bool
    precise: bool

    def sum(self, rows: Array) -> Array:
        """The sum of each group. `rows` may also have a single number for each index."""
        rank = self.batch_dims + self.indices.shape[-1] + rows.ndim - (self.indices.ndim - 1)
        params = self._params() | {"shape": self.shape[:rank], "split": self.split[:rank]}
        return scatter(self.indices, rows, **params)

    def counts(self) -> Array:
        """The number of rows in each group, without the axes of a row."""
        return self.sum(jnp.ones(self.indices.shape[:-1], jnp.int32))

    def divided_sum(self, rows: Array, counts: Array) -> Array:
        """The sums of real floats over `counts`, with no drift or overflow."""
        params = self._params()
        del params["precise"]
        return mean(jnp.broadcast_to(counts, self.shape), self.indices, rows, **params)

    def reduce(self, rows: Array, how: str) -> Array:
        """Each group under `"add"`, `"mul"`, `"min"` or `"max"`, starting from its identity."""
        start = jnp.full(self.shape, identity(how, rows.dtype))
        params = self._params() | {"reduce": how, "x_can_tie": False}
        return update(start, self.indices, rows, **params)

    def update(self, table: Array, rows: Array, how: str) -> Array:
        """`table`, with each group combined into its slot."""
        return update(table, self.indices, rows, reduce=how, **self._params())

    def read(self, table: Array) -> Array:
        """For each row its group's slot of `table`, or zeros if it has no group."""
        return gather(table, self.indices, **self._params())

    def kept(self, rows: Array, fill: Any = 0) -> Array:
        """`rows`, with `fill` in those that have no group."""
        valid = in_range(self.indices, indexed_sizes(self.shape, self.indices, self.batch_dims))
        return jnp.where(per_slice(valid, rows), rows, fill)

    def per_slot(self, x: Array) -> Array:
        """Give `x`, which has one value for each slot, the rank of the table."""
        return jnp.expand_dims(x, range(x.ndim, len(self.shape)))

    def _params(self) -> dict[str, Any]:
        names = "batch_dims", "split", "deterministic", "precise"
        return {name: getattr(self, name) for name in names}
