"""From a finished draft to a float graph."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quant._convert.draft import WEIGHTED, Step, in_order
from quant._convert.lowering import has_free_output
from quant._model.graph import Graph, Layer, Tensor
from quant._model.layers import LAYER_TYPES
from quant._tensor.params import QParams


class FloatModel(NamedTuple):
    """A float graph, and what `fake_quantize` learned: activations' parameters, weights' scales."""

    graph: Graph
    constants: dict[str, np.ndarray]
    pinned: dict[str, QParams]
    weight_scales: dict[str, np.ndarray]


def build(inputs: Sequence[Step], outputs: Sequence[Step], runtime: str) -> FloatModel:
    outputs = _distinct(outputs)
    for step in in_order(outputs):
        if step.kind == "CONCATENATION":
            step.inputs = _free_to_share(step.inputs)
    names = {step: f"input_{i}" for i, step in enumerate(inputs)}
    names |= {step: f"output_{i}" for i, step in enumerate(outputs)}
    tensors: dict[str, Tensor] = {}
    layers, constants, weight_scales = [], {}, {}
    counts: Counter[str] = Counter()

    def constant(name: str, value: np.ndarray) -> str:
        constants[name] = np.asarray(value, np.float32)
        tensors[name] = Tensor(name, value.shape, np.dtype(np.float32), batched=False)
        return name

    for step in in_order([*inputs, *outputs]):
        label = f"{step.kind.lower()}_{counts[step.kind]}"
        counts[step.kind] += 1
        name = names.setdefault(step, label)
        if step.kind == "constant":
            constant(name, step.weights)
            continue
        operands = [names[x] for x in step.inputs]
        indices = step.kind == "ARG_MAX" or any(tensors[x].dtype == np.int32 for x in operands)
        tensors[name] = Tensor(
            name, tuple(map(int, step.shape)), np.dtype("i4" if indices else "f4")
        )
        if step.kind in WEIGHTED:
            weights = step.weights.swapaxes(0, LAYER_TYPES[step.kind].channel_axis)
            operands += [
                constant(f"{label}/weights", weights),
                constant(f"{label}/bias", step.bias),
            ]
            if step.steps is not None:
                weight_scales[operands[1]] = step.steps
        if step.kind != "input":
            layers.append(Layer(step.kind, tuple(operands), name, step.options))

    ports = (tuple(names[step] for step in steps) for steps in (inputs, outputs))
    pinned = {name: step.pinned for step, name in names.items() if step.pinned is not None}
    graph = Graph(tensors, tuple(layers), next(ports), next(ports), runtime)
    return FloatModel(graph, constants, pinned, weight_scales)


def _distinct(outputs: Sequence[Step]) -> list[Step]:
    """Give each output a layer of its own, even if it is an input or another output."""
    distinct: list[Step] = []
    for step in outputs:
        copy = Step("RESHAPE", [step], step.shape, {"new_shape": (-1, *step.shape[1:])})
        distinct.append(copy if step.kind == "input" or step in distinct else step)
    return distinct


def _free_to_share(parts: Sequence[Step]) -> list[Step]:
    """Requantize the parts of a concatenation that cannot take the parameters of the whole."""
    fixed = [_fixed_params(part) for part in parts]
    if len(set(fixed)) == 1:
        return list(parts)
    return [
        Step("QUANTIZE", [part], part.shape) if params else part
        for part, params in zip(parts, fixed, strict=True)
    ]


def _fixed_params(step: Step) -> tuple[float, int] | None:
    while step.pinned is None and not has_free_output(step):
        if isinstance(fixed := LAYER_TYPES[step.kind].output, tuple):
            return fixed
        step = step.inputs[0]
    return (float(step.pinned.scale), int(step.pinned.zero_point)) if step.pinned else None
