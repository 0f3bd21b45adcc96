"""How many axes each kernel takes, and the rules that bring a file's layers within that."""

from math import prod

from quant._graph import draft, layers
from quant._graph.draft import Operation, Value
from quant._graph.rewriting import ReadOnce, Rule, rule
from quant._graph.target import Illegal

# Under CMSIS-NN, a transpose of five axes silently writes nothing.
_MOST_AXES = 4

# For each runtime, the most axes that the kernels of some other layers take.
_MOST_AXES_IN = {
    "litert_reference": {"BATCH_MATMUL": 5},
    "litert_xnnpack": dict.fromkeys(
        ["BATCH_MATMUL", "CONCATENATION", "MEAN", "SUM", "REDUCE_MAX"], 6
    ),
    "tflite_micro": {"BATCH_MATMUL": 5, "CONCATENATION": 6, "SLICE": 5, "STRIDED_SLICE": 4},
}


def rank_rules(runtime: str) -> list[Rule]:
    """Rules that split the layers with too many axes, and refuse those that cannot be split."""
    limits = _MOST_AXES_IN.get(runtime, {})

    @rule(layers.Layer)
    def refuse(operation: Operation, _: ReadOnce) -> None:
        rank = max((len(x.shape) for x in operation.operands.values()), default=0)
        if rank > (most := limits.get(operation.layer.label, rank)):
            reason = f"{runtime} takes at most {most} axes, got {rank}. Reshape to fewer first"
            raise Illegal(operation, reason)

    return [_swap_blocks, _pad_by_axis, refuse]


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
        before, passed, moved, after = (
            order[:place],
            order[place:start],
            order[start:stop],
            order[stop:],
        )
        sizes = [
            prod(operation.x.shape[i] for i in axes) for axes in (before, passed, moved, after)
        ]
        x = draft.apply(layers.Transpose((0, 2, 1, 3)), x=draft.reshape(x, sizes))
        order = before + moved + passed + after
    return _reshaped(x, operation)


@rule(layers.Pad)
def _pad_by_axis(operation: Operation[layers.Pad], _: ReadOnce) -> Value | None:
    """Pad one axis at a time, with those before it as one, and those after it as one."""
    x, shape = operation.x, list(operation.x.shape)
    if len(shape) <= _MOST_AXES:
        return None
    for axis, widths in enumerate(operation.layer.widths):
        if any(widths):
            rows = draft.reshape(x, (prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])))
            x = operation.but(layers.Pad(((0, 0), widths, (0, 0))), x=rows)
            shape[axis] += sum(widths)
    return _reshaped(x, operation)


def _reshaped(x: Value, operation: Operation) -> Value:
    """`x` at the shape of an operation's result, from a layer of its own."""
    return draft.apply(layers.Reshape((-1, *operation.result.shape[1:])), x=x)
