"""Softmaxes, log-sum-exps and spreads of segments, at their edges."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xops
from tests import helpers

INF, NAN = np.inf, np.nan


def value_and_gradient(f, x, cotangent=None):
    def both(x):
        y, pull = jax.vjp(f, x)
        return y, pull(jnp.ones_like(y) if cotangent is None else np.float32(cotangent))[0]

    return map(np.asarray, jax.jit(both)(np.float32(x)))


def statistic(reduce, ids, count):
    return partial(xops.segment_reduce, ids=ids, num_segments=count, reduce=reduce)


# Segment 0 has a masked row, 1 is empty, 2 is all masked, and the last three rows are dropped.
IDS = [0, 0, 0, 2, 2, 3, -1, -1, 4]
SCORES = [1e4, -INF, 1e4, -INF, -INF, -3e38, NAN, INF, 1]


def test_softmax_of_dropped_rows_and_of_empty_and_masked_segments():
    softmax = partial(xops.segment_softmax, ids=IDS, num_segments=4)
    y, gradient = value_and_gradient(softmax, SCORES, [1, INF, 3, NAN, 1, 5, NAN, 1, 1])
    assert y.tolist() == [0.5, 0, 0.5, 0, 0, 1, 0, 0, 0]
    assert gradient.tolist() == [-0.5, 0, 0.5, 0, 0, 0, 0, 0, 0]


def test_logsumexp_of_the_same():
    y, gradient = value_and_gradient(statistic("logsumexp", IDS, 4), SCORES)
    assert y.tolist() == np.float32([1e4 + np.log(2), -INF, -INF, -3e38]).tolist()
    assert gradient.tolist() == [0.5, 0, 0.5, 0, 0, 1, 0, 0, 0]


def test_nan_and_infinity_stay_in_their_own_segments():
    softmax = partial(xops.segment_softmax, ids=[0, 0, 1, 1, 2, 2, -1], num_segments=3)
    y, gradient = value_and_gradient(softmax, [NAN, 0, INF, 0, 7, 7, 0], [1, 1, 1, 1, 1, 3, 1])
    np.testing.assert_array_equal(y, [NAN] * 4 + [0.5, 0.5, 0])
    assert gradient[4:].tolist() == [-0.5, 0.5, 0]


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_softmax_of_one_crowded_segment_among_many(platform):
    count = 200_000
    x = np.full(count, np.log(0.1), np.float32)
    x[0] = 0
    softmax = partial(xops.segment_softmax, num_segments=count)
    y = helpers.run_lowering(softmax, platform, x, np.zeros(count, np.int32))
    terms = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(y, terms / terms.sum(), rtol=3e-4)


@pytest.mark.unoptimized
def test_deviation_of_one_element_of_equal_ones_and_of_none():
    std = statistic("std", [0, 1, 1, 1, 3, 3, -1], 4)
    y, gradient = value_and_gradient(std, [5, 0.1, 0.1, 0.1, -3e38, 3e38, NAN])
    helpers.assert_same(y[:3], np.zeros(3, np.float32))
    helpers.assert_near(y[3], np.float32(3e38))
    helpers.assert_near(gradient, np.float32([0, 0, 0, 0, -0.5, 0.5, 0]))


def test_variance_of_values_near_a_million(rng):
    x, ids = np.float32(1e6 + rng.normal(size=600) / 4), np.arange(600) % 3
    y, gradient = value_and_gradient(statistic("var", ids, 3), x)
    rows = x.astype(np.float64).reshape(200, 3)
    helpers.assert_near(y, np.float32(rows.var(0)))
    helpers.assert_near(gradient, np.float32(2 * (rows - rows.mean(0)) / 200).ravel())


@pytest.mark.unoptimized
def test_integers_are_subtracted_before_they_are_rounded():
    x, ids = np.int32([2**31 - 1, 2**31 - 3, -(2**31), 2**31 - 1]), [0, 0, 1, 1]
    assert statistic("std", ids, 3)(x).tolist() == [1, 2**31, 0]
    expected = np.float32([1 / (1 + np.exp(-2)), 1 / (1 + np.exp(2)), 0, 1])
    helpers.assert_near(xops.segment_softmax(x, ids, 3), expected)


def test_a_mean_with_the_table_is_rounded_once_and_does_not_overflow():
    def mean(x):
        return xops.scatter_nd_update(x[:3], [[0], [0], [1], [1]], x[3:], reduce="mean")

    largest = float(np.finfo(np.float32).max)
    y, gradient = value_and_gradient(mean, [1, largest, 7, 1, 3, largest, largest])
    helpers.assert_same(y, np.float32([5 / 3, largest, 7]))
    helpers.assert_near(gradient, np.float32([1, 1, 3, 1, 1, 1, 1]) / 3)
