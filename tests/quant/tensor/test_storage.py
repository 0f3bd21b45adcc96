"""A `QArray` as state: in modules, pickles and checkpoints, which every later release must open."""

import base64
import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
from quant import QArray, QParams
from tests.helpers import assert_same

# `pickle.dumps(weights(), protocol=4)` in release 0.1.0. Never regenerate it.
GOLDEN = """
gASVoAEAAAAAAACMBXF1YW50lIwGUUFycmF5lJOUjBZudW1weS5fY29yZS5tdWx0aWFycmF5lIwM
X3JlY29uc3RydWN0lJOUjAVudW1weZSMB25kYXJyYXmUk5RLAIWUQwFilIeUUpQoSwFLAksChpRo
BowFZHR5cGWUk5SMAnUxlImIh5RSlChLA4wBfJROTk5K/////0r/////SwB0lGKJQwQBgMj/lHSU
YowJZnVuY3Rvb2xzlIwHcGFydGlhbJSTlGgAjAdRUGFyYW1zlJOUhZRSlChoGyl9lCiMBm5hcnJv
d5SIjAdydW50aW1llIwLb25ueHJ1bnRpbWWUdU50lGJoBWgISwCFlGgKh5RSlChLAUsBSwKGlGgP
jAJmNJSJiIeUUpQoSwOMATyUTk5OSv////9K/////0sAdJRiiUMIAAAAPwAAgD6UdJRiaAVoCEsA
hZRoCoeUUpQoSwFLAUsChpRoD4wCaTSUiYiHlFKUKEsDaCpOTk5K/////0r/////SwB0lGKJQwiA
AAAAggAAAJR0lGKMBXVpbnQ4lIeUUpSGlFKULg==
"""


def weights():
    params = QParams([0.5, 0.25], [128, 130], jnp.uint8, narrow=True, runtime="onnxruntime")
    return QArray([[1, 128], [200, 255]], params)


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_same(actual, expected)


def test_a_pickle_from_the_first_release_opens():
    assert_identical(pickle.loads(base64.b64decode(GOLDEN)), weights())


def test_pickles_hold_only_public_names_and_the_stored_form():
    for q in [weights(), quant.quantize([1.0, 2.0]), jax.jit(quant.quantize)(jnp.ones(3))]:
        data = pickle.dumps(q)
        assert b"quant._" not in data and b"jax" not in data and b"unflatten" not in data
        assert_identical(pickle.loads(data), q.detach())
        assert_identical(copy.deepcopy(q), q)


def test_an_optimizers_zeros_can_be_pickled_too():
    state = jax.tree.map(lambda x: x * 0.0 if x.dtype == np.float32 else None, weights())
    state = [state, jax.tree.map(jnp.zeros_like, weights().params)]
    assert b"quant._" not in pickle.dumps(state)
    assert_identical(pickle.loads(pickle.dumps(state)), state)


def test_leaf_paths_and_types_are_fixed():
    def layout(tree):
        leaves = jax.tree.leaves_with_path(tree)
        return [(jax.tree_util.keystr(path), x.dtype.name, x.shape) for path, x in leaves]

    assert layout(quant.quantize(np.ones((2, 3)))) == [
        (".values", "int8", (2, 3)),
        (".scale", "float32", (1, 1)),
        (".zero_point", "int32", (1, 1)),
    ]
    assert layout(QParams(1.0, 0)) == [(".scale", "float32", ()), (".zero_point", "int32", ())]


def test_orbax_checkpoint(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    state = {"w": weights(), "x": quant.quantize([1.0, 2.0]), "out": QParams(0.5, 3)}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", jax.tree.map(np.zeros_like, state))
    assert_identical(restored, state)


def test_frozen_state_in_flax_nnx():
    nnx = pytest.importorskip("flax.nnx")

    class Layer(nnx.Module):
        def __init__(self):
            self.variable, self.data = nnx.Variable(weights()), nnx.data(weights())
            self.gain = nnx.Param(jnp.ones(2))

        def __call__(self):
            return jnp.vdot(self.variable.get_value(), self.data * self.gain[...])

    layer = nnx.merge(*nnx.split(Layer()))
    assert_identical([layer.variable.get_value(), layer.data], [weights(), weights()])
    gradients = nnx.jit(nnx.grad(lambda layer: layer()))(layer)
    np.testing.assert_allclose(*jax.tree.leaves(gradients), (np.asarray(weights()) ** 2).sum(0))


def test_frozen_state_in_equinox(tmp_path):
    eqx = pytest.importorskip("equinox")

    class Layer(eqx.Module):
        weight: QArray
        gain: jax.Array

    layer = Layer(weights(), jnp.ones(2))
    gradients = eqx.filter_jit(eqx.filter_grad(lambda m: jnp.sum(m.weight * m.gain)))(layer)
    np.testing.assert_allclose(gradients.gain, np.asarray(weights()).sum(0))
    assert_identical(eqx.apply_updates(layer, gradients).weight, weights())
    eqx.tree_serialise_leaves(tmp_path / "layer.eqx", layer)
    blank = jax.tree.map(jnp.zeros_like, layer)
    assert_identical(eqx.tree_deserialise_leaves(tmp_path / "layer.eqx", blank), layer)
