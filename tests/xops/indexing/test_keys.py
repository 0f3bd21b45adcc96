"""Arrays of PRNG keys, against NumPy on their words."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import xops
from tests import helpers

pytestmark = pytest.mark.unoptimized

IMPLS = pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])


def draw(impl, *shape, seed=0):
    """Keys, and their words."""
    keys = jax.random.split(jax.random.key(seed, impl=impl), shape)
    return keys, np.array(jax.random.key_data(keys))


def assert_keys(actual, like, words):
    assert actual.dtype == like.dtype
    helpers.assert_same(jax.random.key_data(actual), words)


@IMPLS
def test_gather(impl):
    (keys, words), (fill, fill_words) = draw(impl, 3, 2), draw(impl, seed=1)
    assert_keys(xops.gather_nd(keys, [[2], [-3]], mode="error"), keys, words[[2, 0]])
    assert_keys(jax.vmap(xops.gather_nd)(keys, np.ones((3, 1), int)), keys, words[:, 1])
    assert_keys(xops.gather_nd(keys, [5, 0]), keys, 0 * fill_words)
    filled = xops.gather_nd(keys, [[1, 1], [5, 0]], fill_value=fill)
    assert_keys(filled, keys, np.stack([words[1, 1], fill_words]))


@IMPLS
def test_set(impl):
    (keys, words), (new, new_words) = draw(impl, 3, 3), draw(impl, 2, 2, seed=1)
    expected = words.copy()
    expected[[2, 1, 0, 0], [0, 1, 0, 1]] = new_words.reshape(4, -1)
    assert_keys(xops.scatter_along_axis(keys, [[2, 1], [0, 0]], new, 0), keys, expected)
    indices = [[[2, 0], [1, 1]], [[0, 0], [0, 1]]]
    assert_keys(xops.scatter_nd_update(keys, indices, new), keys, expected)
    words[1] = new_words[0, 0]
    assert_keys(xops.scatter_nd_update(keys, [[1]], new[0, 0]), keys, words)


def test_padding():
    (keys, words), mask = draw("threefry2x32", 2, 2), np.array([[True, False], [True, True]])
    rows, indices, _ = xops.remove_padding(keys, mask, 3)
    assert_keys(rows, keys, words[mask])
    assert_keys(xops.restore_padding(rows, indices, keys.shape), keys, words * mask[..., None])


def test_a_split_table():
    keys, words = draw("threefry2x32", 4)
    mesh = helpers.mesh(a=min(len(jax.devices("cpu")), 2))
    keys = jax.device_put(keys, NamedSharding(mesh, P("a")))
    with jax.set_mesh(mesh):
        assert_keys(xops.gather_nd(keys, [[3], [0]]), keys, words[[3, 0]])


def test_keys_take_no_arithmetic_and_mix_with_nothing():
    keys, other = draw("threefry2x32", 1)[0], draw("rbg", 1)[0]
    for call in [
        lambda: xops.scatter_nd([[0]], keys, 1),
        lambda: xops.segment_reduce(keys, [0], 1),
        lambda: xops.scatter_nd_update(keys, [[0]], keys, reduce="add"),
    ]:
        with pytest.raises(TypeError, match="must hold numbers"):
            call()
    for call in [
        lambda: xops.gather_nd(keys, [[0]], fill_value=1),
        lambda: xops.gather_nd([1], [[0]], fill_value=keys[0]),
        lambda: xops.scatter_nd_update(keys, [[0]], other),
        lambda: xops.scatter_along_axis([1], [0], keys, 0),
    ]:
        with pytest.raises(TypeError, match="same dtype"):
            call()
