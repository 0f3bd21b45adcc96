"""Rules for primitives that only move values."""

from collections.abc import Sequence
from dataclasses import replace

from quant._convert.errors import Unsupported
from quant._convert.rules.registry import ViewOf, recognizes
from quant._convert.tracing import Traced
from quant._convert.views import View, pick
from quant._graph import draft, layers
from quant._graph.tensor import Shape


@recognizes("transpose")
def _transpose(array: Traced, view_of: ViewOf) -> View:
    axes = {old: new for new, old in enumerate(array.params["permutation"])}
    return view_of(array.operands[0]).renamed(axes, array.shape)


@recognizes("squeeze")
def _squeeze(array: Traced, view_of: ViewOf) -> View:
    return view_of(array.operands[0]).without(array.params["dimensions"])


@recognizes("broadcast_in_dim")
def _broadcast(array: Traced, view_of: ViewOf) -> View:
    axes = dict(enumerate(array.params["broadcast_dimensions"]))
    return view_of(array.operands[0]).renamed(axes, array.shape)


@recognizes("reshape")
def _reshape(array: Traced, view_of: ViewOf) -> View | None:
    x = view_of(array.operands[0])
    if array.params.get("dimensions") is not None:
        return None
    old, new = _wide_axes(x.shape), _wide_axes(array.shape)
    if pick(x.shape, old, 1) == pick(array.shape, new, 1):
        return x.renamed(dict(zip(old, new, strict=True)), array.shape)
    examples, batch = x.shape[x.batch] // x.value.shape[0], new[0]
    if old[0] != x.batch or array.shape[batch] % examples:
        raise Unsupported("it mixes the batch with other axes, and a model runs each example alone")
    shape = (array.shape[batch] // examples, *array.shape[batch + 1 :])
    reshaped = draft.reshape(x.dense().arranged(old), shape)
    return View(reshaped, list(range(batch, array.ndim)), array.shape)


@recognizes("pad")
def _pad(array: Traced, view_of: ViewOf) -> View:
    (operand, fill), config = array.operands, array.params["padding_config"]
    only_edges = all(
        before >= 0 and after >= 0 and not between for before, after, between in config
    )
    if not fill.is_constant or fill.value != 0 or not only_edges:
        raise Unsupported("only padding the edges with zeros has an int8 layer")
    x, axes = view_of(operand).dense(), [axis for axis, entry in enumerate(config) if any(entry)]
    x.refuse_batch_in(axes, "pads")
    order = x.order_with(axes)
    widths = pick([(before, after) for before, after, _ in config], order, (0, 0))
    return View(draft.pad(x.arranged(order), widths), order, array.shape)


@recognizes("concatenate")
def _concatenate(array: Traced, view_of: ViewOf) -> View:
    return _join([view_of(x) for x in array.operands], array.params["dimension"], array.shape)


@recognizes("stack")
def _stack(array: Traced, view_of: ViewOf) -> View:
    axis = array.params["axis"]
    axes = {i: i + (i >= axis) for i in range(array.ndim - 1)}
    shape = (*array.shape[:axis], 1, *array.shape[axis + 1 :])
    return _join([view_of(x).renamed(axes, shape) for x in array.operands], axis, array.shape)


@recognizes("tile")
def _tile(array: Traced, view_of: ViewOf) -> View:
    x = view_of(array.operands[0])
    for axis, count in enumerate(array.params["reps"]):
        shape = (*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :])
        if x.shape[axis] == 1:
            x = replace(x, shape=shape)
        elif count > 1:
            x = _join([x] * count, axis, shape)
    return x


@recognizes("slice")
def _whole_slice(array: Traced, view_of: ViewOf) -> View | None:
    (x,) = array.operands
    return view_of(x) if x.shape == array.shape else None


@recognizes("convert_element_type")
def _wider_indices(array: Traced, view_of: ViewOf) -> View | None:
    (x,) = array.operands
    are_indices = x.dtype.kind == array.dtype.kind == "i" and array.dtype.itemsize >= 4
    return view_of(x) if are_indices else None


def _join(parts: Sequence[View], axis: int, shape: Shape) -> View:
    parts = [part.dense() for part in parts]
    parts[0].refuse_batch_in([axis], "joins along")
    order = parts[0].order_with([axis])
    layer = layers.Concatenate(order.index(axis))
    operands = layer.operands([part.arranged(order) for part in parts])
    return View(draft.apply(layer, **operands), order, shape)


def _wide_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]
