"""The layer `x * scale + offset`, and the rules that move it toward weights that can absorb it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from quant._graph import draft
from quant._graph.constant import Constant, compact
from quant._graph.draft import Operation, Value
from quant._graph.layers import (
    AveragePool,
    Layer,
    MaxPool,
    Mean,
    Pool,
    Reshape,
    Transpose,
    TransposedConv,
    Windowed,
)
from quant._graph.rewriter import ReadOnce, Rule, rule
from quant._graph.tensor import Shape
from xops.extend import Window

Terms = tuple[Constant, Constant]
"""The scale and the offset of an affine layer."""


@dataclass(frozen=True, eq=False)
class Affine(Layer):
    """`x * scale + offset`. Only drafts have this layer: `lower_affine` replaces it.

    Both terms are float64 at the rank of `x`, with size 1 on each axis along which they are equal.
    """

    label = "AFFINE"

    scale: Constant
    offset: Constant

    def shape(self, x: Shape) -> Shape:
        return np.broadcast_shapes(x, self.scale.shape, self.offset.shape)

    @property
    def varies_only_by_channel(self) -> bool:
        """Whether both terms are equal along every axis but the last."""
        return prod(self.scale.shape[:-1]) == prod(self.offset.shape[:-1]) == 1


def affine(
    x: Value, scale: ArrayLike | Constant = 1.0, offset: ArrayLike | Constant = 0.0
) -> Value:
    """`x * scale + offset`, for constants that broadcast against `x`. Plain arrays never train."""

    def term(given: ArrayLike | Constant) -> Constant:
        widened = Constant.of(given).map(lambda a: np.array(a, np.float64, ndmin=len(x.shape)))
        return widened.compact()

    return draft.apply(Affine(term(scale), term(offset)), x=x)


def broadcasts(operation: Operation[Affine]) -> bool:
    """Whether the terms make the result larger than `x`."""
    return operation.result.shape != operation.x.shape


def may_follow(first: Terms, second: Terms) -> bool:
    """Whether a second pair of terms can fold into a first, and leave rigid ones as they are."""
    (a, b), (c, d) = first, second
    factors = [(a, c), (c, a), (b, c), (c, b)]
    if any(x.is_rigid and not other.is_one for x, other in factors if not other.is_zero):
        return False
    return not any(x.is_rigid and not other.is_zero for x, other in [(b, d), (d, b)])


@rule(Reshape, Transpose, Mean, Pool)
def sink_affine(operation: Operation, read_once: ReadOnce) -> Value | None:
    """Move an affine layer past the next one, toward a layer that can fold it."""
    earlier = operation.x.made_by(Affine)
    if earlier is None or broadcasts(earlier) or not read_once(operation.x):
        return None
    terms = _after(operation, earlier.layer)
    return None if terms is None else affine(operation.but(x=earlier.x), *terms)


def skip_padding(can_skip: Callable[[Window], bool]) -> Rule:
    """The rule that finds averages whose divisor is the count of cells inside the image.

    Args:
        can_skip: Whether the format has a pool that skips a window's padding.
    """

    @rule(Affine)
    def skip(operation: Operation[Affine], read_once: ReadOnce) -> Value | None:
        pool, scale = operation.x.made_by(AveragePool), operation.layer.scale
        if pool is None or not pool.layer.count_include_pad or not read_once(operation.x):
            return None
        if not _varies_in_space(scale) or scale.trains:
            return None
        window = pool.layer.window
        share_inside = window.counts() / prod(window.shape)
        scale = Constant.of(compact(scale.values * share_inside[None, :, :, None], rtol=1e-6))
        if _varies_in_space(scale) or not can_skip(window):
            return None
        skipping = pool.but(replace(pool.layer, count_include_pad=False))
        return affine(skipping, scale, operation.layer.offset)

    return skip


def is_padded(layer: Layer) -> bool:
    """Whether a layer reads zeros beside the cells of its input."""
    if isinstance(layer, TransposedConv):  # It has zeros between its input's cells.
        return True
    return isinstance(layer, Windowed) and bool(np.any(layer.window.padding))


def _after(operation: Operation, before: Affine) -> Terms | None:
    """The terms that do after an operation what an affine layer does before it, if any do."""
    layer, scale, offset = operation.layer, before.scale, before.offset
    if isinstance(layer, Transpose):
        transpose = partial(np.transpose, axes=layer.permutation)
        return scale.map(transpose), offset.map(transpose)
    if isinstance(layer, Reshape):
        scale, offset = _reshaped(scale, operation), _reshaped(offset, operation)
        along_batch = any(prod(term.shape[:1]) > 1 for term in (scale, offset))
        return None if along_batch else (scale, offset)

    axes = layer.axes if isinstance(layer, Mean) else (1, 2)
    if any(term.shape[axis] > 1 for term in (scale, offset) for axis in axes):
        return None
    if isinstance(layer, MaxPool) and (scale.values < 0).any():
        return None
    return None if is_padded(layer) and not offset.is_zero else (scale, offset)


def _reshaped(term: Constant, reshape: Operation) -> Constant:
    if term.values.size == 1:
        return term.map(np.squeeze)
    before, after = reshape.x.shape, reshape.result.shape
    return term.map(lambda a: np.broadcast_to(a, before).reshape(after)).compact()


def _varies_in_space(term: Constant) -> bool:
    return prod(term.shape[1:3]) > 1
