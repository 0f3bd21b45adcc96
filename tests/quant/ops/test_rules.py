"""The rule tables, and the width of a code as data."""

import importlib
import pkgutil

import jax.numpy as jnp
import numpy as np
import pytest

import quant
from quant import QArray, QParams, _ops
from quant._arithmetic.rescaling import LIMIT
from quant._ops.core.results import clamp
from quant._ops.core.rules import RuleTable, StandIn
from quant._ops.elementwise.activations import hard_swish, leaky_relu, logistic, relu, relu6, tanh
from quant._ops.resize import resize_nearest
from quant._tensor import formats
from quant._tensor.params import RUNTIMES

TABLES = {
    f"{module.name}.{name}": table
    for module in pkgutil.walk_packages(_ops.__path__, "quant._ops.")
    for name, table in vars(importlib.import_module(module.name)).items()
    if isinstance(table, RuleTable) and "lstm" not in module.name  # It has only some dtypes.
}
RANGES = {"int4": (-8, 7), "int16": (-32768, 32767)}


def test_every_table_covers_every_runtime_and_dtype():
    assert len(TABLES) >= 19 and set(formats.QUANTIZERS) == set(RUNTIMES)
    for name, table in TABLES.items():
        assert set(table.rows) == set(RUNTIMES), name
        for row in table.rows.values():
            assert set(row) == set(table.rows["litert_reference"]), name
        assert set(row) in ({"int8", "uint8"}, {"int16"}, {"int8", "uint8", "int16"}), name
        assert "uint8" not in row or isinstance(table.rows["tflite_micro"]["uint8"], StandIn), name


def test_a_missing_entry_is_refused_by_name():
    table = RuleTable(onnxruntime={"int8": abs})
    assert table.find("op", QParams(1, 0, runtime="onnxruntime"), None) is abs
    for params in QParams(1, 0), QParams(1, 0, np.uint8, runtime="onnxruntime"):
        with pytest.raises(TypeError, match=f"op: under '{params.runtime}' .* got {params.dtype}"):
            table.find("op", params)


def test_rescaling_saturates_outside_every_code_type():
    assert max(codes.cutoff for codes in formats.INTEGER_FORMATS.values()) <= LIMIT


@pytest.fixture(params=RANGES)
def dtype(request):
    """A dtype for which some ops have no rules."""
    return request.param


@pytest.mark.slow
def test_other_widths_quantize_and_calibrate(dtype, rng):
    low, high = RANGES[dtype]
    x, params = np.float32([0.002, 0.5, 5, 30, -40]), QParams(0.001, 0, dtype)
    codes = np.clip(np.round(np.float64(x) / 0.001), low, high)
    q = quant.quantize(x, params)
    assert q.values.dtype == dtype and np.int64(q.values).tolist() == codes.tolist()
    for y in q.dequantize(), quant.fake_quantize(x, params):
        np.testing.assert_allclose(y, codes * 0.001, rtol=1e-6)
    assert quant.compare(q, x).clipped == np.float32(np.mean(abs(x / 0.001) > high))

    assert quant.calibrate([low, high], dtype=dtype) == QParams(1, 0, dtype)
    assert quant.Observer(dtype=dtype).update([high - low]).params() == QParams(1, low, dtype)
    assert quant.calibrate([-high], dtype=dtype, symmetric=True) == QParams(
        1, 0, dtype, narrow=True
    )

    x = np.float32(rng.laplace(size=2000))
    plain, searched = (quant.quantize(x, dtype=dtype, method=m) for m in ("minmax", "mse"))
    errors = [((np.float64(q.dequantize()) - x) ** 2).sum() for q in (plain, searched)]
    assert errors[1] <= errors[0] * (0.8 if dtype == "int4" else 1)


def test_every_op_is_right_at_other_widths_or_refuses_by_name(dtype):
    low, high = RANGES[dtype]
    q = QArray([[low, 1], [high, -2]], QParams(0.5, 3, dtype))
    byte, x = QArray([[1, 2], [3, 4]], QParams(0.5, 0)), np.float32([[low, 1], [high, -2]])
    refusals = [
        *[(name, (q, q)) for name in ("add", "sub", "mul")],
        *[(name, (byte, q)) for name in ("add", "matmul")],
        ("matmul", (q[:, :1], q[:1])),
        *[(name, (q[:, :1], q[None, :1])) for name in ("conv", "depthwise_conv")],
        *[(name, (q, byte.params)) for name in ("logistic", "tanh", "hard_swish", "relu", "relu6")],
        ("leaky_relu", (q, 0.1, q.params)),
        ("requantize", (byte, q.params)),
        ("clamp", (q, "relu")),
        ("mean", (q,)),
        ("softmax", (q,)),
        ("avg_pool", (q, (2,))),
        ("resize", (q, (3,))),
        ("resize_nearest", (q, (3,), False, False)),
    ]
    if dtype == "int16":
        refusals = [("add", (byte, q)), ("matmul", (byte, q)), ("hard_swish", (q, q.params))]
        refusals += [("conv", (q[:, :1], q[None, :1])), ("relu", (q, byte.params))]
    layers = [clamp, hard_swish, leaky_relu, logistic, relu, relu6, resize_nearest, tanh]
    ops = vars(quant) | {layer.__name__: layer for layer in layers}
    for name, args in refusals:
        with pytest.raises(TypeError, match=f"{name}: .* got .*{dtype}"):
            ops[name](*args)
    if dtype == "int4":
        with pytest.raises(TypeError, match=r"concatenate: .* got int4"):
            quant.concatenate([q, byte], out=q.params)
    x = (x - 3) * 0.5
    for y, expected in [
        (quant.pad(q, 1), np.pad(x, 1)),
        (quant.concatenate([q, q]), np.concatenate([x, x])),
        (quant.max_pool(q, (2,)), x.max(0, keepdims=True)),
        (quant.resize(q, (2,), method="cubic"), x),
        (quant.apply(jnp.flip, q, out=q.params), np.flip(x)),
    ]:
        np.testing.assert_array_equal(y.dequantize(), expected)
