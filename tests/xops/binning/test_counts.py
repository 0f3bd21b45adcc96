"""`histogram`, `discretize` and `quantile_bins`, where the op table does not reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import xops
from tests import helpers
from tests.table import binning as reference

FEW = st.sampled_from([-np.inf, -1.0, -0.0, 0.0, 0.5, 1.0, 2.0, np.inf])


@given(arrays(np.float32, 12, elements=FEW | st.just(np.nan)), arrays(np.float32, 4, elements=FEW))
def test_histogram_has_numpys_edge_rules(x, bins):
    for edges in [np.sort(bins), np.sort(bins)[::-1]]:
        helpers.assert_same(xops.histogram(x, edges), reference.histogram(x, edges))


@pytest.mark.parametrize(
    ("weight", "total"),
    [
        (np.int8(100), np.int32(100_000)),
        (np.True_, np.int32(1000)),
        (jnp.bfloat16(1), jnp.bfloat16(1000)),
    ],
)
def test_histogram_accumulates_wide(weight, total):
    assert xops.histogram(np.zeros(1000), [0, 1], np.full(1000, weight)).tolist() == [total]


@pytest.mark.parametrize("shape", [(3, 2**19), (1_200_001,)])
def test_a_long_histogram_counts_every_value(rng, shape):
    x, edges = rng.standard_normal(shape, np.float32), np.float32([-2, 0, 0.5, 9])
    np.testing.assert_array_equal(xops.histogram(x, edges), np.histogram(x, edges)[0])


def test_histogram_keeps_a_nan_weight_to_its_own_bin():
    x, weights = np.float32([0.5, 1.5, 9]), np.float32([np.nan, 2, np.nan])
    totals, pull = jax.vjp(lambda w: xops.histogram(x, [0, 1, 2], w), weights)
    helpers.assert_same(totals, np.float32([np.nan, 2]))
    helpers.assert_same(pull(np.float32([3, 5])), np.float32([3, 5, 0]))


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("int", [[0, 2, 3, 1], [1, 3, 2, 1]]),
        ("one_hot", np.eye(4)[[[0, 2, 3, 1], [1, 3, 2, 1]]].tolist()),
        ("multi_hot", [[1, 1, 1, 1], [0, 1, 1, 1]]),
        ("count", [[1, 1, 1, 1], [0, 2, 1, 1]]),
    ],
)
def test_discretize_encodes_the_example_of_keras(output, expected):
    x = [[-1.5, 1.0, 3.4, 0.5], [0.0, 3.0, 1.3, 0.0]]
    assert xops.discretize(x, [0.0, 1.0, 2.0], output=output).tolist() == expected


def test_each_features_bins_rise_or_fall_alone():
    assert xops.discretize([[0, 0]], [[1, 2], [2, 1]]).tolist() == [[0, 2]]
    with pytest.raises(ValueError, match=r"monotonic, got 3 at \[1, 1\]"):
        xops.discretize([[0, 0]], [[3, 2, 1], [1, 3, 2]])


def test_quantile_bins_fill_each_features_bins_equally(rng):
    x = rng.lognormal(size=(100, 3)).astype(np.float32)
    hot = xops.discretize(x, xops.quantile_bins(x, 4, axis=0), output="one_hot")
    assert hot.sum(0).tolist() == [[25] * 4] * 3


def test_quantile_bins_skip_nan():
    x = np.float32([[1, np.nan, 3], [np.nan] * 3])
    helpers.assert_same(xops.quantile_bins(x, 2, axis=1), np.float32([[2], [np.nan]]))
    gradient = jax.grad(lambda x: xops.quantile_bins(x, 2)[0])(x[0])
    helpers.assert_same(gradient, np.float32([0.5, 0, 0.5]))


@given(arrays(np.float32, 5, elements=st.floats(width=32, allow_nan=False, allow_subnormal=False)))
def test_quantile_bins_never_fall_or_overflow(x):
    edges = np.asarray(xops.quantile_bins(x, 40))
    assert (edges[:-1] <= edges[1:]).all()
    assert x.min() <= edges[0] and edges[-1] <= x.max()
    assert edges[9::10].tolist() == np.sort(x)[1:-1].tolist()


def test_quantile_bins_find_exact_ranks_where_int32_overflows():
    last, num_bins = 199_998, 100_003
    edges = xops.quantile_bins(np.arange(last + 1, dtype=np.float32), num_bins)
    np.testing.assert_allclose(edges, np.arange(1, num_bins) * last / num_bins, rtol=2e-7)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_reductions_over_a_split_batch_equal_those_on_one_device(kind, rng):
    def f(x):
        edges = xops.quantile_bins(x, 5)
        return edges, *jax.value_and_grad(lambda w: xops.histogram(x, edges, w)[1])(x)

    x, mesh = rng.normal(size=(8, 3)).astype(np.float32), helpers.mesh(kind, batch=2)
    split = jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))
    with jax.set_mesh(mesh):
        results = jax.jit(f)(split)
    helpers.assert_near(results, jax.jit(f)(x))
