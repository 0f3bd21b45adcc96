"""An example's result depends on neither the size of its batch nor its place there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import quant
import xops
from quant._convert.trace import batches
from tests.quant.convert.checking import assert_faithful, weights

X = np.random.default_rng(0).normal(size=(32, 4, 40)).astype(np.float32)
TOKEN, KEY = weights(1, 1, 40), jax.random.key(0)


def rows(values):
    return values[:, None, None]


DEPENDENT = {
    "shape": lambda x: x / x.shape[0],
    "size": lambda x: x.sum(1) / x.size,
    "under jit": jax.jit(lambda x: x + jnp.sqrt(len(x))),
    "in numpy": lambda x: x * np.full((len(x), 1, 1), 1 / len(x)),
    "a sum of ones": lambda x: x / jnp.ones(len(x)).sum(),
    "in a scan": lambda x: lax.scan(lambda c, _: (c / len(x), None), x, length=2)[0],
    "a shift": lambda x: jnp.roll(x, len(x), 2),
    "a width": lambda x: x[..., : len(x)],
    "an index": lambda x: x[..., len(x) % 40],
    "a branch for one": lambda x: -x if len(x) == 1 else x,
    "a branch for many": lambda x: nn.relu(x) if len(x) > 100 else jnp.tanh(x),
    "a late place": lambda x: x * rows(jnp.arange(len(x)) < 50),
    "a late place in numpy": lambda x: x + rows(np.arange(len(x)) // 16),
    "a late row": lambda x: x * rows(np.float32([1] * 20 + [2] * 44)[: len(x)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DEPENDENT)
def test_a_function_of_the_batch_size_is_refused(name):
    with pytest.raises(ValueError, match=r"(?s)depends on the batch size.*Write a fixed number"):
        quant.convert(DEPENDENT[name], [X])


@pytest.mark.parametrize("size", [1, 8, 32])
def test_the_refusal_quotes_the_line_at_any_size_of_batch(size):
    with pytest.raises(ValueError, match=r"test_batches.py:\d+:\n.*x / x.shape\[0\]"):
        quant.convert(DEPENDENT["shape"], [X[:size]])


def test_zeros_do_not_hide_the_batch_size():
    with pytest.raises(ValueError, match="depends on the batch size"):
        quant.convert(lambda x, state: x + state / len(x), [(X, 0 * X)])


@pytest.mark.slow
def test_random_numbers_that_happen_to_agree_are_refused():
    def drop_path(x):
        return x * jax.random.bernoulli(KEY, 0.9999, (len(x), 1, 1))

    with pytest.raises(ValueError, match="draws random numbers for each example"):
        quant.convert(drop_path, [X])


def honest(x):
    tokens = jnp.concatenate([jnp.tile(TOKEN, (len(x), 1, 1)), x], 1)
    heads = tokens.reshape(len(x) * 5, 2, 20) + np.ones((len(x) * 5, 1, 1))
    scores = nn.softmax(jnp.einsum("bqd,bkd->bqk", x, x) / x.shape[-1])
    pooled = xops.avg_pool(x[..., None], (2, 2))
    noise = jax.random.normal(KEY, x.shape[1:])
    return heads.reshape(len(x), -1), scores @ x, pooled, nn.standardize(x + noise)


@pytest.mark.slow
def test_honest_uses_of_the_size_convert_without_being_run_again(monkeypatch, tmp_path):
    monkeypatch.delattr(batches, "_gives_the_same")
    assert_faithful(quant.convert(honest, [X]), honest, [X[:3]], tmp_path / "model.tflite")


@pytest.mark.slow
def test_each_example_may_be_indexed_by_its_place(monkeypatch, tmp_path):
    def fn(x, i):
        return x[jnp.arange(len(x)), i] + x[np.arange(len(x)), i] * x[jnp.arange(len(x)), -1]

    monkeypatch.delattr(batches, "_gives_the_same")
    i = np.arange(32, dtype=np.int32) % 4
    assert_faithful(quant.convert(fn, [(X, i)]), fn, [X[:3], i[:3]], tmp_path / "model.tflite")


@pytest.mark.slow
def test_sizes_that_cancel_convert(tmp_path):
    def fn(x):
        return x.sum((1, 2)) / x.size * len(x)

    assert_faithful(quant.convert(fn, [X]), fn, [X[:5]], tmp_path / "model.tflite")


@pytest.mark.slow
def test_a_hard_coded_size_is_found_although_fewer_examples_fit(tmp_path):
    model = quant.convert(lambda x: x.reshape(32, -1).max(1), [X])
    assert_faithful(model, lambda x: x.max((1, 2)), [X[:5]], tmp_path / "model.tflite")
