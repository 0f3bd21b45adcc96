"""Damage anywhere in files with computed shapes, sparse or blockwise weights, state and calls."""

import struct
import tracemalloc
from functools import partial

import jax
import numpy as np
import pytest

import quant
from tests.quant.tflite.small_files import (
    blocks_in_composite,
    computed_shapes,
    dense_layer,
    streaming,
)

pytestmark = pytest.mark.slow

files = pytest.mark.parametrize(
    "make",
    [
        streaming,
        computed_shapes,
        pytest.param(partial(dense_layer, "float16", "blocks"), id="sparse"),
        pytest.param(partial(dense_layer, "int4"), id="int4"),
        blocks_in_composite,
    ],
)


def load_or_refuse(data):
    try:
        return quant.tflite.load(data)
    except ValueError as error:
        assert str(error).startswith("load: the data ")
        return None


@files
def test_a_mutated_file_is_refused_or_works(make, rng):
    original, loaded = make(), []
    for _ in range(200):
        mutant = np.frombuffer(original, np.uint8).copy()
        mutant[rng.integers(len(mutant), size=2)] = rng.choice([0, 1, 2, 3, 9, 127, 255], 2)
        loaded += filter(None, [load_or_refuse(mutant.tobytes())])
    assert 10 < len(loaded) < 190
    for model in loaded[:20]:
        specs = [jax.ShapeDtypeStruct(port.shape, port.dtype) for port in model.inputs]
        assert jax.eval_shape(model, *specs).shape == model.outputs[0].shape


@files
def test_absurd_numbers_anywhere_allocate_nothing(make):
    data, absurd = make(), struct.pack("<I", 2**31 - 4)
    quant.tflite.load(data)
    tracemalloc.start()
    try:
        places = range(0, len(data) - 4, 4 * (1 + len(data) // 600))
        models = [load_or_refuse(data[:at] + absurd + data[at + 4 :]) for at in places]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert models.count(None) > 30 and peak < 20e6
