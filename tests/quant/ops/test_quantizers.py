"""Quantizing, dequantizing and calibrating against the real runtimes."""

import jax
import numpy as np
import pytest

import quant
from quant import QArray, QParams
from tests.helpers import assert_same
from tests.onnx_cases import node_cases
from tests.quant.oracles import TFLITE_RUNTIMES, Op, Tensor, build_tflite, run_onnx, run_tflite

RUNTIMES = [*TFLITE_RUNTIMES, "onnxruntime"]
SCALES = np.float32([7, 0.1, 1, *np.exp(np.random.default_rng(0).uniform(-12, 6, 17))])


def boundaries(scale):
    """Every tie between two codes and beyond, with the three floats on each side."""
    ties = ((np.arange(-300, 300) + 0.5) * np.float64(scale)).astype(np.float32)
    return (ties.view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32)


def run(runtime, op, x, result_dtype, params):
    if runtime == "onnxruntime":
        return run_onnx(
            op.title() + "Linear", [x, params.scale, params.zero_point.astype(params.dtype)]
        )
    tensors = [
        Tensor(x.shape, dtype, *([] if dtype == np.float32 else [params.scale, params.zero_point]))
        for dtype in (x.dtype, result_dtype)
    ]
    return run_tflite(build_tflite([Op(op, tensors[:1], tensors[1:])]), [x], runtime)[0]


def each_params(rng, dtype, runtime):
    info = np.iinfo(dtype)
    zero_points = [info.min, info.max, *rng.integers(info.min, info.max, len(SCALES) - 2)]
    return [QParams(s, z, dtype, runtime=runtime) for s, z in zip(SCALES, zero_points, strict=True)]


# TFLite Micro has no kernel that quantizes floats to uint8.
@pytest.mark.parametrize(
    "runtime, dtype",
    [(r, t) for r in RUNTIMES for t in (np.int8, np.uint8) if (r, t) != ("tflite_micro", np.uint8)],
)
def test_quantize_on_rounding_boundaries(rng, runtime, dtype):
    for params in each_params(rng, dtype, runtime):
        x = boundaries(params.scale)
        expected = run(runtime, "QUANTIZE", x, dtype, params)
        assert_same(quant.quantize(x, params).values, expected)
    assert_same(jax.jit(lambda x: quant.quantize(x, params).values)(x), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_dequantize_every_code(rng, runtime, dtype):
    codes = np.arange(256).astype(dtype).reshape(16, 16)
    for params in each_params(rng, dtype, runtime):
        expected = run(runtime, "DEQUANTIZE", codes, np.float32, params)
        assert_same(QArray(codes, params).dequantize(), expected)


def test_calibrate_is_dynamic_quantize_linear(rng):
    onnx, ort = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    helper, outputs = onnx.helper, ["values", "scale", "zero_point"]
    graph = helper.make_graph(
        [helper.make_node("DynamicQuantizeLinear", ["x"], outputs)],
        "calibrate",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [16])],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    # These ranges put the zero point on a tie.
    ties = [np.linspace(-k - 0.5, 254.5 - k, 16) * s for k in range(0, 255, 7) for s in SCALES]
    shifted = rng.normal(size=(200, 16)) + rng.normal(size=(200, 1)) * 3
    for x in np.float32([*ties, *shifted, np.zeros(16)]):
        values, scale, zero_point = session.run(None, {"x": x})
        q = quant.quantize(x, dtype=np.uint8, runtime="onnxruntime")
        assert_same((q.values, q.scale, q.zero_point), (values, scale, np.int32(zero_point)))


def node_params(case, x, dtype):
    """A case's parameters, with blocks spelled out."""
    scale, zero_point = [*case.inputs[1:], 0][:2]
    axis, block = case.attributes.get("axis", 1), case.attributes.get("block_size")

    def place(leaf):
        if block and np.size(leaf) > 1:
            return np.repeat(leaf, block, axis)
        return np.reshape(leaf, [-1 if i == axis % x.ndim else 1 for i in range(x.ndim)])

    return QParams(place(scale), place(zero_point), dtype, runtime="onnxruntime")


def test_onnx_node_cases():
    checked = set()
    for case in node_cases("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"):
        x, y = case.inputs[0], case.outputs[0]
        if {x.dtype.name, y.dtype.name} not in ({"float32", "int8"}, {"float32", "uint8"}):
            continue
        if case.op_type == "QuantizeLinear":
            actual = [quant.quantize(x, node_params(case, x, y.dtype)).values]
        elif case.op_type == "DequantizeLinear":
            actual = [QArray(x, node_params(case, x, x.dtype)).dequantize()]
        else:
            q = quant.quantize(x, dtype=np.uint8, runtime="onnxruntime")
            actual = [q.values, q.scale, q.zero_point.astype(np.uint8)]
        assert_same(actual, case.outputs)
        checked.add(case.op_type)
    assert len(checked) == 3
