"""The names and the dtypes of a converted model's inputs and outputs."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

import quant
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
        "output_0",
        "output_1",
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
        ([DATA, {"pixels": X}], {}, ValueError, r"keys \['extra', 'pixels'\], got \['pixels'\]"),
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
