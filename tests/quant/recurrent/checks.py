"""Comparing a layer that has state with the live runtimes and with a float reference."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import quant
from tests import helpers
from tests.quant.models import raw
from tests.quant.oracles import build_tflite, stream_tflite
from tests.quant.recurrent.files import frames

REFERENCE, XNNPACK, MICRO = "litert_reference", "litert_xnnpack", "tflite_micro"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def stream(model, inputs):
    """The last state, and the outputs of one call for each frame."""
    return jax.lax.scan(lambda state, x: model.step(state, *x), model.init_state(), inputs)


def parts(tree):
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, quant.QArray))
    return list(map(raw, leaves))


def compare(rng, op, runtime, calls=3, atol=0):
    """Check every call's outputs, and the state that the last one leaves."""
    inputs, variables = frames(rng, op, calls), [x for x in op.inputs if x and x.variable]
    watched = build_tflite([op], outputs=[*op.outputs, *variables])
    expected = stream_tflite(watched, inputs, runtime)
    state, outputs = stream(quant.tflite.load(build_tflite([op]), runtime), inputs)
    for actual, wanted in zip(parts(outputs), expected[: len(op.outputs)], strict=True):
        assert actual.dtype == wanted.dtype and len(np.unique(wanted)) > 1
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=atol)
    for tensor, wanted in zip(variables, expected[len(op.outputs) :], strict=True):
        left = real(tensor, wanted[-1]).astype(np.float32)
        np.testing.assert_allclose(state[f"{tensor.name}/state"], left, rtol=0, atol=atol)


def assert_shards_by_example(f, *inputs):
    """`f` traces with its examples split across devices, in both ways that give arrays types."""
    rows, mesh = PartitionSpec("data"), helpers.mesh(data=4)
    with jax.set_mesh(mesh):
        inputs = jax.device_put(inputs, rows)
        for g in (f, jax.shard_map(f, in_specs=rows, out_specs=rows)):
            assert all(
                y.sharding.spec[0] == "data" for y in jax.tree.leaves(jax.eval_shape(g, *inputs))
            )


def refuses(op, runtime, message):
    with pytest.raises(ValueError, match=message):
        quant.tflite.load(build_tflite([op]), runtime)


def real(tensor, codes):
    if tensor.scale is None:
        return codes.astype(np.float64)
    return (codes.astype(np.float64) - tensor.zero_point) * tensor.scale


def check_training(rng, op, runtime, reference, tolerance, path, calls=2):
    """Check the gradients against the reference's finite differences, then a step down them.

    The runtime must give the tuned model's results from the file that it is saved in.
    """
    model, (codes,) = quant.tflite.load(build_tflite([op]), runtime), frames(rng, op, calls)
    point = {x.name: real(x, x.data) for x in op.inputs if x and x.data is not None}
    assert model.weights().keys() == point.keys()
    point["x"], cotangent = (
        real(op.inputs[0], codes),
        rng.normal(size=(calls, *op.outputs[0].shape)),
    )

    @jax.jit
    @partial(jax.value_and_grad, argnums=(0, 1), has_aux=True)
    def loss(weights, x):
        outputs = stream(model.with_weights(weights), [x])[1]
        reals = outputs.dequantize() if isinstance(outputs, quant.QArray) else outputs
        return jnp.vdot(reals, cotangent), outputs

    weights, x = model.weights(), np.float32(point["x"])
    (before, _), (by_weights, by_x) = loss(weights, x)
    for name, actual in {**by_weights, "x": by_x}.items():
        expected = np.zeros(actual.shape)
        for index in np.ndindex(actual.shape):
            for nudge in (1e-6, -1e-6):
                moved = point | {name: point[name].copy()}
                moved[name][index] += nudge
                expected[index] += np.vdot(reference(moved["x"], moved), cotangent) / (2 * nudge)
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        assert error < tolerance, (name, error)

    weights = {
        name: np.asarray(w) - 0.02 * np.sign(by_weights[name]) for name, w in weights.items()
    }
    (after, outputs), _ = loss(jax.device_put(weights), x)
    assert after < before
    quant.tflite.save(model.with_weights(weights), path / "tuned.tflite")
    (expected,) = stream_tflite((path / "tuned.tflite").read_bytes(), [codes], runtime)
    np.testing.assert_allclose(raw(outputs), expected, rtol=0, atol=1e-5)
