"""`quantile` at its edges, against NumPy and PyTorch."""

from functools import partial
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import xops
from tests import helpers

each_method = pytest.mark.parametrize("method", get_args(xops.typing.QuantileMethod))
INF = np.inf


@each_method
def test_python_floats_fall_on_the_ranks_that_numpy_gives_them(method, rng):
    x, q = rng.permutation(101).astype(np.float32), np.arange(101) / 100
    for shares in q, np.linspace(0, 1, 201), 0.29, [0.07, 0.555]:
        expected = np.quantile(x.astype(np.float64), shares, method=method)
        np.testing.assert_allclose(xops.quantile(x, shares, method=method), expected, rtol=1e-6)


@each_method
@pytest.mark.parametrize("count", [3, 40])  # By counting, and by sorting.
def test_traced_shares_and_ties(method, count, rng):
    x = rng.integers(-9, 9, (5, 201)).astype(np.float32)
    q = np.float32(rng.integers(0, 65, count) / 64)
    actual = jax.jit(partial(xops.quantile, axis=1, method=method))(x, q)
    helpers.assert_near(actual, np.quantile(x, q, 1, method=method).astype(np.float32))


@each_method
def test_a_nan_spoils_its_own_row_alone(method):
    x = np.float32([[1, np.nan, 3, 4, 5], [1, 2, 3, 4, 5], [1, 2, 3, 4, -np.nan]])
    f = partial(xops.quantile, q=0.0, axis=1, method=method)
    np.testing.assert_array_equal(f(x), [np.nan, 1, np.nan])
    np.testing.assert_array_equal(jax.grad(lambda x: f(x)[1])(x)[:, 0], [0, 1, 0])


def test_infinities():
    x, q = np.float32([-INF, 1, 2, INF, INF]), np.arange(9) / 8
    np.testing.assert_array_equal(xops.quantile(x, q), [-INF, -INF, 1, 1.5, 2, *[INF] * 4])
    assert np.isnan(xops.quantile([-INF, INF], 0.5))
    assert xops.quantile([-INF, 0.0], 1 - 1e-12) == -INF
    gradients = jax.grad(lambda *a: xops.quantile(*a).sum(), (0, 1))(x, np.float32(q))
    assert all(np.isfinite(g).all() for g in gradients)


def test_the_ends_of_the_range_do_not_overflow():
    top = np.finfo(np.float32).max
    np.testing.assert_allclose(xops.quantile([-top, top], [0.5, 0.75]), [0, top / 2], rtol=1e-6)
    assert xops.quantile(np.float16([-6e4, 6e4]), 0.75) == 3e4
    assert xops.quantile(np.int8([-128, 127]), 0.5) == -0.5


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int8, bool])
@pytest.mark.parametrize("method", ["lower", "higher", "nearest"])
def test_integers_are_exact(dtype, method, rng):
    low, high = (0, 1) if dtype is bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = np.array([low, high, *rng.integers(low, high, 50, endpoint=True)], dtype)
    q = [0.0, 0.3, 0.62, 1.0]
    helpers.assert_same(xops.quantile(x, q, method=method), np.quantile(x, q, method=method))


def test_a_traced_share_out_of_range_is_nan():
    actual = jax.jit(xops.quantile)(np.float32([1, 2]), np.float32([-0.1, 50, np.nan, 1]))
    np.testing.assert_array_equal(actual, [np.nan, np.nan, np.nan, 2])


@pytest.mark.slow
def test_more_samples_than_float32_counts():
    x, q = np.arange(2**25 + 3, dtype=np.int32), np.float32([0.5, 1])
    actual = jax.jit(partial(xops.quantile, method="lower"))(x, q)
    np.testing.assert_array_equal(actual, [2**24 + 1, 2**25 + 2])


@each_method
def test_gradients_are_pytorchs(method, rng):
    torch = pytest.importorskip("torch")
    x, q = rng.normal(size=(4, 50)).astype(np.float32), np.float32([0.1, 0.52, 0.93])
    cotangent = rng.normal(size=(3, 4)).astype(np.float32)
    tensors = [torch.tensor(v, requires_grad=True) for v in (x, q)]
    torch.quantile(*tensors, 1, interpolation=method).backward(torch.tensor(cotangent))
    actual = jax.vjp(partial(xops.quantile, axis=1, method=method), x, q)[1](cotangent)
    for got, tensor in zip(actual, tensors, strict=True):
        np.testing.assert_allclose(got, 0 if tensor.grad is None else tensor.grad, atol=2e-5)


def test_equal_samples_share_the_gradient():
    gradient = jax.grad(xops.quantile)(np.float32([2, 0, 2, 5, 2, 7, 9, -1]), 9 / 14)
    np.testing.assert_allclose(gradient, [1 / 6, 0, 1 / 6, 0.5, 1 / 6, 0, 0, 0], atol=1e-6)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_split_samples_stay_on_their_devices(kind, rng):
    x, mesh = rng.normal(size=(6, 1000)).astype(np.float32), helpers.mesh(kind, data=2)
    with jax.set_mesh(mesh):
        split = jax.device_put(x, NamedSharding(mesh, jax.P(None, "data")))
        compiled = jax.jit(lambda x: xops.quantile(x, 0.3)).lower(split).compile()
        assert not [line for line in helpers.collectives(compiled) if "00]" in line]
        assert compiled(split) == jnp.asarray(xops.quantile(split, 0.3))
        np.testing.assert_allclose(compiled(split), np.quantile(x, 0.3), rtol=1e-6)
