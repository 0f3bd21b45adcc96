"""Binning at the limits: long sums, integers past 32 bits, tiny dtypes and huge sizes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xops
from tests import helpers
from tests.table import binning as reference

PLATFORMS = pytest.mark.parametrize("platform", ["cpu", "cuda"])
N, BIG = 200_000, 900_000_000


@PLATFORMS
@pytest.mark.parametrize("edges", [2, N])
def test_histogram_does_not_drift_in_any_derivative(platform, edges):
    def f(x, weights):
        totals, pull = jax.vjp(partial(xops.histogram, x, jnp.arange(edges)), weights)
        (again,) = jax.linear_transpose(pull, totals)((weights,))
        return totals[0], again[0]

    args = np.zeros(N, np.float32), np.full(N, 0.1, np.float32)
    np.testing.assert_allclose(helpers.run_lowering(f, platform, *args), N / 10, rtol=3e-4)


@PLATFORMS
def test_a_value_shared_by_many_quantiles_gets_their_whole_gradient(platform):
    gradient = jax.grad(lambda x: 0.1 * xops.quantile_bins(x, N + 1).sum())
    np.testing.assert_allclose(helpers.run_lowering(gradient, platform, 1.0), N / 10, rtol=3e-4)


@pytest.mark.parametrize("convert", [np.int64, list, np.int32, jnp.array])
def test_totals_of_known_weights_are_right_or_raise(convert):
    weights, bins = convert([BIG] * 3), [0, 1, 2]
    call = partial(xops.histogram, [0, 0, 0], bins, weights)
    for f in call, jax.jit(call):
        with pytest.raises(ValueError, match=r"^histogram: .* int32, got 2700000000\."):
            f()
    # In float32 the last value is 1, so it is in the second bin.
    assert xops.histogram(np.float64([0, 0, 1 - 1e-12]), bins, weights).tolist() == [2 * BIG, BIG]


def test_weights_of_traced_values_are_not_refused_for_what_one_bin_could_total():
    totals = jax.jit(lambda x: xops.histogram(x, [0, 1, 2], [BIG] * 3))(np.int32([0, 0, 1]))
    assert totals.tolist() == [2 * BIG, BIG]


def test_integer_weights_may_be_any_object_that_converts_to_an_array():
    class Weights:
        def __jax_array__(self):
            return jnp.array([1, 2])

    assert xops.histogram([0, 0], [0, 1], Weights()).tolist() == [3]


@pytest.mark.parametrize("convert", [np.int64, list])
def test_timestamps_are_right_or_raise(convert):
    times = convert([1_700_000_000_000, 1_700_000_000_002])
    for call in [
        lambda: xops.quantile_bins(times, 2),
        lambda: xops.histogram([0, 0], [0, 1], times),
        lambda: xops.discretize(times, [0]),
        lambda: xops.searchsorted(times, 0),
    ]:
        with pytest.raises(ValueError, match="must fit in int32 while x64 is off"):
            call()
    with jax.enable_x64(True):
        assert xops.quantile_bins(times, 2).tolist() == [1_700_000_000_001]


@pytest.mark.parametrize("name", [*helpers.TINY_FLOATS, "int4", "uint4"])
@pytest.mark.slow
def test_every_value_of_a_tiny_dtype(name):
    dtype, is_float = jnp.dtype(name), name in helpers.TINY_FLOATS
    x = np.arange(2 ** (jnp.finfo if is_float else jnp.iinfo)(dtype).bits, dtype=np.uint8)
    x = x[name == "float8_e8m0fnu" :].view(dtype)  # Its lowest is subnormal in float32.
    exact = x.astype(np.float64)
    bins = np.unique(exact[np.isfinite(exact)])[::3]
    ends = np.array([bins[0], bins[-1]]).astype(dtype)

    def f(x, bins, ends):
        total = xops.histogram([0, 0], [0, 1], np.array([2, 2], dtype))
        return xops.digitize(x, bins), xops.histogram(x, bins), xops.quantile_bins(ends, 4), total

    indices, counts, quartiles, total = jax.jit(f)(x, bins.astype(dtype), ends)
    helpers.assert_same(indices, reference.digitize(exact, bins))
    helpers.assert_same(xops.digitize(x, bins.astype(dtype)), indices)
    helpers.assert_same(counts, reference.histogram(exact, bins))
    expected = np.linspace(bins[0], bins[-1], 5)[1:-1].astype(dtype if is_float else np.float32)
    helpers.assert_same(quartiles, expected)
    assert total.tolist() == [4]


@PLATFORMS
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float32])
def test_quantiles_between_the_ends_of_the_range(platform, dtype):
    top = float(jnp.finfo(dtype).max)
    x = np.array([-top, top], dtype)
    edges = helpers.run_lowering(partial(xops.quantile_bins, num_bins=4), platform, x)
    helpers.assert_near(edges, np.array([-top / 2, 0, top / 2], dtype))


def huge(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


@pytest.mark.parametrize(
    ("op", "args", "options"),
    [
        ("searchsorted", [huge(2**31), huge(3)], {}),
        ("searchsorted", [huge(2**31, 2), huge(2**31, 1)], {}),
        ("digitize", [huge(3), huge(2**32)], {}),
        ("discretize", [huge(3), huge(2**31)], {}),
        ("discretize", [huge(2**31), huge(3)], {"output": "count"}),
        ("histogram", [huge(3), huge(2**31)], {}),
        ("histogram", [huge(2**16, 2**15), huge(3)], {}),
        ("quantile_bins", [huge(2**16, 2**15)], {"num_bins": 2}),
    ],
)
def test_what_int32_cannot_count_is_refused_by_name(op, args, options):
    with pytest.raises(ValueError, match=rf"^{op}: .* fewer than 2\*\*31"):
        jax.eval_shape(partial(getattr(xops, op), **options), *args)


def test_the_longest_table_and_any_number_of_values_lower():
    exported = helpers.exported(xops.searchsorted, "cuda", huge(2**31 - 1), huge(2**33))
    assert exported.out_avals[0].shape == (2**33,)
