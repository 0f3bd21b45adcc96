"""Finding out, for a small part of a scatter's cost, whether a slot takes a long sum.

To count every index would cost as much as to scatter scalars. So one index in each `COUNT_STRIDE`
is counted, at a place that a hash picks, so that no order or period of the indices hides a slot. A
slot with `LONG_SUM` updates seldom counts as crowded. One with `SINGLE_STAGE_SUM`, the most that
can safely be added in a row, is missed with a chance below 1e-11.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from xops._compiler import thresholds
from xops._indexing.indices import in_range, indexed_sizes
from xops._indexing.slices import count_points, put, take
from xops.extend._precision import LONG_SUM

_CROWD = LONG_SUM * 7 // 4  # A slot is crowded if it seems to have more updates than this.


def may_be_crowded(indices: Array, batch_dims: int) -> bool:
    """Whether there are enough indices to crowd a slot."""
    points = count_points(indices, batch_dims)
    return export.is_symbolic_dim(points) or points > _CROWD


def is_crowded(shape: tuple[int, ...], indices: Array, batch_dims: int) -> Array:
    """Whether the indices crowd a slot of a table of this shape, in any batch entry."""
    sample, sizes = _sample(indices, batch_dims), indexed_sizes(shape, indices, batch_dims)
    # The slots of a large table share counters, which can only make one seem more crowded.
    counters = jnp.zeros(sample.shape[:-1], jnp.int32)
    slot, *others = jnp.unstack(sample.astype(jnp.uint32), axis=-1)
    for coordinate, size in zip(others, sizes[1:], strict=True):
        slot = slot * jnp.uint32(size) + coordinate
    counter = lax.rem(slot, jnp.uint32(counters.shape[-1])).astype(jnp.int32)
    lands = in_range(sample, sizes).astype(jnp.int32)
    counts = put(counters, counter[..., None], lands, batch_dims, "add")
    return counts.max(initial=0) > _CROWD // thresholds.COUNT_STRIDE


def _sample(indices: Array, batch_dims: int) -> Array:
    """One of each `COUNT_STRIDE` indices, in the shape `(*batch, samples, depth)`."""
    batch, points = indices.shape[:batch_dims], count_points(indices, batch_dims)
    stride = np.int32(thresholds.COUNT_STRIDE)
    block = lax.broadcasted_iota(jnp.int32, (*batch, points // int(stride) + 1, 1), batch_dims)
    place = block * stride + lax.rem(scramble(block), stride)
    # By coordinates, since to flatten the indices could move them all between devices.
    coordinates: list[Array] = []
    for size in reversed(indices.shape[batch_dims + 1 : -1]):
        place, coordinate = jnp.divmod(place, jnp.int32(size))
        coordinates.insert(0, coordinate)
    return take(indices, jnp.concatenate([place, *coordinates], -1), batch_dims)


def scramble(position: Array) -> Array:
    """A hash of int32 that is not negative."""
    bits = position.astype(jnp.uint32)
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * np.uint32(0x9E3779B1)  # 2**32 over the golden ratio.
    return ((bits ^ (bits >> 16)) >> 1).astype(jnp.int32)
