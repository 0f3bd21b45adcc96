"""The LSTM layers against the live runtimes, call after call, and their gradients through time."""

import pickle
from functools import partial

import jax
import numpy as np
import pytest

import quant
from tests.quant.models import raw
from tests.quant.oracles import build_tflite, stream_tflite
from tests.quant.recurrent import references
from tests.quant.recurrent.checks import (
    MICRO,
    REFERENCE,
    XNNPACK,
    assert_shards_by_example,
    check_training,
    compare,
    refuses,
    slow,
)
from tests.quant.recurrent.files import ROLES, bidirectional, frames, lstm, svdf

EVERYTHING = "peephole norm projection_bias"
CLIPS = {"cellClip": 0.6, "projClip": 0.5}


@pytest.mark.parametrize(
    ("runtime", "kind", "parts", "options"),
    [
        (REFERENCE, "int8", "peephole projection_bias", {"outputs": 9, "gain": 3, **CLIPS}),
        (MICRO, "int8", "", {"cellClip": 1.3, "gain": 12, "cell_bits": 1}),
        slow(MICRO, "int16", "", {"x": (4, 300, 19), "timeMajor": True, "cell_bits": -2}),
        slow(XNNPACK, "int8", "cifg norm peephole", {"x": (300, 19), "cell_bits": 6}),
    ],
)
def test_codes_have_the_runtimes_bits(rng, runtime, kind, parts, options):
    compare(rng, lstm(rng, kind, parts, **{"x": (300, 4, 19), "cells": 21, **options}), runtime)


@pytest.mark.parametrize(
    ("runtime", "parts", "options"),
    [
        (REFERENCE, EVERYTHING, {"outputs": 4, **CLIPS}),
        (XNNPACK, "cifg diagonal", {"timeMajor": True, "fusedActivationFunction": "RELU6"}),
        (MICRO, "", {"cellClip": 0.6}),
        slow(XNNPACK, "projection", {"x": (2, 5), "fusedActivationFunction": "RELU_N1_TO_1"}),
    ],
)
def test_floats_match_the_runtime(rng, runtime, parts, options):
    compare(rng, lstm(rng, "float32", parts, **options), runtime, atol=1e-5)


@pytest.mark.parametrize(
    ("runtime", "parts", "options"),
    [
        (REFERENCE, "", {"asymmetricQuantizeInputs": True}),
        slow(XNNPACK, f"cifg diagonal {EVERYTHING}", {"timeMajor": True, "projClip": 0.5}),
    ],
)
def test_hybrid_weights_quantize_each_step_as_the_runtime_does(rng, runtime, parts, options):
    compare(rng, lstm(rng, "hybrid", parts, **options), runtime, atol=1e-5)


@pytest.mark.parametrize(
    ("runtime", "kind", "parts", "options"),
    [
        (REFERENCE, "float32", "", {"aux": 3, "crossed": True, "timeMajor": True}),
        slow(
            XNNPACK, "float32", "cifg projection", {"x": (1, 6, 5), "aux": 5, "mergeOutputs": True}
        ),
    ],
)
def test_both_directions_match_the_runtime(rng, runtime, kind, parts, options):
    compare(rng, bidirectional(rng, kind, parts, **options), runtime, atol=1e-5)


@pytest.mark.slow
@pytest.mark.unoptimized
def test_each_example_has_its_own_state_on_any_device(rng):
    op = lstm(rng, "int8", "cifg", x=(1, 3, 5))
    del op.inputs[20:]  # Old files have no place for a layer norm.
    data, x = build_tflite([op]), rng.integers(-128, 128, (2, 4, 3, 5)).astype(np.int8)
    model = pickle.loads(pickle.dumps(quant.tflite.load(data)))
    expected = np.concatenate([stream_tflite(data, [x[:, [i]]])[0] for i in range(4)], 1)
    actual = jax.lax.scan(model.step, model.init_state(4), x)[1]
    np.testing.assert_array_equal(raw(actual), expected)
    assert_shards_by_example(lambda x: model(x).values, x[0])


@pytest.mark.unoptimized
@pytest.mark.parametrize(
    ("runtime", "kind", "parts", "clips", "tolerance"),
    [
        (REFERENCE, "float32", EVERYTHING, {"cell_clip": 0.6, "projection_clip": 0.7}, 1e-4),
        slow(REFERENCE, "int8", f"cifg {EVERYTHING}", {"cell_clip": 0.6}, 0.05),
        slow(MICRO, "int16", "", {}, 0.003),
    ],
)
def test_it_trains_through_time_as_the_float_lstm(
    rng, tmp_path, runtime, kind, parts, clips, tolerance
):
    options = {"cellClip": clips.get("cell_clip", 0), "projClip": clips.get("projection_clip", 0)}
    op = lstm(rng, kind, parts, x=(2, 3, 3), cells=6, gain=0.6, **options)
    check_training(rng, op, runtime, partial(references.lstm, **clips), tolerance, tmp_path)


@pytest.mark.parametrize(
    ("runtime", "kind", "parts", "options", "message"),
    [
        (MICRO, "int8", "cifg", {}, "no input gate"),
        (MICRO, "int8", "peephole", {}, "peepholes"),
        (MICRO, "float32", "norm", {}, "layer norm"),
        (MICRO, "float32", "projection", {}, "a projection"),
        (MICRO, "float32", "diagonal", {}, "diagonal recurrent weights"),
        (MICRO, "float32", "", {"x": (2, 5)}, "for lack of a kernel"),
        (REFERENCE, "int16", "", {}, "int16 activations"),
    ],
)
def test_load_refuses_what_the_runtime_does(rng, runtime, kind, parts, options, message):
    op = lstm(rng, kind, parts, **options)
    refuses(op, runtime, f"would ignore or refuse: .*LSTM with .*{message}")
    with pytest.raises(RuntimeError):
        stream_tflite(build_tflite([op]), frames(rng, op, 1), runtime)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("int8", {"fusedActivationFunction": "RELU"}, "the activation relu"),
        ("float32", {"fusedActivationFunction": "NONE"}, "no activation"),
        ("int8", {"cell_bits": 7}, "a cell state of scale"),
        ("int8", {"cell_bits": 2.5}, "a cell state of scale"),
        ("int8", {"parts": "diagonal"}, "not supported: .*LSTM from int8"),
        ("float32", {"parts": "diagonal", "x": (2, 5)}, "diagonal recurrent weights"),
        ("int8", {"parts": EVERYTHING, "outputs": 9}, "peepholes on codes"),
        ("int8", {"parts": EVERYTHING, "outputs": 3, "timeMajor": True}, "peepholes on codes"),
        ("int8", {"parts": EVERYTHING, "outputs": 3, "x": (2, 5)}, "peepholes on codes"),
        ("hybrid", {"runtime": MICRO}, "hybrid weights"),
        ("int8", {"cellClip": 1e-5}, "a clip of less than a step"),
        ("float32", {"cellClip": np.nan}, "a clip must be zero or more"),
        ("float32", {"outputs": 3}, "an output for each cell"),
        ("float32", {"x": (2, 5), "kernelType": 1}, "not supported: LSTM with kernel_type"),
    ],
)
def test_load_refuses_options_that_no_kernel_follows(rng, kind, options, message):
    options = dict(options)
    runtime = options.pop("runtime", REFERENCE)
    refuses(lstm(rng, kind, **options), runtime, message)


@pytest.mark.parametrize(
    ("role", "changes", "message"),
    [
        ("input_bias", None, r"whole sets, got a lack or excess of \['input_bias'\]"),
        ("forget_peephole", None, "whole sets"),
        ("projection", None, "whole sets"),
        ("hidden", None, "wrong number of inputs"),
        ("hidden", {"shape": (3, 7)}, "hidden state must be 2 x 7"),
        ("cell", {"zero_point": 1}, "a zero point in its cell"),
        ("cell_weights", {"zero_point": 1}, "a zero point in its cell_weights"),
        ("cell_weights", {"shape": (5, 7)}, r"cell_weights must have shape \(7, 5\)"),
        ("x", {"shape": (2, 30)}, "must have 3 axes"),
    ],
)
def test_load_names_an_operand_that_does_not_fit(rng, role, changes, message):
    op, index = lstm(rng, "int8", EVERYTHING), ROLES.index(role)
    if changes is None:
        op.inputs[index] = None
    else:
        vars(op.inputs[index]).update(changes)
    refuses(op, REFERENCE, message)


def test_litert_needs_the_scales_of_the_intermediate_tensors(rng):
    op = lstm(rng, "int8", "norm")
    op.intermediates[2].scale = None
    refuses(op, REFERENCE, "intermediate tensors that lack usable scales")
    op.intermediates = []
    refuses(op, XNNPACK, "intermediate tensors that lack usable scales")


def test_a_second_input_must_fit_the_first(rng):
    refuses(bidirectional(rng, "float32", aux=3), REFERENCE, "second input must fit the first")
    refuses(bidirectional(rng, "float32", aux=3, crossed=True), REFERENCE, "inputs of two sizes")


def test_litert_misplaces_the_state_of_a_batch_with_merged_outputs(rng):
    refuses(bidirectional(rng, "float32", mergeOutputs=True), REFERENCE, "merged outputs")


def test_litert_needs_as_many_cells_in_each_direction(rng):
    op = bidirectional(rng, "float32", backward_cells=4)
    refuses(op, REFERENCE, "directions of two sizes")
    with pytest.raises(RuntimeError):
        stream_tflite(build_tflite([op]), frames(rng, op, 1))


@pytest.mark.slow
def test_a_mutated_file_is_refused_or_traces(rng):
    ops = lstm(rng, "int8", "cifg", x=(1, 2, 2), cells=2), svdf(rng, "float32", batch=1)
    original, loaded = np.frombuffer(build_tflite(ops), np.uint8), []
    for _ in range(300):
        mutant = original.copy()
        mutant[rng.integers(len(mutant), size=2)] = rng.choice([0, 1, 2, 3, 9, 127, 255], 2)
        try:
            loaded.append(quant.tflite.load(mutant.tobytes()))
        except ValueError as error:
            assert str(error).startswith("load: the data ")
    assert 30 < len(loaded) < 270
    for model in loaded[:4]:
        specs = [jax.ShapeDtypeStruct(port.shape, port.dtype) for port in model.inputs]
        assert jax.eval_shape(model, *specs)[0].shape == model.outputs[0].shape
