"""`read_graph`: from the operators of a file to a `Graph`, one after another."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quant._graph import layers
from quant._graph.graph import Graph, Node
from quant._graph.layers.base import require
from quant._graph.tensor import Tensor
from quant._tensor.params import Runtime
from quant.tflite._operators import OPERATORS, Options
from quant.tflite._read import support
from quant.tflite._read.constants import KNOWN, ConstantFolder
from quant.tflite._read.contradictions import contradictions
from quant.tflite._read.draft import Allowance, Draft, check_per_tensor
from quant.tflite._read.variables import Variables
from quant.tflite._schema import Table, freeze, read_options, schema
from quant.tflite._subgraph import Subgraph, inputs_of

_TAKE_EMPTY_INPUTS = layers.Moving, layers.Padding, layers.Concatenate


class FileGraph(NamedTuple):
    """A graph, its constants, and each thing in it that its runtime would not compute as said."""

    graph: Graph
    constants: dict[str, np.ndarray]
    contradictions: list[str]


def read_graph(subgraph: Subgraph, runtime: Runtime, source: bytes) -> FileGraph:
    """Read one graph of the file `source`."""
    if missing := list(support.missing(subgraph)):
        raise NotImplementedError("; ".join(dict.fromkeys(missing)))
    draft = Draft(subgraph, runtime, Allowance(len(source)))
    reader = _Reader(draft, may_call=True)
    inputs = tuple(map(reader.add_input, subgraph.inputs))
    reader.add_operators()
    outputs = tuple(reader.variables.operand(index).name for index in subgraph.outputs)
    if not inputs or not outputs:
        raise ValueError("it has no inputs or no outputs")
    for name in outputs:
        check_per_tensor(draft.tensors[name])

    state = reader.variables.state()
    held = [name for v in state for name in (v.name, v.final, v.initial) if name is not None]
    reader.folder.drop_folded([*inputs, *outputs, *held])
    batch = max((draft.tensors[name].shape for name in inputs), key=len)[:1]
    tensors = {}
    for name, tensor in draft.tensors.items():
        grows = tensor.batched or tensor.shape[:1] == batch
        batched = grows and name in draft.flowing and tensor.shape != ()
        tensors[name] = replace(tensor, batched=batched)
    nodes = tuple(draft.nodes)
    graph = Graph(tensors, nodes, inputs, outputs, runtime, source, subgraph.index, state)
    return FileGraph(graph, draft.constants, reader.contradictions)


class _Reader:
    """Adds the operators of a draft's graph to it."""

    def __init__(self, draft: Draft, may_call: bool):
        self.draft, self.subgraph, self.may_call = draft, draft.subgraph, may_call
        self.folder, self.variables = ConstantFolder(draft), Variables(draft)
        self.contradictions: list[str] = []

    def add_input(self, index: int) -> str:
        tensor = self.draft.define(index, self.subgraph.shape(index))
        if 0 in tensor.shape:
            raise ValueError(f"tensor {tensor.name!r} has the absurd shape {list(tensor.shape)}")
        check_per_tensor(tensor)
        self.draft.flowing.add(tensor.name)
        return tensor.name

    def add_operators(self) -> None:
        stateful = {
            "VAR_HANDLE": self.variables.add_handle,
            "READ_VARIABLE": self.variables.read,
            "ASSIGN_VARIABLE": self.variables.assign,
            "CALL_ONCE": self._call_once,
        }
        for position, operator in enumerate(self.subgraph.operators):
            name = self.subgraph.operator_name(operator)
            try:
                if name in KNOWN:
                    KNOWN[name](self.draft, self.folder, operator)
                else:
                    stateful.get(name, self._add_layer)(operator)
            except ValueError as error:
                raise ValueError(f"in layer {position}, {name}: {error}") from None

    def _call_once(self, operator: Table) -> None:
        """Work out the values that the called graph gives to variables."""
        options = operator.builtinOptions
        require(isinstance(options, schema().CallOnceOptionsT), "needs a graph to call", "none")
        called = Subgraph(self.subgraph.file, options.initSubgraphIndex)
        ports = called.inputs + called.outputs
        require(not ports, "the graph that it calls must have no inputs or outputs", ports)
        if not self.may_call:
            raise NotImplementedError("more than one CALL_ONCE")
        self.may_call = False
        inner = _Reader(Draft(called, self.draft.runtime, self.draft.allowance), may_call=False)
        inner.add_operators()
        assigned = inner.variables.latest.items()
        self.variables.start_as({key: inner.folder.value(name) for key, name in assigned})
        self.contradictions += inner.contradictions

    def _add_layer(self, operator: Table) -> None:
        draft, name = self.draft, self.subgraph.operator_name(operator)
        if not support.has_right_ports(name, operator):
            raise ValueError("it has the wrong number of inputs or outputs")
        indices, settings = OPERATORS[name].name_inputs(inputs_of(operator))
        options = self._options(operator, settings)
        tensors = {role: self.variables.operand(index) for role, index in indices.items()}
        operands = {role: tensor.name for role, tensor in tensors.items()}
        shapes = {role: tensor.shape for role, tensor in tensors.items()}
        if not issubclass(OPERATORS[name].layer, _TAKE_EMPTY_INPUTS):
            require(all(map(all, shapes.values())), "an input must not be empty", *shapes.values())
        layer, outputs = OPERATORS[name].to_layer(options, shapes), freeze(operator.outputs)
        if isinstance(layer, layers.Splitting):  # Before the count drives a loop.
            require(layer.count == len(outputs), f"needs {layer.count} outputs", len(outputs))

        result_shapes = layer.result_shapes(shapes)
        written = len(result_shapes) - len(layer.variables)
        require(written == len(outputs), f"needs {written} outputs", len(outputs))
        self._check_scales(layer, tensors)
        computed = [role for role, operand in operands.items() if operand not in draft.constants]
        computed += [what for what, i in settings.items() if not self.subgraph.is_stored(i)]
        passed = self.subgraph.inlined.passed.get(operator, ())
        computed += [what for what, index in (indices | settings).items() if index in passed]
        fallback = False
        if isinstance(layer, layers.Weighted) and draft.runtime == "litert_xnnpack":
            entry = self.subgraph.entry(indices["weights"])
            fallback = _xnnpack_declines(layer, tensors, options, computed, entry)
        read = [*operands.values(), *(draft.operand(index).name for index in settings.values())]
        folded = not all(map(self.subgraph.is_stored, settings.values()))
        reshaped = folded or not draft.reshaped.isdisjoint(read)
        declared = zip(outputs, result_shapes, strict=False)
        results = [draft.define(index, shape, reshaped).name for index, shape in declared]
        results += [self.variables.overwrite(indices[role]) for role in layer.variables]
        layer = OPERATORS[name].with_types(layer, tensors, draft.tensors[results[0]])
        draft.add_node(node := Node(layer, operands, tuple(results), fallback))
        draft.fix(operands[role] for role in layer.fixed if role in operands)
        found = contradictions(node, options, draft.tensors, computed, draft.runtime)
        self.contradictions += [f"{name} with {what}" for what in found]

    def _options(self, operator: Table, settings: dict[str, int]) -> Options:
        """An operator's options, with those that it takes as tensors."""
        name = self.subgraph.operator_name(operator)
        options = read_options(name, operator)
        for setting, index in settings.items():
            value = self.folder.integers(setting, index)
            if setting not in options or value.ndim == 1:  # Old files give RESHAPE a dummy operand.
                options[setting] = freeze(value)
        if OPERATORS[name].reads_intermediates:
            entries = map(self.subgraph.entry, freeze(operator.intermediates))
            options["intermediates"] = tuple(_first_params(entry.quantization) for entry in entries)
        return options

    def _check_scales(self, layer: layers.Layer, tensors: dict[str, Tensor]) -> None:
        """Check where scales vary, and give biases those at which the kernel reads them."""
        axes = layer.channel_axes({role: tensor.shape for role, tensor in tensors.items()})
        for role, tensor in tensors.items():
            if tensor.is_quantized and role not in axes:
                check_per_tensor(tensor)
            elif tensor.is_quantized and len(tensor.scale) > 1 and tensor.axis not in axes[role]:
                raise ValueError(
                    f"its {role} have scales along axis {tensor.axis}, not along the outputs"
                )
        for role, scale in layer.bias_scales(tensors).items():
            bias = tensors[role]
            if bias.name not in self.draft.constants:
                raise NotImplementedError(f"{layer.label} with a computed integer bias")
            require(len(bias.shape) == 1, "its bias must have one axis", bias)
            self.draft.tensors[bias.name] = replace(
                bias, scale=freeze(scale), zero_point=(0,) * len(scale), axis=0
            )


def _first_params(table: Table) -> tuple[float, int] | None:
    scale, zero_point = (freeze(getattr(table, field, None)) for field in ("scale", "zeroPoint"))
    return (scale[0], zero_point[0]) if scale and zero_point else None


def _xnnpack_declines(
    layer: layers.Weighted,
    operands: Mapping[str, Tensor],
    options: Options,
    computed: Collection[str],
    entry: Table,
) -> bool:
    """Whether XNNPACK leaves a layer of a file to LiteRT's own kernels: its `Node.fallback`.

    Args:
        layer: A layer whose shapes fit.
        operands: Its operands.
        options: Its options, as the file has them.
        computed: The names of its inputs that are not constants.
        entry: The file's table for its weights.
    """
    x, weights = operands["x"], operands["weights"]
    if not weights.is_quantized:
        return False
    if weights.block:
        takes_weights = weights.block % 32 == 0
    elif weights.kind == "int4":
        takes_weights = isinstance(layer, layers.Dense) and weights.shape[1] % 2 == 0
        if takes_weights and "bias" in computed and not x.is_quantized:
            # LiteRT then has a kernel of its own for 4 bits, which quantizes in another way.
            raise NotImplementedError(f"{layer.label} with hybrid int4 weights and a computed bias")
    elif weights.kind == "uint8":
        takes_weights = entry.quantization.quantizedDimension == 0
    else:
        takes_weights = entry.type == schema().TensorType.INT8 and not any(weights.zero_point)
    if not takes_weights or any(role != "x" for role in computed):
        return True
    if x.kind == "int16" or (isinstance(layer, layers.DepthwiseConv) and not x.is_quantized):
        return True
    if isinstance(layer, layers.TransposedConv) and options["padding"] == "same":
        return bool(np.less(layer.window.shape, layer.window.strides).any())
    return False
