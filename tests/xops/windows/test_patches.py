"""Patches and norms at their edges."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xops
from tests import helpers


@pytest.mark.unoptimized
@pytest.mark.parametrize("width", [2, 40])
def test_norms_of_zeros_and_of_huge_and_tiny_values(width):
    powers, sizes = [1, 1.5, 2, 3, 50, np.inf], np.float32([0, 1e-30, 1, 5e37])
    x = np.zeros((width, len(sizes)), np.float32)
    x[0], x[1] = 2 * sizes, -3 * sizes

    def with_gradient(p, x):
        y, pull = jax.vjp(partial(xops.lp_pool, p=p, window=(width,)), x)
        return y, pull(jnp.ones_like(y))[0]

    results = jax.jit(lambda x: [with_gradient(p, x) for p in powers])(x)
    for p, (y, gradient) in zip(powers, results, strict=True):
        norm, expected = np.linalg.norm([2, 3], p), np.zeros(x.shape)
        expected[:2, 1:] = [[(2 / norm) ** (p - 1)], [-((3 / norm) ** (p - 1))]]
        np.testing.assert_allclose(y[0], norm * sizes, rtol=1e-6, err_msg=str(p))
        np.testing.assert_allclose(gradient, expected, rtol=1e-5, err_msg=str(p))


@pytest.mark.unoptimized
def test_second_derivatives_of_an_all_zero_window_are_finite():
    def total(x):
        return sum(xops.lp_pool(x, p, (2,)).sum() for p in (1.5, 2, 3))

    assert np.isfinite(jax.jit(jax.hessian(total))(np.zeros((2, 1), np.float32))).all()


def test_padding_is_zero_beside_nan():
    patches = xops.unfold(np.full((1, 1), np.nan, np.float32), (3,), padding=1)
    helpers.assert_same(patches.ravel(), np.float32([0, np.nan, 0]))


def test_folding_bools_and_integers_from_the_host():
    patches = np.array([[False, True], [True, False]])[..., None]
    assert xops.fold(patches, (3,))[:, 0].tolist() == [False, True, False]
    with pytest.raises(ValueError, match="fold: "):
        xops.fold(patches * 2**30, (3,))
