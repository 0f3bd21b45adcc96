"""The real runtimes, live, on models built in memory. Nothing here uses `quant`.

A graph is a list of `Op`s that share `Tensor`s:

    x, y = Tensor((1, 8), scale=0.5, zero_point=3), Tensor((1, 8), scale=0.25)
    model = build_tflite([Op("LEAKY_RELU", [x], [y], alpha=0.1)])
    (codes,) = run_tflite(model, [np.zeros((1, 8), np.int8)], "litert_reference")
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

TFLITE_RUNTIMES = ("litert_reference", "litert_xnnpack", "tflite_micro")

# Options tables whose name is not the op's name in camel case.
_OPTIONS = {
    "AVERAGE_POOL_2D": "Pool2D",
    "MAX_POOL_2D": "Pool2D",
    "L2_POOL_2D": "Pool2D",
    "MEAN": "Reducer",
    "SUM": "Reducer",
    **{f"REDUCE_{name}": "Reducer" for name in ("MAX", "MIN", "PROD", "ANY", "ALL")},
    "L2_NORMALIZATION": "L2Norm",
    "TOPK_V2": "TopKV2",
    "PADV2": "PadV2",
    "BATCH_MATMUL": "BatchMatMul",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    "BIDIRECTIONAL_SEQUENCE_LSTM": "BidirectionalSequenceLSTM",
    "LSTM": "LSTM",
    "SVDF": "SVDF",
}
_ENUMS = {
    "padding": "Padding",
    "fusedActivationFunction": "ActivationFunctionType",
    "outputType": "TensorType",
    "quantizedBiasType": "TensorType",
}


@dataclass(eq=False)
class Tensor:
    """A tensor of a model. It is quantized if it has a `scale`, and constant if it has `data`.

    `scale` may be a vector along `axis`. With a `block`, it is a matrix that has a scale for each
    run of so many columns.
    """

    shape: tuple[int, ...]
    dtype: Any = np.int8
    scale: Any = None
    zero_point: Any = 0
    axis: int = 0
    data: Any = None
    name: str | None = None
    variable: bool = False
    block: int | None = None


def constant(data, scale=None, zero_point=0, axis=0, name=None):
    """A constant `Tensor` with the shape and dtype of `data`. Python integers become int32."""
    if not isinstance(data, np.ndarray | np.generic):
        data = np.asarray(data)
        data = data.astype(np.float32 if data.size and data.dtype.kind == "f" else np.int32)
    return Tensor(data.shape, data.dtype, scale, zero_point, axis, data, name)


class Op:
    """A builtin op, such as "CONV_2D". An omitted optional input is `None`.

    `options` are the fields of its options table as the schema's Python API spells them, with
    enums by name: `strideW=2, padding="SAME", fusedActivationFunction="RELU6"`. A custom op has
    the bytes of its options as `custom`.
    """

    def __init__(self, name, inputs, outputs, version=1, intermediates=(), custom=None, **options):
        self.name, self.inputs, self.outputs = name, list(inputs), list(outputs)
        self.version, self.options = version, options
        self.intermediates, self.custom = list(intermediates), custom


@dataclass(eq=False)
class Decomposition:
    """The graph of a `composite`."""

    ops: list[Op]
    inputs: list[Tensor]
    outputs: list[Tensor]


def composite(graph, inputs, outputs, label="test.block", **attributes):
    """A STABLEHLO_COMPOSITE that is computed by a `Decomposition`."""
    custom = pytest.importorskip("flatbuffers.flexbuffers").Dumps(attributes)
    return Op("STABLEHLO_COMPOSITE", inputs, outputs, custom=custom, graph=graph, label=label)


def build_tflite(ops, inputs=None, outputs=None):
    """The bytes of a model that runs `ops` in order.

    By default its inputs are the tensors that nothing provides and its outputs are those that
    nothing reads, in order of appearance. A tensor without a name is called `t<index>`.
    """
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    flatbuffers = pytest.importorskip("flatbuffers")
    read = list(dict.fromkeys(t for op in ops for t in op.inputs if t is not None))
    written = [t for op in ops for t in op.outputs]
    if inputs is None:
        inputs = [t for t in read if t.data is None and t not in written and not t.variable]
    if outputs is None:
        outputs = [t for t in written if t not in read]
    model = schema.ModelT(3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()])
    graphs, kinds = [Decomposition(ops, inputs, outputs)], []
    for graph in graphs:  # The list grows as composites bring up their graphs.
        model.subgraphs.append(_graph(schema, graph, graphs, kinds, model.buffers))
    model.operatorCodes = [_operator_code(schema, *kind) for kind in kinds]
    builder = flatbuffers.Builder(1024)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _graph(schema, graph, graphs, kinds, buffers):
    ops = graph.ops
    read = [t for op in ops for t in op.inputs if t is not None]
    written = [t for op in ops for t in op.outputs]
    inner = [t for op in ops for t in op.intermediates]
    tensors = list(dict.fromkeys([*graph.inputs, *read, *written, *inner, *graph.outputs]))

    def indices(some):
        return [-1 if t is None else tensors.index(t) for t in some]

    table = schema.SubGraphT(name="main", operators=[])
    table.inputs, table.outputs = indices(graph.inputs), indices(graph.outputs)
    table.tensors = [_tensor(schema, t, f"t{i}", buffers) for i, t in enumerate(tensors)]
    for tensor, entry in zip(tensors, list(table.tensors), strict=True):
        if tensor.block:
            details = schema.BlockwiseQuantizationT(len(table.tensors), -1, tensor.block)
            entry.quantization = schema.QuantizationParametersT(details=details)
            entry.quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
            scales = constant(np.float16(tensor.scale))
            table.tensors.append(_tensor(schema, scales, f"{entry.name}_scales", buffers))
    for op in ops:
        operator = schema.OperatorT(_place((op.name, op.version), kinds))
        operator.inputs, operator.outputs = indices(op.inputs), indices(op.outputs)
        if op.name == "STABLEHLO_COMPOSITE":
            operator.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
            operator.builtinOptions2 = schema.StableHLOCompositeOptionsT(
                op.options["label"], _place(op.options["graph"], graphs), list(op.custom)
            )
        else:
            operator.builtinOptionsType, operator.builtinOptions = _options(schema, op)
            operator.customOptions = op.custom and list(op.custom)
        operator.intermediates = indices(op.intermediates) or None
        table.operators.append(operator)
    return table


def _place(entry, entries):
    """The index of an entry in a list, to which it is added if need be."""
    if entry not in entries:
        entries.append(entry)
    return entries.index(entry)


def _tensor(schema, tensor, default_name, buffers):
    result = schema.TensorT()
    result.name, result.shape = tensor.name or default_name, [int(n) for n in tensor.shape]
    result.type = getattr(schema.TensorType, np.dtype(tensor.dtype).name.upper())
    result.isVariable = tensor.variable
    if tensor.scale is not None and not tensor.block:
        scale = np.asarray(tensor.scale, np.float32).ravel()
        zero_point = np.asarray(tensor.zero_point, np.int64).ravel()
        result.quantization = schema.QuantizationParametersT()
        result.quantization.scale = scale
        result.quantization.zeroPoint = np.broadcast_to(zero_point, scale.shape).copy()
        result.quantization.quantizedDimension = tensor.axis
    if tensor.data is not None:
        result.buffer = len(buffers)
        buffers.append(schema.BufferT())
        buffers[-1].data = _bytes(np.asarray(tensor.data, tensor.dtype))
    return result


def _bytes(data):
    if data.dtype.name != "int4":
        return np.frombuffer(data.tobytes(), np.uint8)
    halves = np.append(data.astype(int), [0] * (data.size % 2)) % 16
    return np.uint8(halves[::2] + 16 * halves[1::2])


def _operator_code(schema, name, version):
    code = schema.OperatorCodeT()
    if not name.isupper():
        name, code.customCode = "CUSTOM", name
    code.builtinCode, code.version = getattr(schema.BuiltinOperator, name), version
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    return code


def _options(schema, op):
    table = _OPTIONS.get(op.name, op.name.title().replace("_", "")) + "Options"
    if not op.options and not hasattr(schema.BuiltinOptions, table):
        return schema.BuiltinOptions.NONE, None
    options = getattr(schema, table + "T")()
    for field, value in op.options.items():
        if not hasattr(options, field):
            raise AttributeError(f"{table} has {sorted(vars(options))}, but no {field}")
        if isinstance(value, str):
            value = getattr(getattr(schema, _ENUMS[field]), value.upper())
        setattr(options, field, value)
    return getattr(schema.BuiltinOptions, table), options


def run_tflite(model, inputs, runtime="litert_reference", *, one_by_one=False):
    """The list of outputs that a runtime computes from a list of inputs.

    LiteRT resizes the model to the inputs. With `one_by_one` it runs each example alone instead,
    for models that hard-code a batch of 1. TFLite Micro cannot resize, so it always does that
    when the batch is not the model's. "litert_xnnpack" is LiteRT's default interpreter, and
    "litert_optimized" is what that falls back to for an op that XNNPACK does not take.
    """
    inputs = [np.asarray(x) for x in inputs]
    if runtime == "tflite_micro":
        return _run_micro(model, inputs)
    batches = _examples(inputs) if one_by_one else [inputs]
    interpreter = _interpreter(model, batches[0], runtime)
    outputs = interpreter.get_output_details()
    return _join([_invoke(interpreter, batch, outputs) for batch in batches])


def trace_tflite(model, inputs, *, one_by_one=False):
    """`{name: value}` of every tensor that an op writes, under LiteRT's reference kernels."""
    inputs = [np.asarray(x) for x in inputs]
    batches = _examples(inputs) if one_by_one else [inputs]
    interpreter = _interpreter(model, batches[0], "litert_reference", keep=True)
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    graph = schema.Model.GetRootAs(model).Subgraphs(0)
    written = {
        int(index)
        for i in range(graph.OperatorsLength())
        for index in map(graph.Operators(i).Outputs, range(graph.Operators(i).OutputsLength()))
        if graph.Tensors(index).Type() != schema.TensorType.RESOURCE
    }
    details = [d for d in interpreter.get_tensor_details() if d["index"] in written]
    values = _join([_invoke(interpreter, batch, details) for batch in batches])
    return {d["name"]: value for d, value in zip(details, values, strict=True)}


def stream_tflite(model, inputs, runtime="litert_reference"):
    """The outputs of successive calls to one interpreter, which keeps its state between them.

    Each input and each output has a first axis of calls.
    """
    calls = list(zip(*inputs, strict=True))
    if runtime == "tflite_micro":
        interpreter, count = _micro_interpreter(model)
        results = [_invoke_micro(interpreter, call, count) for call in calls]
    else:
        interpreter = _interpreter(model, calls[0], runtime)
        results = [_invoke(interpreter, call, interpreter.get_output_details()) for call in calls]
    return [np.stack(parts) for parts in zip(*results, strict=True)]


def _examples(inputs):
    return [[x[i : i + 1] for x in inputs] for i in range(len(inputs[0]))]


def _join(results):
    if len(results) == 1:
        return results[0]
    return [np.concatenate(np.atleast_1d(*parts)) for parts in zip(*results, strict=True)]


def _interpreter(model, inputs, runtime, keep=False):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    resolver = {
        "litert_reference": litert.OpResolverType.BUILTIN_REF,
        "litert_xnnpack": litert.OpResolverType.AUTO,
        "litert_optimized": litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    }[runtime]
    interpreter = litert.Interpreter(
        model_content=model,
        num_threads=1,
        experimental_op_resolver_type=resolver,
        experimental_preserve_all_tensors=keep,
    )
    for detail, x in zip(interpreter.get_input_details(), inputs, strict=True):
        if tuple(detail["shape"]) != x.shape:
            interpreter.resize_tensor_input(detail["index"], x.shape)
    interpreter.allocate_tensors()
    return interpreter


def _invoke(interpreter, inputs, wanted):
    for detail, x in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(detail["index"], x)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in wanted]


def _run_micro(model, inputs):
    interpreter, count = _micro_interpreter(model)
    fits = tuple(interpreter.get_input_details(0)["shape"]) == inputs[0].shape
    batches = [inputs] if fits else _examples(inputs)
    return _join([_invoke_micro(interpreter, batch, count) for batch in batches])


def _micro_interpreter(model):
    """An interpreter, and how many outputs it has."""
    micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    count = schema.Model.GetRootAs(model).Subgraphs(0).OutputsLength()
    return micro.Interpreter.from_bytes(model, arena_size=1 << 26), count


def _invoke_micro(interpreter, inputs, count):
    for i, x in enumerate(inputs):
        interpreter.set_input(x.copy(order="C"), i)
    interpreter.invoke()
    return [np.array(interpreter.get_output(i)) for i in range(count)]


def run_onnx(op, inputs, *, domain="", opset=21, constants=(), **attributes):
    """The first output of one node under ONNX Runtime, with graph optimizations off.

    `inputs` are NumPy arrays or scalars, and `None` for an omitted one. Those whose positions are
    in `constants` are stored in the model, as a converter stores scales and weights.
    """
    onnx = pytest.importorskip("onnx")
    ort = pytest.importorskip("onnxruntime")
    helper = onnx.helper
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    fed = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    stored = [
        onnx.numpy_helper.from_array(fed.pop(names[i]), names[i]) for i in constants if names[i]
    ]
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in fed.items()
    ]
    if op == "QLinearSoftmax":  # This op wants to be told.
        attributes["opset"] = opset
    node = helper.make_node(op, names, ["y"], domain=domain, **attributes)
    output = helper.make_empty_tensor_value_info("y")
    graph = helper.make_graph([node], op, declared, [output], stored)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, fed)[0]
