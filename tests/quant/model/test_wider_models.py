"""Public models beyond plain convolutional nets, against the live runtimes."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
from tests.quant.models import public_file, raw
from tests.quant.oracles import run_tflite, stream_tflite, trace_tflite
from tests.quant.tflite.editing import edited, schema

pytestmark = pytest.mark.slow

NAMES = [
    "basic_lstm_quantized_large",
    "coco_ssd_mobilenet_v1_1.0_quant_2018_06_29",
    "face_blendshapes",
    "face_detection_front",
    "face_detection_full_range_sparse",
    "hand_recrop",
    "lyragan",
    "mbnet96_0.25_q",
    "mobilenet_v2_035_96_embedder_with_metadata",
    "model_quant_2",
    "movie_review",
    "nmp",
    "okay_nabu",
    "palm_detection_builtin_256_integer_quant",
    "style_transfer_quantized_384",
    "trained_lstm",
    "trained_lstm_int8",
    "vad",
]
AMPLIFYING = ["lyragan", "mobilenet_v2_035_96_embedder_with_metadata", "model_quant_2", "nmp"]
"""These quantize floats, or take logarithms near zero, so each layer gets LiteRT's own operands."""

WAKE_WORDS = ["vad", "okay_nabu"]


def read(name):
    return public_file(f"wider/{name}.tflite").read_bytes()


def draw(rng, port):
    if port.dtype.kind == "f":
        return rng.random(port.shape, np.float32)
    return rng.integers(0, 256, port.shape).astype(port.dtype)


def with_floats_as_inputs(data):
    """The file with a further input for each computed float tensor, and their names.

    Layers read that input in place of the tensor.
    """
    names = []

    def cut(file):
        graph, copies = file.subgraphs[0], {}
        for index in (i for operator in graph.operators for i in operator.outputs):
            if graph.tensors[index].type == schema().TensorType.FLOAT32:
                names.append(graph.tensors[index].name.decode())
                copies[index] = len(graph.tensors)
                graph.tensors.append(copy.copy(graph.tensors[index]))
                graph.tensors[-1].name += b" from LiteRT"
        graph.inputs = [*graph.inputs, *copies.values()]
        for operator in graph.operators:
            operator.inputs = [copies.get(index, index) for index in operator.inputs]

    return edited(data, cut), names


def assert_matches(got, want, name):
    assert got.shape == want.shape, name
    if want.dtype.kind == "f":
        largest = abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, 0, 1e-4 * largest, err_msg=name)
    else:
        np.testing.assert_array_equal(got, want, err_msg=name)


@pytest.mark.parametrize("name", NAMES)
def test_every_tensor_matches_the_reference_kernels_and_saves(name, rng, tmp_path):
    data = read(name)
    model = quant.tflite.load(data)
    inputs = [draw(rng, port) for port in model.inputs]
    expected = trace_tflite(data, inputs)
    if name in AMPLIFYING:
        apart, floats = with_floats_as_inputs(data)
        actual = quant.tflite.load(apart).trace(*inputs, *(expected[tensor] for tensor in floats))
    else:
        actual = model.trace(*inputs)
    assert {port.name for port in model.outputs} <= expected.keys()
    for tensor in (tensor for tensor in actual if tensor in expected):
        assert_matches(raw(actual[tensor]), expected[tensor], tensor)

    quant.tflite.save(model, tmp_path / "saved.tflite")
    saved = run_tflite((tmp_path / "saved.tflite").read_bytes(), inputs)
    for port, got in zip(model.outputs, saved, strict=True):
        np.testing.assert_array_equal(got, expected[port.name])


def scan(model, frames):
    return jax.lax.scan(model.step, model.init_state(), frames)[1]


def speech_like(rng, model):
    """200 frames whose loudness drifts, since a model's score for white noise never moves."""
    shape = (200, *model.inputs[0].shape)
    drift = 90 * np.sin(np.arange(200) / 9).reshape(-1, 1, 1, 1)
    bands = 30 * np.sin(np.linspace(0, 400, np.prod(shape)) ** 1.3).reshape(shape)
    return np.clip(drift + bands + rng.normal(0, 20, shape), -128, 127).astype(np.int8)


def with_logits(data):
    """The file with the input of its LOGISTIC as its only output, which shows more of the bits."""

    def expose(file):
        graph, logistic = file.subgraphs[0], schema().BuiltinOperator.LOGISTIC
        codes = [code.builtinCode for code in file.operatorCodes]
        (last,) = (op for op in graph.operators if codes[op.opcodeIndex] == logistic)
        graph.outputs, file.signatureDefs = [last.inputs[0]], None

    return edited(data, expose)


@pytest.mark.parametrize("runtime", ["litert_reference", "litert_xnnpack", "tflite_micro"])
@pytest.mark.parametrize("name", WAKE_WORDS)
def test_200_frames_have_the_bits_of_one_interpreter(name, runtime, rng):
    data = with_logits(read(name))
    model = quant.tflite.load(data, runtime)
    frames = speech_like(rng, model)
    (expected,) = stream_tflite(data, [frames], runtime)
    assert len(np.unique(expected)) > 10
    np.testing.assert_array_equal(raw(scan(model, frames)), expected)


@pytest.mark.parametrize("name", WAKE_WORDS)
def test_a_wake_word_model_fine_tunes_through_time(name, rng, tmp_path):
    model = quant.tflite.load(with_logits(read(name)))
    frames = speech_like(rng, model)

    @jax.jit
    @jax.value_and_grad
    def loss(weights):
        logits = scan(model.with_weights(weights), frames).dequantize()
        return jnp.mean(jax.nn.softplus(-logits[50:]))

    weights, losses = model.weights(), []
    for _ in range(6):
        value, gradient = loss(weights)
        weights = {k: w - 0.003 * abs(w).max() * jnp.sign(gradient[k]) for k, w in weights.items()}
        losses.append(value)
    assert losses[-1] < 0.7 * losses[0]

    quant.tflite.save(tuned := model.with_weights(weights), tmp_path / "tuned.tflite")
    (expected,) = stream_tflite((tmp_path / "tuned.tflite").read_bytes(), [frames])
    np.testing.assert_array_equal(raw(scan(tuned, frames)), expected)
