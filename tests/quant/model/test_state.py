"""Models with state, against successive calls to one interpreter."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import quant
from tests import helpers
from tests.quant.models import raw, small_network
from tests.quant.oracles import Op, Tensor, build_tflite, stream_tflite
from tests.quant.recurrent.files import lstm
from tests.quant.tflite.small_files import streaming


def scan(model, frames):
    return jax.lax.scan(model.step, model.init_state(frames.shape[1]), frames)[1]


@pytest.mark.parametrize("runtime", ["litert_reference", "litert_xnnpack"])
def test_each_stream_of_a_batch_has_the_bits_of_its_own_interpreter(runtime, rng):
    data, frames = streaming(), rng.integers(-128, 128, (6, 3, 1, 4), np.int8)
    model = pickle.loads(pickle.dumps(quant.tflite.load(data, runtime)))
    streams = [stream_tflite(data, [frames[:, i : i + 1]], runtime)[0] for i in range(3)]
    np.testing.assert_array_equal(raw(scan(model, frames)), np.concatenate(streams, axis=1))
    np.testing.assert_array_equal(raw(model(frames[0])), np.concatenate(streams, axis=1)[0])


def test_steps_work_eagerly_and_under_vmap(rng):
    data, frames = streaming(np.float32), np.float32(rng.normal(size=(2, 3, 1, 1, 4)))
    model = quant.tflite.load(data)
    expected = np.stack([stream_tflite(data, [stream])[0] for stream in frames])
    np.testing.assert_allclose(jax.vmap(lambda x: scan(model, x))(frames), expected, atol=1e-6)
    state = model.init_state()
    for frame, want in zip(frames[0], expected[0], strict=True):
        state, y = model.step(state, frame)
        np.testing.assert_allclose(y, want, atol=1e-6)
    np.testing.assert_array_equal(state["past"][0], frames[0, 1:, 0, 0])


@pytest.mark.slow
def test_streams_stay_on_their_devices(rng):
    model, frames = quant.tflite.load(streaming()), rng.integers(-128, 128, (3, 4, 1, 4), np.int8)
    expected, mesh = raw(scan(model, frames)), helpers.mesh(AxisType.Explicit, data=4)
    with jax.set_mesh(mesh):
        state = jax.device_put(model.init_state(4), NamedSharding(mesh, PartitionSpec("data")))
        split = jax.device_put(frames, NamedSharding(mesh, PartitionSpec(None, "data")))
        run = jax.jit(lambda *args: jax.lax.scan(model.step, *args)[1].values)
        compiled = run.lower(state, split).compile()
        assert helpers.collectives(compiled) == []
        np.testing.assert_array_equal(compiled(state, split), expected)


def test_gradients_pass_through_time(rng):
    model = quant.tflite.load(streaming())
    frames = quant.fake_quantize(np.float32(rng.normal(size=(4, 1, 1, 4))), model.inputs[0].params)
    weights = model.weights()
    (kernel,) = (name for name, w in weights.items() if w.ndim == 2)
    assert len(weights) == 2  # The first state does not train.

    def last_score(weights, frames):
        return scan(model.with_weights(weights), frames).dequantize()[-1, 0, 0]

    by_weight, by_frame = jax.grad(last_score, (0, 1))(weights, frames)
    np.testing.assert_allclose(by_weight[kernel][0], frames[1:].ravel(), rtol=1e-5)
    np.testing.assert_allclose(by_frame.ravel(), np.pad(weights[kernel][0], (4, 0)), rtol=1e-5)


def test_an_lstm_starts_from_variable_tensors_that_are_fed_or_computed(rng):
    layer, encoded = lstm(rng, "float32", x=(1, 2, 5)), Tensor((1, 7), np.float32)
    x, hidden, cell = layer.inputs[0], *layer.inputs[18:20]
    data = build_tflite([Op("TANH", [encoded], [hidden]), layer], [x, encoded, cell])
    inputs = [rng.normal(size=(3, *t.shape)).astype(np.float32) for t in (x, encoded, cell)]
    model = quant.tflite.load(data)
    assert model.init_state() == {}
    (expected,) = stream_tflite(data, inputs)
    np.testing.assert_allclose(model(*(v[:, 0] for v in inputs)), expected[:, 0], atol=1e-6)


def test_a_model_without_state_steps_too():
    model, x = quant.tflite.load(small_network().build()), np.ones((2, 8, 8, 2), np.int8)
    state, y = model.step(model.init_state(2), x)
    assert state == {}
    np.testing.assert_array_equal(raw(y), raw(model(x)))


def test_the_state_is_traced_reported_and_printed():
    model, x = quant.tflite.load(streaming()), np.ones((2, 1, 4), np.float32)
    np.testing.assert_array_equal(model.trace(x)["past"].dequantize(), model.init_state(2)["past"])
    assert all(comparison.sqnr_db > 20 for comparison in model.report(x).values())
    assert ["state", "past"] in [line.split()[:2] for line in repr(model).splitlines()]


def test_bad_state_is_refused():
    model, x = quant.tflite.load(streaming()), jnp.ones((3, 1, 4))
    with pytest.raises(ValueError, match=r"'past' must be float32\[3, 2, 4\].*init_state\(3\)"):
        model.step(model.init_state(), x)
    with pytest.raises(TypeError, match=r"with the keys \['past'\], got one with \[\]"):
        model.step({}, x)
    with pytest.raises(TypeError, match="the first argument must be the dict of state"):
        model.step(x)
    with pytest.raises(TypeError, match="`batch_size` must be an integer"):
        model.init_state(2.0)
