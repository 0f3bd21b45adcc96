"""Rules that drop a layer that does nothing, or fuse two neighbours into one."""

from dataclasses import replace

import numpy as np

from quant._graph import draft
from quant._graph.constant import would_train_a_table
from quant._graph.draft import Operation, Value
from quant._graph.layers import (
    AveragePool,
    Binary,
    Conv,
    Dense,
    DepthwiseConv,
    Layer,
    MaxPool,
    Mean,
    Pad,
    Pool,
    Quantize,
    Relu,
    Relu6,
    ReluMinusOneToOne,
    Reshape,
    Transpose,
    Weighted,
    Windowed,
)
from quant._graph.passes.affine import Affine, affine, may_follow
from quant._graph.passes.weights import weighted, weights_of
from quant._graph.rewriter import ReadOnce, rule
from quant._ops.core.results import Activation
from xops.extend import Window

_ACTIVATIONS: dict[type[Layer], Activation] = {
    Relu: "relu",
    Relu6: "relu6",
    ReluMinusOneToOne: "relu_n1_to_1",
}


@rule(Affine, Pool, Reshape)
def drop_identity(operation: Operation, _: ReadOnce) -> Value | None:
    """Drop a layer whose result is its operand."""
    layer = operation.layer
    if operation.result.shape != operation.x.shape:
        return None
    if isinstance(layer, Affine) and not (layer.offset.is_zero and layer.scale.is_one):
        return None
    if isinstance(layer, Pool) and not layer.window.shape == layer.window.strides == (1, 1):
        return None
    return operation.x


@rule(Affine)
def _merge_affines(second: Operation[Affine], _: ReadOnce) -> Value | None:
    if (first := second.x.made_by(Affine)) is None:
        return None
    a, b, c, d = first.layer.scale, first.layer.offset, second.layer.scale, second.layer.offset
    if would_train_a_table(a, c) or (not b.is_zero and would_train_a_table(b, c, d)):
        return None
    if not may_follow((a, b), (c, d)):
        return None
    merged = affine(first.x, a * c, b * c + d)
    # Terms that cancel may no longer broadcast `x`.
    return merged if merged.shape == second.result.shape else None


@rule(Reshape)
def _merge_reshapes(second: Operation[Reshape], _: ReadOnce) -> Value | None:
    if (first := second.x.made_by(Reshape)) is None:
        return None
    return draft.reshape(first.x, second.result.shape)


@rule(Pad)
def _merge_pads(second: Operation[Pad], read_once: ReadOnce) -> Value | None:
    if (first := second.x.made_by(Pad)) is None or not read_once(second.x):
        return None
    return draft.pad(first.x, np.add(first.layer.widths, second.layer.widths).tolist())


@rule(Mean)
def _merge_means(second: Operation[Mean], read_once: ReadOnce) -> Value | None:
    first = second.x.made_by(Mean)
    if first is None or not first.layer.keep_dims or not read_once(second.x):
        return None
    axes = tuple(sorted({*first.layer.axes, *second.layer.axes}))
    return second.but(replace(second.layer, axes=axes), x=first.x)


@rule(Pool)
def _merge_pools(second: Operation[Pool], read_once: ReadOnce) -> Value | None:
    """Two pools in a row whose windows tile their inputs are one pool with larger tiles."""
    first = second.x.made_by(type(second.layer))
    if first is None or first.layer.activation or not read_once(second.x):
        return None
    windows = first.layer.window, second.layer.window
    if any(np.any(window.padding) or window.shape != window.strides for window in windows):
        return None
    tiles = np.multiply(windows[0].shape, windows[1].shape).tolist()
    window = Window.over("convert", first.x.shape, tiles)
    return second.but(replace(second.layer, window=window), x=first.x)


MERGE_NEIGHBOURS = (_merge_affines, _merge_reshapes, _merge_pads, _merge_means, _merge_pools)
"""Each merges two layers of one type in a row."""


@rule(Conv, DepthwiseConv, AveragePool)
def absorb_pad(operation: Operation[Windowed], _: ReadOnce) -> Value | None:
    """Make the zeros around a layer's images its own padding."""
    layer, pad = operation.layer, operation.x.made_by(Pad)
    if pad is None or (isinstance(layer, AveragePool) and not layer.count_include_pad):
        return None
    batch, *spatial, channels = pad.layer.widths
    if any(batch) or any(channels):
        return None
    old = layer.window
    padding = np.add(old.padding, spatial).tolist()
    window = Window.over("convert", pad.x.shape, old.shape, old.strides, padding, old.dilation)
    return operation.but(replace(layer, window=window), x=pad.x)


@rule(Dense)
def absorb_layout(dense: Operation[Dense], _: ReadOnce) -> Value | None:
    """Drop a reshape or a transpose before a dense layer, by reordering its weights."""
    layout = dense.x.made_by(Reshape, Transpose)
    if layout is None or dense.layer.keep_num_dims or layout.x.shape[0] != 1:
        return None
    weights = weights_of(dense)
    if isinstance(layout.layer, Transpose):
        if weights.kernel.is_rigid:
            return None
        by_axis, order = (-1, *dense.x.shape[1:]), np.argsort(layout.layer.permutation)
        kernel = weights.kernel.map(lambda w: w.reshape(by_axis).transpose(order).reshape(w.shape))
        weights = replace(weights, kernel=kernel)
    return weighted(dense.layer, layout.x, weights)


@rule(*_ACTIVATIONS)
def fuse_relu(relu: Operation, read_once: ReadOnce) -> Value | None:
    """Make a relu the activation of a layer that rescales its result anyway."""
    earlier = relu.x.made_by(Weighted, Binary)
    if earlier is None or earlier.layer.activation or not read_once(relu.x):
        return None
    return earlier.but(replace(earlier.layer, activation=_ACTIVATIONS[type(relu.layer)]))


@rule(*_ACTIVATIONS)
def hoist_relu(relu: Operation, read_once: ReadOnce) -> Value | None:
    """Move a relu before a layer that it commutes with, toward one that can fuse it."""
    earlier = relu.x.made_by(Reshape, Transpose, MaxPool)
    if isinstance(relu.layer, Relu):  # Zero is a code of any parameters, and six may not be.
        earlier = earlier or relu.x.made_by(Quantize)
    if earlier is None or not read_once(relu.x):
        return None
    return earlier.but(x=relu.but(x=earlier.x))
