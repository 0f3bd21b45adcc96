"""Non-maximum suppression.

Inside, boxes have shape `(4, n)`, are sorted by falling score, and have their low corner first.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from xops import extend
from xops._compiler import thresholds
from xops._indexing.arguments import check_count, check_size
from xops._indexing.slices import running_sum
from xops._sampling import arguments
from xops.extend import ArrayLike
from xops.extend._precision import widen

_OP = "non_max_suppression"


def non_max_suppression(
    boxes: ArrayLike,
    scores: ArrayLike,
    max_count: int,
    *,
    iou_threshold: ArrayLike = 0.5,
    score_threshold: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Go through boxes by falling score, and keep each that overlaps none that was kept before.

    Of tied scores the lower index comes first, and a box whose score is NaN is never kept. A box
    that is empty or NaN overlaps nothing. Memory is linear in the number of boxes.

    Args:
        boxes: Real array of shape `(*batch, n, 4)`, each `(x1, y1, x2, y2)`. Any two opposite
            corners will do.
        scores: Real array of shape `(*batch, n)`.
        max_count: The most boxes to keep. Static.
        iou_threshold: Two boxes overlap if their intersection over their union exceeds this
            scalar, from 0 to 1.
        score_threshold: If given, only boxes whose score exceeds this scalar are kept.

    Returns:
        The int32 `indices` of the kept boxes, of shape `(*batch, max_count)`, by falling score and
        -1 past the last; and their `count`, of shape `batch`.

    Examples:
        >>> boxes = [[0, 0, 4, 4], [0, 1, 4, 4], [5, 5, 6, 6]]
        >>> xops.non_max_suppression(boxes, [0.8, 0.9, 0.3], 3)
        (Array([ 1,  2, -1], dtype=int32), Array(2, dtype=int32))
    """
    result = _non_max_suppression(boxes, scores, max_count, iou_threshold, score_threshold)
    if (value := extend.known(iou_threshold)) is not None and not 0 <= value <= 1:
        raise ValueError(f"{_OP}: `iou_threshold` must be from 0 to 1, got {value}.")
    return result


@extend.public("boxes", "scores", "iou_threshold", "score_threshold")
def _non_max_suppression(
    boxes: ArrayLike,
    scores: ArrayLike,
    max_count: int,
    iou_threshold: ArrayLike,
    score_threshold: ArrayLike | None,
) -> tuple[Array, Array]:
    boxes, scores = jnp.asarray(boxes), widen(jnp.asarray(scores))
    arguments.check_boxes(_OP, boxes)
    extend.check_real(_OP, "scores", scores)
    check_size(_OP, "max_count", max_count)
    if scores.ndim == 0 or scores.shape != boxes.shape[:-1]:
        raise ValueError(
            f"{_OP}: `boxes` and `scores` must have shapes (*batch, n, 4) and (*batch, n), got "
            f"boxes.shape={boxes.shape} and scores.shape={scores.shape}."
        )
    check_count(_OP, "the `boxes`", scores.shape[-1])
    if score_threshold is None:
        eligible = scores == scores
    else:
        eligible = scores > _scalar("score_threshold", score_threshold)
    dtype = arguments.working_dtype(boxes)
    limit = _scalar("iou_threshold", iou_threshold).astype(dtype)
    return _suppress(boxes.astype(dtype), scores, eligible, limit, max_count=max_count)


def _scalar(name: str, value: ArrayLike | None) -> Array:
    if value is None:
        raise ValueError(f"{_OP}: `{name}` must be a scalar, got None.")
    array = jnp.asarray(value)
    if array.ndim != 0:
        raise ValueError(f"{_OP}: `{name}` must be a scalar, got shape {array.shape}.")
    extend.check_real(_OP, name, array)
    return widen(array)


@extend.op("non_max_suppression", multiple_results=True)
def _suppress(
    boxes: Array, scores: Array, eligible: Array, limit: Array, *, max_count: int
) -> tuple[Array, Array]:
    if max_count == 0 or scores.shape[-1] == 0:
        return _nothing_kept(boxes, scores, max_count=max_count)
    choose = partial(_choose, limit=limit, max_count=max_count)
    for _ in scores.shape[:-1]:
        choose = jax.vmap(choose)
    indices = choose(boxes, scores, eligible)
    return indices, (indices >= 0).sum(-1, dtype=jnp.int32)


@_suppress.def_shape
def _nothing_kept(boxes: Array, scores: Array, *_: Array, max_count: int) -> tuple[Array, Array]:
    batch = scores.shape[:-1]
    return jnp.full((*batch, max_count), -1, jnp.int32), jnp.zeros(batch, jnp.int32)


@_suppress.def_sharding
def _suppress_sharding(boxes: Any, scores: Any, *_: Any, max_count: int) -> Any:
    """The batch is split like that of the boxes, or else like that of the scores."""
    first, second = (x.sharding.spec[: scores.ndim - 1] for x in (boxes, scores))
    spec = PartitionSpec(*(first if any(first) else second))
    return spec, spec


def _choose(boxes: Array, scores: Array, eligible: Array, *, limit: Array, max_count: int) -> Array:
    """The indices of the boxes to keep in one image."""
    order = jnp.argsort(scores, descending=True, stable=True, dtype=jnp.int32)
    first, second = jnp.split(boxes[order].T, 2)
    boxes = jnp.concatenate([jnp.minimum(first, second), jnp.maximum(first, second)])
    # To agree on when a loop ends, devices would communicate.
    keep = _one_at_a_time if extend.mesh_of(scores).auto_axes else _by_blocks
    places = keep(boxes, eligible[order], limit, max_count)
    return jnp.where(places >= 0, order[places], -1)


def _overlap(a: Array, b: Array, limit: Array) -> Array:
    """Whether each box of `a` overlaps each box of `b`, with the roundings of ONNX Runtime."""
    a, b = a[:, :, None], b[:, None, :]

    def area(low: Array, high: Array) -> Array:
        width, height = jnp.maximum(high - low, 0)
        return extend.exact_multiply(width, height)

    shared = area(jnp.maximum(a[:2], b[:2]), jnp.minimum(a[2:], b[2:]))
    union = area(a[:2], a[2:]) + area(b[:2], b[2:]) - shared
    return extend.exact_divide(shared, union) > limit  # Two empty boxes give NaN.


def _one_at_a_time(boxes: Array, alive: Array, limit: Array, max_count: int) -> Array:
    """Keep the best box that is left and strike out those that it overlaps, `max_count` times."""

    def keep_best(alive: Array, _: None) -> tuple[Array, Array]:
        best = lax.argmax(alive, 0, jnp.int32)
        struck = _overlap(boxes[:, best, None], boxes, limit)[0]
        later = jnp.arange(alive.size, dtype=jnp.int32) > best
        return alive & later & ~struck, jnp.where(alive[best], best, -1)

    return lax.scan(keep_best, alive, length=max_count)[1]


class _Kept(NamedTuple):
    """The boxes that are kept so far, then empty ones, and their places in the sorted order."""

    boxes: Array
    places: Array
    total: Array


def _by_blocks(boxes: Array, eligible: Array, limit: Array, max_count: int) -> Array:
    """Take the boxes a block at a time, until `max_count` are kept or none is left."""
    block = jax.core.min_dim(thresholds.SUPPRESSION_BLOCK, eligible.size)
    end = jnp.where(eligible, jnp.arange(eligible.size, dtype=jnp.int32) + 1, 0).max()
    boxes, eligible = jnp.pad(boxes, [(0, 0), (0, block)]), jnp.pad(eligible, (0, block))
    room = max_count + block

    def cut(x: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, start, block, -1)

    def take_block(state: tuple[Array, _Kept]) -> tuple[Array, _Kept]:
        start, kept = state
        candidates = cut(boxes, start)

        def strike(i: Array, alive: Array) -> Array:
            return alive & ~_overlap(cut(kept.boxes, i * block), candidates, limit).any(0)

        alive = lax.fori_loop(np.int32(0), -(-kept.total // block), strike, cut(eligible, start))
        alive = _settle(alive, jnp.triu(_overlap(candidates, candidates, limit), 1))
        seen = kept.total + running_sum(alive.astype(jnp.int32))
        slots = jnp.where(alive, seen - 1, room)
        return start + block, _Kept(
            kept.boxes.at[:, slots].set(candidates, mode="drop"),
            kept.places.at[slots].set(start + jnp.arange(block, dtype=jnp.int32), mode="drop"),
            seen[-1],
        )

    def unfinished(state: tuple[Array, _Kept]) -> Array:
        start, kept = state
        return (start < end) & (kept.total < max_count)

    zero = jnp.zeros((), jnp.int32)
    nothing = _Kept(jnp.zeros((4, room), boxes.dtype), jnp.full(room, -1, jnp.int32), zero)
    return lax.while_loop(unfinished, take_block, (zero, nothing))[1].places[:max_count]


def _settle(alive: Array, strikes: Array) -> Array:
    """The living boxes that no kept box strikes out, where only an earlier box strikes a later one.

    A guess that is right about the first `k` boxes gives one that is right about `k + 1`. So this
    ends, and usually in a few rounds.
    """

    def improve(guesses: tuple[Array, Array]) -> tuple[Array, Array]:
        _, kept = guesses
        return kept, alive & ~(kept[:, None] & strikes).any(0)

    start = jnp.zeros_like(alive), alive
    return lax.while_loop(lambda guesses: (guesses[0] != guesses[1]).any(), improve, start)[1]
