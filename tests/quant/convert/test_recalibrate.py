"""Fine-tuning a converted model, and finding its scales again."""

import pickle

import jax
import numpy as np
import pytest
from jax import nn

import quant
from tests.quant.convert.checking import assert_faithful, batch, weights
from tests.quant.models import cifar10, public_file

pytestmark = pytest.mark.filterwarnings("error::quant.AccuracyWarning")

X, W = batch(6), weights(6, 4)
KERNEL = "fully_connected_0/weights"


def net(x, kernel=W):
    return nn.relu(x @ kernel) * (1 / 6)


@pytest.fixture(scope="module")
def model():
    return quant.convert(net, [X], input_names=["x"])


def test_a_scalar_in_the_function_is_no_weight(model):
    gradient = jax.jit(jax.grad(lambda w: model.with_weights(w)(X).dequantize().sum()))
    moves = {name: bool(g.any()) for name, g in gradient(model.weights()).items()}
    assert moves == {KERNEL: True, "fully_connected_0/bias": True}


def test_weights_outgrow_their_first_ranges(model, tmp_path):
    grown = model.recalibrate([{"x": 3 * X}], {KERNEL: 5 * W.T})
    assert grown.weights().keys() == model.weights().keys()
    assert_faithful(grown, lambda x: net(x, 5 * W), [3 * X], tmp_path / "model.tflite", 35)


@pytest.mark.parametrize("io", ["uint8", "float32"])
def test_a_loaded_model_keeps_its_ends(io, tmp_path):
    pytest.importorskip("ai_edge_litert")
    quant.tflite.save(quant.convert(net, [X], io=io), path := tmp_path / "model.tflite")
    quant.tflite.save(quant.tflite.load(path).recalibrate([4 * X]), path)
    again = quant.tflite.load(path)
    assert {port.dtype.name for port in again.inputs + again.outputs} == {io}
    assert quant.compare(again(4 * X), net(4 * X)).sqnr_db > 35


@pytest.mark.slow
def test_a_published_model_is_as_good_afterwards(tmp_path):
    published = quant.tflite.load(public_file("pretrainedResnet_quant.tflite"))
    floats = quant.tflite.load(public_file("pretrainedResnet.tflite"))
    seen, unseen = cifar10()[0][:64].astype(np.float32), cifar10()[0][64:128]
    assert_faithful(published.recalibrate([seen]), floats, [unseen], tmp_path / "model.tflite", 18)
    with pytest.raises(ValueError, match="must have scales, got a float model"):
        floats.recalibrate([seen])


def fake_quantized(x):
    kernel = quant.fake_quantize(W, quant.calibrate(W, dtype="int4", symmetric=True))
    return quant.fake_quantize(x @ kernel, quant.QParams(0.004, 0)) @ W.T


def unevenly_wide(x):
    widths = np.float32([1000, 1, 1, 0.01])
    return nn.relu(x @ (W * widths)) @ (W.T / widths[:, None])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (net, {"method": "percentile"}),
        (net, {"method": "mse"}),
        (
            net,
            {"method": "percentile", "precision": lambda _, t: "int16" if t == "MUL" else "int8"},
        ),
        (unevenly_wide, {"method": "percentile"}),
        (fake_quantized, {}),
    ],
)
def test_the_same_data_and_weights_give_the_same_scales(fn, options, tmp_path):
    pytest.importorskip("ai_edge_litert")
    data = np.random.default_rng(0).normal(size=(20_000, 6)).astype(np.float32)
    data[1] *= 30
    model = quant.convert(fn, [data], **options)
    quant.tflite.save(model, path := tmp_path / "model.tflite")
    for known in pickle.loads(pickle.dumps(model)), quant.tflite.load(path):
        again = known.recalibrate([data], known.weights()).recalibrate([data])
        expected = model.trace(X)
        for name, value in again.trace(X).items():
            np.testing.assert_allclose(value.params.scale, expected[name].params.scale, rtol=0.1)
        for name, weight in again.weights().items():
            np.testing.assert_allclose(weight, model.weights()[name], rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_a_method_that_is_given_is_remembered(model):
    data = np.random.default_rng(0).normal(size=(20_000, 6)).astype(np.float32)
    data[1] *= 30
    clipped = model.recalibrate([data], method="percentile")
    assert clipped.inputs[0].params.scale < model.recalibrate([data]).inputs[0].params.scale / 2
    assert clipped.recalibrate([data]).inputs == clipped.inputs


def test_bad_arguments(model):
    with pytest.raises(ValueError, match="recalibrate: `method`"):
        model.recalibrate([X], method="median")
    with pytest.raises(ValueError, match="recalibrate: the model has no weight 'w'"):
        model.recalibrate([X], {"w": W})
    with pytest.raises(ValueError, match=r"recalibrate: .* must be finite"):
        model.recalibrate([X], {KERNEL: W.T * np.nan})
    with pytest.raises(ValueError, match="recalibrate: `calibration` is empty"):
        model.recalibrate([])
    with pytest.raises(ValueError, match=r"must have shape \(batch, 6\)"):
        model.recalibrate([X[:, :5]])
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda w: model.recalibrate([X], {KERNEL: w}))(W.T)
