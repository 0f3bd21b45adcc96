"""Whole models through an accelerator's compiler."""

import jax
import numpy as np
import pytest

import quant
from benchmarks.ahead_of_time import compile_for_target
from benchmarks.models import MOBILENET, TINY
from tests.quant.models import every_layer, public_file, random_inputs


def codes_of(model):
    return lambda *inputs: [getattr(y, "values", y) for y in jax.tree.leaves(model(*inputs), is_q)]


def is_q(x):
    return isinstance(x, quant.QArray)


@pytest.mark.parametrize("name", [*TINY.values(), MOBILENET])
def test_a_public_model_compiles_with_no_loop(name):
    model = quant.tflite.load(public_file(f"{name}.tflite"))
    assert compile_for_target(codes_of(model), *random_inputs(model, batch=256)).loops == 0


def test_every_layer_compiles_with_its_gradient_and_no_loop():
    model = quant.tflite.load(every_layer(np.int8).build())
    inputs = [x.astype(np.float32) for x in random_inputs(model, batch=2)]

    def loss(weights, *inputs):
        return sum(y.dequantize().sum() for y in model.with_weights(weights)(*inputs) if is_q(y))

    step = jax.value_and_grad(loss, (0, 1))
    assert compile_for_target(step, model.weights(), *inputs).loops == 0
