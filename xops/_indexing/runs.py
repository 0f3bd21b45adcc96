"""Sorting indices into runs of duplicates, and scanning along the runs in a fixed order."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, export, lax

from xops._indexing.arguments import per_slice
from xops.extend._precision import LONG_SUM

Combine = Callable[[Array, Array], Array]


class Runs:
    """Indices of shape `(*batch, n, depth)`, sorted along `n`, which is not 0.

    Attributes:
        indices: The sorted indices.
        order: Where each came from, as indices of shape `(*batch, n, 1)`.
    """

    def __init__(self, indices: Array):
        self._axis = indices.ndim - 2
        self._size = indices.shape[-2]
        self._position = lax.broadcasted_iota(jnp.int32, indices.shape[:-1], self._axis)
        keys = jnp.unstack(indices, axis=-1)
        *columns, order = lax.sort((*keys, self._position), num_keys=len(keys))
        self.indices, self.order = jnp.stack(columns, -1), order[..., None]

    def continues(self, offset: int) -> Array:
        """Whether the run of each index reaches `offset` places further."""
        other = self._position + offset
        equal = (self.indices == self._shift(self.indices, offset)).all(-1)
        return equal & (other >= 0) & (other < self._size)

    def neighbour(self, values: Array, offset: int, identity: Any) -> Array:
        """The value `offset` places further in the same run, or else `identity`."""
        same_run = per_slice(self.continues(offset), values)
        return jnp.where(same_run, self._shift(values, offset), identity)

    def scan(self, combine: Combine, values: Array, identity: Any, side: int) -> Array:
        """Combine each value with all before it (`side=-1`) or after it (`side=1`) in its run."""

        def by_doubling(values: Array) -> Array:
            longest = 2**31 if export.is_symbolic_dim(self._size) else self._size
            for level in range((longest - 1).bit_length()):
                values = combine(values, self.neighbour(values, side * 2**level, identity))
            return values

        def step(total: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            value, same_run = row
            total = combine(value, jnp.where(per_slice(same_run, value), total, identity))
            return total, total

        def serially(values: Array, continues: Array) -> Array:
            rows, same_run = (jnp.moveaxis(x, self._axis, 0) for x in (values, continues))
            start = jnp.zeros_like(rows[0])
            totals = lax.scan(step, start, (rows, same_run), reverse=side > 0)[1]
            return jnp.moveaxis(totals, 0, self._axis)

        def by_blocks(values: Array) -> Array:
            """Within blocks and then across them, since a derivative is a sum that would drift."""
            if not export.is_symbolic_dim(self._size) and self._size <= LONG_SUM:
                return serially(values, self.continues(side))
            block = self._position // LONG_SUM
            stays = (self._position + side) // LONG_SUM == block
            totals = serially(values, self.continues(side) & stays)
            joins = self._joins_next_block(side)
            carries = serially(self._block_ends(totals, side), self._block_ends(joins, side))
            carried = self._from_next_block(carries, side)
            return combine(totals, jnp.where(per_slice(joins, values), carried, identity))

        return lax.platform_dependent(values, cpu=by_blocks, default=by_doubling)

    def _block_ends(self, x: Array, side: int) -> Array:
        """From each block of `LONG_SUM` rows, the one that a scan from `side` reaches last."""
        starts = LONG_SUM * jnp.arange((self._size - 1) // LONG_SUM + 1, dtype=jnp.int32)
        return jnp.take(x, starts if side > 0 else starts + (LONG_SUM - 1), self._axis, mode="clip")

    def _from_next_block(self, ends: Array, side: int) -> Array:
        """For each row, the entry of `ends` for the block beside its own, or else for its own."""
        block = jnp.arange(self._size, dtype=jnp.int32) // LONG_SUM
        return jnp.take(ends, jnp.maximum(block + side, 0), self._axis, mode="clip")

    def _joins_next_block(self, side: int) -> Array:
        """Whether the run of each index reaches the block beside its own."""
        nearest = self._from_next_block(self._block_ends(self.indices, side), side)
        start = (self._position // LONG_SUM + side) * LONG_SUM
        return (self.indices == nearest).all(-1) & (start >= 0) & (start < self._size)

    def _shift(self, x: Array, offset: int) -> Array:
        # Not `jnp.roll`: XLA fuses a chain of those so that every level stays in memory.
        source = (jnp.arange(self._size, dtype=jnp.int32) + offset) % self._size
        rows = x.at[(slice(None),) * self._axis + (source,)]
        return rows.get(mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False)
