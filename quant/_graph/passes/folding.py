"""Folding affine layers, such as biases, batch norm and input normalization, into weights."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

import numpy as np

from quant._graph.draft import Operation, Value
from quant._graph.layers import (
    AveragePool,
    Dense,
    Layer,
    MaxPool,
    Mean,
    Pool,
    Reshape,
    Transpose,
    TransposedConv,
    Weighted,
    Windowed,
)
from quant._graph.passes.affine import Affine, affine, broadcasts, compact, has_outliers, is_one
from quant._graph.passes.weights import Weights, weighted, weights_of
from quant._graph.rewriter import ReadOnce, Rule, rule
from xops.extend import Window

Terms = tuple[np.ndarray, np.ndarray]
"""The scale and the offset of an affine layer."""


@rule(Affine)
def fold_into_earlier(operation: Operation[Affine], read_once: ReadOnce) -> Value | None:
    """Fold a bias or a batch norm into the weighted layer before it."""
    earlier, terms = operation.x.made_by(Weighted), _by_channel(operation)
    if earlier is None or terms is None or earlier.layer.activation or not read_once(operation.x):
        return None
    scale, offset = terms
    kernel, bias, learned_scale = weights_of(earlier)
    kernel = kernel * scale.reshape(-1, *[1] * (kernel.ndim - 1))
    if learned_scale is not None:
        learned_scale = learned_scale * abs(scale)
    return weighted(earlier.layer, earlier.x, Weights(kernel, bias * scale + offset, learned_scale))


@rule(Weighted)
def fold_into_later(operation: Operation[Weighted], read_once: ReadOnce) -> Value | None:
    """Fold the normalization of a weighted layer's input into that layer."""
    earlier = operation.x.made_by(Affine)
    if earlier is None or (terms := _by_input(operation.layer, earlier)) is None:
        return None
    scale, offset = terms
    kernel, bias, learned_scale = weights_of(operation)
    outputs, inputs = kernel.shape[0], kernel.shape[-1]
    if inputs > 1 and has_outliers(scale):
        return None  # As batch norm gives a dead channel, whose weights would swamp the rest.

    x = earlier.x
    if _is_padded(operation.layer) and offset.any():
        # Padding is zero after the offset, so that one addition has to stay.
        if is_one(scale) or not scale.all() or has_outliers(1 / scale):
            return None
        if not read_once(operation.x):
            return None
        x, offset = affine(x, 1, offset / scale), 0 * offset

    def like_kernel(term: np.ndarray) -> np.ndarray:
        """The entries of a term that each output channel reads, shaped like the kernel."""
        groups = term.reshape(-1, inputs)
        by_output = groups.repeat(outputs // len(groups), 0)
        return by_output.reshape(outputs, *[1] * (kernel.ndim - 2), inputs)

    if learned_scale is not None:
        factors = compact(abs(like_kernel(scale)).reshape(outputs, inputs))
        if factors.shape[1] > 1:
            return None  # The learned grid would not survive.
        learned_scale = learned_scale * factors[:, 0]
    bias = bias + (kernel * like_kernel(offset)).reshape(outputs, -1).sum(1)
    return weighted(operation.layer, x, Weights(kernel * like_kernel(scale), bias, learned_scale))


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
        if not _varies_in_space(scale):
            return None
        window = pool.layer.window
        share_inside = window.counts() / prod(window.shape)
        scale = compact(scale * share_inside[None, :, :, None], rtol=1e-6)
        if _varies_in_space(scale) or not can_skip(window):
            return None
        skipping = pool.but(replace(pool.layer, count_include_pad=False))
        return affine(skipping, scale, operation.layer.offset)

    return skip


def _after(operation: Operation, before: Affine) -> Terms | None:
    """The terms that do after an operation what an affine layer does before it, if any do."""
    layer, scale, offset = operation.layer, before.scale, before.offset
    if isinstance(layer, Transpose):
        return scale.transpose(layer.permutation), offset.transpose(layer.permutation)
    if isinstance(layer, Reshape):
        scale, offset = _reshaped(scale, operation), _reshaped(offset, operation)
        along_batch = any(term.ndim and len(term) > 1 for term in (scale, offset))
        return None if along_batch else (scale, offset)

    axes = layer.axes if isinstance(layer, Mean) else (1, 2)
    if any(term.shape[axis] > 1 for term in (scale, offset) for axis in axes):
        return None
    if isinstance(layer, MaxPool) and (scale < 0).any():
        return None
    return None if _is_padded(layer) and offset.any() else (scale, offset)


def _reshaped(term: np.ndarray, reshape: Operation) -> np.ndarray:
    if term.size == 1:
        return term.reshape(())
    return compact(np.broadcast_to(term, reshape.x.shape).reshape(reshape.result.shape))


def _by_channel(operation: Operation[Affine]) -> Terms | None:
    """The terms as vectors along the last axis, if they vary along no other."""
    layer, channels = operation.layer, operation.result.shape[-1:]
    if broadcasts(operation) or not layer.varies_only_by_channel:
        return None
    scale = np.broadcast_to(layer.scale.ravel(), channels)
    return scale, np.broadcast_to(layer.offset.ravel(), channels)


def _by_input(reader: Weighted, operation: Operation[Affine]) -> Terms | None:
    """The terms as vectors over what a weighted layer sums, if they can be."""
    if not isinstance(reader, Dense) or reader.keep_num_dims:
        return _by_channel(operation)
    if broadcasts(operation):
        return None
    layer, shape = operation.layer, operation.result.shape
    return np.broadcast_to(layer.scale, shape).ravel(), np.broadcast_to(layer.offset, shape).ravel()


def _varies_in_space(term: np.ndarray) -> bool:
    return prod(term.shape[1:3]) > 1


def _is_padded(layer: Layer) -> bool:
    if isinstance(layer, TransposedConv):  # It has zeros between its input's cells.
        return True
    return isinstance(layer, Windowed) and bool(np.any(layer.window.padding))
