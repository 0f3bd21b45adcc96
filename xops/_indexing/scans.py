"""`segment_scan`: running sums, products and extremes among the rows that share an id.

The rows are sorted by id, so that each segment is a run. The ops here then take `values` of shape
`(n, *row)` and `labels` of shape `(n,)`, as `scan_runs` does.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops import extend
from xops._compiler import loops
from xops._indexing import arguments
from xops._indexing.arguments import identity, per_slice
from xops._indexing.kernels import COMBINE
from xops._indexing.runs import scan_runs, shifted
from xops._indexing.sharding import Placement, merge, split_of
from xops._indexing.slices import positions, put, take
from xops.extend import ArrayLike
from xops.extend._host import is_narrowed
from xops.extend._precision import float_dtype, widen
from xops.typing import ScanReduction


def segment_scan(
    x: ArrayLike,
    ids: ArrayLike,
    *,
    reduce: ScanReduction = "sum",
    reverse: bool = False,
    exclusive: bool = False,
) -> Array:
    """A cumulative sum within each segment: `out[ids == s] = cumsum(x[ids == s], axis=0)`.

    No segment is touched by another's size, infinity or NaN. Sums do not drift, and half precision
    accumulates in float32. Tied extremes share the gradient equally, and the derivatives of a
    product are right with zeros. Ids that are already sorted are much faster.

    Args:
        x: An array of shape `(*ids.shape, *row)`.
        ids: Integers in any order. Each value is a segment, a negative one too. If they have
            several axes, they are read in row-major order as one sequence. Use `vmap` for a batch.
        reduce: `"sum"`, `"prod"`, `"min"`, `"max"` or `"logsumexp"`. `"add"` and `"mul"` are
            other names for the first two.
        reverse: Whether to start from the end of each segment.
        exclusive: Whether each row leaves itself out, so that the first gets the identity.

    Returns:
        An array with the shape and dtype of `x`, except that the `"logsumexp"` of integers is a
        float, and a sum or product of bools is an int32.

    Raises:
        ValueError: If 64-bit integers from the host give a result past 32 bits while x64 is off.

    Examples:
        >>> xops.segment_scan([1, 2, 3, 4, 5], [7, 7, 0, 7, 0])
        Array([1, 3, 3, 7, 8], dtype=int32)
        >>> xops.segment_scan([1, 1, 1, 1, 1], [7, 7, 0, 7, 0], exclusive=True)
        Array([0, 1, 0, 2, 1], dtype=int32)
    """
    result = _segment_scan(x, ids, reduce, reverse, exclusive)
    if (how := arguments.scatter_name(reduce)) in ("add", "mul") and is_narrowed(x):
        arguments.check_totals(
            "segment_scan",
            "x",
            result,
            lambda x, _: _segment_scan(x, ids, reduce, reverse, exclusive),
            x,
            places=[ids],
            reduce=how,
        )
    return result


@extend.public("x", "ids")
def _segment_scan(x: Any, ids: Any, reduce: ScanReduction, reverse: bool, exclusive: bool) -> Array:
    op = "segment_scan"
    extend.check_choice(op, "reduce", reduce, get_args(ScanReduction))
    x, ids, how = jnp.asarray(x), jnp.asarray(ids), arguments.scatter_name(reduce)
    arguments.check_rows(op, x, ids)
    if how not in ("add", "mul"):
        extend.check_real(op, "x", x)
    if how == "logsumexp":
        x = x.astype(float_dtype(x))
    elif x.dtype == jnp.bool_ and how in ("add", "mul"):
        x = x.astype(jnp.int32)
    if x.size == 0:
        return x

    def compute(x: Array, ids: Array) -> Array:
        rows = widen(x).reshape(ids.size, *x.shape[ids.ndim :])
        labels, order, inverse = _sort(
            (ids if ids.itemsize >= 4 else ids.astype(jnp.int32)).ravel()
        )
        rows = _permute(rows, order, inverse)
        if reverse:
            rows, labels = rows[::-1], labels[::-1]
        if exclusive:
            rows = _previous(rows, labels, identity("max" if how == "logsumexp" else how, x.dtype))
        totals = _logsumexp(rows, labels) if how == "logsumexp" else _scan(rows, labels, how=how)
        totals = _permute(totals[::-1] if reverse else totals, inverse, order)
        return totals.reshape(x.shape).astype(x.dtype)

    return Placement(op, [x, ids], x.shape, merge(split_of(x), split_of(ids))).run(compute, x, ids)


def _sort_ids(ids: Array, *, packs: bool = False) -> tuple[Array, Array, Array]:
    """Each row of ids in runs, the place that each id came from, and the place that it went to."""
    batch_dims = ids.ndim - 1
    place = positions(ids[..., None], batch_dims)

    def sort() -> tuple[Array, Array, Array]:
        if packs and ids.itemsize == 4:  # A CPU sorts one array three times as fast as two.
            with jax.enable_x64(True):
                both = lax.sort(ids.astype(np.int64) << 32 | place, is_stable=False)
                labels, order = (both >> 32).astype(ids.dtype), both.astype(np.int32)
        else:
            labels, order = lax.sort((ids, place), num_keys=1)
        return labels, order, put(place, order[..., None], place, batch_dims, "set", unique=True)

    if batch_dims > 0 and extend.may_be_split(ids):  # To agree on a branch, devices would talk.
        return sort()
    earlier, later = ids[..., :-1], ids[..., 1:]
    falls, rises = loops.any_of_each([earlier > later, earlier < later])
    return lax.cond(falls & rises, sort, lambda: (ids, place, place))


_sort = extend.Op("sort_ids", _sort_ids, multiple_results=True)
_sort.def_lowering("cpu")(partial(_sort_ids, packs=True))
_sort.def_shape(lambda ids: (ids, *[jnp.zeros(ids.shape, jnp.int32)] * 2))
_sort.def_batch(lambda operands, mapped: _sort(*operands))  # So that the branch stays one.


@extend.op("permute")
def _permute(values: Array, order: Array, inverse: Array) -> Array:
    return take(values, order[:, None], 0, unique=True)


_permute.def_transpose(0)(lambda cotangent, _, order, inverse: _permute(cotangent, inverse, order))


def _previous(values: Array, labels: Array, fill: Any) -> Array:
    """The value before each in its run, or else `fill`."""
    fill = jnp.asarray(fill).astype(values.dtype)
    return jnp.where(per_slice(shifted(labels, 0) == labels, values), shifted(values, fill), fill)


@extend.op("segment_scan")
def _scan(values: Array, labels: Array, *, how: str) -> Array:
    if how == "mul" and jnp.issubdtype(values.dtype, jnp.floating):
        return _scan_products(values, labels)
    return scan_runs(COMBINE[how], identity(how, values.dtype), values, [labels])


def _scan_products(values: Array, labels: Array) -> Array:
    """Exponents are kept apart, since a part of a run may overflow where no product does."""

    def multiply(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return a[0] * b[0], a[1] + b[1]

    def settle(parts: tuple[Array, Array]) -> tuple[Array, Array]:
        mantissas, exponents = jnp.frexp(parts[0])
        return mantissas, parts[1] + exponents  # A float, since an integer could wrap around.

    parts = jax.tree.map(extend.materialize, settle((values, jnp.zeros_like(values))))
    mantissas, exponents = settle(scan_runs(multiply, (1, 0), parts, [labels], settle))
    # This is `jnp.ldexp`, which is slow. Each of two factors is a float, and both reach any.
    info, integer = jnp.finfo(values.dtype), np.dtype(f"i{values.itemsize}")
    exponents = jnp.clip(exponents, 2 * info.minexp, -2 * info.minexp).astype(integer)
    for half in exponents >> 1, exponents - (exponents >> 1):
        mantissas *= ((half + info.maxexp - 1) << info.nmant).view(values.dtype)
    return mantissas


_scan.def_shape(lambda values, labels, *, how: values)
_scan.def_transpose(0)(
    lambda totals, _, labels, how: _scan(totals[::-1], labels[::-1], how=how)[::-1]
)


@_scan.def_jvp
def _scan_jvp(operands: Sequence[Array], tangents: Sequence[Any], *, how: str) -> Any:
    (values, labels), change = operands, tangents[0]
    totals = _scan(values, labels, how=how)
    if how == "add":
        return totals, _scan(change, labels, how=how)
    if how == "mul":
        return totals, _recur(values, _times(_previous(totals, labels, 1), change), labels)
    # The mean over the values that have equalled the extreme since it last changed.
    wins = (values == totals) | jnp.isnan(values)
    stays = ((_previous(totals, labels, np.nan) == totals) | ~wins).astype(values.dtype)
    ties = _recur(stays, wins.astype(values.dtype), labels)
    return totals, _recur(stays, jnp.where(wins, change, 0), labels) / ties


def _logsumexp(values: Array, labels: Array) -> Array:
    """Sum exponentials relative to the running maximum, and rescale the sum when that rises."""
    peaks = _scan(lax.stop_gradient(values), labels, how="max")
    is_finite = jnp.isfinite(peaks)
    levels = jnp.where(is_finite, jnp.round(peaks), 0)  # Few rescalings, so few roundings.
    decays = jnp.exp(jnp.minimum(shifted(levels, 0) - levels, 0))
    sums = _recur(decays, jnp.exp(jnp.where(is_finite, values - levels, -jnp.inf)), labels)
    return jnp.where(is_finite, levels + jnp.log(jnp.where(is_finite, sums, 1)), peaks)


@extend.op("times")
def _times(a: Array, b: Array) -> Array:
    """`a * b`, where a zero hides even an infinity, which may be a number that overflowed."""
    return jnp.where((a == 0) | (b == 0), 0, a * b)


_times.def_transpose(0)(lambda cotangent, _, b: _times(cotangent, b))
_times.def_transpose(1)(lambda cotangent, a, _: _times(a, cotangent))


@_times.def_jvp
def _times_jvp(operands: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    terms = [_times(t, x) for t, x in zip(tangents, operands[::-1], strict=True) if t is not None]
    return _times(*operands), sum(terms[1:], terms[0])


@extend.op("segment_recurrence")
def _recur(decays: Array, terms: Array, labels: Array) -> Array:
    """`out[i] = decays[i] * out[i - 1] + terms[i]` along each run."""

    def chain(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return _times(a[0], b[0]), _times(a[1], b[0]) + b[1]

    return scan_runs(chain, (1, 0), (decays, terms), [labels])[1]


_recur.def_shape(lambda decays, terms, labels: terms)


@_recur.def_transpose(1)
def _recur_transpose(cotangent: Array, decays: Array, terms: Any, labels: Array) -> Array:
    return _recur(shifted(decays[::-1], 0), cotangent[::-1], labels[::-1])[::-1]


@_recur.def_jvp
def _recur_jvp(operands: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    (decays, _, labels), (d_decays, d_terms, _) = operands, tangents
    out = _recur(*operands)
    terms = [] if d_terms is None else [d_terms]
    if d_decays is not None:
        terms.append(_times(_previous(out, labels, 0), d_decays))
    return out, _recur(decays, sum(terms[1:], terms[0]), labels)
