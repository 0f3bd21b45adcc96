"""Sorting indices into runs of duplicates, and scanning along the runs in a fixed order."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from xops import extend
from xops._compiler import thresholds
from xops._indexing.arguments import per_slice

Values: TypeAlias = Any
"""An array, or a tuple of arrays of one shape that are combined together."""

Combine: TypeAlias = Callable[[Values, Values], Values]


def scan_runs(
    combine: Combine,
    identity: Any,
    values: Values,
    labels: Sequence[Array],
    settle: Callable[[Values], Values] = lambda totals: totals,
) -> Values:
    """Combine each value with all before it in its run, and with no other.

    This is a tree, so it has no loop and a sum does not drift. The last run of each block is
    combined, those totals are scanned in the same way, and each block goes on from its neighbour's.

    Args:
        combine: An associative function of an earlier and a later value.
        identity: What `combine` leaves the other value unchanged with.
        values: Of shape `(n, *row)`.
        labels: Arrays of shape `(n,)`, on all of which the values of a run agree. Runs differ.
        settle: Brings the totals of blocks back to the form that `values` have.
    """
    size = labels[0].shape[0]
    longest = 2**31 if export.is_symbolic_dim(size) else size

    def kept(keep: Array, values: Values) -> Values:
        return jax.tree.map(
            lambda x, fill: jnp.where(per_slice(keep, x), x, fill), values, identity
        )

    def agree(first: Sequence[Array], second: Sequence[Array]) -> Array:
        return reduce(jnp.logical_and, map(jnp.equal, first, second))

    def scan(values: Values, labels: Sequence[Array], longest: int) -> Values:
        if longest <= 1:
            return values
        size, width = labels[0].shape[0], min(longest, thresholds.SCAN_BLOCK)
        whole = extend.even_length((size + width - 1) // width) * width
        blocks = jax.tree.map(lambda x: in_blocks(resized(x, whole), width), (values, labels))
        columns = [jax.tree.map(lambda x, i=i: x[:, i, None], blocks) for i in range(width)]
        terms = [
            kept(agree(own, blocks[1]) & (lax.iota(jnp.int32, width)[None] >= i), value)
            for i, (value, own) in enumerate(columns)
        ]
        if longest > width:
            last = columns[-1][1]
            totals = reduce(combine, [kept(agree(own, last), value) for value, own in columns])
            ends = jax.tree.map(lambda x: extend.materialize(x[:, 0]), (settle(totals), last))
            running = scan(ends[0], ends[1], extend.even_length(-(-longest // width)))
            carried = jax.tree.map(shifted, running, identity), [shifted(x, 0) for x in ends[1]]
            before, own = jax.tree.map(lambda x: extend.materialize(x)[:, None], carried)
            terms.insert(0, kept(agree(own, blocks[1]), before))
        # Stored, or a CPU would fuse it with a slice or a gather, and not vectorize it.
        scanned = jax.tree.map(extend.materialize, reduce(combine, terms))
        return jax.tree.map(lambda x: resized(lax.collapse(x, 0, 2), size), scanned)

    return scan(values, labels, longest)


def shifted(x: Array, fill: Any) -> Array:
    """`x`, one place later along its first axis, after `fill`."""
    return lax.pad(x, jnp.asarray(fill, x.dtype), [(1, -1, 0)] + [(0, 0, 0)] * (x.ndim - 1))


def in_blocks(x: Array, width: int, axis: int = 0) -> Array:
    """`x`, with one axis padded and then split into blocks and their elements."""
    count = (x.shape[axis] + width - 1) // width
    shape = (*x.shape[:axis], count, width, *x.shape[axis + 1 :])
    return resized(x, count * width, axis).reshape(shape)


def resized(x: Array, size: int, axis: int = 0, start: int = 0) -> Array:
    """So many entries along one axis from `start` on, with zeros where `x` has none."""
    before, after = -start, start + size - x.shape[axis]
    if isinstance(before + after, int) and isinstance(before, int):
        # XLA's partitioner aborts on a negative padding that passes a shard, so this slices.
        first, last = np.clip([start, start + size], 0, x.shape[axis]).tolist()
        x = lax.slice_in_dim(x, first, last, axis=axis)
        before = min(max(before, 0), size)
        after = size - before - (last - first)
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = before, after, 0
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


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
        *self._columns, order = lax.sort((*keys, self._position), num_keys=len(keys))
        self.indices, self.order = jnp.stack(self._columns, -1), order[..., None]

    def continues(self, side: int) -> Array:
        """Whether the run of each index has another before it (`side=-1`) or after it."""
        other = self._position + side
        equal = (self.indices == jnp.roll(self.indices, -side, self._axis)).all(-1)
        return equal & (other >= 0) & (other < self._size)

    def neighbour(self, values: Array, side: int, identity: Any) -> Array:
        """The next value to one side in the same run, or else `identity`."""
        same_run = per_slice(self.continues(side), values)
        return jnp.where(same_run, jnp.roll(values, -side, self._axis), identity)

    def scan(self, combine: Combine, values: Array, identity: Any, side: int) -> Array:
        """Combine each value with all before it (`side=-1`) or after it (`side=1`) in its run."""
        scan: Callable[..., Array] = partial(scan_runs, combine, identity)
        for _ in range(self._axis):
            scan = jax.vmap(scan)
        if side < 0:
            return scan(values, self._columns)
        flip = partial(jnp.flip, axis=self._axis)
        return flip(scan(flip(values), list(map(flip, self._columns))))
