"""`norm` and `pairwise_distance` at their edges, against SciPy and PyTorch in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import xops
from tests import helpers
from tests.table.points import METRICS, exact_distances

each_metric = pytest.mark.parametrize("metric", METRICS)
each_platform = pytest.mark.parametrize("platform", ["cpu", "cuda"])


@each_platform
@pytest.mark.parametrize("features", [2, 40])
def test_lengths_at_every_size_in_one_array(features, platform, rng):
    x = np.float32(rng.uniform(0.5, 1, (6, features)) * np.c_[[0, 1e-30, 1e-20, 1, 1e30, 1e37]])
    exact = np.linalg.norm(np.float64(x), axis=1)
    for rows in slice(None), slice(2, 4), slice(3, 5), slice(3, 4):
        lengths = helpers.run_lowering(xops.norm, platform, x[rows])
        np.testing.assert_allclose(lengths, exact[rows], rtol=3e-7)
    slopes = helpers.run_lowering(jax.grad(lambda x: xops.norm(x).sum()), platform, x)
    np.testing.assert_allclose(slopes, x / np.maximum(exact, 1e-300)[:, None], rtol=5e-7)


def test_the_second_derivative_of_a_length():
    for size in 1e-30, 1e30:
        hessian = jax.hessian(xops.norm)(np.float32([3, 4]) * np.float32(size))
        np.testing.assert_allclose(hessian * size, np.array([[16, -12], [-12, 9]]) / 125, rtol=1e-5)
    np.testing.assert_array_equal(jax.hessian(xops.norm)(jnp.zeros(2)), 0)


def test_lengths_that_are_not_finite_and_narrow_dtypes():
    x = np.float32([[np.inf, 1], [np.nan, 1], [3, 4]])
    np.testing.assert_array_equal(xops.norm(x), [np.inf, np.nan, 5])
    slopes = jax.grad(lambda x: xops.norm(x)[2])(x)
    np.testing.assert_allclose(slopes, [[0, 0], [0, 0], [0.6, 0.8]], rtol=1e-6)
    helpers.assert_same(xops.norm(np.float16([3e3, 4e3])), np.float16(5e3))
    helpers.assert_same(xops.norm(np.int8([-128])), np.float32(128))


@each_platform
@each_metric
@pytest.mark.parametrize("features", [3, 100])
def test_close_points_far_from_the_origin(metric, features, platform, rng):
    x = np.float32(1e3 * rng.choice([-1, 1], (9, 1)) + rng.normal(size=(9, features)))
    actual = helpers.run_lowering(partial(xops.pairwise_distance, metric=metric), platform, x, x)
    # A cosine distance of 1e-6 comes from unit vectors that are rounded at 1e-7 of 1e-3.
    tolerance = 1e-3 if metric == "cosine" else 1e-6
    np.testing.assert_allclose(actual, exact_distances(x, x, metric), tolerance, 1e-15)
    np.testing.assert_array_equal(np.diag(actual), 0)


@each_platform
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.slow
def test_points_of_every_size_together(metric, platform, rng):
    x, y = np.float32(rng.normal(size=(2, 4, 3)) * np.c_[[1e-30, 1, 1e20, 1e30]])
    f = partial(xops.pairwise_distance, metric=metric)
    np.testing.assert_allclose(
        helpers.run_lowering(f, platform, x, y), exact_distances(x, y, metric), 1e-5
    )
    gradient = jax.grad(lambda x, y: f(x, y).sum(), (0, 1))
    slopes = helpers.run_lowering(gradient, platform, x, y)
    assert np.isfinite(slopes).all()
    if metric == "euclidean":
        units = (np.float64(x)[:, None] - y) / exact_distances(x, y)[..., None]
        np.testing.assert_allclose(slopes, [units.sum(1), -units.sum(0)], atol=1e-6)


def test_long_integers_are_subtracted_before_they_are_rounded():
    x = np.int32([[2**31 - 1, -(2**31)], [2**31 - 4, 4 - 2**31], [-(2**31), -(2**31)]])
    np.testing.assert_array_equal(xops.pairwise_distance(x[:1], x), [[0, 5, 2.0**32]])
    assert xops.pairwise_distance(np.uint8([[0]]), np.uint8([[255]]), metric="squared") == 255**2


def test_the_cosine_of_zeros_and_of_multiples():
    x = np.float32([[0, 0], [1, 2], [3, 6], [-1, -2]])
    f = partial(xops.pairwise_distance, metric="cosine")
    np.testing.assert_allclose(f(x[:2], x), [[1, 1, 1, 1], [1, 0, 0, 2]], rtol=2e-7)
    np.testing.assert_allclose(jax.grad(lambda x: f(x, x).sum())(x), 0, atol=1e-6)


@each_metric
def test_a_point_that_is_not_finite_spoils_no_other(metric, rng):
    x = np.float32(rng.normal(size=(4, 2)))
    padded = np.float32([*x, [np.nan, 0], [np.inf, 0]])
    f = partial(xops.pairwise_distance, metric=metric)
    assert not np.isfinite(f(padded, x)[4:]).any()
    gradient = jax.grad(lambda x: f(x, x)[:4, :4].sum())
    np.testing.assert_allclose(gradient(padded), [*gradient(x), [0, 0], [0, 0]], atol=1e-5)


@each_metric
@pytest.mark.parametrize("shape", [(40, 37, 3), (50, 5, 20)])
def test_gradients_are_pytorchs_with_equal_points(metric, shape, rng):
    torch = pytest.importorskip("torch")
    x, y = (np.float32(rng.normal(size=(2, n, shape[2]))) for n in shape[:2])
    y[:, 0], cotangent = x[:, 1], np.float32(rng.normal(size=(2, *shape[:2])))
    tensors = a, b = [torch.tensor(np.float64(v), requires_grad=True) for v in (x, y)]
    if metric == "cosine":
        found = 1 - torch.cosine_similarity(a[:, :, None], b[:, None], -1)
    else:
        found = torch.cdist(a, b, 1 + (metric != "manhattan"), "donot_use_mm_for_euclid_dist")
        found = found**2 if metric == "squared" else found
    expected = torch.autograd.grad(found, tensors, torch.tensor(np.float64(cotangent)))
    actual = jax.vjp(partial(xops.pairwise_distance, metric=metric), x, y)[1](cotangent)
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=2e-5)


def test_long_sums_do_not_drift():
    tenths = np.full((1, 2**20), 0.1, np.float32)
    np.testing.assert_allclose(xops.pairwise_distance(tenths, 0 * tenths), 102.4, rtol=1e-4)
    np.testing.assert_allclose(xops.norm(tenths), 102.4, rtol=1e-4)
    total = lambda x: xops.pairwise_distance(x, tenths.T, metric="squared").sum()  # noqa: E731
    np.testing.assert_allclose(jax.grad(total)(jnp.zeros((1, 1))), -0.2 * 2**20, rtol=1e-4)


def test_many_pairs_go_in_parts_and_store_no_differences(rng):
    x, y = np.float32(rng.normal(size=(1501, 40))), np.float32(rng.normal(size=(900, 40)))
    helpers.assert_near(xops.pairwise_distance(x, y), np.float32(exact_distances(x, y)))
    f = jax.grad(lambda x, y: (xops.pairwise_distance(x, y) ** 2).sum(), (0, 1))
    assert jax.jit(f).lower(x, y).compile().memory_analysis().temp_size_in_bytes < 30 * 1501 * 900


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_points_that_are_split(kind, rng):
    x, y = np.float32(rng.normal(size=(2, 8, 4)))
    with jax.set_mesh(mesh := helpers.mesh(kind, a=2, b=2)):
        for specs in [("a",), ("b",)], [("a", "b"), ("a",)]:
            split = jax.device_put([x, y], [NamedSharding(mesh, jax.P(*spec)) for spec in specs])
            helpers.assert_near(xops.pairwise_distance(*split), np.float32(exact_distances(x, y)))
            helpers.assert_near(xops.norm(split[0]), np.linalg.norm(x, axis=1))
