"""Choosing the codes of a stack of matrices, from the moments of the rows that they multiply.

1. The matrices are refitted, so that the quantized model's rows give the float model's results.
2. Each group gets the grid with the least error, of many that clip its range or stretch it.
3. The inputs are rounded one after another, and the later ones make up for the error so far.

The first step follows GPTAQ (Li et al., 2025), and the last GPTQ (Frantar et al., 2023).
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from quant._calibration import ranges
from quant._compiler import tricks
from quant._numerics import AnyArray
from quant._tensor.params import QParams, decode, encode, map_leaves
from xops import extend

_MOST_REFIT = 0.9
"""At most this share of the least-squares change is made, since rows are not independent."""

_IMPORTANCE_POWER = 0.6
"""A row weighs its squared cotangent to this power, since a few rows would dominate at 1."""

_LEAST_IMPORTANCE = 1e-15
"""What each row weighs where none has a cotangent."""

_RUN = 32
"""How many inputs are rounded between two matrix products."""

_COARSE = np.array(sorted(1.05 ** np.arange(-22, 11), key=lambda x: abs(x - 1)), np.float32)
_FINE = 1.035 ** np.array([0, -1, 1, -2, 2, -3, 3, -4, 4], np.float32)
"""Factors for the ends of a range: first for both at once, then for each around the best."""

_HIGHEST = lax.Precision.HIGHEST


class Moments(NamedTuple):
    """Sums over the rows `x` of each matrix, each times the root of its weight.

    Attributes:
        second: Of the outer product of `x` with itself.
        cross: Of that with what its result lacks of the float model's, weighted alike.
        fourth: Of each input's fourth power.
        noise: Of the weight times the squared norm of what is lacking.
        weight: Of the weight.
        rows: Of 1, where there is a weight.
        first: Of each input, times the root of its weight again.
        jumps: Of the square of each input's change from the row before, under the lesser weight.
        pairs: Of that lesser weight.
    """

    second: Array
    cross: Array
    fourth: Array
    noise: Array
    weight: Array
    rows: Array
    first: Array
    jumps: Array
    pairs: Array


def importance(cotangents: Array) -> Array:
    """The weight of each row, from the cotangents of its results."""
    squares = jnp.square(cotangents.astype(jnp.float32)).sum(-1)
    weights = jnp.where(jnp.isfinite(squares), squares, 0) ** _IMPORTANCE_POWER
    return jnp.where(weights.any(), weights, _LEAST_IMPORTANCE)


def moments(x: Array, lacking: Array | None, weights: Array, overlap: bool) -> Moments:
    """The moments of `(..., rows, inputs)`. A row that is not finite does not count.

    Rows that `overlap` are alike wherever a signal is smooth, which is no sign of too few of them.
    """
    if lacking is None:
        lacking = jnp.zeros((*x.shape[:-1], 1), jnp.float32)
    weights = jnp.where(jnp.isfinite(x).all(-1) & jnp.isfinite(lacking).all(-1), weights, 0)
    lesser = jnp.minimum(weights[..., 1:], weights[..., :-1])[..., None] * (not overlap)
    jumps = jnp.where(lesser > 0, lesser * jnp.square(jnp.diff(x, axis=-2)), 0)
    x, lacking = (
        jnp.where(weights[..., None] > 0, rows * jnp.sqrt(weights)[..., None], 0)
        for rows in (x, lacking)
    )
    outer = partial(jnp.einsum, "...ri,...rj->...ij", x, precision=_HIGHEST)
    return Moments(
        second=outer(x),
        cross=outer(lacking),
        fourth=(x**4).sum(-2),
        noise=(weights * jnp.square(lacking).sum(-1)).sum(-1),
        weight=weights.sum(-1),
        rows=(weights > 0).sum(-1, jnp.float32),
        first=(x * jnp.sqrt(weights)[..., None]).sum(-2),
        jumps=jumps.sum(-2),
        pairs=lesser.sum((-2, -1)),
    )


class Problem(NamedTuple):
    """What to round, and how the error in one input bears on the others.

    Attributes:
        target: The refitted matrix.
        order: The inputs in the order in which they are rounded.
        feedback: In that order, how much of each earlier input's error an input makes up for.
        cost: For each input, what its squared rounding error adds to that of the results.
        is_sound: Whether there were rows, and all is finite.
    """

    target: Array
    order: Array
    feedback: Array
    cost: Array
    is_sound: Array


@jax.jit
@jax.vmap
def pose(matrix: Array, seen: Moments, is_read_otherwise: Array) -> Problem:
    """The problem for each matrix. One that `is_read_otherwise` must also stay near its values."""
    energy = jnp.diag(seen.second)
    typical = jnp.nanmedian(jnp.where(energy > 0, energy, np.nan))
    # How many normal rows of equal weight would tell as much. A few heavy ones count as few.
    repeats = _repeats(seen)
    rows = jnp.fmin(jnp.nanmedian(3 * jnp.square(energy) / seen.fourth), seen.rows) / repeats
    second, energy = seen.second / typical, energy / typical

    # New rows differ from these in every direction, and the more the fewer these are.
    unseen = jnp.sqrt(len(energy) / rows) / 2 + len(energy) * repeats / seen.rows
    unseen += jnp.where(is_read_otherwise, energy.mean(), 0)
    chance = _chance(second, rows)
    damping = unseen + chance * (energy.clip(max=1 + chance) + unseen) + 1e-4 * energy

    # The factor has the inputs in the reverse of the order in which they are rounded.
    backwards = jnp.argsort(-energy)[::-1]
    lower = jnp.linalg.cholesky((second + jnp.diag(damping))[backwards][:, backwards])
    pivots, places = jnp.diag(lower), jnp.argsort(backwards)
    feedback = jnp.tril((lower / pivots)[::-1, ::-1].T, -1)
    cost = jnp.square(pivots)[places]

    # Of the ridge regression's change, make the share that would gain the most on new rows.
    cross = seen.cross / typical
    change = cho_solve((lower, True), cross[backwards])[places]
    gain = (cross * change).sum()
    by_chance = repeats * (1 - damping / cost).sum() * (seen.noise / seen.weight / typical)
    size = gain - (damping[:, None] * jnp.square(change)).sum()
    share = jnp.where(gain > by_chance, (gain - by_chance) / size, 0)
    target = matrix + share.clip(0, _MOST_REFIT) * change

    is_sound = jnp.isfinite(feedback).all() & jnp.isfinite(target).all()
    return Problem(target, backwards[::-1], feedback, cost, is_sound)


def _repeats(seen: Moments) -> Array:
    """How many rows tell as much as an independent one, by how like the one before each is.

    The frames of a video are alike, and so is a vector that was broadcast over tokens.
    """
    square = jnp.diag(seen.second) / seen.weight
    variance = jnp.maximum(square - jnp.square(seen.first / seen.weight), 1e-5 * square)
    likeness = jnp.nanmedian(1 - seen.jumps / seen.pairs / (2 * variance))
    squared = jnp.square(jnp.nan_to_num(likeness).clip(0, 1))
    return jnp.minimum((1 + squared) / (1 - squared), jnp.maximum(seen.rows, 1))


def _chance(second: Array, rows: Array) -> Array:
    """The odds that the correlations between inputs are by chance, as Ledoit and Wolf have them."""
    spread = jnp.sqrt(jnp.diag(second))
    count = jnp.count_nonzero(spread).astype(jnp.float32)
    spread = jnp.where(spread > 0, spread, 1)
    found = jnp.square(second / spread / spread[:, None]).sum() - count
    expected = count * (count - 1) / rows
    return expected / jnp.maximum(found - expected, 1e-3 * expected + 1e-6)


@partial(jax.jit, static_argnames="options")
@extend.classic_scan()
def best_grids(
    values: Array, costs: Array, options: ranges.Options, global_scale: Array | None
) -> QParams:
    """For each row of `values`, the parameters with the least sum of `costs` by squared errors."""
    low, high = ranges.extremes(abs(values) if options.symmetric else values, 0)
    unit = jnp.maximum(high - low, np.finfo(np.float32).tiny)

    def grid(factors: Array) -> QParams:
        return ranges.cover(low * factors[0], high * factors[1], options, global_scale)

    def error(factors: Array) -> Array:
        errors = (_rounded(values, grid(factors)) - values) / unit
        total = (costs * jnp.square(errors)).sum(-1, keepdims=True)
        return jnp.where(jnp.isnan(total), np.inf, total)

    def search(start: Array, candidates: np.ndarray) -> Array:
        def keep_better(
            best: tuple[Array, Array], factors: Array
        ) -> tuple[tuple[Array, Array], None]:
            tried = start * factors[:, None, None]
            found = error(tried)
            return (jnp.minimum(found, best[0]), jnp.where(found < best[0], tried, best[1])), None

        worst = jnp.full_like(low, np.inf), start
        return lax.scan(keep_better, worst, jnp.asarray(candidates))[0][1]

    coarse = search(jnp.ones((2, *low.shape), jnp.float32), np.stack([_COARSE, _COARSE], 1))
    pairs = (
        [(1, b) for b in _FINE**0.5]
        if options.symmetric
        else [(a, b) for a in _FINE for b in _FINE]
    )
    return grid(search(coarse, np.array(pairs, np.float32)))


def _codes(x: Array, params: QParams) -> Array:
    return jnp.clip(encode(x, params), params.qmin, params.qmax)


def _rounded(x: Array, params: QParams) -> Array:
    return decode(_codes(x, params), params)


@jax.jit
@jax.vmap
@extend.classic_scan()
def round_in_turn(problem: Problem, grids: QParams) -> Array:
    """The codes of each matrix, under parameters for each of its elements."""
    inputs, outputs = problem.target.shape
    run = min(_RUN, inputs)
    spare = -inputs % run

    def in_runs(x: AnyArray) -> Array:
        return jnp.pad(x[problem.order], [(0, spare), (0, 0)], "edge").reshape(-1, run, outputs)

    def round_run(errors: Array, given: tuple[Array, Array, Array, QParams]) -> tuple[Array, Array]:
        first, feedback, targets, params = given

        def round_input(
            own: Array, given: tuple[Array, Array, Array, Array, QParams]
        ) -> tuple[Array, Array]:
            i, feedback, target, wanted, params = given
            codes = _codes(wanted + tricks.at_full_precision(jnp.dot, feedback, own), params)
            return own.at[i].set(target - decode(codes, params)), codes

        wanted = targets + jnp.dot(feedback, errors, precision=_HIGHEST)
        within = lax.dynamic_slice_in_dim(feedback, first, run, 1)
        each = jnp.arange(run), within, targets, wanted, params
        own, codes = lax.scan(round_input, jnp.zeros_like(targets), each)
        return lax.dynamic_update_slice_in_dim(errors, own, first, 0), codes

    feedback = jnp.pad(problem.feedback, (0, spare)).reshape(-1, run, inputs + spare)
    firsts = jnp.arange(0, inputs, run)
    each = firsts, feedback, in_runs(problem.target), map_leaves(in_runs, grids)
    _, codes = lax.scan(round_run, jnp.zeros((inputs + spare, outputs), jnp.float32), each)
    return codes.reshape(-1, outputs)[jnp.argsort(problem.order)]
