"""Sums and reductions in forms that a CPU fuses. It would store all the terms of a plain `sum`."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops._compiler import thresholds

Index: TypeAlias = Array | np.int32
Combine: TypeAlias = Callable[[Array, Array], Array]
Term: TypeAlias = Callable[[Index], Any]

_MOST_STEPS = 2**10  # A running total of so many terms drifts by at most 6e-5 of their size.


def sum_terms(term: Term, count: int) -> Any:
    """`sum(map(term, range(count)))` for a positive `count`, and terms that may be pytrees."""
    return reduce_terms(lax.add, 0, term, count)


def reduce_terms(combine: Combine, identity: Any, term: Term, count: int) -> Any:
    """Combine `term(0)` to `term(count - 1)`.

    A few terms are spelled out in each step of a loop, so that they make one pass over the total.
    """
    merge = partial(jax.tree.map, combine)

    def spelled_out(term: Term, count: int) -> Any:
        return reduce(merge, [term(np.int32(i)) for i in range(count)])

    def in_loops(term: Term, count: int) -> Any:
        if count > _MOST_STEPS:  # One loop would drift.
            return in_loops(*_grouped(term, count, _MOST_STEPS, in_loops, identity))
        steps = lax.iota(jnp.int32, count)
        start = jax.tree.map(lambda x: jnp.full_like(x, identity), jax.eval_shape(term, steps[0]))
        return lax.scan(lambda total, i: (merge(total, term(i)), None), start, steps)[0]

    if count <= thresholds.SUM_UNROLL:
        return spelled_out(term, count)
    return in_loops(*_grouped(term, count, thresholds.SUM_UNROLL, spelled_out, identity))


def _grouped(
    term: Term, count: int, most: int, total: Callable[[Term, int], Any], identity: Any
) -> tuple[Term, int]:
    """The totals of even groups of at most `most` terms, and their number."""
    groups = -(-count // most)
    width = -(-count // groups)

    def padded(i: Index) -> Any:
        if groups * width == count:
            return term(i)
        last = term(jnp.minimum(i, count - 1))
        return jax.tree.map(lambda x: jnp.where(i < count, x, identity), last)

    return lambda group: total(lambda i: padded(group * width + i), width), groups


def reduce_together(
    reductions: Sequence[tuple[Combine, Array, Any]], axes: Sequence[int]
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
