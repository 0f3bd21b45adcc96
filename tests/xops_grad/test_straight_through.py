"""`straight_through` of functions of pytrees, and `clip` at the ends of dtypes."""

from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xops_grad
from tests.helpers import assert_same
from xops_grad import straight_through

LEVELS = np.float32([-1, 0, 0.5, 2])
X, WEIGHTS = np.float32([0.3, -4, 1.4]), np.float32([2, -3, 5])
VALUES, IDS = np.float32([0.5, -1, 2]), np.int32([2, 0, 3])
Found = namedtuple("Found", "ids values")


def nearest(x):
    ids = abs(jnp.asarray(x)[:, None] - LEVELS).argmin(1)
    return jnp.take(LEVELS, ids), ids


def floats(tree):
    return [y for y in jax.tree.leaves(tree) if y.dtype == np.float32]


@pytest.mark.parametrize(
    "pack",
    [
        lambda values, ids: (values, ids),
        lambda values, ids: Found(ids, values),
        lambda values, ids: {"found": [(values, None)], "ids": ids, "any": ids.any()},
        lambda values, ids: (values, ids, values),
    ],
)
def test_floats_get_the_derivative_and_the_rest_pass(pack):
    f = straight_through(lambda x: pack(*nearest(x)))
    expected = pack(VALUES, IDS)
    assert jax.tree.structure(f(X)) == jax.tree.structure(expected)
    assert_same(jax.jit(f)(X), expected)
    tangents = jax.jvp(lambda x: floats(f(x)), (X,), (WEIGHTS,))[1]
    assert_same(tangents, [WEIGHTS] * len(floats(expected)))


@pytest.mark.parametrize(
    ("x", "f"),
    [
        (X.tolist(), nearest),
        (tuple(X.tolist()), nearest),
        ({"x": X, "unused": None}, lambda tree: nearest(tree["x"])),
        ((X, 3), lambda pair: nearest(pair[0])[::-1]),
    ],
)
def test_the_one_array_in_a_first_argument_is_found(x, f):
    gradient = jax.grad(lambda x: floats(straight_through(f)(x))[0] @ WEIGHTS, allow_int=True)(x)
    np.testing.assert_array_equal(np.hstack(floats(gradient)), WEIGHTS)


def test_a_list_of_two_numbers_is_not_matched_with_a_list_of_two_results():
    f = straight_through(lambda x: list(nearest(x)))
    assert jax.grad(lambda x: f(x)[0] @ WEIGHTS[:2])([0.3, 1.4]) == [2, -3]


def test_a_pytree_is_matched_leaf_by_leaf():
    f = straight_through(lambda tree: (jax.tree.map(jnp.sign, tree), tree["a"].argmax(), "done"))

    def loss(tree):
        signs, index, word = f(tree)
        assert (index, word) == (2, "done")
        return signs["a"] @ WEIGHTS + 7 * signs["b"][0]

    gradient = jax.grad(loss)({"a": X, "b": [np.float32(4), None]})
    assert_same(gradient, [WEIGHTS, np.float32(7)])


def test_takes_lists_and_keywords():
    assert straight_through(xops_grad.round)([1.5, 2.5]).tolist() == [2, 2]
    assert jax.grad(lambda x: straight_through(xops_grad.round)(x=x))(1.5) == 1


@pytest.mark.parametrize(
    ("f", "x", "error", "match"),
    [
        (jnp.sum, X, ValueError, "must broadcast"),
        (lambda x: (x, x.max()), X, ValueError, "must have the shape"),
        (lambda x: (x, jnp.outer(x, x)), X, ValueError, "must have the shape"),
        (lambda x: x > 0, X, TypeError, "must return floats"),
        (lambda tree: tree["a"], {"a": X, "b": X}, ValueError, "must have the structure"),
        (jnp.sign, np.array([2**32]), ValueError, "must fit in int32"),
        (jnp.sign, [2**32], ValueError, "must fit in int32"),
    ],
)
def test_errors_speak_of_straight_through(f, x, error, match):
    with pytest.raises(error, match=f"^straight_through: .*{match}") as caught:
        straight_through(f)(x)
    assert "surrogate" not in str(caught.value) and "`g`" not in str(caught.value)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "expected"),
    [
        (np.uint8, -1, 300, [1, 112]),
        (np.int8, -1000, 7, [1, 7]),
        (np.uint32, -5, 7, [1, 7]),
        (jnp.float8_e4m3fn, -np.inf, 1000.0, [1, 112]),
        (jnp.float8_e5m2fnuz, 2, np.inf, [2, 112]),
    ],
)
def test_clip_takes_bounds_beyond_the_dtype(dtype, low, high, expected):
    assert_same(xops_grad.clip(np.array([1, 112], dtype), low, high), np.array(expected, dtype))
