"""The largest few of some values, with ties in the order that a heap leaves them in."""

import jax.numpy as jnp
from jax import Array, lax


def partial_sort(values: Array, count: int) -> Array:
    """The indices of the `count` largest of a vector, largest first.

    LiteRT takes the first maximum if it wants one. For more it calls `std::partial_sort`, whose
    order among equal values depends on its steps. These are the steps of libstdc++: make a heap
    of the first values with the least on top, let each larger value replace the top, and empty
    the heap from the top.
    """
    if count == 1:
        return lax.argmax(values, 0, jnp.int32)[None]

    def sink(heap: Array, index: Array, hole: Array | int, size: Array | int) -> Array:
        """Put `index` into the first `size` places of the heap, at `hole` or below it."""
        for _ in range(count.bit_length() - 1):
            left, right = 2 * hole + 1, 2 * hole + 2
            goes_left = (right >= size) | (values[heap[right]] > values[heap[left]])
            child = jnp.where(goes_left, left, right)
            rises = (child < size) & (values[heap[child]] <= values[index])
            heap = heap.at[hole].set(heap[child])
            hole = jnp.where(rises, child, hole)
        return heap.at[hole].set(index)

    def settle(heap: Array, parent: Array) -> tuple[Array, None]:
        return sink(heap, heap[parent], parent, count), None

    def offer(heap: Array, index: Array) -> tuple[Array, None]:
        return jnp.where(values[index] > values[heap[0]], sink(heap, index, 0, count), heap), None

    def remove_top(heap: Array, last: Array) -> tuple[Array, None]:
        return sink(heap, heap[last], 0, last).at[last].set(heap[0]), None

    # Inside `shard_map`, the zeros give the loops' carry the type of `values`.
    indices = lax.iota(jnp.int32, len(values)) + jnp.zeros_like(values, jnp.int32)
    heap, _ = lax.scan(settle, indices[:count], indices[: count // 2], reverse=True)
    heap, _ = lax.scan(offer, heap, indices[count:])
    heap, _ = lax.scan(remove_top, heap, indices[1:count], reverse=True)
    return heap
