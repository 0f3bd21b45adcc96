"""The message that says which layers `precision="auto"` raised, and why."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from quant._convert.calibrate.ranges import CalibratedModel
from quant._convert.float_model import FLOAT32, INT8, INT16
from quant._convert.quantize.dtypes import Plan, TypedModel, assign_dtypes
from quant._graph.graph import Node

_MOST_NAMED = 4


def raised_layers(
    calibrated: CalibratedModel, requested: Plan, chosen: Plan, reasons: Sequence[str]
) -> Iterator[str]:
    """The lines of a message on how the `chosen` plan differs, which is short for any model."""
    graph, typed = calibrated.model.graph, assign_dtypes(calibrated, chosen)
    changed = {x for x, asked in requested.precisions.items() if chosen.precisions[x] != asked}
    nodes = [node for node in graph.nodes if node.results[0] in changed]
    by_dtype = {
        dtype: [node for node in nodes if _dtype_of_layer(typed, node) == dtype]
        for dtype in (INT16, FLOAT32)
    }
    count = sum(map(len, by_dtype.values()))
    outcome = f"{count} of {len(chosen.precisions)} layers" if count else "its ends"
    yield " ".join([*reasons, f"So {outcome} got more bits."])
    for dtype, some in by_dtype.items():
        if some:
            yield f"  {dtype}: {_listed(some)}"

    dtype_of = typed.calibrated.model.dtype
    ends = [name for name in (*graph.inputs, *graph.outputs) if name not in chosen.ends]
    if wider := [f"`{name}` is {dtype_of(name)}" for name in ends if dtype_of(name) != INT8]:
        yield f"  At the ends, {_first_few(wider)}. `io` chooses their dtype."
    yield "With `min_sqnr_db=20`, layers are raised without this warning."


def _dtype_of_layer(typed: TypedModel, node: Node) -> np.dtype:
    """What a layer computes in. One that gives indices goes by what it reads."""
    first = node.results[0]
    names = typed.written[first], *(typed.read[first, role] for role in node.operands)
    dtypes = typed.calibrated.model.dtypes
    return next((dtypes[name] for name in names if name in dtypes), INT8)


def _listed(nodes: Sequence[Node]) -> str:
    """A few layers by name, and many by the counts of their types too."""
    if len(nodes) <= _MOST_NAMED:
        return ", ".join(f"`{node.results[0]}` ({node.layer.label})" for node in nodes)
    names = _first_few([f"`{node.results[0]}`" for node in nodes])
    counts = Counter(node.layer.label for node in nodes).most_common()
    types = [f"{count} {label}" for label, count in counts[:_MOST_NAMED]]
    return f"{names} ({', '.join(types)}{', ...' if len(counts) > _MOST_NAMED else ''})"


def _first_few(items: Sequence[str]) -> str:
    shown, rest = ", ".join(items[:_MOST_NAMED]), len(items) - _MOST_NAMED
    return f"{shown} and {rest} more" if rest > 0 else shown
