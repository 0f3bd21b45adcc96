"""From a finished draft to a float graph, in which every tensor has a name."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from quant._convert.float_model import FloatModel
from quant._convert.recognize.errors import refusal
from quant._graph import draft, layers
from quant._graph.draft import Operation, Value
from quant._graph.graph import Graph, Node
from quant._graph.target import Target
from quant._graph.tensor import Tensor
from quant._tensor.params import QParams


def build(
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    pinned: Mapping[Value, QParams],
    target: Target,
    runtime: str,
    end_names: Sequence[str],
    feedback: Mapping[int, int],
) -> FloatModel:
    """Freeze a draft. Users know tensors by these names, so the way of naming never changes.

    `end_names` are those of the inputs and then of the outputs. `feedback` pairs their places.
    """
    outputs = _distinct(outputs)
    for i, j in feedback.items():  # An input cannot share parameters that are not its own choice.
        fixed = _fixed_params(outputs[j], pinned, target)
        if fixed not in (None, _fixed_params(inputs[i], pinned, target)):
            outputs[j] = draft.apply(layers.Quantize(), x=outputs[j])
    for operation in draft.in_order(outputs):
        if isinstance(operation.layer, layers.Concatenate | layers.Maximum | layers.Minimum):
            _free_parts_to_share(operation, pinned, target)

    names = dict(zip((*inputs, *outputs), end_names, strict=True))
    tensors = {names[x]: Tensor(names[x], x.shape, x.dtype) for x in inputs}
    counts: Counter[str] = Counter()

    def numbered(kind: str) -> str:
        counts[kind] += 1
        return f"{kind}_{counts[kind] - 1}"

    def declare(value: Value, name: str, dtype: type = np.float32) -> None:
        name = names.setdefault(value, name)
        tensors[name] = Tensor(name, value.shape, np.dtype(dtype), batched=value.data is None)

    nodes = []
    for operation in draft.in_order(outputs):
        label = numbered(operation.layer.label.lower())
        constants = {role: x for role, x in operation.operands.items() if x.data is not None}
        if not isinstance(operation.layer, layers.Weighted):
            for value in constants.values():
                declare(value, numbered("constant"))
        read = [tensors[names[x]] for x in operation.operands.values() if x.data is None]
        dtype = _result_dtype(operation, read)
        for i, result in enumerate(operation.results):
            declare(result, f"{label}:{i}" if i else label, dtype)
        if isinstance(operation.layer, layers.Weighted):
            for role, value in constants.items():
                declare(value, f"{label}/{role}")
        operands = {role: names[x] for role, x in operation.operands.items()}
        nodes.append(Node(operation.layer, operands, tuple(names[y] for y in operation.results)))

    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise ValueError(
            "convert: each input and output must have a name that no other tensor has, got "
            f"{repeated[0]!r} twice. Choose another in `input_names` or `output_names`."
        )
    input_names, output_names = tuple(names[x] for x in inputs), tuple(names[y] for y in outputs)
    pairs = tuple((input_names[i], output_names[j]) for i, j in sorted(feedback.items()))
    return FloatModel(
        Graph(tensors, tuple(nodes), input_names, output_names, runtime, feedback=pairs),
        {name: np.asarray(x.data, np.float32) for x, name in names.items() if x.data is not None},
        {name: pinned[x] for x, name in names.items() if x in pinned},
        {name: x.learned_scale for x, name in names.items() if x.learned_scale is not None},
        {name: x.maker.line for x, name in names.items() if x.maker is not None},
    )


def _result_dtype(operation: Operation, read: Sequence[Tensor]) -> type:
    """Indices come from an argmax or an input, and are only moved until a lookup reads them."""
    layer = operation.layer
    if isinstance(layer, layers.ArgMax | layers.ArgMin | layers.Cast):
        return np.int32
    if isinstance(layer, layers.Gather) or all(x.dtype == np.float32 for x in read):
        return np.float32
    if not isinstance(layer, layers.Moving | layers.Concatenate | layers.Pad):
        reason = "integers can only be sliced, rearranged, compared and looked up"
        raise refusal(layer.label.lower(), operation.line, reason)
    return np.int32


def _distinct(outputs: Sequence[Value]) -> list[Value]:
    """Give each output a layer of its own, even if it is an input or another output."""
    distinct: dict[Value, None] = {}
    for value in outputs:
        if value.maker is None or value in distinct:
            value = draft.apply(layers.Reshape((-1, *value.shape[1:])), x=value)
        distinct[value] = None
    return list(distinct)


def _free_parts_to_share(
    concatenation: Operation, pinned: Mapping[Value, QParams], target: Target
) -> None:
    """Requantize the parts of a concatenation that cannot take the parameters of the whole."""
    parts = concatenation.operands
    fixed = {role: _fixed_params(part, pinned, target) for role, part in parts.items()}
    if len(set(fixed.values())) > 1:
        concatenation.operands = {
            role: draft.apply(layers.Quantize(), x=part) if fixed[role] else part
            for role, part in parts.items()
        }


def _fixed_params(
    value: Value, pinned: Mapping[Value, QParams], target: Target
) -> tuple[float, int] | None:
    """The scale and zero point that a value must have, if calibration may not choose them."""
    while value not in pinned:
        if value.maker is None:
            return None
        if not target.shares_params(value.maker.layer):
            return target.fixed_params.get(type(value.maker.layer))
        value = next(iter(value.maker.operands.values()))
    return float(pinned[value].scale), int(pinned[value].zero_point)
