"""Running a recursive filter from rest, a block of samples at a time.

A block's output is its input times a matrix of the impulse response, plus a response to the state
that it starts in. Only those states depend on each other. Where poles lie close together, a
state's entries nearly cancel, and an error in one grows by thousands before it decays. So states
have twice the precision of the samples: float64 on a CPU, and pairs of floats elsewhere.

`x` has its samples along the last axis. `b` and `a` are pairs: two rows whose sum is meant. The
state is that of SciPy's transposed direct form II.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from xops import extend
from xops._compiler import loops, thresholds
from xops._indexing.indices import HIGHEST
from xops._indexing.runs import in_blocks, resized

Pair: TypeAlias = Array
"""Numbers in twice the precision of their dtype: a high and a low part, along the first axis."""


def in_float64(x: Array, b: Pair, a: Pair, *, stepwise: bool) -> Array:
    """The filter on a CPU, which steps from block to block."""
    order, length = max(b.shape[1], a.shape[1]) - 1, thresholds.FILTER_BLOCK
    with jax.enable_x64(True):
        b, a = (resized(row.astype(np.float64).sum(0), order + 1) for row in (b, a))
        b, a = b / a[0], a / a[0]

        def step(state: Array, x: Array) -> tuple[Array, Array]:
            """`state` has the shape `(order, *x.shape)`."""
            column, x = (order, *[1] * x.ndim), x.astype(np.float64)
            y = b[0] * x + state[0]
            return resized(state[1:], order) + b[1:].reshape(column) * x - a[1:].reshape(
                column
            ) * y, y

        is_short = isinstance(x.size, int) and x.size <= length**2
        if stepwise or order > thresholds.BLOCKED_ORDER or is_short or x.dtype == np.float64:

            def emit(state: Array, sample: Array) -> tuple[Array, Array]:
                state, y = step(state, sample)
                return state, y.astype(x.dtype)

            rest = jnp.zeros((order, *x.shape[:-1]), np.float64)
            return jnp.moveaxis(lax.scan(emit, rest, jnp.moveaxis(x, -1, 0))[1], 0, -1)

        def probe(state: Array, sample: Array) -> tuple[Array, tuple[Array, Array]]:
            state, y = step(state, sample)
            return state, (y, state[:, 0])

        # One block of an impulse, beside one of silence from each entry of the state.
        starts, inputs = (
            np.eye(order, order + 1, 1),
            np.eye(length, order + 1) * np.eye(1, order + 1),
        )
        ends, (responses, traces) = lax.scan(probe, starts, inputs)

        def advance(state: Array, inflow: Array) -> tuple[Array, Array]:
            return inflow + _weighted(state, ends[:, 1:].T), state

        def from_states(blocks: Array) -> Array:
            inflows = jnp.moveaxis(_thin_product(blocks.astype(np.float64), traces[::-1]), -2, 0)
            states = lax.scan(advance, jnp.zeros(inflows.shape[1:], np.float64), inflows)[1]
            return _weighted(jnp.moveaxis(states, 0, -2), responses[:, 1:].T)

        return _by_blocks(x, responses[:, 0], from_states)


def _thin_product(blocks: Array, matrix: Array) -> Array:
    """`blocks @ matrix`. For a few columns it fuses, so that `blocks` is not stored in float64."""
    if matrix.shape[1] > thresholds.SUM_UNROLL:
        return blocks @ matrix
    terms = [blocks * lax.broadcast_to_rank(column, blocks.ndim) for column in matrix.T]
    return jnp.stack(loops.reduce_together([(lax.add, t, 0) for t in terms], [blocks.ndim - 1]), -1)


def _weighted(weights: Array, rows: Array) -> Array:
    """`weights @ rows`, which for a few rows is spelled out so that it fuses."""
    if len(rows) > thresholds.SUM_UNROLL:
        return weights @ rows
    return loops.sum_terms(
        lambda i: weights[..., i, None] * rows[i][(None,) * (weights.ndim - 1)], len(rows)
    )


def _by_blocks(x: Array, impulse: Array, from_states: Callable[[Array], Array]) -> Array:
    """The filter, given a block of its impulse response and what earlier blocks add to each."""
    size, length = x.shape[-1], len(impulse)
    # A product with the matrix's zeros would carry a NaN back in time.
    time = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1)
    faults = [(lax.min, jnp.where(f(x), time, HIGHEST), HIGHEST) for f in (jnp.isnan, jnp.isinf)]
    first_fault = jnp.minimum(*loops.reduce_together(faults, [x.ndim - 1]))[..., None]
    blocks = in_blocks(extend.materialize(jnp.where(jnp.isfinite(x), x, 0)), length, x.ndim - 1)

    lags = np.arange(length, dtype=np.int32) - np.arange(length, dtype=np.int32)[:, None]
    matrix = jnp.where(lags >= 0, impulse.astype(x.dtype)[np.maximum(lags, 0)], 0)
    own = jnp.matmul(blocks, matrix, precision=lax.Precision.HIGHEST)
    is_before = in_blocks(time, length, x.ndim - 1) < first_fault[..., None]
    y = jnp.where(is_before, (own + from_states(blocks)).astype(x.dtype), np.nan)
    return resized(lax.collapse(y, x.ndim - 1), size, axis=x.ndim - 1)


def in_pairs(x: Array, b: Pair, a: Pair, *, stepwise: bool) -> Array:
    """The filter on an accelerator, which finds all the states at once, by doubling."""
    order, length = max(b.shape[1], a.shape[1]) - 1, thresholds.FILTER_BLOCK
    b, a = (_divide(resized(row, order + 1, axis=1), a[:, :1]) for row in (b, a))
    if stepwise or order > thresholds.BLOCKED_ORDER:
        return _by_steps_in_pairs(x, b, a)

    # One sample takes a state `s` to `s @ transition + x * drive`.
    identity = _exactly(jnp.eye(order, dtype=x.dtype))
    transition = jnp.concatenate([-a[:, None, 1:], identity[:, :-1]], 1)
    drive = _add(b[:, 1:], _dot(-a[:, 1:, None], b[:, None, :1]))
    powers, jump = identity[:, None], transition
    while powers.shape[1] < length:
        powers, jump = jnp.concatenate([powers, _matmul(powers, jump)], 1), _matmul(jump, jump)
    traces = _dot(powers.mT, drive[:, None, None])

    def from_states(blocks: Array) -> Array:
        states, step, count = _matmul(_exactly(blocks), traces[:, ::-1]), jump, blocks.shape[-2]
        place = lax.broadcasted_iota(jnp.int32, states.shape, states.ndim - 2)
        longest = 2**31 // length if export.is_symbolic_dim(count) else count
        for level in range(max(longest - 2, 0).bit_length()):
            earlier = _matmul(_delayed(states, 2**level), step)
            states = _add(states, jnp.where(place >= 2**level, earlier, 0))
            step = _matmul(step, step)
        return _matmul(_delayed(states, 1), powers[..., 0].mT)[0]

    return _by_blocks(x, jnp.concatenate([b[0, :1], traces[0, :-1, 0]]), from_states)


def _by_steps_in_pairs(x: Array, b: Pair, a: Pair) -> Array:
    factors = jnp.stack([_exactly(jnp.ones_like(b[0])), b, -a], -1)
    factors = jnp.expand_dims(factors, range(1, x.ndim))

    def step(state: Pair, sample: Array) -> tuple[Pair, Array]:
        sample = _exactly(sample)[..., None]
        y = _dot(jnp.stack([state[..., :1], sample], -1), factors[..., :1, :2])
        later = resized(state[..., 1:], state.shape[-1], axis=state.ndim - 1)
        terms = jnp.stack(jnp.broadcast_arrays(later, sample, y), -1)
        return _dot(terms, factors[..., 1:, :]), y[0, ..., 0]

    rest = jnp.zeros((2, *x.shape[:-1], b.shape[1] - 1), x.dtype)
    return jnp.moveaxis(lax.scan(step, rest, jnp.moveaxis(x, -1, 0))[1], 0, -1)


def _delayed(states: Pair, blocks: int) -> Pair:
    widths = [(0, 0, 0)] * (states.ndim - 2) + [(blocks, -blocks, 0), (0, 0, 0)]
    return lax.pad(states, jnp.zeros((), states.dtype), widths)


def _exactly(x: Array) -> Pair:
    return jnp.stack([x, jnp.zeros_like(x)])


def _add(u: Pair, v: Pair) -> Pair:
    return _sum(jnp.concatenate([u, v]), [0])


def _divide(row: Pair, divisor: Pair) -> Pair:
    estimate = _exactly(row[0] / divisor[0])
    rest = _add(row, _dot(-estimate[..., None], divisor[..., None]))
    return _add(estimate, _exactly(rest[0] / divisor[0]))


def _matmul(rows: Pair, matrix: Pair) -> Pair:
    return _dot(rows[..., None, :], jnp.expand_dims(matrix.mT, range(1, rows.ndim - 1)))


def _dot(u: Pair, v: Pair) -> Pair:
    """The sum of products along the last axis. Products of halves are exact, even if fused."""
    return _sum(_halves(u)[:, None] * _halves(v)[None], [0, 1, u.ndim])


def _halves(x: Pair) -> Array:
    """Four parts that add up to `x`, each with half the bits of a float."""
    unsigned, dropped = np.dtype(f"u{x.itemsize}").type, (jnp.finfo(x.dtype).nmant + 2) // 2
    bits = (x.view(unsigned) + unsigned(2 ** (dropped - 1))) & ~unsigned(2**dropped - 1)
    return jnp.concatenate([bits.view(x.dtype), x - bits.view(x.dtype)])


def _sum(terms: Array, axes: Sequence[int]) -> Pair:
    """A sum in three times the precision, since it may cancel, rounded to a pair."""

    def add(u: Sequence[Array], v: Sequence[Array]) -> list[Array]:
        high, carry = _two_sum(u[0], v[0])
        middle, first = _two_sum(u[1], v[1])
        middle, second = _two_sum(middle, carry)
        return [high, middle, (u[2] + v[2]) + (first + second)]

    zeros, zero = jnp.zeros_like(terms), np.zeros((), terms.dtype)
    high, middle, low = lax.reduce([terms, zeros, zeros], [zero] * 3, add, axes)
    high, middle = _two_sum(high, middle)
    return jnp.stack(_two_sum(high, middle + low))


def _two_sum(u: Array, v: Array) -> tuple[Array, Array]:
    """The rounded sum and its error, by Knuth's method."""
    total = u + v
    from_v = total - u
    return total, (u - (total - from_v)) + (v - from_v)
