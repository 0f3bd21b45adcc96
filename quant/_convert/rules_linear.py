"""Rules for convolutions and matrix products."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from quant._convert import draft
from quant._convert.activations import Views
from quant._convert.draft import Step, Unsupported
from quant._convert.rules_windows import repeated, sliding_axes, window_options
from quant._convert.tracing import Node
from quant._convert.views import View, spread


def _dot(node: Node, view: Views) -> View:
    (contracting, batched), left = node.params["dimension_numbers"], node.inputs[1].is_constant
    if not any(x.is_constant for x in node.inputs):
        raise Unsupported("both operands depend on the input, and one must be constant weights")
    if batched[0]:
        raise Unsupported("its weights have a batch axis")
    flip = 1 if left else -1
    (operand, matrix), (summed, matrix_summed) = node.inputs[::flip], contracting[::flip]
    x = view(operand).dense()
    x.off_batch(summed, "sums over")

    # Summing in the tensor's own order spares a transpose.
    inner = [i for i in x.order_with(summed) if i in summed]
    rows = [x.batch, *(i for i in x.order[1:] if i not in summed and x.size(i) > 1)]
    columns = [i for i in range(len(matrix.shape)) if i not in matrix_summed]
    layout = columns + [matrix_summed[summed.index(i)] for i in inner]
    sizes, units = spread(matrix.shape, columns, 1), [x.size(i) for i in rows]
    width = prod(map(x.size, inner))

    source, flat = x.arranged(rows + inner), units == [1]
    source = source if flat else draft.reshape(source, [*units, width])
    options = {"activation": None, "keep_num_dims": not flat}
    step = Step("FULLY_CONNECTED", [source], (*units, prod(sizes)), options)
    _give_weights(step, matrix, lambda w: w.transpose(layout).reshape(-1, width))

    free = [i for i in range(len(x.shape)) if i not in summed]
    row_start, column_start = (0, len(free)) if left else (len(columns), 0)
    order: list[int | None] = [row_start + free.index(i) for i in rows if i is not None]
    # A product with a vector keeps its one channel, so that a bias can still fold.
    order += range(column_start, column_start + len(columns)) or [None]
    return View(draft.reshape(step, [*units, *(sizes or [1])]), order, node.shape)


def _conv(node: Node, view: Views) -> View:
    (operand, kernel), params = node.inputs, node.params
    (batch, channels, *axes), (outputs, inputs, *window), result = params["dimension_numbers"]
    if set(params["lhs_dilation"]) - {1} or params["batch_group_count"] != 1:
        raise Unsupported("transposed and batch-grouped convolutions have no int8 layer")
    geometry = zip(
        spread(kernel.shape, window, 1),
        params["window_strides"],
        params["rhs_dilation"],
        params["padding"],
        strict=True,
    )
    x = view(operand).dense()
    step = _convolution(
        x,
        [batch, *axes, channels],
        dict(zip(axes, geometry, strict=True)),
        kernel,
        lambda w: w.transpose(outputs, *window, inputs),
    )
    return View(step, [result[0], *[None, None, *result[2:]][-2:], result[1]], node.shape)


def _depthwise(node: Node, view: Views) -> View:
    (operand, kernel), rank = node.inputs, len(node.shape)
    if any(mapped[1] for mapped in node.params.get("vmaps", ())):
        raise Unsupported("its kernel differs along the batch")
    geometry = sliding_axes(node)
    channels = rank - 1 if rank - 1 not in geometry else min(geometry) - 1
    if (found := repeated(operand)) and list(found[1]) == [channels]:  # A depth multiplier.
        operand = found[0]
    x = view(operand).dense()
    axes = [x.batch, *geometry, channels]
    step = _convolution(x, axes, geometry, kernel, lambda w: np.moveaxis(w, -1, 0))
    return View(step, [x.batch, *[None, *geometry][-2:], channels], node.shape)


def _convolution(
    x: View, axes: Sequence[int], geometry: Any, kernel: Node, layout: Callable[..., np.ndarray]
) -> Step:
    """`layout` puts the kernel in the order (out, *window, in)."""
    if not kernel.is_constant:
        raise Unsupported("its kernel depends on the input")
    if len(geometry) > 2:
        raise Unsupported("convolutions take at most two spatial axes")
    x.off_batch(axes[1:], "convolves along")
    order = [axes[0], *[None, None, *geometry][-2:], axes[-1]]
    if any(i not in order and x.size(i) > 1 for i in x.order):
        raise Unsupported("it has several batch axes. Reshape them into one")
    source = x.arranged(order)
    options, size = window_options(source, order, geometry)
    window, step = options.pop("window"), Step("CONV_2D", [source], (), options)
    _give_weights(step, kernel, lambda w: layout(w).reshape(len(layout(w)), *window, -1))
    step.shape = (source.shape[0], *size, len(step.weights))
    if step.weights.shape[3] == 1 and source.shape[3] > 1:
        step.kind = "DEPTHWISE_CONV_2D"
        options["depth_multiplier"] = step.shape[3] // source.shape[3]
    return step


def _give_weights(step: Step, weights: Node, layout: Callable[..., np.ndarray]) -> None:
    step.weights = layout(np.asarray(weights.value, np.float32))
    step.bias = np.zeros(len(step.weights))
    if not np.isfinite(step.weights).all():
        raise Unsupported("its weights hold NaN or infinity")
    if weights.steps is not None:
        steps = draft.compact(layout(weights.steps).reshape(len(step.weights), -1))
        if np.isnan(steps).any() or steps.shape[1] > 1:
            raise Unsupported(
                "its fake-quantized weights must be symmetric, with one scale for the tensor or "
                "for each output channel. Calibrate them with `symmetric=True`"
            )
        step.steps = np.broadcast_to(steps[:, 0], step.bias.shape)


RULES = [
    ({"dot_general"}, _dot),
    ({"conv_general_dilated"}, _conv),
    ({"xops_depthwise_conv"}, _depthwise),
]
