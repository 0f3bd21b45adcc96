"""`embedding_bag`: pooling the rows of a table that some ids name."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from xops import extend
from xops._compiler import loops, tricks
from xops._indexing import arguments, primitives
from xops._indexing.indices import as_int32, saturate
from xops._indexing.sharding import Placement, merge, split_of, sum_by_shard
from xops._indexing.slices import take
from xops._sampling.blend import blend
from xops._sampling.taps import within
from xops.extend import ArrayLike
from xops.extend._precision import float_dtype, power_of_two
from xops.typing import BagReduction

_OP = "embedding_bag"


def embedding_bag(
    table: ArrayLike,
    ids: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    reduce: BagReduction = "sum",
) -> Array:
    """Pool the rows of each bag: `out[*b] = sum(weights[*b, i] * table[ids[*b, i]] for i)`.

    The rows are never all stored, nor for the gradient, whose sums do not drift. An empty bag
    gives zeros. Of tied maxima, the first gets the gradient, as in PyTorch. Of a `quant.QArray`,
    only the rows that are read are dequantized, to float32.

    Args:
        table: Real array of shape `(rows, features)`. It may be split by rows across devices.
        ids: Integers of shape `(*bags, length)`. One outside `[0, rows)` is padding.
        weights: A factor for each id, with the shape of `ids`. `"max"` takes none.
        reduce: `"sum"` or `"add"`; `"mean"`, which divides by the sum of the weights, and is zero
            where that is; or `"max"`.

    Returns:
        Floats of shape `(*bags, features)`, in the common dtype of `table` and `weights`.

    Examples:
        >>> table = jnp.array([[1.0, 10.0], [2.0, 20.0], [4.0, 40.0]])
        >>> xops.embedding_bag(table, [[0, 2, 2], [1, -1, -1], [-1, -1, -1]], reduce="mean")
        Array([[ 3., 30.],
               [ 2., 20.],
               [ 0.,  0.]], dtype=float32)
    """
    ids = saturate(ids)
    if (own := getattr(table, "__xops_embedding_bag__", None)) is not None:
        return own(ids, weights=weights, reduce=reduce)
    return _embedding_bag(table, ids, weights, reduce)


@extend.public("table", "ids", "weights")
def _embedding_bag(table: Any, ids: Any, weights: Any, reduce: BagReduction) -> Array:
    extend.check_choice(_OP, "reduce", reduce, get_args(BagReduction))
    table, ids = jnp.asarray(table), as_int32(_OP, "ids", ids)
    extend.check_real(_OP, "table", table)
    if table.ndim != 2 or ids.ndim == 0:
        raise ValueError(
            f"{_OP}: `table` must be (rows, features) and `ids` (*bags, length), got "
            f"table.shape={table.shape} and ids.shape={ids.shape}."
        )
    if export.is_symbolic_dim(ids.shape[-1]):
        raise ValueError(
            f"{_OP}: the length of a bag must not be symbolic, got ids.shape={ids.shape}."
        )
    arguments.check_size(_OP, "table.shape[0]", table.shape[0])
    arguments.check_count(_OP, "the `ids`", ids.size)
    dtype = float_dtype(table)
    if weights is not None:
        _check_weights(weights := jnp.asarray(weights), ids, reduce)
        dtype = jnp.result_type(dtype, weights)
    wide, rows = extend.accumulator(dtype), split_of(table)[0]

    def compute(table: Array, ids: Array, weights: Array | None) -> Array:
        ids = within(ids, table.shape[0])
        shares = jnp.where(ids >= 0, 1 if weights is None else weights, 0).astype(wide)
        if reduce != "mean":
            how = "max" if reduce == "max" else "sum"
            return _pool(table, ids, shares, reduce=how, rows=rows).astype(dtype)
        # Scaled without rounding, so that no sum overflows.
        shares *= 0.5 / power_of_two(abs(lax.stop_gradient(shares)).sum(-1, keepdims=True))
        sums, totals = _pool(table, ids, shares, reduce="sum", rows=rows), shares.sum(-1)[..., None]
        means = extend.exact_divide(sums, jnp.where(totals == 0, 1, totals))
        return jnp.where(totals == 0, 0, means).astype(dtype)

    split = merge((*split_of(ids)[:-1], ()), (*[()] * (ids.ndim - 1), split_of(table)[1]))
    placement = Placement(_OP, [table, ids], (*ids.shape[:-1], table.shape[1]), split)
    return placement.run(compute, table, ids, weights)


def _check_weights(weights: Array, ids: Array, reduce: BagReduction) -> None:
    extend.check_real(_OP, "weights", weights)
    if reduce == "max":
        raise ValueError(f"{_OP}: `weights` must be None with reduce='max', got an array.")
    if weights.shape != ids.shape:
        raise ValueError(
            f"{_OP}: `weights` must have the shape of `ids`, {ids.shape}, got {weights.shape}."
        )


def _pooled(
    table: Array, ids: Array, weights: Array, *, reduce: str, rows: tuple[str, ...]
) -> Array:
    """The bags, in the dtype of `weights`. `rows` names the mesh axes that split the table."""
    if 0 in (*table.shape, *ids.shape):
        return _zeros(table, ids, weights)
    if reduce == "max":
        return _maxima(table, ids, dtype=weights.dtype)[0]

    def weigh(table: Array, ids: Array, weights: Array) -> Array:
        cells = within(ids[..., 0], table.shape[0])
        return blend(table, jnp.moveaxis(cells, -1, 0), jnp.moveaxis(weights[..., 0], -1, 0))

    return sum_by_shard(weigh, (rows, ()), table, ids[..., None], weights[..., None])


def _first_maxima(
    table: Array, ids: Array, *, dtype: np.dtype, on_cpu: bool = False
) -> tuple[Array, Array]:
    """The maximum of each bag and feature, and the first row that has it. Or else 0 and -1."""
    length, slots = ids.shape[-1], jnp.moveaxis(ids, -1, 0)[..., None]
    if on_cpu:
        table = tricks.stored_for_gather(table, 2 * ids.size * table.shape[1])

    def over_slots(combine: Any, identity: Any, term: Callable[..., Array]) -> Array:
        """Combine `term(row, place)` over the ids of each bag that are not padding."""

        def at(slot: Array, place: Any) -> Array:
            return jnp.where(slot >= 0, term(take(table, slot, 0).astype(dtype), place), identity)

        if on_cpu:
            return loops.reduce_terms(
                combine, identity, lambda i: at(loops.at(slots, i), i), length
            )
        terms = at(slots, lax.broadcasted_iota(jnp.int32, slots.shape, 0))
        return lax.reduce(terms, np.array(identity, terms.dtype), combine, [0])

    def place_of_peak(row: Array, place: Any) -> Array:
        return jnp.where((row == peaks) | (row != row), place, np.int32(length))

    peaks = over_slots(tricks.max_or_nan, -np.inf, lambda row, _: row)
    places = over_slots(lax.min, length, place_of_peak)
    is_empty = (ids < 0).all(-1, keepdims=True)
    return jnp.where(is_empty, 0, peaks), take(ids, places[..., None], ids.ndim - 1)


_maxima = extend.Op("bag_maxima", _first_maxima, multiple_results=True)
_maxima.def_lowering("cpu")(partial(_first_maxima, on_cpu=True))


def _zeros(table: Array, ids: Array, weights: Array, **_: Any) -> Array:
    return jnp.zeros((*ids.shape[:-1], table.shape[1]), weights.dtype)


_pool = extend.Op("embedding_bag", _pooled)
_pool.def_shape(_zeros)


@_pool.def_jvp
def _pool_jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    table, ids, weights = operands
    if params["reduce"] == "max" and 0 not in (*table.shape, *ids.shape):
        if tangents[0] is None:
            return _pool(*operands, **params), None
        rows = _maxima(lax.stop_gradient(table), ids, dtype=weights.dtype)[1]
        cells = jnp.stack([rows, lax.broadcasted_iota(jnp.int32, rows.shape, rows.ndim - 1)], -1)
        options = {"split": (params["rows"], ()), "deterministic": False, "precise": True}
        change = primitives.gather(
            tangents[0].astype(weights.dtype), cells, batch_dims=0, **options
        )
        return _pool(*operands, **params), change
    moving = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}

    def pooled(changed: dict[int, Array]) -> Array:
        return _pooled(*[changed.get(i, x) for i, x in enumerate(operands)], **params)

    return jax.jvp(pooled, ({i: operands[i] for i in moving},), (moving,))


@_pool.def_batch
def _pool_batch(operands: Sequence[Array], mapped: Sequence[bool], **params: Any) -> Any:
    """Make the mapped axis one of bags, so that all of them share the table and its gradient."""
    if mapped[0]:
        return NotImplemented
    return _pool(operands[0], *primitives.map_all(_OP, operands[1:], mapped[1:]), **params)
