"""`footprint`, against counts by hand and TFLite Micro's arena."""

import pickle
import re

import numpy as np
import pytest

import quant
from tests.quant.models import public_file, small_network
from tests.quant.tflite.small_files import dense_layer, streaming


@pytest.mark.parametrize("batch", [1, 4])
def test_a_residual_network(batch):
    footprint = quant.tflite.load(small_network(batch=batch).build()).footprint()
    assert footprint.weight_bytes == (72 + 36 + 48) + 4 * (4 + 4 + 3)
    assert footprint.macs == 64 * 72 + 64 * 36 + 48
    assert footprint.peak_activation_bytes == 3 * 256  # The two terms of the sum, and the sum.


@pytest.mark.parametrize(("dtype", "size"), [("float32", 64), ("float16", 32), ("int4", 8)])
def test_weights_count_as_they_are_stored(dtype, size):
    assert quant.tflite.load(dense_layer(dtype)).footprint() == (size, 16, 32)


def test_state_is_held_throughout():
    # While the slice runs: the state, the window and the next state.
    assert quant.tflite.load(streaming(np.int8)).footprint().peak_activation_bytes == 8 + 12 + 8


@pytest.mark.parametrize(
    "name", ["ad01_int8", "pretrainedResnet_quant", "vww_96_int8", "kws_ref_model"]
)
def test_the_peak_is_near_the_part_of_tflite_micro_s_arena_that_it_plans(name, capfd):
    micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    data = public_file(f"{name}.tflite").read_bytes()
    recording = micro.InterpreterConfig.kAllocationRecording
    micro.Interpreter.from_bytes(data, [], 2**20, recording).print_allocations()
    planned = int(re.search(r"Arena allocation head (\d+)", capfd.readouterr().err)[1])
    peak = quant.tflite.load(data).footprint().peak_activation_bytes
    assert peak <= planned <= 1.35 * peak


def test_a_footprint_that_was_pickled_under_its_first_module_opens():
    stored = b"cquant._model.footprint\nFootprint\n(I14\nI6\nI5\ntR."
    footprint = pickle.loads(stored)
    assert (footprint.weight_bytes, footprint.macs, footprint.peak_activation_bytes) == (14, 6, 5)
