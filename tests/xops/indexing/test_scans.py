"""`segment_scan`, and the places of extremes, at their edges."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding

import xops
from tests import helpers
from tests.table.indexing import segment_scan

REDUCTIONS = ["sum", "prod", "min", "max", "logsumexp"]
each_reduction = pytest.mark.parametrize("reduce", REDUCTIONS)


@each_reduction
@pytest.mark.slow
def test_ids_in_any_order(reduce, rng):
    x, ids = np.float32(rng.uniform(0.8, 1.2, (604, 2))), rng.geometric(0.3, 604).astype("i4") - 3
    runs = np.repeat(np.int32([5, 1, 5, 2]), 151)  # Runs that are not sorted, and one id returns.
    for order in ids, np.sort(ids), np.sort(ids)[::-1], runs:
        expected = segment_scan(x, order, reduce)
        np.testing.assert_allclose(xops.segment_scan(x, order, reduce=reduce), expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint32, np.int32, np.int8])
def test_ids_at_the_ends_of_their_range_stay_apart(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    ids = np.array([high, low, high - 1, high, low], dtype)
    np.testing.assert_array_equal(xops.segment_scan(np.ones(5, bool), ids), [1, 1, 1, 2, 2])


def test_long_ids_and_long_sums_are_refused_and_not_wrapped():
    with pytest.raises(ValueError, match="segment_scan: `ids` must fit in int32"):
        xops.segment_scan([1, 1], np.array([2**32, 2**33]))
    with pytest.raises(ValueError, match="segment_scan: the sums of `x` must fit"):
        xops.segment_scan(np.array([2**30] * 3), [0, 0, 0])


def test_a_small_segment_after_a_huge_one():
    x, ids = np.float32([1e9] * 1000 + [1000.1] * 2), np.repeat(np.int32([0, 1]), [1000, 2])
    assert xops.segment_scan(x, ids)[-1] == np.float32(2000.2)


@pytest.mark.slow
@pytest.mark.parametrize("reduce", ["sum", "logsumexp"])
def test_a_million_terms_do_not_drift(reduce):
    x, ids = np.linspace(0.1, 3, 10**6, dtype=np.float32), np.zeros(10**6, np.int32)
    exact = x.astype(np.float64)
    y, pull = jax.vjp(lambda x: xops.segment_scan(x, ids, reduce=reduce), x)
    expected = np.cumsum(exact) if reduce == "sum" else np.log(np.cumsum(np.exp(exact)))
    np.testing.assert_allclose(y, expected, rtol=3e-6)
    own, totals = (1, np.ones_like(exact)) if reduce == "sum" else (np.exp(exact), np.exp(expected))
    slopes = own * np.cumsum(0.1 / totals[::-1])[::-1]
    np.testing.assert_allclose(pull(np.full_like(x, 0.1))[0], slopes, rtol=1e-5)


@each_reduction
@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.slow
def test_a_fault_touches_no_other_segment_and_nothing_earlier(reduce, fault, rng):
    x, ids = np.float32(rng.uniform(0.5, 1.5, 100)), np.arange(100, dtype=np.int32) % 3
    spoiled, others = x.copy(), ids != 1
    spoiled[49] = fault
    run = partial(jax.vjp, lambda x: xops.segment_scan(x, ids, reduce=reduce))
    (y, pull), (bad, pull_bad) = run(x), run(spoiled)
    untouched = others | (np.arange(100) < 49)
    np.testing.assert_array_equal(bad[untouched], y[untouched])
    np.testing.assert_array_equal(pull_bad(x)[0][others], pull(x)[0][others])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(bad, segment_scan(spoiled, ids, reduce), rtol=1e-5)


def test_no_part_of_a_product_overflows():
    x = np.float32([1e-30, *[1] * 7, 1e30, 1e30, 1e-30, 0, *[1e20] * 30])
    f = partial(xops.segment_scan, ids=np.zeros(len(x), np.int32), reduce="prod")
    np.testing.assert_allclose(f(x), np.cumprod(x.astype(np.float64)), rtol=1e-6)
    np.testing.assert_array_equal(jax.grad(lambda x: f(x).sum())(x)[12:], 0)
    ends = np.float32([2.0**127, 2.0**-127 * 2, 2.0**127, 1, 2.0**-126, 2.0**-126])
    np.testing.assert_array_equal(
        xops.segment_scan(ends, [0, 0, 1, 1, 2, 2], reduce="prod"),
        [2.0**127, 2, 2.0**127, 2.0**127, 2.0**-126, 0],
    )


def test_the_derivatives_of_a_product_with_zeros():
    def last(x):
        return xops.segment_scan(x, [0, 0, 0], reduce="prod")[-1]

    np.testing.assert_array_equal(jax.grad(last)(np.float32([2, 0, 3])), [0, 6, 0])
    hessian = jax.hessian(last)(np.float32([0, 0, 3]))
    np.testing.assert_array_equal(hessian, [[0, 3, 0], [3, 0, 0], [0, 0, 0]])


def test_tied_extremes_share_the_gradient():
    f = partial(xops.segment_scan, ids=[0] * 5, reduce="max")
    expected = [[6, 0, 0, 0, 0], [3, 3, 0, 0, 0], [0, 0, 6, 0, 0], [0, 0, 6, 0, 0], [0, 0, 3, 0, 3]]
    np.testing.assert_array_equal(6 * jax.jacrev(f)(np.float32([1, 1, 4, 2, 4])), expected)


def test_a_log_sum_exp_of_minus_infinity_and_of_huge_values():
    x = np.float32([-np.inf, -np.inf, -1e30, 5, 1e30, -np.inf])
    y, pull = jax.vjp(partial(xops.segment_scan, ids=[0] * 6, reduce="logsumexp"), x)
    np.testing.assert_array_equal(y, np.float32([-np.inf, -np.inf, -1e30, 5, 1e30, 1e30]))
    np.testing.assert_array_equal(pull(np.ones(6, np.float32))[0], [0, 0, 1, 1, 2, 0])


@each_reduction
def test_gradients_are_pytorchs(reduce, rng):
    torch = pytest.importorskip("torch")
    x, cotangent = np.float32(rng.normal(size=(2, 90, 2)))
    ids, tensor = rng.integers(0, 4, 90), torch.tensor(x, requires_grad=True)
    scan = getattr(torch, "logcumsumexp" if reduce == "logsumexp" else f"cum{reduce}")
    for segment in range(4):
        totals = scan(tensor[ids == segment].flip(0), 0)
        totals = totals.values if reduce in ("min", "max") else totals
        totals.flip(0).backward(torch.tensor(cotangent[ids == segment]))
    pull = jax.vjp(partial(xops.segment_scan, ids=ids, reduce=reduce, reverse=True), x)[1]
    np.testing.assert_allclose(pull(cotangent)[0], tensor.grad, rtol=1e-4, atol=1e-5)


def test_half_precision_accumulates_in_float32():
    y = xops.segment_scan(jnp.ones(1024, jnp.bfloat16), np.zeros(1024, np.int32))
    assert y.dtype == jnp.bfloat16 and y[-1] == 1024


@pytest.mark.slow
def test_a_symbolic_number_of_rows(rng):
    x, ids = np.float32(rng.normal(size=77)), rng.integers(0, 3, 77, np.int32)
    specs = export.symbolic_args_specs([x, ids], ["n", "n"])
    actual = export.export(jax.jit(xops.segment_scan))(*specs).call(x, ids)
    helpers.assert_near(actual, segment_scan(x, ids))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_rows_that_are_split(kind, rng):
    x, ids = np.float32(rng.normal(size=(20, 2))), rng.integers(0, 3, 20, np.int32)
    with jax.set_mesh(mesh := helpers.mesh(kind, data=2)):
        actual = xops.segment_scan(*jax.device_put((x, ids), NamedSharding(mesh, jax.P("data"))))
    helpers.assert_near(actual, segment_scan(x, ids))


def test_the_place_of_an_extreme_is_the_first():
    x, ids = np.float32([1, 3, 3, -np.inf, 9, np.nan, np.nan, 99]), [0, 0, 0, 1, 3, 3, 3, -1]
    np.testing.assert_array_equal(xops.segment_reduce(x, ids, 4, reduce="argmax"), [1, 3, -1, 5])
    places = xops.segment_reduce(x, ids, 4, reduce="argmin", fill_value=8)
    np.testing.assert_array_equal(places, [0, 3, 8, 5])
    assert xops.segment_reduce([False, True, True], [0, 0, 0], 1, reduce="argmax") == 1


def test_both_names_of_a_sum_refuse_a_total_that_wraps():
    large = np.array([2**30] * 3)
    with pytest.raises(ValueError, match="the sums of `x` must fit"):
        xops.segment_reduce(large, [0, 0, 0], 1, reduce="add")
    with pytest.raises(ValueError, match="the products of `updates` must fit"):
        xops.scatter_nd_update(np.array([1]), [[0]] * 3, large, reduce="prod")
    with pytest.raises(ValueError, match="the sums of `updates` must fit"):
        xops.scatter_along_axis(np.array([1]), [0] * 3, large, 0, reduce="sum")
