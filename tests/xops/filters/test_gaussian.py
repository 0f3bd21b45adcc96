"""`gaussian_filter` at its edges, against SciPy in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import xops
from tests import helpers
from tests.table.filters import MODES, gaussian_filter

each_padding = pytest.mark.parametrize("padding", MODES)


@each_padding
def test_the_default_radius_even_beyond_the_image(padding, rng):
    for shape, sigma in [((2, 1, 3, 2, 2), (2.0, 30.0, 1.1)), ((70, 9, 3), (8.0, 0.12))]:
        x = np.float32(rng.normal(size=shape))
        actual = xops.gaussian_filter(x, sigma, padding=padding)
        np.testing.assert_allclose(actual, gaussian_filter(x, sigma, padding=padding), atol=3e-7)


@each_padding
@pytest.mark.slow
def test_gradients(padding, rng):
    x, cotangent = rng.normal(size=(2, 3, 12, 2))
    sigma, options = np.array([1.5, 0.7]), {"radius": 4, "padding": padding}
    f = partial(xops.gaussian_filter, **options)
    dx, d_sigma = jax.vjp(f, np.float32(x), np.float32(sigma))[1](np.float32(cotangent))

    def loss(x, sigma):
        return (gaussian_filter(x, sigma, **options) * cotangent).sum()

    expected = [loss(unit.reshape(x.shape), sigma) for unit in np.eye(x.size)]
    np.testing.assert_allclose(dx.ravel(), expected, atol=1e-6)
    slopes = [(loss(x, sigma + step) - loss(x, sigma - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(d_sigma, slopes, atol=1e-5)


def test_a_sigma_of_zero_changes_nothing_and_has_a_finite_gradient():
    x = np.float32([[1], [np.nan], [3], [np.inf], [5]])
    helpers.assert_same(xops.gaussian_filter(x, (0,)), x)
    f = partial(xops.gaussian_filter, radius=2)
    helpers.assert_same(jax.jit(f)(x, jnp.zeros(1)), x)
    x = np.nan_to_num(x, posinf=0)
    for sigma in 0.0, 1e-30:
        dx, d_sigma = jax.vjp(f, x, jnp.array([sigma]))[1](x)
        helpers.assert_same((dx, d_sigma + 0), (x, np.zeros(1, np.float32)))


def test_a_traced_sigma_needs_a_radius_and_may_be_one_of_several():
    x = np.float32(np.eye(5)[..., None])
    with pytest.raises(ValueError, match="gaussian_filter: a traced `sigma` needs a `radius`"):
        jax.jit(lambda sigma: xops.gaussian_filter(x, (sigma, 1.0)))(1.0)
    actual = jax.jit(lambda sigma: xops.gaussian_filter(x, (sigma, 1.0), radius=3))(-2.0)
    helpers.assert_near(actual, gaussian_filter(x, (2.0, 1.0), 3))


def test_a_sigma_past_the_limit_is_refused():
    with pytest.raises(ValueError, match=r"from 0 to 2\*\*24"):
        xops.gaussian_filter(np.ones((3, 1)), (1e9,))


def test_large_values_and_half_precision():
    for x in np.full((9, 1), 3e38, np.float32), np.full((9, 1), 65504, np.float16):
        helpers.assert_near(xops.gaussian_filter(x, (2.0,)), x)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_an_image_that_is_split(kind, rng):
    x = np.float32(rng.normal(size=(8, 6, 2)))
    with jax.set_mesh(mesh := helpers.mesh(kind, a=2, b=2)):
        split = jax.device_put(x, NamedSharding(mesh, jax.P("a", None, "b")))
        actual = xops.gaussian_filter(split, (1.0, 0.5))
    helpers.assert_near(actual, gaussian_filter(x, (1.0, 0.5)))
