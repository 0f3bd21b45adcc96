"""`xops.embedding_bag` of a `QArray`. Importing this module installs it on the class."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, export

import xops
from quant._compiler import thresholds
from quant._tensor.qarray import QArray
from xops import extend
from xops.extend import ArrayLike
from xops.typing import BagReduction


def _embedding_bag(
    table: QArray, ids: ArrayLike, *, weights: ArrayLike | None, reduce: BagReduction
) -> Array:
    arrays = [None if x is None else jnp.asarray(extend.unwrap(x)) for x in (ids, weights)]
    return _by_chunks(table, *arrays, reduce=extend.static_value("embedding_bag", "reduce", reduce))


@partial(jax.jit, static_argnames="reduce")
def _by_chunks(table: QArray, ids: Array, weights: Array | None, reduce: BagReduction) -> Array:
    """Dequantize the rows of a few bags at a time, and pool those."""

    def from_whole_table() -> Array:
        return xops.embedding_bag(table.dequantize(), ids, weights=weights, reduce=reduce)

    result = jax.eval_shape(from_whole_table)  # This checks the arguments.
    # A carrier is as large as the real table already. On a mesh, each device has a part of that.
    is_whole = table._carrier is not None or extend.may_be_split(table.values, ids)
    if is_whole or export.is_symbolic_dim(ids.size) or 0 in (table.size, ids.size):
        return from_whole_table()
    count, features = table.shape
    length = ids.shape[-1]

    def pool(bag: tuple[Array, Array | None]) -> Array:
        ids = bag[0].astype(jnp.result_type(bag[0], jnp.int32))
        is_row = (ids >= 0) & (ids < count)
        rows = table[jnp.where(is_row, ids, 0)].dequantize()
        places = jnp.where(is_row, jnp.arange(length), -1)
        return xops.embedding_bag(rows, places, weights=bag[1], reduce=reduce)

    bags = jax.tree.map(lambda x: x.reshape(-1, length), (ids, weights))
    chunk_size = max(thresholds.BAG_ELEMENTS // (length * features), 1)
    return xops.vectorized_map(pool, bags, chunk_size=chunk_size).reshape(result.shape)


setattr(QArray, "__xops_embedding_bag__", _embedding_bag)  # noqa: B010
