"""`nearest_neighbors` at its edges, against a stable sort of SciPy's distances."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding

import xops
from tests import helpers
from tests.table.points import METRICS, nearest_neighbors

each_metric = pytest.mark.parametrize("metric", METRICS)


def assert_found(x, y, mask=None, platform="cpu", **options):
    def search(x, y, mask):
        return xops.nearest_neighbors(x, y, mask=mask, **options)

    run = search if platform == "cpu" else partial(helpers.run_lowering, search, platform)
    helpers.assert_near(run(x, y, mask), nearest_neighbors(x, y, mask, **options))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("metric", ["euclidean", "squared", "manhattan"])
@pytest.mark.parametrize("features", [2, 64])  # Directly, and after a matrix product.
@pytest.mark.slow
def test_ties_go_to_the_lowest_index(features, metric, platform, rng):
    x, y = (np.float32(rng.integers(0, 3, (n, features))) for n in (20, 1500))
    assert_found(x, y, platform=platform, k=5, metric=metric)


@each_metric
@pytest.mark.slow
def test_wide_points_with_copies_and_masks(metric, rng):
    x, y = (np.float32(rng.normal(size=(2, n, 50))) for n in (9, 403))
    y[:, [300, 7]] = y[:, 100, None] = x[:, :1] + np.float32(0.1)
    for mask in None, rng.random((2, 403)) < 0.7, rng.random((2, 9, 403)) < 0.01:
        assert_found(x, y, mask, k=4, metric=metric)


@pytest.mark.parametrize("features", [3, 64])
@pytest.mark.parametrize("offset", [30, 1e4])
def test_close_points_far_from_the_origin(features, offset, rng):
    x = np.float32(offset * rng.choice([-1, 1], (400, 1)) + rng.normal(size=(400, features)) / 30)
    assert_found(x, x, k=3)


@pytest.mark.parametrize("metric", ["euclidean", "squared"])
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_the_order_holds_where_squares_are_out_of_range(metric, size):
    y = np.float32([[3], [-1], [2]]) * np.float32(size)
    found, indices = xops.nearest_neighbors(np.float32([[0]]), y, 3, metric=metric)
    np.testing.assert_array_equal(indices, [[1, 2, 0]])
    with np.errstate(over="ignore"):
        expected = abs(y[[1, 2, 0]].T) ** (1 + (metric == "squared"))
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_many_points_go_in_parts(rng):
    x, y = (np.float32(rng.normal(size=(n, 3))) for n in (701, 3001))
    assert_found(x, y, k=16)
    assert_found(x, y, rng.random((701, 3001)) < 0.5, k=2, radius=0.1)


def test_twenty_thousand_points_and_their_gradient_take_under_100_megabytes():
    x = jax.ShapeDtypeStruct((20_000, 3), np.float32)
    f = jax.value_and_grad(lambda x, y: xops.nearest_neighbors(x, y, 16)[0].sum(), (0, 1))
    assert jax.jit(f).lower(x, x).compile().memory_analysis().temp_size_in_bytes < 100e6


@each_metric
@pytest.mark.parametrize("features", [2, 50])
@pytest.mark.slow
def test_what_is_missing_or_not_finite_has_no_gradient(metric, features, rng):
    x, y = (np.float32(rng.normal(size=(n, features))) for n in (3, 300))
    x[0, 0], y[0, 0], y[1, 0], y[2] = np.nan, np.nan, np.inf, x[1]
    mask = np.arange(300) < 4
    search = partial(xops.nearest_neighbors, k=3, metric=metric, mask=mask)
    found, indices = search(x, y)
    np.testing.assert_array_equal(np.sort(indices), [[-1, -1, -1], [-1, 2, 3], [-1, 2, 3]])
    np.testing.assert_array_equal(found == np.inf, indices < 0)
    actual = jax.vjp(lambda x, y: search(x, y)[0], x, y)[1](jnp.ones((3, 3)))
    all_pairs = lambda x, y: xops.pairwise_distance(x[1:], y[2:4], metric=metric).sum()  # noqa: E731
    for got, want in zip(actual, jax.grad(all_pairs, (0, 1))(x, y), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5, equal_nan=False)


def test_the_radius_is_inclusive_and_may_be_traced():
    search = jax.jit(lambda r: xops.nearest_neighbors([[0, 0]], [[3, 4], [0, 6]], 2, radius=r)[1])
    assert [search(r).tolist() for r in (4.9, 5.0, np.inf)] == [[[-1, -1]], [[0, -1]], [[0, 1]]]


def test_a_mapped_query_shares_the_points():
    x, y = jax.ShapeDtypeStruct((2000, 1, 8), "f4"), jax.ShapeDtypeStruct((5000, 8), "f4")
    f = jax.vmap(partial(xops.nearest_neighbors, k=1), (0, None))
    assert jax.jit(f).lower(x, y).compile().memory_analysis().temp_size_in_bytes < 40e6


@pytest.mark.parametrize("shape", [(5, 1, 90), (5, 7, 90), (1, 7, 90)])
def test_points_that_a_batch_shares_under_masks_of_its_own(shape, rng):
    x, y = np.float32(rng.normal(size=(5, 7, 3))), np.float32(rng.normal(size=(90, 3)))
    assert_found(x, y, rng.random(shape) < 0.5, k=3)


def test_shared_points_are_not_copied_for_each_mask():
    shapes = [((256, 16, 128), "f4"), ((50_000, 128), "f4"), ((256, 50_000), bool)]
    f = jax.jit(lambda x, y, mask: xops.nearest_neighbors(x, y, 4, mask=mask))
    compiled = f.lower(*[jax.ShapeDtypeStruct(*shape) for shape in shapes]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 150e6


def test_integers_are_not_rounded_to_the_precision_of_the_other_points():
    found, indices = xops.nearest_neighbors(jnp.bfloat16([[1000]]), [[1002], [1001], [1000]], 3)
    helpers.assert_same((found, indices), (jnp.bfloat16([[0, 1, 2]]), np.int32([[2, 1, 0]])))
    helpers.assert_same(
        xops.pairwise_distance([[66_000]], np.float16([[64_000]])), np.float16([[2000]])
    )


def test_symbolic_counts(rng):
    x, y = (np.float32(rng.normal(size=(n, 3))) for n in (4, 5))
    specs = export.symbolic_args_specs([x, y], ["n, 3", "m, 3"])
    search = export.export(jax.jit(partial(xops.nearest_neighbors, k=6)))(*specs)
    helpers.assert_near(search.call(x, y), nearest_neighbors(x, y, k=6))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_split_queries_need_no_collective(kind, rng):
    x, y = (np.float32(rng.integers(0, 9, (n, 3))) for n in (600, 2000))
    with jax.set_mesh(mesh := helpers.mesh(kind, data=2)):
        split = jax.device_put(x, NamedSharding(mesh, jax.P("data")))
        search = jax.jit(partial(xops.nearest_neighbors, k=3, metric="squared"))
        compiled = search.lower(split, y).compile()
        assert helpers.collectives(compiled) == []
        helpers.assert_same(compiled(split, y), nearest_neighbors(x, y, k=3, metric="squared"))

        x, mask = x.reshape(4, -1, 3), rng.random((4, 2000)) < 0.5
        split = jax.device_put((x, mask), NamedSharding(mesh, jax.P("data")))
        search = jax.jit(lambda x, mask: xops.nearest_neighbors(x, y, 3, mask=mask))
        compiled = search.lower(*split).compile()
        assert helpers.collectives(compiled) == []
        helpers.assert_near(compiled(*split), nearest_neighbors(x, y, mask, k=3))
