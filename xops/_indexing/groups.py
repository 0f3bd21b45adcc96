"""The primitives of indexing, for one set of indices and one table."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xops._indexing import primitives
from xops._indexing.arguments import per_slice
from xops._indexing.dtypes import identity
from xops._indexing.indices import in_range, indexed_sizes
from xops._indexing.sharding import Split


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
        return primitives.scatter(self.indices, rows, **params)

    def counts(self) -> Array:
        """The number of rows in each group, without the axes of a row."""
        return self.sum(jnp.ones(self.indices.shape[:-1], jnp.int32))

    def divided_sum(self, rows: Array, counts: Array) -> Array:
        """The sums of real floats over `counts`, with no drift or overflow."""
        params = self._params()
        del params["precise"]
        return primitives.mean(jnp.broadcast_to(counts, self.shape), self.indices, rows, **params)

    def reduce(self, rows: Array, how: str) -> Array:
        """Each group under `"add"`, `"mul"`, `"min"` or `"max"`, starting from its identity."""
        start = jnp.full(self.shape, identity(how, rows.dtype))
        params = self._params() | {"reduce": how, "x_can_tie": False}
        return primitives.update(start, self.indices, rows, **params)

    def update(self, table: Array, rows: Array, how: str) -> Array:
        """`table`, with each group combined into its slot."""
        return primitives.update(table, self.indices, rows, reduce=how, **self._params())

    def read(self, table: Array) -> Array:
        """For each row its group's slot of `table`, or zeros if it has no group."""
        return primitives.gather(table, self.indices, **self._params())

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
