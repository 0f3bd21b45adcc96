"""Reducing and normalizing the rows that share an id."""

from collections.abc import Callable
from typing import Any, get_args

import jax.numpy as jnp
from jax import Array

from xops import extend
from xops._indexing import arguments, statistics
from xops._indexing.indices import as_int32, saturate
from xops._indexing.primitives import Groups
from xops._indexing.sharding import OutSharding, Placement, merge, split_of
from xops.extend import ArrayLike
from xops.extend._host import is_narrowed
from xops.typing import SegmentReduction

_REDUCTIONS: dict[str, Callable[[Groups, Array], Array]] = {
    "add": Groups.sum,
    "mean": statistics.mean,
    "mul": lambda segments, x: segments.reduce(x, "mul"),
    "min": lambda segments, x: segments.reduce(x, "min"),
    "max": lambda segments, x: segments.reduce(x, "max"),
    "logsumexp": statistics.logsumexp,
    "var": statistics.variance,
    "std": statistics.deviation,
    "argmin": lambda segments, x: statistics.first_extreme(segments, x, "min"),
    "argmax": lambda segments, x: statistics.first_extreme(segments, x, "max"),
}


def segment_reduce(
    x: ArrayLike,
    ids: ArrayLike,
    num_segments: int,
    *,
    reduce: SegmentReduction = "sum",
    fill_value: ArrayLike | None = None,
    deterministic: bool = False,
    precise: bool = True,
    out_sharding: OutSharding = None,
) -> Array:
    """Reduce the rows that share an id: `out[s] = reduce(x[ids == s], axis=0)`.

    Tied extremes share the gradient equally, and the derivatives of a product are right with
    zeros. Half precision accumulates in float32. A mean never drifts or overflows. A variance
    divides by the count, as NumPy's does, and is accurate however large the mean. A standard
    deviation of zero has gradient zero, and so has a log-sum-exp of minus infinity.

    Args:
        x: An array of shape `(*ids.shape, *row)`.
        ids: Integers in any order. Rows with an id outside `[0, num_segments)` are dropped.
        num_segments: The number of segments.
        reduce: `"sum"`, `"mean"`, `"prod"`, `"min"`, `"max"`, `"logsumexp"`, `"var"`, `"std"`,
            `"argmin"` or `"argmax"`. The last two give the first extreme's place among all the
            ids, in row-major order, and a NaN is extreme. `"add"` is `"sum"`, and `"mul"` `"prod"`.
        fill_value: The scalar that an empty segment gets. By default it is the identity of the
            reduction, 0 for `"mean"`, `"var"` and `"std"`, and -1 for a place.
        deterministic: Whether results have the same bits on every run on an accelerator.
        precise: Whether float sums stay within 1e-3 however many terms they have.
            `False` is faster where thousands of terms meet in one slot, and lets their sum drift.
        out_sharding: A `PartitionSpec` or `NamedSharding` for the result.

    Returns:
        An array of shape `(num_segments, *row)` with the dtype of `x`, except that the
        `"mean"`, `"logsumexp"`, `"var"` and `"std"` of integers are floats, and a sum or product
        of bools is an int32, as a place is.

    Raises:
        ValueError: If 64-bit integers from the host give a result past 32 bits while x64 is off.

    Examples:
        >>> xops.segment_reduce([1.0, 2.0, 4.0, 8.0], [0, 2, 0, -1], 3, reduce="mean")
        Array([2.5, 0. , 2. ], dtype=float32)
        >>> product = lambda x: xops.segment_reduce(x, [0, 0, 0], 1, reduce="prod")[0]
        >>> jax.grad(product)(jnp.array([2.0, 0.0, 3.0]))
        Array([0., 6., 0.], dtype=float32)
    """
    ids, options = saturate(ids), (deterministic, precise)
    result = _segment_reduce(x, ids, num_segments, reduce, fill_value, *options, out_sharding)
    if (how := arguments.scatter_name(reduce)) in ("add", "mul") and is_narrowed(x):
        arguments.check_totals(
            "segment_reduce",
            "x",
            result,
            lambda x, _: _segment_reduce(x, ids, num_segments, reduce, None, *options, None),
            x,
            places=[ids],
            reduce=how,
        )
    if fill_value is not None:
        arguments.check_fill("segment_reduce", fill_value, result.dtype)
    return result


@extend.public("x", "ids", "fill_value")
def _segment_reduce(
    x: Any,
    ids: Any,
    num_segments: int,
    reduce: SegmentReduction,
    fill_value: Any,
    deterministic: bool,
    precise: bool,
    out_sharding: OutSharding,
) -> Array:
    op = "segment_reduce"
    extend.check_choice(op, "reduce", reduce, get_args(SegmentReduction))
    x, ids = _as_rows(op, x, ids, num_segments)
    how = arguments.scatter_name(reduce)
    if how not in ("add", "mean", "mul"):
        extend.check_real(op, "x", x)
    if x.dtype == jnp.bool_ and reduce not in ("min", "max"):
        x = x.astype(jnp.int32)
    shape = (num_segments, *x.shape[ids.ndim :])
    placement = Placement(op, [x, ids], shape, ((), *split_of(x)[ids.ndim :]), out_sharding)

    def compute(x: Array, ids: Array, fill_value: Array | None) -> Array:
        segments = Groups(ids[..., None], shape, 0, placement.split, deterministic, precise)
        result = _REDUCTIONS[how](segments, x)
        if fill_value is None:
            return result
        return arguments.fill(op, segments.counts() > 0, result, fill_value)

    return placement.run(compute, x, ids, fill_value)


def segment_softmax(
    x: ArrayLike, ids: ArrayLike, num_segments: int, *, deterministic: bool = False
) -> Array:
    """A softmax over the rows that share an id: `out[ids == s] = softmax(x[ids == s], axis=0)`.

    A row that is dropped gives zeros, and so does a segment that is all minus infinity. Neither
    gives or gets a gradient. NaN or plus infinity makes its own segment NaN, and no other. Its
    sums do not drift, however long a segment is.

    Args:
        x: Real array of shape `(*ids.shape, *row)`, such as a score for each edge and head.
        ids: Integers in any order. Rows with an id outside `[0, num_segments)` are dropped.
        num_segments: The number of segments.
        deterministic: Whether results have the same bits on every run on an accelerator.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Examples:
        >>> xops.segment_softmax([5.0, 1.0, 5.0, 9.0], [0, 2, 0, -1], 3)
        Array([0.5, 1. , 0.5, 0. ], dtype=float32)
    """
    return _segment_softmax(x, saturate(ids), num_segments, deterministic)


@extend.public("x", "ids")
def _segment_softmax(x: Any, ids: Any, num_segments: int, deterministic: bool) -> Array:
    op = "segment_softmax"
    x, ids = _as_rows(op, x, ids, num_segments)
    extend.check_real(op, "x", x)
    shape, split = (num_segments, *x.shape[ids.ndim :]), ((), *split_of(x)[ids.ndim :])

    def compute(x: Array, ids: Array) -> Array:
        segments = Groups(ids[..., None], shape, 0, split, deterministic, precise=True)
        return statistics.softmax(segments, x)

    return Placement(op, [x, ids], x.shape, merge(split_of(x), split_of(ids))).run(compute, x, ids)


def _as_rows(op: str, x: Any, ids: Any, num_segments: int) -> tuple[Array, Array]:
    """`x` and int32 `ids`, having checked that there is an id for each row."""
    arguments.check_size(op, "num_segments", num_segments)
    x, ids = jnp.asarray(x), as_int32(op, "ids", ids)
    arguments.check_rows(op, x, ids)
    return x, ids
