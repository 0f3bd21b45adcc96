"""Sorting indices into runs of duplicates, and scanning along the runs in a fixed order."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, export, lax

from xops._indexing.arguments import per_slice


class Runs:
    """Indices of shape `(*batch, n, depth)`, sorted along `n`.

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
        equal = (self.indices == jnp.roll(self.indices, -offset, self._axis)).all(-1)
        return equal & (other >= 0) & (other < self._size)

    def neighbour(self, values: Array, offset: int, identity: Any) -> Array:
        """The value `offset` places further in the same run, or else `identity`."""
        shifted = jnp.roll(values, -offset, self._axis)
        return jnp.where(per_slice(self.continues(offset), values), shifted, identity)

    def scan(
        self, combine: Callable[[Array, Array], Array], values: Array, identity: Any, side: int
    ) -> Array:
        """Combine each value with all before it (`side=-1`) or after it (`side=1`) in its run."""
        longest = 2**31 if export.is_symbolic_dim(self._size) else self._size
        for level in range(max(longest - 1, 0).bit_length()):
            values = combine(values, self.neighbour(values, side * 2**level, identity))
        return values
