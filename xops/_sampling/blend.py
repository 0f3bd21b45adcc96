"""Weighted sums of rows, which is all that sampling does once it knows its taps.

| Array | Shape |
|---|---|
| `table` | `(*batch, rows, channels)` |
| `cells`, `weights` | `(taps, *batch, *points)` |
| `values` | `(*batch, *points, channels)` |

`blend`, `splat` and `match` each give one of `values`, `table` and `weights` from the other two.
Each is linear in both, and its transposes are the other ops, so derivatives of every order are
made of these three. A cell of -1 is left out. Results have the dtype of `weights` and `values`,
whatever that of `table`.
"""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops import extend
from xops._compiler import loops, thresholds, tricks
from xops._indexing import sums
from xops._indexing.primitives import map_all
from xops._indexing.runs import in_blocks
from xops._indexing.slices import put, take
from xops.extend._precision import SINGLE_STAGE_SUM


def _rows(table: Array, cells: Array, dtype: np.dtype) -> Array:
    """The rows at `cells`, of shape `(*batch, *points)`."""
    rows = take(table, cells[..., None], table.ndim - 2).astype(dtype)
    return jnp.where(cells[..., None] >= 0, rows, 0)


def _in_groups(x: Array) -> Array:
    """The taps in even groups that are short enough to spell out. Zeros fill up the last."""
    groups = -(-len(x) // thresholds.SAMPLE_UNROLL)
    return in_blocks(x, -(-len(x) // groups))


@extend.op("blend")
def blend(table: Array, cells: Array, weights: Array) -> Array:
    """`values[p] = sum(weights[k, p] * table[cells[k, p]] for k in taps)`."""
    cells = jnp.where(weights == 0, -1, cells)  # A weight of zero hides even a NaN.
    if len(cells) <= thresholds.SAMPLE_UNROLL:
        return _blend_each(table, cells, weights)
    return _blend_at_once(table, cells, weights)


def _blend_at_once(table: Array, cells: Array, weights: Array) -> Array:
    axis = table.ndim - 2
    cells, weights = jnp.moveaxis(cells, 0, axis), jnp.moveaxis(weights, 0, axis)
    return (weights[..., None] * _rows(table, cells, weights.dtype)).sum(axis)


def _blend_each(table: Array, cells: Array, weights: Array) -> Array:
    pairs = zip(cells, weights, strict=True)
    return reduce(lax.add, [w[..., None] * _rows(table, cell, w.dtype) for cell, w in pairs])


@blend.def_lowering("cpu")
def _blend_on_cpu(table: Array, cells: Array, weights: Array) -> Array:
    # Stored, or each channel would work out its taps again.
    cells, weights = map(extend.materialize, (jnp.where(weights == 0, -1, cells), weights))
    table = tricks.stored_for_gather(table, cells.size * table.shape[-1])

    def term(tap: loops.Index) -> Array:
        return loops.at(weights, tap)[..., None] * _rows(table, loops.at(cells, tap), weights.dtype)

    return loops.sum_terms(term, len(cells))


@blend.def_shape
def _zero_values(table: Array, cells: Array, weights: Array) -> Array:
    return jnp.zeros((*cells.shape[1:], table.shape[-1]), weights.dtype)


@blend.def_batch
def _blend_batch(operands: Sequence[Array], mapped: Sequence[bool]) -> Any:
    """Make the mapped axis one of points, so that all of them share a table and its gradient."""
    if tuple(mapped) != (False, True, True):
        return NotImplemented
    table, cells, weights = operands
    axis = table.ndim - 2
    values = blend(table, jnp.moveaxis(cells, 0, 1 + axis), jnp.moveaxis(weights, 0, 1 + axis))
    return jnp.moveaxis(values, axis, 0)


@extend.op("splat")
def splat(values: Array, cells: Array, weights: Array, *, shape: tuple[int, ...]) -> Array:
    """`table[cells[k, p]] += weights[k, p] * values[p]`, from zeros of this shape."""
    axis = len(shape) - 2
    cells, weights = jnp.moveaxis(cells, 0, axis), jnp.moveaxis(weights, 0, axis)

    def add_at(table: Array, indices: Array) -> Array:
        return put(table, indices, weights[..., None] * jnp.expand_dims(values, axis), axis, "add")

    return sums.add_with(add_at, jnp.zeros(shape, values.dtype), cells[..., None], axis)


@splat.def_lowering("cpu")
def _splat_on_cpu(values: Array, cells: Array, weights: Array, *, shape: tuple[int, ...]) -> Array:
    """A part at a time, since a CPU stores all that it scatters."""
    table, axis = jnp.zeros(shape, values.dtype), len(shape) - 2
    is_small = all(isinstance(n, int) and 0 < n < 2**31 for n in (table.size, values.size))
    on_mesh = extend.mesh_of(cells).auto_axes
    in_parts = _splat_in_chunks if is_small and not on_mesh else _splat_by_taps

    def add_at(table: Array, indices: Array) -> Array:
        return in_parts(table, values, jnp.moveaxis(indices[..., 0], axis, 0), weights)

    return sums.add_on_cpu_with(add_at, table, jnp.moveaxis(cells, 0, axis)[..., None], axis)


def _splat_by_taps(table: Array, values: Array, cells: Array, weights: Array) -> Array:
    """A tap at a time, which leaves a split axis of points as it is."""

    def add_tap(table: Array, tap: tuple[Array, Array]) -> tuple[Array, None]:
        cell, weight = tap
        shares = (weight[..., None] * values).astype(table.dtype)
        return put(table, cell[..., None], shares, table.ndim - 2, "add"), None

    return lax.scan(add_tap, table, (cells, weights))[0]


def _splat_in_chunks(table: Array, values: Array, cells: Array, weights: Array) -> Array:
    """So few points at a time that their shares stay in the cache."""
    *batch, rows, channels = table.shape
    images, taps = prod(batch), len(cells)
    cells = cells.reshape(taps, images, -1)
    first_rows = rows * lax.broadcasted_iota(jnp.int32, cells.shape, 1)
    cells = jnp.where(cells < 0, -1, first_rows + cells).reshape(taps, -1)
    weights, values = weights.reshape(taps, -1), values.reshape(1, -1, channels)
    count = cells.shape[1]
    chunk = min(max(thresholds.SPLAT_CHUNK // (taps * channels), 1), count)

    def add(table: Array, start: Array | int, length: int) -> Array:
        cell, weight, value = (
            lax.dynamic_slice_in_dim(x, start, length, 1) for x in (cells, weights, values)
        )
        shares = (weight[..., None] * value).astype(table.dtype)
        return put(table, cell[..., None], shares, 0, "add")

    chunks, rest = divmod(count, chunk)
    flat = lax.collapse(table, 0, table.ndim - 1)
    flat = lax.fori_loop(0, chunks, lambda i, flat: add(flat, i * chunk, chunk), flat)
    return add(flat, count - rest, rest).reshape(table.shape)


splat.def_shape(lambda values, cells, weights, *, shape: jnp.zeros(shape, values.dtype))


@splat.def_batch
def _splat_batch(
    operands: Sequence[Array], mapped: Sequence[bool], *, shape: tuple[int, ...]
) -> Any:
    """Make the mapped axis a batch axis, so that the test for a crowded cell stays a branch."""
    if not mapped[1]:
        return NotImplemented
    values, cells, weights = map_all("splat", operands, mapped)
    cells, weights = jnp.moveaxis(cells, 0, 1), jnp.moveaxis(weights, 0, 1)
    return splat(values, cells, weights, shape=(values.shape[0], *shape))


@extend.op("match")
def match(table: Array, cells: Array, values: Array) -> Array:
    """`weights[k, p] = dot(table[cells[k, p]], values[p])`."""
    return _match_at_once(table, cells, values)


def _match_at_once(table: Array, cells: Array, values: Array) -> Array:
    axis = table.ndim - 2
    rows = _rows(table, jnp.moveaxis(cells, 0, axis), values.dtype)
    products = (rows * jnp.expand_dims(values, axis)).sum(-1)
    return jnp.where(cells >= 0, jnp.moveaxis(products, axis, 0), 0)


@match.def_lowering("cpu")
def _match_on_cpu(table: Array, cells: Array, values: Array) -> Array:
    """Several sums in one reduction, which XLA fuses with the gathers as it does no single sum."""
    channels = table.shape[-1]
    if isinstance(channels, int) and channels > SINGLE_STAGE_SUM:  # That reduction would drift.
        return _match_at_once(table, cells, values)
    table = tricks.stored_for_gather(table, cells.size * channels)

    def add_each(a: list[Array], b: list[Array]) -> list[Array]:
        return list(map(lax.add, a, b))

    def match_group(group: Array) -> Array:
        rows = [take(table, cell[..., None], table.ndim - 2) for cell in group]
        terms = [row.astype(values.dtype) * values for row in rows]
        zeros = [np.zeros((), values.dtype)] * len(terms)
        return jnp.stack(lax.reduce(terms, zeros, add_each, [values.ndim - 1]))

    # Not the cells that `blend` reads, or XLA would store the rows for both.
    inside = extend.materialize(jnp.maximum(cells, 0))
    products = lax.collapse(lax.map(match_group, _in_groups(inside)), 0, 2)[: len(cells)]
    return jnp.where(cells >= 0, products, 0)


match.def_shape(lambda table, cells, values: jnp.zeros(cells.shape, values.dtype))

blend.def_transpose(0)(lambda values, table, cells, w: splat(values, cells, w, shape=table.shape))
blend.def_transpose(2)(lambda values, table, cells, _: match(table, cells, values))
splat.def_transpose(0)(lambda table, _, cells, w, *, shape: blend(table, cells, w))
splat.def_transpose(2)(lambda table, values, cells, _, *, shape: match(table, cells, values))
match.def_transpose(0)(lambda w, table, cells, values: splat(values, cells, w, shape=table.shape))
match.def_transpose(2)(lambda w, table, cells, _: blend(table, cells, w))
