"""Parameters that each cover a run of elements along one axis.

A block is the shape of such a run: its length on one axis, and 1 on the others. Like the
parameters, it lines up with the last axes of the values.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import TypeAlias

from quant._numerics import AnyArray, namespace

Block: TypeAlias = tuple[int, ...]


def checked_length(op: str, length: object) -> int:
    """The length of a run as an `int`, or an error."""
    if isinstance(length, bool) or not isinstance(length, Integral):
        raise TypeError(f"{op}: `block` must be an integer or None, got {length!r}.")
    if int(length) < 1:
        raise ValueError(f"{op}: `block` must be positive, got {length}.")
    return int(length)


def checked_block(op: str, block: int | Sequence[int] | None) -> Block | None:
    """`block` as a tuple, or `None` if its runs are single elements."""
    if block is None:
        return None
    sizes = tuple(block) if isinstance(block, list | tuple) else (block,)
    lengths = tuple(checked_length(op, size) for size in sizes)
    if sum(length > 1 for length in lengths) > 1:
        raise ValueError(
            f"{op}: `block` must be longer than 1 on one axis only, got {lengths}. Write (32, 1) "
            "for runs of 32 down the columns of a matrix."
        )
    return lengths if max(lengths, default=1) > 1 else None


def along(axis: int, length: int, rank: int) -> Block:
    """The block of this rank whose runs lie along `axis`."""
    return tuple(length if i == axis % rank else 1 for i in range(rank))


def axis_of(block: Block) -> int:
    """The axis of the runs, counted from the end."""
    return block.index(max(block)) - len(block)


def count(size: int, length: int) -> int:
    """How many runs cover `size` elements. The last may be shorter."""
    return (size + length - 1) // length


def grid(shape: Sequence[int], block: Block | None) -> tuple[int, ...]:
    """How many blocks lie along each axis of values that have at least the block's rank."""
    counts = list(shape)
    if block is not None:
        counts[axis_of(block)] = count(shape[axis_of(block)], max(block))
    return tuple(counts)


def find(own: Sequence[int], shape: Sequence[int], length: int) -> Block | None:
    """The block that parameters of shape `own` have over values of `shape`, given its length.

    It lies along the axis where there is neither one parameter nor one for each element. So no
    axis need be stored, which `vmap` and `scan` would make stale.
    """
    for axis, (m, n) in enumerate(zip(own, shape, strict=True)):
        if m not in (1, n):
            return along(axis, length, len(shape))
    return None


def spread(leaf: AnyArray, axis: int, times: int, size: int) -> AnyArray:
    """The first `size` entries of `leaf` with each repeated so many `times`, along an axis."""
    if leaf.shape[axis] == 1:
        return leaf
    axis, xp = axis % leaf.ndim, namespace(leaf)
    before, runs, after = leaf.shape[:axis], leaf.shape[axis], leaf.shape[axis + 1 :]
    copies = xp.broadcast_to(xp.expand_dims(leaf, axis + 1), (*before, runs, times, *after))
    return copies.reshape(*before, runs * times, *after)[(slice(None),) * axis + (slice(size),)]
