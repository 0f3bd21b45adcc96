"""Rules for pools and resizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from jax.extend import core

from quant._convert.activations import Views
from quant._convert.draft import Step, Unsupported, affine
from quant._convert.tracing import Node, Tracing
from quant._convert.views import Order, View, constant_in
from quant._ops.sampling import Axis

Geometry = Mapping[int, tuple[int, int, int, tuple[int, int]]]
"""For each axis that a window slides along: its width, stride, dilation and padding."""

_STILL = (1, 1, 1, (0, 0))
# LiteRT's `align_corners` and `half_pixel_centers`.
_SAMPLINGS = [(False, True), (False, False), (True, False)]


def window_options(x: Step, order: Order, geometry: Geometry) -> tuple[dict[str, Any], list[int]]:
    """The options of a window layer over the images `x`, and its output's height and width."""
    rows = [geometry.get(i, _STILL) if i is not None else _STILL for i in order[1:3]]
    window, strides, dilation = (tuple(int(row[i]) for row in rows) for i in (0, 1, 2))  # type: ignore[arg-type]
    pads = tuple((int(low), int(high)) for *_, (low, high) in rows)
    if np.min(pads) < 0:
        raise Unsupported("negative padding has no int8 layer")
    spans = (np.array(window) - 1) * dilation + 1
    size = (np.sum(pads, 1) + x.shape[1:3] - spans) // strides + 1
    options = {"window": window, "strides": strides, "dilation": dilation, "pads": pads}
    return options | {"activation": None}, size.tolist()


def sliding_axes(node: Node) -> Geometry:
    """The geometry of one of xops's window primitives."""
    axes = node.params["spatial"]
    if not all(hasattr(axis, "stride") for axis in axes):
        raise Unsupported(
            "an adaptive pool converts only where the output size divides the input's"
        )
    return {
        len(node.shape) + a.dim: (a.width, a.stride, a.dilation, (a.before, max(a.reach[1], 0)))
        for a in axes
    }


def _pool(kind: str, x: View, geometry: Geometry, shape: Sequence[int]) -> View:
    """A maximum, or an average that counts the padding as zeros."""
    geometry = {axis: entry for axis, entry in geometry.items() if entry != _STILL}
    x = x.dense()
    order = x.images(list(geometry))
    source = x.arranged(order)
    options, size = window_options(source, order, geometry)
    if any(
        d > 1 and k > 1 for d, k in zip(options.pop("dilation"), options["window"], strict=True)
    ):
        raise Unsupported("dilated pools have no int8 layer")
    step = Step(kind, [source], (source.shape[0], *size, source.shape[3]), options)
    return View(step, order, tuple(shape))


def _window_sum(x: View, geometry: Geometry, shape: Sequence[int], counts: Any = 1.0) -> View:
    mean = _pool("AVERAGE_POOL_2D", x, geometry, shape)
    cells = prod(width for width, *_ in geometry.values())
    scale = constant_in(mean.order, cells / np.array(counts, ndmin=len(shape)))
    return mean.of(affine(mean.step, scale))


def _reduce_window(node: Node, view: Views) -> View:
    p = node.params
    if set(p["base_dilation"]) - {1}:
        raise Unsupported("pools of a dilated input have no int8 layer")
    columns = p["window_dimensions"], p["window_strides"], p["window_dilation"], p["padding"]
    x, geometry = view(node.inputs[0]), dict(enumerate(zip(*columns, strict=True)))
    if node.op == "reduce_window_max":
        return _pool("MAX_POOL_2D", x, geometry, node.shape)
    return _window_sum(x, geometry, node.shape)


def _reduce_window_by_function(node: Node, view: Views) -> View | None:
    """JAX has primitives for `lax.add` and `lax.max`, but not for `jnp.maximum` or a lambda."""
    if len(node.inputs) != 2 or not node.inputs[1].is_constant:
        return None
    body = Tracing(core.ClosedJaxpr(node.params["jaxpr"], node.params["consts"]))
    (result,) = body.outputs
    name = {("add", 0): "sum", ("max", -np.inf): "max"}.get(
        (result.op, float(node.inputs[1].value))
    )
    if name is None or set(result.inputs) != set(body.inputs):
        return None
    return _reduce_window(replace(node, op=f"reduce_window_{name}"), view)


def _xops_pool(node: Node, view: Views) -> View:
    x, geometry = view(node.inputs[0]), sliding_axes(node)
    if node.op == "xops_max_pool":
        return _pool("MAX_POOL_2D", x, geometry, node.shape)
    counts = prod(
        np.maximum(axis.counts(node.params["include_pad"]), 1).reshape(-1, *[1] * (-1 - axis.dim))
        for axis in node.params["spatial"]
    )
    return _window_sum(x, geometry, node.shape, counts)


def _blocks(node: Node, view: Views) -> View | None:
    """A pool spelled as a reshape that splits axes into blocks, and a reduction over those."""
    (split,), axes = node.inputs, node.params["axes"]
    if split.op != "reshape" or split.params.get("dimensions") is not None or 0 in axes:
        return None
    kept = [i for i in range(len(split.shape)) if i not in axes]
    if any(i - 1 in axes for i in axes):
        return None
    widths = [split.shape[i + 1] if i + 1 in axes else 1 for i in kept]
    (whole,) = split.inputs
    if tuple(np.multiply(node.shape, widths)) != whole.shape:
        return None
    x, geometry = view(whole), {i: (k, k, 1, (0, 0)) for i, k in enumerate(widths) if k > 1}
    if all(node.shape[i] == 1 for i in geometry) or not _fits_images(x, list(geometry)):
        return None
    if node.op == "reduce_max":
        return _pool("MAX_POOL_2D", x, geometry, node.shape)
    return _window_sum(x, geometry, node.shape)


def _fits_images(x: View, axes: Sequence[int]) -> bool:
    try:
        x.images(axes)
    except Unsupported:
        return False
    return True


def _global_max(node: Node, view: Views) -> View:
    x, axes = view(node.inputs[0]), node.params["axes"]
    x.off_batch(axes, "reduces")
    geometry = {i: (x.shape[i], 1, 1, (0, 0)) for i in axes}
    shape = [1 if i in axes else n for i, n in enumerate(x.shape)]
    return _pool("MAX_POOL_2D", x, geometry, shape).without(axes)


def _resample(x: View, axis: int, weights: np.ndarray) -> View | None:
    """A resize along one axis, if one of LiteRT's takes these `(output, input)` weights."""
    output, size = weights.shape
    cells, found = np.eye(size, dtype=np.float32), {}
    for flags in _SAMPLINGS:
        sampling = Axis(axis, size, output, *flags)
        low, high, share = sampling.float32_weights()
        linear = cells[low] + share[:, None] * (cells[high] - cells[low])
        found["RESIZE_NEAREST_NEIGHBOR", flags] = cells[sampling.nearest_by_multiplying()]
        found["RESIZE_BILINEAR", flags] = linear
    matches = [key for key, own in found.items() if np.allclose(own, weights, rtol=0, atol=1e-4)]
    x = x.dense()
    if not matches or not _fits_images(x, [axis]):
        return None
    order = x.images([axis])
    source = x.arranged(order)
    shape = tuple(output if i == axis else n for i, n in zip(order, source.shape, strict=True))
    step = Step("resize", [source], shape, {"matches": matches})
    return View(step, order, (*x.shape[:axis], output, *x.shape[axis + 1 :]))


def _xops_resize(node: Node, view: Views) -> View:
    x = view(node.inputs[0])
    for axis in node.params["spatial"]:
        indices, shares = axis.table()
        weights = np.zeros((axis.output, axis.size))
        np.add.at(weights, (np.arange(axis.output)[:, None], indices), shares)
        resized = _resample(x, len(node.shape) + axis.dim, weights)
        if resized is None:
            raise Unsupported("only nearest and linear resizes of images, as LiteRT samples them")
        x = resized
    return x


def _resize_layer(node: Node, view: Views) -> View | None:
    """RESIZE_NEAREST_NEIGHBOR of a loaded float model."""
    x: View | None = view(node.inputs[0])
    for axis in node.params["grid"]:
        weights = np.eye(axis.size)[axis.nearest_by_multiplying()]
        x = x and _resample(x, len(node.params.get("vmaps", ())) + axis.dim, weights)
    return x


def _resize_by_matrix(node: Node, view: Views) -> View | None:
    """How `jax.image.resize` interpolates."""
    (contracting, batched), left = node.params["dimension_numbers"], node.inputs[1].is_constant
    flip = 1 if left else -1
    (operand, matrix), (axes, matrix_axes) = node.inputs[::flip], contracting[::flip]
    if not matrix.is_constant or len(matrix.shape) != 2 or len(axes) != 1 or batched[0]:
        return None
    weights = np.moveaxis(np.asarray(matrix.value, np.float32), matrix_axes[0], 1)
    if (
        not np.allclose(weights.sum(1), 1)
        or (x := _resample(view(operand), axes[0], weights)) is None
    ):
        return None
    others = [i for i in range(len(node.shape)) if i != axes[0]]
    placed = [*others, *axes] if left else [*axes, *others]
    return x.renamed({old: new for new, old in enumerate(placed)}, node.shape)


def _resize_by_gather(node: Node, view: Views) -> View | None:
    (operand, indices), numbers = node.inputs, node.params["dimension_numbers"]
    if not indices.is_constant or len(indices.shape) != 2 or len(numbers.start_index_map) != 1:
        return None
    (axis,), cells = numbers.start_index_map, np.asarray(indices.value)[:, 0]
    others = tuple(i for i in range(len(operand.shape)) if i != axis)
    whole = all(node.params["slice_sizes"][i] == operand.shape[i] for i in others)
    if not whole or tuple(numbers.offset_dims) != others:
        return None
    return _resample(view(operand), axis, cells[:, None] == np.arange(operand.shape[axis]))


def repeated(node: Node) -> tuple[Node, dict[int, int]] | None:
    """The operand and the count on each axis, if `node` is how `jnp.repeat` repeats it."""
    if node.op != "reshape" or (spread := node.inputs[0]).op != "broadcast_in_dim":
        return None
    (source,) = spread.inputs
    axes = list(spread.params["broadcast_dimensions"])
    if len(source.shape) == len(spread.shape) and source.op == "broadcast_in_dim":
        axes, (source,) = list(source.params["broadcast_dimensions"]), source.inputs
    if len(axes) != len(node.shape) or not axes or axes[0] != 0:
        return None
    ends = [*axes[1:], len(spread.shape)]
    counts = [prod(spread.shape[start + 1 : end]) for start, end in zip(axes, ends, strict=True)]
    if tuple(np.multiply(source.shape, counts)) != node.shape:
        return None
    return source, {i: count for i, count in enumerate(counts) if count > 1}


def _resize_by_repeat(node: Node, view: Views) -> View | None:
    if (found := repeated(node)) is None:
        return None
    x: View | None = view(found[0])
    for axis, count in found[1].items():
        x = x and _resample(x, axis, np.eye(x.shape[axis]).repeat(count, 0))
    return x


RULES = [
    ({"reduce_window_sum", "reduce_window_max"}, _reduce_window),
    ({"reduce_window"}, _reduce_window_by_function),
    ({"xops_avg_pool", "xops_max_pool"}, _xops_pool),
    ({"reduce_sum", "reduce_max"}, _blocks),
    ({"reduce_max"}, _global_max),
    ({"xops_resize"}, _xops_resize),
    ({"xops_sample_nearest"}, _resize_layer),
    ({"dot_general"}, _resize_by_matrix),
    ({"gather"}, _resize_by_gather),
    ({"reshape"}, _resize_by_repeat),
]
