"""The porting page's rows for JAX and Flax, whose defaults differ from ours."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.ndimage import map_coordinates

import xops
from tests import helpers

X = np.float32(np.random.default_rng(0).normal(size=(2, 12, 5, 3)))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("linear", {"antialias": True}),
        ("cubic", {"antialias": True}),
        ("nearest", {"coordinates": "half_pixel"}),
    ],
)
def test_resize(method, options):
    theirs = jax.image.resize(X, (2, 5, 11, 3), method)
    np.testing.assert_allclose(xops.resize(X, (5, 11), method=method, **options), theirs, atol=3e-6)
    assert not np.allclose(xops.resize(X, (5, 11), method=method), theirs, atol=0.1)


@pytest.mark.frameworks
def test_pools():
    nn = pytest.importorskip("flax.linen")
    ours = xops.avg_pool(X, (3, 2), 1, "same", count_include_pad=True)
    helpers.assert_near(ours, nn.avg_pool(X, (3, 2), padding="SAME"))
    helpers.assert_same(xops.max_pool(X, (3, 2), 1), nn.max_pool(X, (3, 2)))


@pytest.mark.parametrize(
    ("mode", "padding"),
    [
        ("constant", "zeros"),
        ("nearest", "border"),
        ("reflect", "reflection"),
        ("mirror", "reflection"),
        ("wrap", "wrap"),
    ],
)
def test_map_coordinates(mode, padding, rng):
    x, (rows, columns) = X[0, ..., 0], np.float32(rng.uniform(-9, 20, (2, 99)))
    options = {"coordinates": "pixels", "padding": padding, "align_corners": mode == "mirror"}
    ours = xops.grid_sample(x[..., None], jnp.stack([columns, rows], -1), **options)
    helpers.assert_near(ours[:, 0], map_coordinates(x, [rows, columns], 1, mode))


def test_norms_medians_and_indices():
    helpers.assert_near(xops.norm(X, None), jnp.linalg.norm(X))
    helpers.assert_near(xops.quantile(X, 0.5), jnp.median(X))
    x, i = jnp.arange(4.0), jnp.array([-1, 9, 1, 1])
    helpers.assert_same(xops.gather_nd(x, i[..., None], mode="clip"), x[i])
    helpers.assert_same(xops.scatter_nd_update(x, i[..., None], x, reduce="add"), x.at[i].add(x))
    helpers.assert_same(xops.segment_reduce(x, i, 3), jax.ops.segment_sum(x, i, 3))
