"""The mean, the spread, the first extreme and the softmax of each group of rows.

Where a shift or a scale is there only to keep numbers in range, the result does not depend on it,
so it is not differentiated.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, export, lax

from xops import extend
from xops._indexing.arguments import per_slice
from xops._indexing.indices import HIGHEST
from xops._indexing.kernels import SHRINK
from xops._indexing.primitives import Groups
from xops._indexing.slices import count_points, positions
from xops.extend._precision import float_dtype, widen


def mean(groups: Groups, rows: Array, table: Array | None = None) -> Array:
    """The mean of each group, or zero. A `table` has one more term for each."""
    if jnp.iscomplexobj(rows):
        parts = jnp.real, jnp.imag
        real, imag = (mean(groups, f(rows), None if table is None else f(table)) for f in parts)
        return lax.complex(real, imag)
    counts = groups.per_slot(groups.counts())
    counts = jnp.maximum(counts, 1) if table is None else counts + 1
    if jnp.issubdtype(rows.dtype, jnp.floating):
        if table is None:
            return groups.divided_sum(rows, counts)
        return _mean_with_table(groups, widen(rows), widen(table), counts).astype(rows.dtype)

    def total(digit_of: Callable[[Array], Array]) -> Array:
        sums = groups.sum(digit_of(rows))
        return sums if table is None else sums + digit_of(table)

    terms = count_points(groups.indices, groups.batch_dims) + (table is not None)
    sums = _integer_total(total, rows, terms)
    return extend.exact_divide(sums, counts.astype(sums.dtype))


def _mean_with_table(groups: Groups, rows: Array, table: Array, counts: Array) -> Array:
    """One sum and one division, or where that overflows, the same on smaller terms."""

    def average(rows: Array, table: Array) -> Array:
        totals = replace(groups, precise=True).update(table, rows, "add")
        return extend.exact_divide(totals, counts.astype(totals.dtype))

    means, shrunk = average(rows, table), average(rows / SHRINK, table / SHRINK)
    return jnp.where(jnp.isfinite(means), means, shrunk * SHRINK)


def _integer_total(total: Callable[..., Array], like: Array, terms: Any) -> Array:
    """The sums as floats, from digits so short that `terms` of them cannot overflow an int32."""
    spare = 1 if export.is_symbolic_dim(terms) else 31 - terms.bit_length()
    width = min(max(spare, 1), 16)
    shifts, mask = range(0, jnp.iinfo(like.dtype).bits, width), 2**width - 1
    carry, digits = jnp.int32(0), []
    for shift in shifts:

        def digit_of(x: Array, shift: int = shift) -> Array:
            digit = (x >> shift).astype(jnp.int32)
            return digit if shift == shifts[-1] else digit & mask

        column = total(digit_of)
        low = (column & mask) + (carry & mask)  # The whole of both could pass int32.
        digits.append(low & mask)
        carry = (column >> width) + (carry >> width) + (low >> width)
    sums = carry.astype(float_dtype(like))
    for digit in reversed(digits):
        sums = sums * 2**width + digit.astype(sums.dtype)
    return sums


def variance(groups: Groups, rows: Array) -> Array:
    """The mean squared distance from the mean."""
    scale, scaled = _scaled_variance(groups, rows)
    return (extend.exact_multiply(scaled, scale) * scale).astype(float_dtype(rows))


def deviation(groups: Groups, rows: Array) -> Array:
    """The root of `variance`, which may fit where that does not."""
    scale, scaled = _scaled_variance(groups, rows)
    root = jnp.where(scaled == 0, 0, jnp.sqrt(jnp.where(scaled == 0, 1, scaled)))
    return (root * scale).astype(float_dtype(rows))


def _scaled_variance(groups: Groups, rows: Array) -> tuple[Array, Array]:
    """A scale for each group, and the variance of its rows over that scale."""
    if jnp.issubdtype(rows.dtype, jnp.integer):
        rows = distances(rows, groups.read(groups.reduce(rows, "min")))
    return _variance_of_halves(groups, groups.kept(widen(rows)) / 2)  # No difference overflows.


@jax.custom_jvp
def _variance_of_halves(groups: Groups, halves: Array) -> tuple[Array, Array]:
    radius, offsets = _centered(groups, halves)
    return 2 * radius, mean(groups, offsets * offsets)


@_variance_of_halves.defjvp
def _variance_jvp(operands: tuple[Groups, Array], tangents: Any) -> Any:
    """The offsets of a group add up to zero, so the change of its mean drops out."""
    groups, (radius, offsets) = operands[0], _centered(*operands)
    change = 2 * mean(groups, offsets * tangents[1]) / radius
    return (2 * radius, mean(groups, offsets * offsets)), (jnp.zeros_like(radius), change)


def _centered(groups: Groups, halves: Array) -> tuple[Array, Array]:
    """A radius for each group, and each row's distance from its group's mean in that unit."""
    offsets = halves - groups.read(mean(groups, lax.stop_gradient(halves)))
    radius = groups.reduce(abs(lax.stop_gradient(offsets)), "max")
    radius = jnp.where(radius > 0, jnp.minimum(radius, jnp.finfo(radius.dtype).max / 8), 1)
    offsets = extend.exact_divide(offsets, groups.kept(groups.read(radius), 1))
    # The first mean was rounded, by an amount that may be large beside the offsets.
    return radius, offsets - groups.read(mean(groups, offsets))


def distances(high: Array, low: Array) -> Array:
    """`high - low` for integers, rounded to a float only after the subtraction."""
    unsigned = jnp.dtype(f"uint{jnp.iinfo(high.dtype).bits}")
    return (high.astype(unsigned) - low.astype(unsigned)).astype(float_dtype(high))


def first_extreme(groups: Groups, rows: Array, how: str) -> Array:
    """The place of each group's first `"min"` or `"max"`, or first NaN. -1 if it is empty."""
    rows = lax.stop_gradient(rows)
    wins = (rows == groups.read(groups.reduce(rows, how))) | (rows != rows)
    places = per_slice(positions(groups.indices, groups.batch_dims), rows)
    first = groups.reduce(jnp.where(wins, places, HIGHEST), "min")
    return jnp.where(first == HIGHEST, -1, first)


def logsumexp(groups: Groups, rows: Array) -> Array:
    """`log(sum(exp(rows)))`."""
    peaks, gaps = _below_peaks(groups, rows)
    totals = groups.sum(jnp.exp(gaps))
    logs = peaks + jnp.log(jnp.where(totals == 0, 1, totals))
    return jnp.where(jnp.isinf(peaks), peaks, logs).astype(float_dtype(rows))


def softmax(groups: Groups, rows: Array) -> Array:
    """`exp(rows)` over its group's sum, and zero for a row that has no weight."""
    return _softmax(groups, widen(rows)).astype(float_dtype(rows))


@jax.custom_jvp
def _softmax(groups: Groups, rows: Array) -> Array:
    # Stored, since a CPU does not vectorize an exponential that is fused with a gather.
    gaps = _below_peaks(groups, rows)[1]
    terms = jnp.exp(lax.platform_dependent(gaps, cpu=extend.materialize, default=lambda x: x))
    totals = groups.sum(terms)
    return terms * groups.read(extend.materialize(1 / jnp.where(totals == 0, 1, totals)))


@_softmax.defjvp
def _softmax_jvp(operands: tuple[Groups, Array], tangents: Any) -> tuple[Array, Array]:
    groups, weights = operands[0], _softmax(*operands)
    # A zero passes nothing on, not even the infinite cotangent that a `log` would give it.
    change = jnp.where(weights == 0, 0, tangents[1])
    # The table is negated, since a subtraction would transpose to a pass that negates the rows.
    centered = change + groups.read(-groups.sum(weights * change))
    return weights, jnp.where(weights == 0, 0, weights * centered)


def _below_peaks(groups: Groups, rows: Array) -> tuple[Array, Array]:
    """The maximum of each group, and each row minus that: minus infinity if it has no weight."""
    if not jnp.issubdtype(rows.dtype, jnp.floating):
        rows = rows.astype(jnp.int32) if rows.dtype == jnp.bool_ else rows
        peaks = groups.reduce(rows, "max")
        gaps = groups.kept(-distances(groups.read(peaks), rows), -jnp.inf)
        is_empty = groups.per_slot(groups.counts()) == 0
        return jnp.where(is_empty, -jnp.inf, peaks.astype(gaps.dtype)), gaps
    rows = widen(rows)
    peaks = groups.reduce(lax.stop_gradient(rows), "max")
    gaps = rows - groups.read(jnp.where(peaks == -jnp.inf, 0, peaks))
    return peaks, groups.kept(gaps, -jnp.inf)
