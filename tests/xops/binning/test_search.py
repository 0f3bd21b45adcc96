"""`digitize` and `searchsorted`, against NumPy, exact fractions and PyTorch."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import xops
from tests import helpers
from tests.table import binning as reference

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("x", "bins", "right", "expected"),
    [
        ([0, 2], [1, 3, NAN], False, [0, 1]),
        ([0, 2], [1, NAN, NAN], False, [0, 1]),
        ([NAN, -NAN], [1, 3, NAN], False, [3, 3]),
        ([NAN, INF], [1, 3, NAN], True, [2, 2]),
        ([NAN, 3], [3, 2, 1.0], False, [0, 0]),
        ([NAN, 3], [3, 2, 1.0], True, [0, 1]),
        ([-0.0, 0.0], [-1, 0.0, -0.0], False, [3, 3]),
        ([-0.0, 0.0], [-1, -0.0, 0.0], True, [1, 1]),
        ([1.0, 2.0], [2.0, 2.0, 2.0], False, [0, 3]),
        (np.int32(16777219), [16777220.0], False, 0),
        ([False, True], [0.5], False, [0, 1]),
    ],
)
def test_digitize_examples(x, bins, right, expected):
    helpers.assert_same(xops.digitize(x, bins, right), np.int32(expected))


def test_indices_are_int32_with_x64_on():
    with jax.enable_x64(True):
        assert xops.digitize(np.arange(3), [0.5]).dtype == np.int32
        spec = xops.output_spec(xops.digitize, xops.Spec((None,), "float64"), [0.5], right=True)
    assert spec == xops.Spec((None,), "int32")


@given(arrays(np.float32, 40, elements=st.floats(width=32)), st.booleans())
def test_any_floats_match_numpy(values, right):
    bins = np.sort(values[::2])
    expected = np.searchsorted(bins, values, "left" if right else "right").astype(np.int32)
    helpers.assert_same(xops.digitize(values, bins, right), expected)
    if not np.array_equal(bins[0], bins[-1], equal_nan=True):
        helpers.assert_same(xops.digitize(values, bins[::-1], right), 20 - expected)


@pytest.mark.parametrize("n", [32, 33, 66, 255, 256, 5000])
@pytest.mark.slow
def test_every_position_in_tables_of_awkward_lengths(n, rng):
    table = np.sort(rng.integers(0, n, n)).astype(np.float32)
    x = np.arange(-2, 2 * n + 2, dtype=np.float32) / 2
    helpers.assert_same(xops.searchsorted(table, x), reference.searchsorted(table, x))


def awkward(dtype):
    """Sorted values of `dtype` around zero and around the limits of every other dtype."""
    near = [2**p + d for p in (0, 7, 8, 24, 31, 32, 53, 63, 64) for d in (-129, -1, 0, 1, 3)]
    near += [-value for value in near]
    if jnp.issubdtype(dtype, jnp.integer):
        info = np.iinfo(dtype)
        return np.sort(np.array([min(max(v, info.min), info.max) for v in near], dtype))
    values = np.sort([*map(float, near[:-8]), -INF, -1.5, -0.5, -0.0, 0.1, 127.5, INF, NAN])
    with np.errstate(over="ignore"):
        return values.astype(dtype)


def rational(array):
    """Exact values, as pairs that put NaN last."""
    return [
        (1, 0) if v != v else (0, v if math.isinf(v) else Fraction(v))
        for v in reference.exact(array).tolist()
    ]


@pytest.mark.parametrize(
    ("x_dtype", "table_dtype"),
    [
        ("int32", "float32"),
        ("float32", "int32"),
        ("uint32", "int32"),
        ("int8", "uint32"),
        ("uint32", "float16"),
        ("bfloat16", "uint32"),
        ("float32", "float64"),
        ("int64", "float64"),
        ("float32", "uint64"),
        ("uint64", "int64"),
        ("int64", "uint8"),
    ],
)
@pytest.mark.slow
def test_mixed_dtypes_compare_by_exact_value(x_dtype, table_dtype):
    x, table = awkward(np.dtype(x_dtype)), awkward(np.dtype(table_dtype))
    with jax.enable_x64("64" in x_dtype + table_dtype):
        found = jax.jit(lambda x, t: [xops.searchsorted(t, x), xops.digitize(x, t)])(x, table)
    values, edges = rational(x), rational(table)
    assert found[0].tolist() == [sum(edge < value for edge in edges) for value in values]
    assert found[1].tolist() == [sum(edge <= value for edge in edges) for value in values]


def test_matches_pytorch(rng):
    torch = pytest.importorskip("torch")
    table = np.sort(rng.integers(-9, 9, (3, 12))).astype(np.float32)
    x = rng.integers(-20, 20, (3, 30)).astype(np.float32) / 2
    rows, values = torch.tensor(table), torch.tensor(x)
    for side in ["left", "right"]:
        expected = torch.searchsorted(rows, values, side=side, out_int32=True)
        helpers.assert_same(xops.searchsorted(table, x, side), expected.numpy())
        expected = torch.bucketize(values, rows[0], right=side == "right", out_int32=True)
        helpers.assert_same(xops.digitize(x, table[0], right=side == "left"), expected.numpy())


@pytest.mark.parametrize("bins", [[1, 3, 2.0], [3, 1, 2.0], [1, NAN, 2], [3, 2, NAN], [1, 2, 1.0]])
def test_known_bins_out_of_order_raise_every_time(bins):
    array = jnp.array(bins)
    for f in [lambda x: xops.digitize(x, array)] * 2 + [jax.jit(lambda x: xops.digitize(x, bins))]:
        with pytest.raises(ValueError, match="digitize: `bins` must be monotonic"):
            f(1.0)


def test_passing_one_check_excuses_no_other():
    falling, changing = jnp.array([3.0, 2.0, 1.0]), np.float32([1, 2, 3])
    assert xops.digitize(1.0, falling) == 2 and xops.digitize(1.0, changing) == 1
    changing[1] = 9
    with pytest.raises(ValueError, match="rising order"):
        xops.searchsorted(falling, 1.0)
    with pytest.raises(ValueError, match=r"got 9.0 at \[1\] and then 3.0"):
        xops.digitize(1.0, changing)


def test_numpy_integers_that_would_wrap_raise():
    small, large = np.int64([1, 2]), np.int64([1, 2**40])
    with pytest.raises(ValueError, match="`x` must fit in int32"):
        xops.digitize(large, small)
    with pytest.raises(ValueError, match="`bins` must fit in int32"):
        xops.digitize(small, large)


@pytest.mark.parametrize("n", [32, 4096])
def test_builds_no_values_by_bins_temporary(n):
    x, bins = (jax.ShapeDtypeStruct((size,), np.float32) for size in (2**20, n))
    memory = jax.jit(xops.digitize).lower(x, bins).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 3 * memory.output_size_in_bytes


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("falling", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_a_few_values_among_many_edges(dtype, falling, right, rng):
    lowest = -(2**31)
    edges = np.sort(np.float32([-1e10, lowest, *rng.integers(-99, 99, 1021) / 2, 1e10]))
    edges = edges[::-1] if falling else edges
    x = np.array([lowest, -50, -7, 0, 3, 49, 2**30], dtype)
    expected = np.digitize(np.float64(x), np.float64(edges), right)
    np.testing.assert_array_equal(xops.digitize(x, edges, right), expected)
    counts = np.histogram(np.float64(x), np.float64(np.sort(edges[2:-2])))[0]
    np.testing.assert_array_equal(xops.histogram(x, np.sort(edges[2:-2])), counts)
    assert xops.histogram(np.float32([99]), np.arange(100.0))[-1] == 1


@pytest.mark.parametrize("shape", [(33_005,), (1, 11_015, 3)])
@pytest.mark.parametrize("count", [9, 300])
def test_bins_an_odd_number_of_short_rows(rng, shape, count):
    x, edges = rng.standard_normal(shape, np.float32), rng.standard_normal(count, np.float32)
    for bins in np.sort(edges), -np.sort(-edges):
        helpers.assert_same(xops.digitize(x, bins), np.digitize(x, bins).astype(np.int32))
