"""Public models, against the live runtimes."""

import re

import jax
import numpy as np
import pytest

import quant
from tests.quant.models import cifar10, public_file, random_inputs, raw
from tests.quant.oracles import run_tflite, trace_tflite

pytestmark = pytest.mark.slow

TINY = ["ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "vww_96_int8"]
SMALL = ["hello_world_int8", "micro_speech_quantized", "person_detect"]
LARGE = ["tf2_mobilenet_v2_1.0_224_ptq", "deeplabv3_mnv2_dm05_pascal_quant"]


def inputs_for(model, batch):
    """Photographs for image models, since noise leaves most of their channels asleep."""
    (port,) = model.inputs
    if len(port.shape) != 4 or port.shape[3] != 3:
        return random_inputs(model, batch)
    cells = np.arange(port.shape[1]) * 32 // port.shape[1]
    pixels = cifar10()[0][:batch, cells][:, :, cells]
    return [(pixels - 128 * (port.dtype == np.int8)).astype(port.dtype)]


@pytest.mark.parametrize("name", TINY + SMALL + LARGE)
def test_every_tensor_has_the_reference_bits(name, tmp_path):
    path = public_file(f"{name}.tflite")
    model = quant.tflite.load(path)
    if name == "person_detect":  # LiteRT refuses the original, and saving mends it.
        quant.tflite.save(model, path := tmp_path / "mended.tflite")
    inputs = inputs_for(model, 1 if name in LARGE else 6)
    actual = model.trace(*inputs)
    for tensor, expected in trace_tflite(path.read_bytes(), inputs, one_by_one=True).items():
        np.testing.assert_array_equal(raw(actual[tensor]), expected, err_msg=tensor)


@pytest.mark.parametrize("runtime", ["litert_xnnpack", "tflite_micro"])
@pytest.mark.parametrize("name", TINY)
def test_output_has_the_bits_of_other_runtimes(name, runtime):
    data = public_file(f"{name}.tflite").read_bytes()
    model = quant.tflite.load(data, runtime)
    inputs = inputs_for(model, 32)
    np.testing.assert_array_equal(raw(model(*inputs)), run_tflite(data, inputs, runtime)[0])


@pytest.mark.parametrize("name", ["pretrainedResnet", "vww_96_float"])
def test_float_models_match(name):
    data = public_file(f"{name}.tflite").read_bytes()
    model = quant.tflite.load(data)
    (x,) = inputs_for(model, 4)
    x = x / 255 if name == "vww_96_float" else x
    np.testing.assert_allclose(model(x), run_tflite(data, [x])[0], rtol=1e-4, atol=1e-6)


def test_hybrid_weights_match():
    data = public_file("kws_ref_model_float32.tflite").read_bytes()
    model = quant.tflite.load(data)
    inputs = random_inputs(model, 4)
    np.testing.assert_allclose(
        model(*inputs), run_tflite(data, inputs, one_by_one=True)[0], atol=1e-5
    )


@pytest.mark.parametrize("name", ["vww_96_int8", "tf2_mobilenet_v2_1.0_224_ptq"])
def test_weights_round_trip_without_changing_a_bit(name):
    model = quant.tflite.load(public_file(f"{name}.tflite"))
    for got, want in zip(
        *map(jax.tree.leaves, (model.with_weights(model.weights()), model)), strict=True
    ):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.frameworks
def test_the_fine_tuning_example_recovers_accuracy_on_darkened_images(
    tmp_path, monkeypatch, capsys
):
    pytest.importorskip("optax")
    from examples import fine_tune

    files = map(public_file, ["pretrainedResnet_quant.tflite", "cifar10_test_100_lossless.npz"])
    saved = tmp_path / "tuned.tflite"
    monkeypatch.setattr("sys.argv", ["fine_tune.py", *map(str, files), "--output", str(saved)])
    fine_tune.main()
    _, dark, tuned = map(int, re.findall(r"(\d+)%", capsys.readouterr().out))
    assert tuned >= dark + 10

    model, images = quant.tflite.load(saved), fine_tune.darken(cifar10()[0][50:])
    (expected,) = run_tflite(
        saved.read_bytes(), [raw(quant.quantize(images, model.inputs[0].params))]
    )
    np.testing.assert_array_equal(raw(model(images)), expected)
