"""The results that a machine without LiteRT is checked against are those that LiteRT gives."""

import numpy as np
import pytest

import quant
from tests.device.test_models import BATCHES, stored
from tests.helpers import assert_same
from tests.quant.oracles import run_tflite


def in_litert(model, inputs, folder):
    pytest.importorskip("ai_edge_litert")
    quant.tflite.save(model, file := folder / "model.tflite")
    return run_tflite(file.read_bytes(), inputs, model.runtime, one_by_one=True)


@pytest.mark.parametrize("name", BATCHES)
def test_the_stored_outputs_are_litert_s(name, tmp_path):
    model, inputs, expected = stored(name)
    assert_same(in_litert(model, inputs, tmp_path), expected)
    assert max(len(np.unique(y)) for y in expected) > 10
