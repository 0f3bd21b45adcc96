"""Clips, whose bounds may lie far from the data or far inside it."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import quant
from tests.quant.convert.checking import assert_faithful, batch, layers, weights
from tests.quant.oracles import TFLITE_RUNTIMES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::quant.AccuracyWarning")]

X, W = batch(8), weights(8, 8)
CLIPS = [
    lambda x: jnp.clip(x, -8, 8),
    nn.hard_tanh,
    nn.relu6,
    lambda x: lax.clamp(-7.0, x, 2.0),
    lambda x: jnp.maximum(x, -5),
    lambda x: jnp.minimum(x, 20),
    lambda x: jnp.where(x < -3, -3, x),
    lambda x: jnp.clip(x, -1e9, 1e9),
    lambda x: jnp.maximum(x, -1e12),
]


def clipped(x):
    return [clip(x) @ W for clip in CLIPS]


@pytest.mark.parametrize("runtime", TFLITE_RUNTIMES)
def test_a_far_bound_costs_no_precision(runtime, tmp_path):
    def fn(x):
        return *clipped(x), jnp.maximum(x, -np.arange(1, 9, dtype=np.float32)) @ W

    model = quant.convert(fn, [X / 20], precision="int8", runtime=runtime)
    assert_faithful(model, fn, [X / 20], tmp_path / "model.tflite", sqnr_db=35)


def test_a_far_bound_fits_int16(tmp_path):
    model = quant.convert(clipped, [X / 1e5], precision="int16")
    assert_faithful(model, clipped, [X / 1e5], tmp_path / "model.tflite", sqnr_db=40)


def test_a_far_bound_clips_once_the_data_reaches_it():
    model = quant.convert(clipped, [X / 20], precision="int8").recalibrate([10 * X])
    for got, want in zip(model(10 * X), clipped(10 * X), strict=True):
        assert quant.compare(got, want).sqnr_db > 24


@pytest.mark.parametrize(("low", "high"), [(-1, 2), (-0.5, 0.5), (-20, 30), (0.5, 1), (-3, -1)])
def test_values_far_beyond_the_bounds_take_no_codes(low, high):
    def fn(x):
        return jnp.clip(x @ (10 * (high - low) * np.eye(8, dtype=np.float32)), low, high)

    x = X * np.float32(np.arange(16) == 0)[:, None] + X / 30
    model = quant.convert(fn, [x], precision="int8")
    seen = quant.quantize(x, model.inputs[0].params).dequantize()
    assert quant.compare(model(x), fn(seen)).sqnr_db > 37


def test_a_symmetric_clip_between_weights_costs_no_layer():
    model = quant.convert(lambda x: jnp.clip(x @ W, -8, 8) @ weights(8, 3), [X / 5])
    assert layers(model) == "FULLY_CONNECTED+relu_n1_to_1 FULLY_CONNECTED"
