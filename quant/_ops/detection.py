"""The last step of an SSD detector: boxes from their anchors, and non-maximum suppression."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import xops
from quant._arithmetic import libm, pairs
from quant._arithmetic.pairs import Pair
from quant._numerics import HUGE
from quant._tensor.gradient import graft
from quant._tensor.qarray import QArray
from xops import extend
from xops.extend import exact_divide, exact_multiply, materialize


class Picks(NamedTuple):
    """For each row of the results, its `anchor` and its `label`, and whether it is `used`."""

    anchor: Array
    label: Array
    used: Array

    def padded(self, rows: int) -> "Picks":
        """With unused rows after these, up to so many in all."""
        return Picks(*(jnp.pad(part, (0, rows - len(part))) for part in self))


class Suppression(NamedTuple):
    """Which boxes to keep.

    Attributes:
        limit: The most boxes in all.
        min_score: The least score of one.
        max_iou: The most that it may overlap a better one.
        per_class: The most boxes of one class, if a box suppresses only those of its class.
        labels: Otherwise, how many of its best classes a box gets a row for.
    """

    limit: int
    min_score: float
    max_iou: float
    per_class: int | None
    labels: int


def detect(
    encodings: Array, scores: Array, anchors: Array, scales: tuple[float, ...], rule: Suppression
) -> list[Array]:
    """Rows of boxes, of classes and of scores, which are zeros where unused, and a count of boxes.

    Args:
        encodings: `(anchors, 4)`.
        scores: `(anchors, classes)`.
        anchors: `(anchors, 4)`.
        scales: What the encodings are divided by.
        rule: What to keep.
    """
    operands = lax.stop_gradient((encodings, scores, anchors))
    boxes, anchor, label, used, count = _choose(*operands, scales=scales, rule=rule)

    def take(x: Array, *indices: Array) -> Array:
        rows = xops.gather_nd(x, jnp.stack(indices, -1))
        return jnp.where(used.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)

    rough = _corners(*_centre_and_half(take(encodings, anchor), take(anchors, anchor), scales))
    return [graft(boxes, rough), label, take(scores, anchor, label), count]


@extend.op("choose_boxes", multiple_results=True)
def _choose(
    encodings: Array, scores: Array, anchors: Array, *, scales: tuple[float, ...], rule: Suppression
) -> tuple[Array, ...]:
    """Each row's box, the three parts of `Picks`, and the count. None has a derivative."""
    boxes = _decode_boxes(encodings, anchors, scales)
    if rule.per_class is None:
        picks = _pick_by_anchor(boxes, scores, rule)
        count = picks.used[:: rule.labels].sum()
    else:
        picks = _pick_by_class(boxes, scores, rule, rule.per_class)
        count = picks.used.sum()
    anchor, label, used = picks.padded(rule.limit * rule.labels)
    return jnp.where(used[:, None], boxes[anchor], 0), anchor, label * used, used, count


def _decode_boxes(encodings: Array, anchors: Array, scales: tuple[float, ...]) -> Array:
    """Corners `(top, left, bottom, right)`.

    An anchor is `(y, x, height, width)`. An encoding, divided by `scales`, is a move in units of
    the anchor's size and the logarithms of a stretch. The runtimes work out centres and sizes in
    float64, and one bit of those can decide whether two boxes overlap too much.
    """
    zero = np.float32(0)
    inverse = pairs.constant(1 / np.array([scales], np.float64))
    high, low = map(materialize, pairs.multiply(Pair(encodings, zero), inverse))
    move, stretch = Pair(high[:, :2], low[:, :2]), Pair(high[:, 2:], low[:, 2:])
    size = Pair(anchors[:, 2:], zero)
    centre = pairs.add(pairs.multiply(move, size), Pair(anchors[:, :2], zero)).high
    half = pairs.multiply(libm.exp(stretch), size).high / 2
    # Pairs do not reach the ends of float32.
    rough_centre, rough_half = _centre_and_half(encodings, anchors, scales)
    centre = jnp.where(jnp.isfinite(centre), centre, rough_centre)
    half = jnp.where((abs(stretch.high) < 64) & jnp.isfinite(half), half, rough_half)
    return _corners(materialize(centre), materialize(half))


def _centre_and_half(
    encodings: Array, anchors: Array, scales: tuple[float, ...]
) -> tuple[Array, Array]:
    scaled, size = encodings / np.array([scales], np.float32), anchors[:, 2:]
    return scaled[:, :2] * size + anchors[:, :2], jnp.exp(scaled[:, 2:]) * size / 2


def _corners(centre: Array, half: Array) -> Array:
    return jnp.concatenate([centre - half, centre + half], 1)


def dequantize_scores(scores: QArray) -> Array:
    """The real values as LiteRT's vector loop finds them, which takes eight codes at a time.

    It scales a code and the zero point apart, so it rounds otherwise than `dequantize`.
    """
    real, params = scores.dequantize(), scores.params
    offset = exact_multiply(params.zero_point.astype(np.float32), params.scale)
    # Stored, or this product of unsigned codes would be fused with the subtraction.
    apart = materialize(exact_multiply(scores.values.astype(jnp.float32), params.scale)) - offset
    position = lax.iota(jnp.int32, real.size).reshape(real.shape)
    return graft(jnp.where(position < real.size // 8 * 8, apart, real), real)


@extend.classic_scan()
def _pick_by_class(boxes: Array, scores: Array, rule: Suppression, per_class: int) -> Picks:
    """The best boxes, where a box suppresses only those of its class.

    Among equal scores the lowest class comes first, and then the lowest anchor.
    """
    scores = scores.T
    live = jnp.where(scores >= np.float32(rule.min_score), jnp.maximum(scores, -HUGE), -jnp.inf)
    corners = boxes.T
    areas = _area(corners[:2], corners[2:])

    def pick(carry: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], Picks]:
        live, best, taken = carry
        label = lax.argmax(best, 0, jnp.int32)
        row = live[label]
        anchor = lax.argmax(row, 0, jnp.int32)
        dropped = _overlaps(corners, areas, anchor) > np.float32(rule.max_iou)
        dropped |= (lax.iota(jnp.int32, len(row)) == anchor) | (taken[label] + 1 >= per_class)
        row = jnp.where(dropped, -jnp.inf, row)
        carry = live.at[label].set(row), best.at[label].set(row.max()), taken.at[label].add(1)
        return carry, Picks(anchor, label, best[label] > -jnp.inf)

    best = live.max(1)
    start: tuple[Array, ...] = live, best, jnp.zeros_like(best, jnp.int32)
    return lax.scan(pick, start, length=min(rule.limit, scores.size))[1]


def _pick_by_anchor(boxes: Array, scores: Array, rule: Suppression) -> Picks:
    """The best boxes by their best class, each in a run of rows for its best classes."""
    labels = rule.labels
    scores = jnp.where(jnp.isnan(scores), -jnp.inf, scores)
    anchor, _, used = _pick_by_class(boxes, scores.max(1, keepdims=True), rule, rule.limit)
    ranked = min(labels, scores.shape[1])
    label = jax.vmap(lambda row: _partial_sort(row, ranked))(scores[anchor])
    label = jnp.pad(label, [(0, 0), (0, labels - ranked)])
    used = used[:, None] & (np.arange(labels)[None] < ranked)
    return Picks(anchor.repeat(labels), label.ravel(), used.ravel())


def _area(low: Array, high: Array) -> Array:
    height, width = jnp.maximum(high - low, 0)
    return exact_multiply(height, width)


def _overlaps(corners: Array, areas: Array, anchor: Array) -> Array:
    """Each box's intersection over union with one of them. Two empty boxes give NaN."""
    own = corners[:, anchor, None]
    shared = _area(jnp.maximum(corners[:2], own[:2]), jnp.minimum(corners[2:], own[2:]))
    return exact_divide(shared, areas[anchor] + areas - shared)


@extend.classic_scan()
def _partial_sort(values: Array, count: int) -> Array:
    """The indices of the `count` largest of a vector, largest first.

    LiteRT takes the first maximum if it wants one. For more it calls `std::partial_sort`, whose
    order among equal values depends on its steps. These are the steps of libstdc++: make a heap
    of the first values with the least on top, let each larger value replace the top, and empty
    the heap from the top.
    """
    if count == 1:
        return lax.argmax(values, 0, jnp.int32)[None]

    def sink(heap: Array, index: Array, hole: Array | int, size: Array | int) -> Array:
        """Put `index` into the first `size` places of the heap, at `hole` or below it."""
        for _ in range(count.bit_length() - 1):
            left, right = 2 * hole + 1, 2 * hole + 2
            goes_left = (right >= size) | (values[heap[right]] > values[heap[left]])
            child = jnp.where(goes_left, left, right)
            rises = (child < size) & (values[heap[child]] <= values[index])
            heap = heap.at[hole].set(heap[child])
            hole = jnp.where(rises, child, hole)
        return heap.at[hole].set(index)

    def settle(heap: Array, parent: Array) -> tuple[Array, None]:
        return sink(heap, heap[parent], parent, count), None

    def offer(heap: Array, index: Array) -> tuple[Array, None]:
        return jnp.where(values[index] > values[heap[0]], sink(heap, index, 0, count), heap), None

    def remove_top(heap: Array, last: Array) -> tuple[Array, None]:
        return sink(heap, heap[last], 0, last).at[last].set(heap[0]), None

    # Inside `shard_map`, the zeros give the loops' carry the type of `values`.
    indices = lax.iota(jnp.int32, len(values)) + jnp.zeros_like(values, jnp.int32)
    heap, _ = lax.scan(settle, indices[:count], indices[: count // 2], reverse=True)
    heap, _ = lax.scan(offer, heap, indices[count:])
    heap, _ = lax.scan(remove_top, heap, indices[1:count], reverse=True)
    return heap
