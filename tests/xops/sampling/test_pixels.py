"""`grid_sample` in pixels, with wrapping, and in one dimension."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy import ndimage

import xops
from tests import helpers
from tests.table.sampling import grid_sample

SCIPY_MODES = [
    ("zeros", False, "grid-constant"),
    ("border", False, "nearest"),
    ("reflection", False, "reflect"),
    ("reflection", True, "mirror"),
    ("wrap", False, "grid-wrap"),
]


@pytest.mark.parametrize(("padding", "align_corners", "mode"), SCIPY_MODES)
@pytest.mark.parametrize("size", [(7,), (4, 5), (1, 3, 2)])
def test_pixels_are_scipys_coordinates_with_x_first(padding, align_corners, mode, size, rng):
    x, grid = np.float32(rng.normal(size=size)), np.float32(rng.uniform(-12, 12, (200, len(size))))
    options = {"padding": padding, "align_corners": align_corners, "coordinates": "pixels"}
    expected = ndimage.map_coordinates(np.float64(x), grid.T[::-1], order=1, mode=mode)
    np.testing.assert_allclose(
        xops.grid_sample(x[..., None], grid, **options)[:, 0], expected, atol=2e-6
    )


@pytest.mark.parametrize("method", ["nearest", "cubic"])
@pytest.mark.parametrize("padding", ["reflection", "wrap"])
def test_ties_and_cubics_outside_the_image(method, padding, rng):
    x, grid = np.float32(rng.normal(size=(5, 2))), np.arange(-14, 14, 0.25, np.float32)[:, None]
    options = {"method": method, "padding": padding, "coordinates": "pixels"}
    helpers.assert_near(xops.grid_sample(x, grid, **options), grid_sample(x, grid, **options))


def test_whole_pixels_are_exact_on_a_long_signal(rng):
    x, cells = np.float32(rng.normal(size=(3_000_001, 1))), rng.integers(0, 3_000_001, 99)
    helpers.assert_same(xops.grid_sample(x, cells[:, None], coordinates="pixels"), x[cells])


@pytest.mark.parametrize("padding", ["reflection", "wrap"])
def test_a_long_integer_coordinate_is_not_rounded(padding):
    x, cells = np.arange(5.0)[:, None], np.int32([2**24 + 1, 2**31 - 1, -(2**30) - 3])
    period = [0, 1, 2, 3, 4] + [4, 3, 2, 1, 0] * (padding == "reflection")
    actual = xops.grid_sample(x, cells[:, None], coordinates="pixels", padding=padding)
    np.testing.assert_array_equal(actual[:, 0], np.take(period, cells % len(period)))


def test_wrapping_is_exact_far_out_and_has_the_slope_across_the_seam():
    x = np.float32([[1], [2], [4]])
    sample = partial(xops.grid_sample, x, coordinates="pixels", padding="wrap")
    grid = np.float32([[2.0**100], [-(2.0**40)], [2.5], [-0.25], [np.nan], [np.inf]])
    np.testing.assert_array_equal(sample(grid)[:, 0], [2, 4, 2.5, 1.75, 1, 1])
    np.testing.assert_array_equal(jax.grad(lambda g: sample(g).sum())(grid)[2:, 0], [-3, -3, 0, 0])
