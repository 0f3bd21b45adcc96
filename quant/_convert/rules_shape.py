"""Rules for primitives that only move values."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quant._convert import draft
from quant._convert.activations import Views
from quant._convert.draft import Step, Unsupported
from quant._convert.tracing import Node
from quant._convert.views import View, spread
from quant._model.graph import Shape


def _transpose(node: Node, view: Views) -> View:
    axes = {old: new for new, old in enumerate(node.params["permutation"])}
    return view(node.inputs[0]).renamed(axes, node.shape)


def _squeeze(node: Node, view: Views) -> View:
    return view(node.inputs[0]).without(node.params["dimensions"])


def _broadcast(node: Node, view: Views) -> View:
    axes = dict(enumerate(node.params["broadcast_dimensions"]))
    return view(node.inputs[0]).renamed(axes, node.shape)


def _reshape(node: Node, view: Views) -> View | None:
    x = view(node.inputs[0])
    if node.params.get("dimensions") is not None:
        return None
    old, new = ([i for i, n in enumerate(shape) if n != 1] for shape in (x.shape, node.shape))
    if spread(x.shape, old, 1) == spread(node.shape, new, 1):
        return x.renamed(dict(zip(old, new, strict=True)), node.shape)
    examples = x.shape[x.batch] // x.step.shape[0]
    if old[0] != x.batch or node.shape[new[0]] % examples:
        raise Unsupported("it mixes the batch with other axes, and a model runs each example alone")
    shape = (node.shape[new[0]] // examples, *node.shape[new[0] + 1 :])
    step = draft.reshape(x.dense().arranged(old), shape)
    return View(step, list(range(new[0], len(node.shape))), node.shape)


def _pad(node: Node, view: Views) -> View:
    (operand, fill), config = node.inputs, node.params["padding_config"]
    if not fill.is_constant or fill.value != 0 or any(min(c) < 0 or c[2] for c in config):
        raise Unsupported("only padding the edges with zeros has an int8 layer")
    x, axes = view(operand).dense(), [i for i, entry in enumerate(config) if any(entry)]
    x.off_batch(axes, "pads")
    order = x.order_with(axes)
    widths = spread([(int(low), int(high)) for low, high, _ in config], order, (0, 0))
    return View(draft.pad(x.arranged(order), widths), order, node.shape)


def _concatenate(node: Node, view: Views) -> View:
    return _join([view(x) for x in node.inputs], node.params["dimension"], node.shape)


def _stack(node: Node, view: Views) -> View:
    axis, rank = node.params["axis"], len(node.shape) - 1
    axes = {i: i + (i >= axis) for i in range(rank)}
    shape = (*node.shape[:axis], 1, *node.shape[axis + 1 :])
    return _join([view(x).renamed(axes, shape) for x in node.inputs], axis, node.shape)


def _tile(node: Node, view: Views) -> View:
    x = view(node.inputs[0])
    for axis, count in enumerate(node.params["reps"]):
        shape = (*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :])
        if x.shape[axis] == 1:
            x = replace(x, shape=shape)
        elif count > 1:
            x = _join([x] * count, axis, shape)
    return x


def _join(parts: Sequence[View], axis: int, joined: Shape) -> View:
    parts = [part.dense() for part in parts]
    parts[0].off_batch([axis], "joins along")
    order = parts[0].order_with([axis])
    steps, position = [part.arranged(order) for part in parts], order.index(axis)
    shape = list(steps[0].shape)
    shape[position] = int(np.sum([step.shape[position] for step in steps]))
    options = {"axis": position, "activation": None}
    return View(Step("CONCATENATION", steps, tuple(shape), options), order, joined)


def _same_values(node: Node, view: Views) -> View | None:
    """A slice of everything, or indices in another integer dtype."""
    x = node.inputs[0]
    integers = x.dtype.kind == node.dtype.kind == "i" and node.dtype.itemsize >= 4
    return view(x) if x.shape == node.shape and (node.op == "slice" or integers) else None


RULES = [
    ({"transpose"}, _transpose),
    ({"squeeze"}, _squeeze),
    ({"broadcast_in_dim"}, _broadcast),
    ({"reshape"}, _reshape),
    ({"pad"}, _pad),
    ({"concatenate"}, _concatenate),
    ({"stack"}, _stack),
    ({"tile"}, _tile),
    ({"slice", "convert_element_type"}, _same_values),
]
