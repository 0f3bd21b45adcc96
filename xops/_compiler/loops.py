"""Sums and reductions in forms that a CPU fuses. It would store all the terms of a plain `sum`."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops._compiler import thresholds

Index: TypeAlias = Array | np.int32

_MOST_STEPS = 2**10  # A running total of so many terms drifts by at most 6e-5 of their size.


def sum_terms(term: Callable[[Index], Any], count: int) -> Any:
    """`sum(map(term, range(count)))` for a positive `count`, and terms that may be pytrees.

    A few terms are spelled out in each step of a loop, so that they make one pass over the total.
    A loop that would drift is a loop of loops.
    """

    def add(a: Any, b: Any) -> Any:
        return jax.tree.map(lax.add, a, b)

    def part(start: Index, length: int) -> Any:
        if length <= thresholds.SUM_UNROLL:
            return reduce(add, [term(start + np.int32(i)) for i in range(length)])
        width = thresholds.SUM_UNROLL
        while length > width * _MOST_STEPS:
            width *= _MOST_STEPS
        steps, rest = divmod(length, width)
        if rest:
            first = part(start + np.int32(length - rest), rest)
        else:
            first = jax.tree.map(jnp.zeros_like, term(start))
        starts = start + np.arange(steps, dtype=np.int32) * np.int32(width)
        return lax.scan(lambda total, at: (add(total, part(at, width)), None), first, starts)[0]

    return part(np.int32(0), count)


def reduce_together(
    reductions: Sequence[tuple[Callable[[Array, Array], Array], Array, Any]], axes: Sequence[int]
) -> Sequence[Array]:
    """Reductions of one shape, each `(combine, terms, identity)`, in one pass that stores nothing.

    There must be at least two, since XLA fuses no reduction of a single operand.
    """
    combines, terms, identities = zip(*reductions, strict=True)

    def combine(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
        return [f(a, b) for f, a, b in zip(combines, first, second, strict=True)]

    starts = [np.array(identity, x.dtype) for identity, x in zip(identities, terms, strict=True)]
    return lax.reduce(list(terms), starts, combine, axes)


def any_of_each(flags: Sequence[Array]) -> list[Array]:
    """For each of several arrays of one shape, whether any of its flags holds."""
    maxima = [(lax.max, x.astype(jnp.int32), 0) for x in flags]
    return [peak > 0 for peak in reduce_together(maxima, range(flags[0].ndim))]


def at(x: Array, index: Index) -> Array:
    """`x[index]`, for an index that is in range."""
    if isinstance(index, np.integer):
        return lax.index_in_dim(x, int(index), keepdims=False)
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)
