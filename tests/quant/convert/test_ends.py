"""The names and the dtypes of a converted model's inputs and outputs."""

import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

import quant
from tests.helpers import assert_same
from tests.quant.convert.checking import batch, weights
from tests.quant.models import raw
from tests.quant.oracles import run_tflite

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::quant.AccuracyWarning")]

X, Y, W = batch(6), batch(4, seed=2), weights(6, 4)
DATA = {"pixels": X, "extra": Y}


def net(inputs):
    logits = inputs["pixels"] @ W + inputs["extra"]
    return {"scores": nn.softmax(logits), "label": logits.argmax(1)}


@pytest.mark.parametrize("io", ["uint8", "float32"])
def test_named_ends_of_another_dtype_hold_the_same_values(io, tmp_path):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    plain = quant.convert(net, [DATA], input_names=["a", "b"])
    assert [port.name for port in plain.inputs + plain.outputs] == [
        "a",
        "b",
        "label",
        "scores",
    ]
    model = quant.convert(net, [DATA], io=io, output_names=["label", "scores"])
    ports = [(port.name, port.dtype.name) for port in model.inputs + model.outputs]
    assert ports == [("extra", io), ("pixels", io), ("label", "int32"), ("scores", io)]
    (label, scores), (plain_label, plain_scores) = model(Y, X), plain(Y, X)
    np.testing.assert_array_equal(label, plain_label)
    real = scores if io == "float32" else scores.dequantize()
    np.testing.assert_array_equal(real, plain_scores.dequantize())

    quant.tflite.save(model, path := str(tmp_path / "model.tflite"))
    kernels = litert.OpResolverType.BUILTIN_REF
    runner = litert.Interpreter(path, experimental_op_resolver_type=kernels).get_signature_runner()
    fed = {
        name: np.asarray(quant.quantize(DATA[name], params).values) if params else DATA[name]
        for name, _, _, params in model.inputs
    }
    served = runner(**fed)
    np.testing.assert_array_equal(served["scores"], raw(scores), strict=True)
    np.testing.assert_array_equal(served["label"], label)


H, U = batch(4, seed=3), weights(4, 4)
STEP = {"x": X, "h": H}


def cell(inputs):
    h = jnp.tanh(inputs["x"] @ W + inputs["h"] @ U)
    return {"y": h @ W.T, "h": h}


def reals(outputs):
    return jax.tree.map(lambda y: y.dequantize(), outputs, is_leaf=lambda y: hasattr(y, "params"))


def assert_near(actual, expected):
    assert jax.tree.structure(reals(actual)) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(reals(actual)), jax.tree.leaves(expected), strict=True):
        assert quant.compare(got, want).sqnr_db > 25


def shapes(ports):
    return [(port.name, port.shape[1]) for port in ports]


@pytest.mark.parametrize("feedback", [{"h": "h"}, {1: 1}, {"h": -1}])
def test_a_name_that_is_a_key_goes_to_that_entry(feedback, tmp_path):
    names = {"input_names": ["x", "h"], "output_names": ["y", "h"]}
    model = quant.convert(cell, [STEP], feedback=feedback, **names)
    assert shapes(model.inputs) == [("x", 6), ("h", 4)]
    assert shapes(model.outputs) == [("y", 6), ("h", 4)]
    assert model.inputs[1].params == model.outputs[1].params
    assert_near(model(STEP), cell(STEP))
    assert_near(model(X, H), (cell(STEP)["y"], cell(STEP)["h"]))

    litert = pytest.importorskip("ai_edge_litert.interpreter")
    quant.tflite.save(model, path := str(tmp_path / "model.tflite"))
    kernels = litert.OpResolverType.BUILTIN_REF
    runner = litert.Interpreter(path, experimental_op_resolver_type=kernels).get_signature_runner()
    fed = {port.name: raw(quant.quantize(STEP[port.name], port.params)) for port in model.inputs}
    assert_same(runner(**fed), {name: raw(y) for name, y in model(STEP).items()})


def test_other_names_rename_the_other_entries():
    model = quant.convert(cell, [STEP], input_names=["x", "old"], output_names=["y", "new"])
    assert shapes(model.inputs) == [("x", 6), ("old", 4)]
    expected = {"y": cell(STEP)["y"], "new": cell(STEP)["h"]}
    for inputs in STEP, {"x": X, "old": H}:
        assert_near(model(inputs), expected)
        assert_near(model.recalibrate([inputs])(inputs), expected)


def test_a_model_of_dicts_takes_and_returns_them_everywhere(tmp_path):
    pytest.importorskip("ai_edge_litert")
    model = quant.convert(cell, [STEP])
    expected = model(STEP)
    assert_near(expected, cell(STEP))
    assert_same(model(H, X), (expected["h"], expected["y"]))

    quant.tflite.save(model, path := tmp_path / "model.tflite")
    quant.tflite.save(quant.tflite.load(path), path)
    exported = jax.export.export(jax.jit(lambda m, inputs: m(inputs)))(model, STEP)
    for call in (
        jax.jit(model),
        model.in_format(1),
        model.with_weights(model.weights()),
        pickle.loads(pickle.dumps(model)),
        quant.tflite.load(path),
        lambda inputs: model.step({}, inputs)[1],
        lambda inputs: jax.export.deserialize(exported.serialize()).call(model, inputs),
    ):
        assert_same(reals(call(STEP)), reals(expected))
    twice = jax.vmap(lambda inputs: reals(model(inputs)))(jax.tree.map(lambda x: x[None], STEP))
    assert_same(twice["y"][0], expected["y"].dequantize())
    slopes = jax.grad(lambda inputs: model(inputs)["y"].dequantize().sum())(STEP)
    assert slopes["x"].any() and slopes["h"].any()
    assert_same(model.trace(STEP)["y"], expected["y"])
    assert model.report(STEP)["y"].sqnr_db > 25
    with pytest.raises(TypeError, match=r"\({'h': array, 'x': array}\), got \({'x': array}\)"):
        model({"x": X})


def test_nested_dicts_keep_their_form():
    def fn(x, state):
        h = jnp.tanh(x @ W + state["h"] @ U)
        return h @ W.T, {"h": h, "both": (state["both"][1] - h, 2 * state["both"][0])}

    arguments = X, {"h": H, "both": (Y, H)}
    model = quant.convert(fn, [arguments], feedback={"h": "1/h"})
    assert [port.name for port in model.inputs] == ["input_0", "both/0", "both/1", "h"]
    assert_near(model(*arguments), fn(*arguments))
    assert_near(model.recalibrate([arguments])(*arguments), fn(*arguments))


def test_the_fields_of_a_namedtuple_name_its_outputs():
    class Result(NamedTuple):
        wide: jax.Array
        narrow: jax.Array

    def fn(x):
        return Result(2 * x, x @ W)

    assert shapes(quant.convert(fn, [X]).outputs) == [("wide", 6), ("narrow", 4)]
    model = quant.convert(fn, [X], output_names=["narrow", "wide"])
    assert shapes(model.outputs) == [("narrow", 4), ("wide", 6)]
    assert_near(model(X), (X @ W, 2 * X))


def test_float_outputs_are_joined_in_float(tmp_path):
    def head(x):
        return jnp.concatenate([640 * nn.sigmoid(x @ W), nn.sigmoid(-x)], 1).reshape(-1, 2, 5)

    model = quant.convert(head, [X], io="float32")
    np.testing.assert_allclose(model(X)[:, 1], head(X)[:, 1], atol=0.01)
    pytest.importorskip("ai_edge_litert")
    quant.tflite.save(model, path := tmp_path / "model.tflite")
    np.testing.assert_array_equal(model(X), *run_tflite(path.read_bytes(), [X]))


@pytest.mark.parametrize(
    ("calibration", "options", "error", "match"),
    [
        (DATA, {}, TypeError, "Wrap a single batch in a list"),
        ([{1: X}], {}, TypeError, "keys of a batch must be names"),
        ([DATA, {"pixels": X}], {}, ValueError, r"'pixels': array}\), got \({'pixels': array}"),
        ([DATA], {"io": "int16"}, ValueError, "`io`"),
        ([DATA], {"input_names": "ab"}, TypeError, "list of strings"),
        ([DATA], {"output_names": ["a"]}, ValueError, "each of the 2 outputs, got 1"),
        ([DATA], {"output_names": ["a", "extra"]}, ValueError, "'extra' twice"),
        ([DATA], {"output_names": ["a", "add_0"]}, ValueError, "'add_0' twice"),
    ],
)
def test_bad_arguments(calibration, options, error, match):
    with pytest.raises(error, match=match):
        quant.convert(net, calibration, **options)
