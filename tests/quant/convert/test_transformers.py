"""The masks, norms and poolings of transformers, in the ways that people spell them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

import quant
from tests.quant.convert.checking import assert_faithful, batch, layers, weights

pytestmark = pytest.mark.slow

X = batch(6, 6)
LENGTHS = np.random.default_rng(0).integers(2, 7, 16, np.int32)
MASK = np.int32(np.arange(6) < LENGTHS[:, None])
CAUSAL = np.tri(6, dtype=bool)


def convert_each(cases, inputs, path):
    """One model with an output for each case, which compiles faster than many."""
    fn = jax.jit(lambda *xs: [case(*xs) for case in cases])
    model = quant.convert(fn, [inputs])
    assert_faithful(model, fn, inputs, path / "model.tflite", 28)
    return model


def test_masked_softmaxes(tmp_path):
    def pairs(mask):
        return (mask[:, :, None] * mask[:, None]).swapaxes(1, 2)

    cases = [
        lambda x, m: nn.softmax(x, where=m[:, None] != 0),
        lambda x, m: nn.softmax(jnp.where(m[:, None], jnp.where(CAUSAL, x, -1e9), -1e9)),
        lambda x, m: nn.softmax(jnp.where((m[:, None] == 0) | ~CAUSAL, -jnp.inf, x)),
        lambda x, m: nn.softmax(x + (weights(6, 6) + (1 - m[:, None]) * jnp.finfo(x.dtype).min)),
        lambda x, m: x * (pairs(m) == 0),
    ]
    convert_each(cases, (X, MASK), tmp_path)


def test_masked_means(tmp_path):
    cases = [
        lambda x, m: (x * m[..., None]).sum(1) / m.sum(1, keepdims=True),
        lambda x, m: jnp.einsum("bld,bl->bd", x, m) / (m.sum(1)[:, None] + 1e-9),
    ]
    convert_each(cases, (X, MASK), tmp_path)


def test_a_count_may_be_negative(tmp_path):
    convert_each([lambda x, m: x[:, 0] / (m.sum(1, keepdims=True) - 7.5)], (X, MASK), tmp_path)


def test_lengths_and_one_hots(tmp_path):
    cases = [
        lambda x, n: x * (jnp.arange(6) < n[:, None])[..., None],
        lambda x, n: x * (n[:, None, None] >= jnp.arange(36).reshape(6, 6) % 7),
        lambda x, n: nn.one_hot(n, 7) @ weights(7, 3),
    ]
    convert_each(cases, (X, LENGTHS), tmp_path)


def centred(x):
    return x - x.mean(-1, keepdims=True)


@pytest.mark.parametrize(
    ("norm", "subtractions"),
    [
        (nn.standardize, 1),
        (lambda x: centred(x) / (x.var(-1, keepdims=True) + 1e-5) ** 0.5, 1),
        (lambda x: x * ((x**2.0).mean(-1, keepdims=True) + 1e-5) ** -0.5, 0),
        (lambda x: x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12), 0),
    ],
)
def test_a_norm_centres_once_and_takes_one_root(norm, subtractions, tmp_path):
    names = layers(convert_each([norm], (batch(3, 32),), tmp_path)).split()
    counts = [names.count(name) for name in ("SUB", "BATCH_MATMUL", "RSQRT", "SQRT")]
    assert counts == [subtractions, 1, 1, 0]
