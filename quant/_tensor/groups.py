"""Which elements of an array share their parameters.

That is told by a run for each axis: how many neighbours along it share. The elements that share
one scale and zero point are a group.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import TypeAlias

from quant._numerics import AnyArray
from quant._tensor import blocks
from quant._tensor.blocks import Block
from quant._tensor.params import QParams, broadcast
from quant._tensor.qarray import QArray

Run: TypeAlias = int | None
"""`ALL`, `EACH`, the length of a block, or `None` along an axis of size 1, which cannot tell."""

Runs: TypeAlias = tuple[Run, ...]

ALL, EACH = 0, 1
"""With these two, the run that keeps apart whatever two others do is their `gcd`."""


def is_per_tensor(*arrays: QArray) -> bool:
    """Whether each of these has one scale and zero point."""
    return all(n == 1 for q in arrays for n in q._params.scale.shape)


def runs_of(q: QArray) -> Runs:
    """The runs of the parameters that `q` has."""
    block = q._params.block or (EACH,) * q.ndim
    triples = zip(q._params.scale.shape, q.shape, block, strict=True)
    return tuple(None if size == 1 else ALL if own == 1 else run for own, size, run in triples)


def common_run(runs: Iterable[Run]) -> Run:
    """The longest run that merges no two groups of any of these."""
    known = [run for run in runs if run is not None]
    return math.gcd(*known) if known else None


def common_runs(each: Iterable[Runs]) -> Runs:
    """The `common_run` along each axis, for arrays that line up as in broadcasting."""
    return tuple(map(common_run, zip_longest(*(runs[::-1] for runs in each))))[::-1]


def storable(runs: Runs) -> tuple[int, ...]:
    """Runs that `QParams` can hold, with blocks on one axis at most. They merge no groups."""
    known = [EACH if run is None else run for run in runs]
    longest = known.index(max(known)) if known else None
    return tuple(run if axis == longest else min(run, EACH) for axis, run in enumerate(known))


def block_of(runs: Sequence[int]) -> Block | None:
    """The block of `storable` runs."""
    return tuple(max(run, 1) for run in runs) if max(runs, default=ALL) > EACH else None


def subdivide(
    leaf: AnyArray, params: QParams, shape: Sequence[int], runs: Sequence[int]
) -> AnyArray:
    """A leaf of the `params` of values of this shape, repeated for the groups of shorter `runs`."""
    counts = [1 if run == ALL else blocks.count(n, run) for n, run in zip(shape, runs, strict=True)]
    if params.block is not None:
        axis = blocks.axis_of(params.block)
        leaf = blocks.spread(leaf, axis, max(params.block) // runs[axis], counts[axis])
    return broadcast(leaf, counts)
