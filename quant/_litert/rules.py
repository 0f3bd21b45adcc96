"""Rewrites that bring a graph within the runtimes' limits on axes, operands, padding and memory."""

from collections import Counter
from dataclasses import replace
from itertools import groupby, pairwise
from math import prod

import numpy as np

from quant._graph import draft, layers
from quant._graph.draft import Operation, Value
from quant._graph.graph import Graph, Node
from quant._graph.rewriter import ReadOnce, Rule, rule
from quant._graph.target import Illegal, like_result
from xops.extend import Window
from xops.typing import Padding

# TFLite Micro's limits.
_MOST_TRANSPOSED_AXES = 5
_MOST_JOINED_TENSORS = 10

# Under CMSIS-NN, transposes, pads, maxima, minima and dense layers take no more, and some fail
# silently.
_MOST_AXES = 4

# For each runtime, the most axes that the kernels of some other layers take.
_MOST_AXES_IN = {
    "litert_reference": {"BATCH_MATMUL": 5},
    "litert_xnnpack": dict.fromkeys(
        ["BATCH_MATMUL", "CONCATENATION", "MEAN", "SUM", "REDUCE_MAX"], 6
    ),
    "tflite_micro": {
        "BATCH_MATMUL": _MOST_AXES,
        "CONCATENATION": 6,
        "DYNAMIC_UPDATE_SLICE": 6,
        "SLICE": 5,
        "STRIDED_SLICE": 4,
    },
}

# The layers whose result shares its operand's memory, and those that may write over an operand.
_SHARING = layers.Reshape, layers.Squeeze, layers.ExpandDims
_OVERWRITING = (
    layers.Add,
    layers.Subtract,
    layers.Multiply,
    layers.Divide,
    layers.Softmax,
    layers.UpdateSlice,
)


@rule(layers.Transpose)
def join_axes(operation: Operation[layers.Transpose], _: ReadOnce) -> Value | None:
    """Make one axis of two that move together, while there are too many."""
    x, permutation = operation.x, operation.layer.permutation
    if len(permutation) <= _MOST_TRANSPOSED_AXES:
        return None
    first = next((a for a, b in pairwise(permutation[1:]) if b == a + 1), None)
    if first is None:
        return None
    joined = (*x.shape[:first], prod(x.shape[first : first + 2]), *x.shape[first + 2 :])
    shorter = tuple(axis - (axis > first) for axis in permutation if axis != first + 1)
    transposed = operation.but(layers.Transpose(shorter), x=draft.reshape(x, joined))
    return draft.reshape(transposed, operation.result.shape)


@rule(layers.Concatenate)
def join_in_stages(operation: Operation[layers.Concatenate], _: ReadOnce) -> Value | None:
    """Join the first few parts on their own, while there are too many."""
    layer, parts = operation.layer, list(operation.operands.values())
    if len(parts) <= _MOST_JOINED_TENSORS:
        return None
    first = draft.apply(layer, **layer.operands(parts[:_MOST_JOINED_TENSORS]))
    return draft.apply(layer, **layer.operands([first, *parts[_MOST_JOINED_TENSORS:]]))


def kernel_rules(runtime: str) -> list[Rule]:
    """Rules that split the layers which some build's kernels cannot take, or else refuse them."""
    limits = _MOST_AXES_IN.get(runtime, {})

    @rule(layers.Layer)
    def refuse(operation: Operation, _: ReadOnce) -> None:
        rank = max((len(x.shape) for x in operation.operands.values()), default=0)
        if rank > (most := limits.get(operation.layer.label, rank)):
            reason = f"{runtime} takes at most {most} axes, got {rank}. Reshape to fewer first"
            raise Illegal(operation, reason)

    rules = [_swap_blocks, _pad_by_axis, _join_broadcast_axes, _join_rows, refuse]
    return [*rules, _unfuse_activation] if runtime == "tflite_micro" else rules


@rule(layers.Transpose)
def _swap_blocks(operation: Operation[layers.Transpose], _: ReadOnce) -> Value | None:
    """Bring the axes into place a run at a time, each by a swap of two blocks of axes."""
    x, wanted = operation.x, [axis % len(operation.x.shape) for axis in operation.layer.permutation]
    if len(wanted) <= _MOST_AXES:
        return None
    order = sorted(wanted)
    for place in range(len(wanted)):
        if (start := order.index(wanted[place])) == place:
            continue
        stop = start + 1
        while stop < len(order) and order[stop] == wanted[place + stop - start]:
            stop += 1
        blocks = order[:place], order[place:start], order[start:stop], order[stop:]
        sizes = [prod(operation.x.shape[i] for i in axes) for axes in blocks]
        x = draft.apply(layers.Transpose((0, 2, 1, 3)), x=draft.reshape(x, sizes))
        before, passed, moved, after = blocks
        order = before + moved + passed + after
    return _reshaped(x, operation)


@rule(layers.Pad, layers.PadWith)
def _pad_by_axis(operation: Operation[layers.Padding], _: ReadOnce) -> Value | None:
    """Pad one axis at a time, with those before it as one, and those after it as one."""
    x, shape = operation.x, list(operation.x.shape)
    if len(shape) <= _MOST_AXES:
        return None
    for axis, widths in enumerate(operation.layer.widths):
        if any(widths):
            rows = draft.reshape(x, (prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])))
            x = operation.but(replace(operation.layer, widths=((0, 0), widths, (0, 0))), x=rows)
            shape[axis] += sum(widths)
    return _reshaped(x, operation)


@rule(layers.Maximum, layers.Minimum)
def _join_broadcast_axes(operation: Operation, _: ReadOnce) -> Value | None:
    """Make one axis of each run of axes that the operands broadcast along in the same way.

    If there are still too many runs, the operands are repeated along the last ones.
    """
    shape = operation.result.shape
    if len(shape) <= _MOST_AXES:
        return None

    def spanning(axis: int) -> set[str]:
        from_end = axis - len(shape)
        operands = operation.operands.items()
        return {role for role, x in operands if -from_end <= len(x.shape) and x.shape[from_end] > 1}

    # A first axis of size 1 makes a run of its own, so that it can grow with the batch.
    axes = [axis for axis, size in enumerate(shape) if size > 1 or axis == 0]
    runs = [(roles, prod(shape[i] for i in run)) for roles, run in groupby(axes, spanning)]
    joined, last = {}, _MOST_AXES - 1
    for role, x in operation.operands.items():
        sizes = [size if role in roles else 1 for roles, size in runs]
        if len(runs) > _MOST_AXES:
            for place, (roles, size) in enumerate(runs):
                if place >= last and role not in roles:
                    rows = draft.reshape(x, (prod(sizes[:place]), prod(sizes[place:])))
                    x, sizes[place] = _repeat_columns(rows, size), size
            sizes[last:] = [prod(sizes[last:])]
        joined[role] = draft.reshape(x, sizes)
    return _reshaped(like_result(operation.but(operation.layer, **joined), operation), operation)


def _repeat_columns(x: Value, times: int) -> Value:
    """Copies of a matrix side by side.

    They are joined, since TFLite Micro has no TILE, and a BROADCAST_TO would fix the batch size.
    """
    if times <= _MOST_JOINED_TENSORS:
        parts = [x] * times
    else:
        parts = [_repeat_columns(x, times // 2)] * 2 + [x] * (times % 2)
    return draft.apply(layers.Concatenate(1), **layers.Concatenate.operands(parts))


@rule(layers.Dense)
def _join_rows(operation: Operation[layers.Dense], _: ReadOnce) -> Value | None:
    """Give a dense layer its rows as one matrix."""
    *rows, width = operation.x.shape
    if len(operation.result.shape) <= _MOST_AXES:
        return None
    matrix = operation.but(x=draft.reshape(operation.x, (prod(rows), width)))
    return _reshaped(like_result(matrix, operation), operation)


@rule(layers.TransposedConv)
def _unfuse_activation(operation: Operation[layers.TransposedConv], _: ReadOnce) -> Value | None:
    """Give a fused relu its own layer, since CMSIS-NN ignores it, unless it changes no code."""
    layer, result = operation.layer, operation.result.tensor
    if layer.activation not in ("relu", "relu6") or result is None:
        return None
    if result.is_quantized:
        codes = np.iinfo(result.dtype)
        steps = np.array([codes.min, codes.max]) - result.zero_point[0]
        if steps[0] == 0 and (layer.activation == "relu" or (steps[1] - 0.5) * result.scale[0] < 6):
            return None
    sums = like_result(operation.but(replace(layer, activation=None)), operation)
    return draft.apply(layers.Relu() if layer.activation == "relu" else layers.Relu6(), x=sums)


def _reshaped(x: Value, operation: Operation) -> Value:
    """Reshape `x` to an operation's result, with a new layer even if the shape is the same."""
    return draft.apply(layers.Reshape((-1, *operation.result.shape[1:])), x=x)


@rule(layers.Windowed)
def name_padding(operation: Operation[layers.Windowed], _: ReadOnce) -> Value | None:
    """Give a window the padding of "valid" or "same", with the help of another layer if need be."""
    layer, window, x = operation.layer, operation.layer.window, operation.x
    # LiteRT pads a convolution with zeros, and skips the padding of a pool.
    counts_padding = isinstance(layer, layers.AveragePool) and layer.count_include_pad
    if isinstance(layer, layers.AveragePool):
        layer = replace(layer, count_include_pad=False)

    names: list[Padding] = ["valid"] if counts_padding else ["valid", "same"]
    for name in names:
        if (named := _padded_as(window, name)) is not None:
            legal = replace(layer, window=named)
            return None if legal == operation.layer else operation.but(legal)

    zeros_will_do = isinstance(layer, layers.MaxPool) and _is_non_negative(x)
    if zeros_will_do or counts_padding or not isinstance(layer, layers.Pool):
        padded = draft.pad(x, [(0, 0), *window.padding, (0, 0)])
        unpadded = _lay_out(replace(window, size=padded.shape[1:3]), "valid")
        return operation.but(replace(layer, window=unpadded), x=padded)

    if not can_skip_padding(window):
        reason = f"LiteRT cannot pad this pool by {window.padding} unless its input is a relu's"
        raise Illegal(operation, reason)
    everywhere = operation.but(replace(layer, window=_at_every_cell(window)))
    subsample = _lay_out(replace(window, shape=(1, 1)), "valid")
    return operation.but(replace(layer, window=subsample), x=everywhere)


def can_skip_padding(window: Window) -> bool:
    """Whether "same" gives these windows, perhaps as some of those at every cell."""
    if _padded_as(window, "same") is not None:
        return True
    as_many = _lay_out(window, "same").output == window.output
    return as_many and _starts(_at_every_cell(window)) == _starts(window)


def _padded_as(window: Window, name: Padding) -> Window | None:
    """The same windows under the padding of this name, if it gives them."""
    try:
        named = _lay_out(window, name)
    except ValueError:  # Without padding the window does not fit.
        return None
    return named if named.output == window.output and _starts(named) == _starts(window) else None


def _at_every_cell(window: Window) -> Window:
    return _lay_out(replace(window, strides=(1, 1)), "same")


def _lay_out(window: Window, padding: Padding) -> Window:
    """A window of the same size, shape, strides and dilation, with other padding."""
    image = (*window.size, 1)
    return Window.over("convert", image, window.shape, window.strides, padding, window.dilation)


def _starts(window: Window) -> list[int]:
    return [before for before, _ in window.padding]


def _is_non_negative(x: Value) -> bool:
    """Whether the layers that make `x` show that it is never below zero."""
    stack, seen = [x], {x}
    while stack:
        maker = stack.pop().maker
        if maker is None:
            return False
        layer = maker.layer
        if isinstance(layer, layers.Relu | layers.Relu6 | layers.Logistic | layers.Softmax):
            continue
        if isinstance(layer, layers.Fusing) and layer.activation in ("relu", "relu6"):
            continue
        if not (layer.keeps_params or isinstance(layer, layers.Quantize)):
            return False
        unseen = set(maker.operands.values()) - seen
        seen |= unseen
        stack += unseen
    return True


def with_copies(graph: Graph) -> Graph:
    """Copy each operand that LiteRT would overwrite while it still has to read it.

    A reshape shares its operand's memory, and some kernels write their result over an operand that
    nothing else reads. LiteRT counts the readers of that operand, and of the first tensor that had
    the memory. It misses those of the tensors in between.
    """
    if graph.runtime != "litert_reference":  # The others plan their memory in their own ways.
        return graph
    readers = Counter(name for node in graph.nodes for name in node.operands.values())
    readers.update(graph.outputs)
    tensors, nodes = dict(graph.tensors), []
    borrowing: set[str] = set()  # The tensors that may lie in an earlier one's memory.
    at_risk: set[str] = set()  # Those that may lie in memory with readers that LiteRT misses.
    for node in graph.nodes:
        operands, (result, *_) = dict(node.operands), node.results
        if isinstance(node.layer, _SHARING):
            x = operands["x"]
            if x in at_risk or (x in borrowing and readers[x] > 1):
                at_risk.add(result)
        for role, x in node.operands.items() if isinstance(node.layer, _OVERWRITING) else ():
            fits = prod(tensors[x].shape) == prod(tensors[result].shape)
            if x in at_risk and readers[x] == 1 and fits:
                operands[role] = copy = f"{x}/copy"
                tensors[copy] = replace(tensors[x], name=copy)
                nodes.append(Node(layers.Concatenate(0), layers.Concatenate.operands([x]), (copy,)))
        if isinstance(node.layer, _SHARING + _OVERWRITING):
            borrowing.add(result)
        nodes.append(replace(node, operands=operands))
    return replace(graph, tensors=tensors, nodes=tuple(nodes))
