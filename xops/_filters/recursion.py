"""Running a recursive filter from rest, a block of samples at a time.

A block's output is its input times a matrix of the impulse response, plus a response to the state
that it starts in. Only those states depend on each other. Where poles lie close together, a
state's entries nearly cancel, and an error in one grows by thousands before it decays. So states
have twice the precision of the samples: float64 on a CPU, and pairs of floats elsewhere.

`x` has its samples along the last axis. `b` and `a` are pairs: two rows whose sum is meant. The
state is that of SciPy's transposed direct form II.
"""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from xops import extend
from xops._compiler import loops, thresholds
from xops._filters import twofold
from xops._filters.twofold import Pair
from xops._indexing.arguments import per_slice
from xops._indexing.indices import HIGHEST
from xops._indexing.runs import in_blocks, resized


def in_float64(x: Array, b: Pair, a: Pair, *, stepwise: bool) -> Array:
    """The filter on a CPU, which steps from block to block."""
    order = max(b.shape[1], a.shape[1]) - 1
    is_short = isinstance(x.size, int) and x.size <= 4 * thresholds.FILTER_BLOCK**2
    with jax.enable_x64(True):
        b, a = (resized(pair.astype(np.float64).sum(0), order + 1) for pair in (b, a))
        step = partial(_step, b / a[0], a / a[0])
        if stepwise or order > thresholds.BLOCKED_ORDER or is_short or x.dtype == np.float64:
            rest = jnp.zeros((order, *x.shape[:-1]), np.float64)
            return jnp.moveaxis(lax.scan(step, rest, jnp.moveaxis(x, -1, 0))[1], 0, -1)
        return _by_blocks_in_float64(x, step, order)


def _step(b: Array, a: Array, state: Array, x: Array) -> tuple[Array, Array]:
    """The next state, of shape `(order, *x.shape)`, and the output for one sample."""
    wide = x.astype(state.dtype)
    y = b[0] * wide + state[0]
    forward, back = (per_slice(row[1:], state) for row in (b, a))
    return resized(state[1:], len(state)) + forward * wide[None] - back * y[None], y.astype(x.dtype)


def _by_blocks_in_float64(
    x: Array, step: Callable[[Array, Array], tuple[Array, Array]], order: int
) -> Array:
    def probe(state: Array, sample: Array) -> tuple[Array, tuple[Array, Array]]:
        state, y = step(state, sample)
        return state, (y, state[:, 0])

    # One block of an impulse, beside one of silence from each entry of the state.
    starts = jnp.eye(order, order + 1, 1, np.float64)
    inputs = jnp.zeros((thresholds.FILTER_BLOCK, order + 1), np.float64).at[0, 0].set(1)
    ends, outputs = lax.scan(probe, starts, inputs)
    responses, traces = outputs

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
    terms = [
        weights[..., i, None] * lax.broadcast_to_rank(row, weights.ndim)
        for i, row in enumerate(rows)
    ]
    return reduce(lax.add, terms)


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
    b, a = (twofold.divide(resized(row, order + 1, axis=1), a[:, :1]) for row in (b, a))
    if stepwise or order > thresholds.BLOCKED_ORDER:
        return _by_steps_in_pairs(x, b, a)

    # One sample takes a state `s` to `s @ transition + x * drive`.
    identity = twofold.exactly(jnp.eye(order, dtype=x.dtype))
    transition = jnp.concatenate([-a[:, None, 1:], identity[:, :-1]], 1)
    drive = twofold.add(b[:, 1:], twofold.dot(-a[:, 1:, None], b[:, None, :1]))
    powers, jump = identity[:, None], transition
    while powers.shape[1] < length:
        powers, jump = (
            jnp.concatenate([powers, twofold.matmul(powers, jump)], 1),
            twofold.matmul(jump, jump),
        )
    traces = twofold.dot(powers.mT, drive[:, None, None])

    def from_states(blocks: Array) -> Array:
        states, step, count = (
            twofold.matmul(twofold.exactly(blocks), traces[:, ::-1]),
            jump,
            blocks.shape[-2],
        )
        place = lax.broadcasted_iota(jnp.int32, states.shape, states.ndim - 2)
        longest = 2**31 // length if export.is_symbolic_dim(count) else count
        for level in range(max(longest - 2, 0).bit_length()):
            earlier = twofold.matmul(_delayed(states, 2**level), step)
            states = twofold.add(states, jnp.where(place >= 2**level, earlier, 0))
            step = twofold.matmul(step, step)
        return twofold.matmul(_delayed(states, 1), powers[..., 0].mT)[0]

    return _by_blocks(x, jnp.concatenate([b[0, :1], traces[0, :-1, 0]]), from_states)


def _by_steps_in_pairs(x: Array, b: Pair, a: Pair) -> Array:
    factors = jnp.stack([twofold.exactly(jnp.ones_like(b[0])), b, -a], -1)
    factors = jnp.expand_dims(factors, range(1, x.ndim))

    def step(state: Pair, sample: Array) -> tuple[Pair, Array]:
        sample = twofold.exactly(sample)[..., None]
        y = twofold.dot(jnp.stack([state[..., :1], sample], -1), factors[..., :1, :2])
        later = resized(state[..., 1:], state.shape[-1], axis=state.ndim - 1)
        terms = jnp.stack(jnp.broadcast_arrays(later, sample, y), -1)
        return twofold.dot(terms, factors[..., 1:, :]), y[0, ..., 0]

    rest = jnp.zeros((2, *x.shape[:-1], b.shape[1] - 1), x.dtype)
    return jnp.moveaxis(lax.scan(step, rest, jnp.moveaxis(x, -1, 0))[1], 0, -1)


def _delayed(states: Pair, blocks: int) -> Pair:
    return resized(states, states.shape[-2], -2, -blocks)
