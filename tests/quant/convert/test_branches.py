"""Branches that an input chooses. One that is not taken spoils neither result nor ranges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import quant
from tests.quant.convert.checking import assert_faithful, batch, weights

pytestmark = pytest.mark.slow

X, W = batch(8), weights(8, 8)
INDEX = np.arange(16, dtype=np.int32) % 3
BRANCHES = [jnp.tanh, lambda x: x @ W, nn.relu]


def select(x, i):
    return jnp.select([i[:, None] > 1, i[:, None] > 0], [x @ W, jnp.tanh(x)], -1.0)


CHOICES = {
    "switch": jax.vmap(lambda x, i: lax.switch(i, BRANCHES, x)),
    "switch of two": jax.vmap(lambda x, i: lax.switch(i, BRANCHES[:2], x)),
    "cond": jax.vmap(lambda x, i: lax.cond(i == 1, *BRANCHES[:2], x)),
    "cond of an integer": jax.vmap(lambda x, i: lax.cond(i, *BRANCHES[:2], x)),
    "a constant branch": jax.vmap(lambda x, i: lax.cond(i > 0, nn.relu, jnp.ones_like, x)),
    "select": select,
}


@pytest.mark.parametrize("name", CHOICES)
def test_each_example_takes_its_branch(name, tmp_path):
    index = np.int32([-300, -1, 0, 1, 2, 3, 7, 300] * 2)
    model = quant.convert(CHOICES[name], [(X, index.clip(-1, 3))], precision="int8")
    assert_faithful(model, CHOICES[name], (X, index), tmp_path / "model.tflite", 28)


def test_the_weights_of_a_branch_are_a_dense_layer_that_trains():
    model = quant.convert(CHOICES["switch"], [(X, INDEX)], precision="int8")
    assert model.weights()["fully_connected_0/weights"].shape == W.shape


def test_a_convolution_in_a_branch(tmp_path):
    def conv(x):
        layout = "NHWC", "HWIO", "NHWC"
        kernel = weights(3, 3, 2, 2)
        return lax.conv_general_dilated(x[None], kernel, (1, 1), "SAME", None, None, layout)[0]

    fn = jax.vmap(lambda x, i: lax.cond(i > 0, conv, nn.relu, x))
    inputs = batch(5, 6, 2), INDEX
    assert_faithful(quant.convert(fn, [inputs]), fn, inputs, tmp_path / "model.tflite", 28)


FLAG = np.arange(16) % 2 == 0
TAKEN = FLAG[:, None]
# Each branch has data on which it is harmless only where it is taken.
SPOILERS = {
    "log": (jnp.log, np.where(TAKEN, abs(X) + 0.5, -abs(X))),
    "sqrt": (jnp.sqrt, np.where(TAKEN, abs(X) + 0.5, -abs(X))),
    "rsqrt": (lax.rsqrt, np.where(TAKEN, abs(X) + 0.5, 0)),
    "exp": (lambda x: jnp.exp(20 * x - 60) + x, np.where(TAKEN, X / 2, 5 + X / 4)),
    "a power": (lambda x: x**6, np.where(TAKEN, X.clip(-1.2, 1.2), 2 * X)),
    "a norm": (lambda x: x / jnp.linalg.norm(x), np.where(TAKEN, X, 0)),
}


@pytest.mark.parametrize("precision", ["int8", "float32"])
@pytest.mark.parametrize("name", SPOILERS)
def test_a_branch_that_is_not_taken_spoils_nothing(name, precision, tmp_path):
    branch, x = SPOILERS[name]
    fn = jax.vmap(lambda x, flag: lax.cond(flag, branch, jnp.tanh, x))
    inputs = np.float32(x), FLAG
    model = quant.convert(fn, [inputs], precision=precision)
    assert_faithful(model, fn, inputs, tmp_path / "m.tflite", 20, precision == "float32")


def test_a_huge_branch_that_calibration_never_took_is_right_and_spares_the_others():
    fn = jax.vmap(lambda x, i: lax.switch(i, [jnp.tanh, lambda x: 1e6 * x @ W, nn.relu], x))
    seen = 2 * (INDEX % 2)
    with pytest.warns(quant.AccuracyWarning, match="got more bits"):
        model = quant.convert(fn, [(X, seen)])
    for index in seen, np.ones_like(seen):
        assert quant.compare(model(X, index), fn(X, index)).sqnr_db > 30


def test_a_mask_for_each_cell_guards_it(tmp_path):
    def fn(x, mask):
        return jnp.where(mask, jnp.log(x), 0).sum(1)

    inputs = X, X > 0.5
    model = quant.convert(fn, [inputs], precision="int8")
    assert_faithful(model, fn, inputs, tmp_path / "model.tflite", 20)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.nan_to_num(jnp.log(x)),
        lambda x: jnp.where(jnp.isfinite(y := x / abs(x).sum(1, keepdims=True)), y, 0),
    ],
)
def test_a_test_for_nan_that_other_inputs_would_meet_is_refused(fn):
    with pytest.raises(ValueError, match="looks for NaN or infinity"):
        quant.convert(fn, [abs(X) + 1])


def test_a_test_for_nan_that_no_input_meets_converts(tmp_path):
    def fn(x):
        return jnp.nan_to_num(nn.softmax(x @ W))

    assert_faithful(quant.convert(fn, [X]), fn, [X], tmp_path / "model.tflite")
