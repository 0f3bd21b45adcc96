"""Whole models through an accelerator's compiler."""

import jax
import numpy as np
import pytest

import quant
from benchmarks.ahead_of_time import compile_for_target
from benchmarks.models import MOBILENET, TINY
from tests.device.test_models import stored
from tests.quant.models import every_layer, public_file, random_inputs


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == TINY["ResNet-8"] else pytest.mark.slow)
        for name in [*TINY.values(), MOBILENET]
    ],
)
def test_a_public_model_compiles_with_no_loop(name):
    model = quant.tflite.load(public_file(f"{name}.tflite"))
    (x,) = random_inputs(model, batch=256)
    assert compile_for_target(lambda x: model(x).values, x).loops == 0


@pytest.mark.parametrize("name", ["images", "encoder"])
def test_a_model_of_the_device_s_checks_compiles_with_no_loop(name):
    model, inputs, _ = stored(name)
    assert compile_for_target(lambda *xs: model(*xs), *inputs).loops == 0


@pytest.mark.slow
def test_every_layer_compiles_with_its_gradient_and_no_loop():
    model = quant.tflite.load(every_layer(np.int8).build())
    inputs = [x.astype(np.float32) for x in random_inputs(model, batch=2)]

    def loss(weights, *inputs):
        outputs = model.with_weights(weights)(*inputs)
        return sum(y.dequantize().sum() for y in outputs if isinstance(y, quant.QArray))

    step = jax.value_and_grad(loss, (0, 1))
    assert compile_for_target(step, model.weights(), *inputs).loops == 0
