"""Derivatives with duplicates, zeros and ties, and what `vmap` makes of them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xops
import xops_grad
from tests import helpers
from tests.table.indexing import ROWS


def total(reduce):
    """The reduction of a vector as one segment."""
    return lambda x: xops.segment_reduce(x, np.zeros(len(x), int), 1, reduce=reduce)[0]


def test_gather_and_scatter_transpose_to_each_other():
    gather = partial(xops.gather_nd, indices=ROWS)
    scatter = partial(xops.scatter_nd, ROWS, shape=4)
    table, values = jnp.zeros(4), jnp.zeros(6)
    assert "xops_scatter_nd" in str(jax.make_jaxpr(jax.linear_transpose(gather, table))(values))
    assert "xops_gather_nd" in str(jax.make_jaxpr(jax.linear_transpose(scatter, values))(table))


def test_gradient_of_a_product_needs_no_division():
    gradient = jax.jit(jax.grad(total("prod")))
    for x, expected in [([2, 3], [3, 2]), ([0, 3], [3, 0]), ([0, 0], [0, 0])]:
        assert gradient(np.float32(x)).tolist() == expected
    for x in np.float32([[1e-30, 1e-25], [1e30, 1e25], [np.inf, 2]]):  # The product is 0 or inf.
        helpers.assert_same(gradient(x), x[::-1])


def test_higher_derivatives_of_a_product_are_right_with_zeros():
    def derivatives(f):
        return jax.jit(lambda x: (jax.jacrev(jax.grad(f))(x), jax.jacfwd(jax.hessian(f))(x)))

    actual, expected = derivatives(total("prod")), derivatives(lambda x: x[0] * x[1] * x[2])
    for x in np.float32([[2, 3, 5], [2, 0, 5], [0, 3, 0], [0, 0, 0]]):
        np.testing.assert_equal(*jax.device_get((actual(x), expected(x))))


@pytest.mark.parametrize("reduce", ["mul", "max"])
def test_update_matches_finite_differences_to_second_order(reduce, rng):
    x, updates = np.float32([0.5, 0.25, -2, 0]), rng.normal(size=6).astype(np.float32)
    updates[[0, 4]] *= reduce != "mul"
    f = partial(xops.scatter_nd_update, reduce=reduce, mode="clip")
    xops_grad.check_gradients(f, x, np.int32(ROWS), updates)


def test_tied_extremes_share_the_gradient():
    gradient = jax.jit(jax.grad(total("max")))
    assert gradient(np.float32([3, 1, 3, 2])).tolist() == [0.5, 0, 0.5, 0]
    assert gradient(np.float32([-np.inf] * 4)).tolist() == [0.25] * 4
    assert gradient(np.float32([3, np.nan, 3, 2])).tolist() == [0, 1, 0, 0]

    def lowest(x, updates):
        return xops.scatter_nd_update(x, [[0], [0], [0], [5]], updates, reduce="min").sum()

    dx, du = jax.grad(lowest, (0, 1))(np.float32([0, 7]), np.float32([0, 1, -0.0, 0]))
    helpers.assert_near([dx, du], [np.float32([1 / 3, 1]), np.float32([1 / 3, 0, 1 / 3, 0])])


def test_only_the_last_duplicate_gets_the_gradient():
    f = partial(xops.scatter_nd_update, indices=[[[1], [2]], [[1], [9]]])
    pull = jax.vjp(lambda x, updates: f(x, updates=updates), jnp.ones(3), jnp.ones((2, 2)))[1]
    dx, du = pull(np.float32([2, np.inf, 5]))
    assert (dx.tolist(), du.tolist()) == ([2, 0, 0], [[0, 5], [np.inf, 0]])


def test_what_is_dropped_or_in_another_segment_leaves_no_trace():
    def gradients(x):
        return [
            jax.grad(lambda x, r=r: xops.segment_reduce(x, [0, 0, 5, 5, 1], 2, reduce=r)[0])(x)[:4]
            for r in ("sum", "mean", "prod", "min", "max")
        ]

    results = jax.jit(gradients)(np.float32([2, 3, np.nan, np.inf, np.nan]))
    expected = [[1, 1], [0.5, 0.5], [3, 2], [1, 0], [0, 1]]
    assert [y.tolist() for y in results] == [[*pair, 0, 0] for pair in expected]


@pytest.mark.parametrize("batch_dims", [0, 1])
def test_nested_vmap_never_broadcasts_the_table(batch_dims, rng):
    x = rng.normal(size=(2,) * batch_dims + (1009, 4)).astype(np.float32)
    indices = rng.integers(0, 1009, (5, 3, 2, 7, 1), np.int32)
    weights = rng.normal(size=(5, 3, 2, 7, 4)).astype(np.float32)

    def loss(x, indices):
        gather = partial(xops.gather_nd, x, batch_dims=batch_dims)
        return (jax.vmap(jax.vmap(gather))(indices) * weights).sum()

    lowered = jax.jit(jax.grad(lambda x, i: loss(x**2, i))).lower(x, indices)
    shapes = {word for word in lowered.as_text().replace("<", " ").split() if "1009x" in word}
    assert {shape.partition("1009x")[0] for shape in shapes} == {"2x" * batch_dims}
    expected = np.zeros_like(x)
    np.add.at(expected, (np.arange(2)[:, None],) * batch_dims + (indices[..., 0],), weights)
    helpers.assert_near(lowered.compile()(x, indices), 2 * x * expected)
