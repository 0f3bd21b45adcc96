"""A large batch runs in chunks on a CPU, and nothing else changes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import quant
from quant._compiler import thresholds
from tests import helpers
from tests.quant.models import Builder, random_inputs, raw
from tests.quant.oracles import Tensor, constant, run_tflite


@pytest.fixture(autouse=True)
def chunks_of_three_examples(monkeypatch):
    monkeypatch.setattr(thresholds, "CHUNK_BYTES", 3 * 4 * 5)


@pytest.fixture(scope="module")
def data():
    """Two inputs, and outputs of codes, floats and indices."""
    b = Builder(np.int8)
    x = b.weighted("FULLY_CONNECTED", b.tensor((1, 5)), (4, 5), (1, 4))
    y = b.add("MUL", [x, b.tensor((1, 4))], b.tensor((1, 4), 0.2))
    real = b.add("DEQUANTIZE", [y], Tensor((1, 4), np.float32))
    index = b.add("ARG_MAX", [y, constant(1)], Tensor((1,), np.int32), outputType="INT32")
    return b.build(outputs=[y, real, index])


@pytest.mark.parametrize("count", [8, 11], ids=["divided", "padded"])
def test_codes_and_floats_give_the_runtimes_bits(data, count):
    model = quant.tflite.load(data)
    codes = random_inputs(model, count)
    floats = [
        quant.QArray(x, p.params).dequantize() for x, p in zip(codes, model.inputs, strict=True)
    ]
    assert "scan" in str(jax.make_jaxpr(model)(*codes))
    expected = run_tflite(data, codes, one_by_one=True)
    for outputs in (model(*codes), jax.jit(model)(*floats)):
        for got, want in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(raw(got), want, strict=True)


def test_a_layer_that_shrinks_a_large_input_runs_in_chunks():
    b = Builder(np.int8)
    b.weighted("FULLY_CONNECTED", b.tensor((1, 15)), (1, 15), (1, 1))
    model = quant.tflite.load(b.build())
    assert "scan" in str(jax.make_jaxpr(model)(*random_inputs(model, 2)))


def test_gradients_are_those_of_each_example_alone(data, rng):
    model = quant.tflite.load(data)
    x, y, cotangent = (rng.normal(size=(11, n)).astype(np.float32) for n in (5, 4, 4))

    def loss(x, y, cotangent):
        codes, real, _ = model(x, y)
        return jnp.sum((codes.dequantize() + real**2) * cotangent)

    gradient = jax.grad(loss, (0, 1))
    assert "scan" in str(jax.make_jaxpr(gradient)(x, y, cotangent))
    alone = jax.jit(jax.vmap(gradient))(x[:, None], y[:, None], cotangent[:, None])
    assert all(np.any(g) for g in alone)
    helpers.assert_near(jax.jit(gradient)(x, y, cotangent), tuple(g[:, 0] for g in alone))


def test_what_fills_up_the_last_chunk_does_not_reach_the_gradient():
    b = Builder(np.float32)
    real = b.add("DEQUANTIZE", [Tensor((1, 5), np.int8, 1.0)], b.tensor((1, 5)))
    logs = b.add("LOG", [real], b.tensor((1, 5)))
    b.add("MUL", [logs, constant(np.ones(5, np.float32), name="gain")], b.tensor((1, 5)))
    model, x = quant.tflite.load(b.build()), np.full((11, 5), 2, np.int8)
    slopes = jax.grad(lambda w: model.with_weights(w)(x).sum())(model.weights())
    np.testing.assert_allclose(slopes["gain"], np.full(5, 11 * np.log(2)), rtol=1e-5)


def test_an_input_without_a_batch_axis_goes_to_every_example():
    b = Builder(np.int8)
    b.add("ADD", [b.tensor((1, 4)), b.tensor((4,))], b.tensor((1, 4)))
    model = quant.tflite.load(b.build())
    x, y = np.arange(44, dtype=np.int8).reshape(11, 4), np.int8([9, -3, 50, 0])
    expected = [run_tflite(b.build(), [row[None], y])[0][0] for row in x]
    np.testing.assert_array_equal(raw(model(x, y)), expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_split_batch_stays_on_its_devices(data, kind):
    model = quant.tflite.load(data)
    codes = random_inputs(model, 20)
    sharding = NamedSharding(helpers.mesh(kind, data=4), PartitionSpec("data"))
    forward = jax.jit(lambda *xs: model(*xs)[0].values, in_shardings=sharding)
    assert helpers.collectives(forward.lower(*jax.device_put(codes, sharding)).compile()) == []
