"""Sampling at its edges, on long inputs, and in how much memory."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xops
from tests import helpers
from tests.table import sampling as reference

pytestmark = pytest.mark.slow

WILD = np.float32([np.nan, -np.inf, -1e30, np.inf, 1e30, 3e38])


def with_gradients(f, *arrays):
    y, pull = jax.vjp(f, *arrays)
    return y, *pull(jnp.ones_like(y))


@pytest.mark.unoptimized
@pytest.mark.parametrize("method", ["nearest", "linear", "cubic"])
def test_a_grid_that_is_nan_infinite_or_huge(method, rng):
    x = rng.normal(size=(3, 4, 2)).astype(np.float32)
    # Where each wild coordinate reads. Reflection has a period of 4, which divides the huge ones.
    stand_ins = {
        "zeros": [9] * 6,
        "border": [-9] * 3 + [9] * 3,
        "reflection": [-1, -1, 0, -1, 0, 0],
    }

    def grid(line):
        return np.stack([np.float32(line), np.full(6, 0.3, np.float32)], -1)

    @jax.jit
    def run(*arrays):
        sample = partial(xops.grid_sample, method=method)
        return {p: with_gradients(partial(sample, padding=p), *arrays) for p in stand_ins}

    for padding, (y, dx, dgrid) in run(x, grid(WILD)).items():
        helpers.assert_near(y, reference.grid_sample(x, grid(stand_ins[padding]), method, padding))
        assert np.isfinite(dx).all() and np.isfinite(dgrid).all()
        assert not np.asarray(dgrid)[~np.isfinite(WILD), 0].any()


def test_a_point_outside_reads_no_cell_and_sends_nothing_back():
    x, grid = np.full((2, 2, 1), np.nan, np.float32), np.float32([[4, 0], [0, -4]])

    @jax.jit
    def run(x, grid):
        y, pull = jax.vjp(xops.grid_sample, x, grid)
        return y, pull(jnp.full_like(y, jnp.inf))[0], pull(jnp.ones_like(y))[1]

    assert not any(np.asarray(result).any() for result in run(x, grid))


@pytest.mark.unoptimized
def test_boxes_that_are_empty_inverted_or_wild(rng):
    x = rng.normal(size=(1, 5, 6, 2)).astype(np.float32)
    usual = [[1.2, 0.7, 4.9, 3.8], [4.9, 3.8, 1.2, 0.7], [2.5, 1.5, 2.5, 1.5]]
    boxes = np.float32([*usual, *[[0, 0, wild, 3] for wild in WILD], [np.inf] * 4])
    pool = partial(xops.roi_align, image_ids=np.zeros(len(boxes), int), size=(2, 3))
    y, dx, dboxes = map(np.asarray, jax.jit(partial(with_gradients, pool))(x, boxes))
    helpers.assert_near(y[1], y[0, ::-1, ::-1])
    helpers.assert_near(y[2], np.broadcast_to(x[0, 1, 2], y[2].shape))
    assert not y[3:].any() and not dboxes[3:].any()
    assert np.isfinite(dx).all() and np.isfinite(dboxes).all()


@pytest.mark.parametrize(("cells", "points"), [(40, 2_500), (2, 200_000)], ids=["chunks", "drift"])
def test_the_gradient_of_many_points(cells, points, rng):
    """Each point lies on a cell's center, so the gradient counts them."""
    picks = rng.integers(cells, size=(3, points, 2)) // 2
    grid, x = np.float32((2 * picks + 1) / cells - 1), np.zeros((3, cells, cells, 5), np.float32)
    expected = np.zeros(x.shape)
    np.add.at(expected, (np.arange(3)[:, None], picks[..., 1], picks[..., 0]), 0.1)
    gradient = jax.jit(jax.grad(lambda x, grid: 0.1 * xops.grid_sample(x, grid).sum()))(x, grid)
    np.testing.assert_allclose(gradient, expected, rtol=3e-4, atol=1e-5)


@pytest.mark.unoptimized
def test_ties_nan_and_a_chain_of_overlaps():
    f = jax.jit(partial(xops.non_max_suppression, max_count=300, iou_threshold=0.2))
    start = np.arange(600, dtype=np.float32)  # Each box overlaps only its two neighbours.
    boxes = np.stack([start, 0 * start, start + 2, 0 * start + 1], -1)
    scores = np.where(start % 2, 0, -0.0).astype(np.float32)
    assert f(boxes, scores)[0].tolist() == list(range(0, 600, 2))
    scores[0] = np.nan
    assert f(boxes, scores)[0].tolist() == list(range(1, 600, 2))
    boxes[1], scores[:] = np.nan, -np.inf
    assert f(boxes, scores)[0].tolist() == [0, 1, *range(2, 598, 2)]


def spec(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def temporary_bytes(f, *specs):
    return jax.jit(f).lower(*specs).compile().memory_analysis().temp_size_in_bytes


# 500 boxes give 6 MB, from 34 MB of images. A copy of its image for each would take 8 GB.
REGIONS = spec(2, 256, 256, 64), spec(500, 4), spec(500, dtype=np.int32)
CROWD = spec(20_000, 4), spec(20_000)


def pool_with_gradients(x, boxes, ids):
    return with_gradients(lambda x, boxes: xops.roi_align(x, boxes, ids, (7, 7)), x, boxes)


@pytest.mark.unoptimized
def test_roi_align_copies_no_image_for_a_box():
    assert temporary_bytes(partial(xops.roi_align, size=(7, 7)), *REGIONS) < 20e6
    assert temporary_bytes(pool_with_gradients, *REGIONS) < 60e6


@pytest.mark.unoptimized
def test_suppression_builds_no_matrix_of_all_pairs():
    assert temporary_bytes(partial(xops.non_max_suppression, max_count=20_000), *CROWD) < 4e6


@pytest.mark.unoptimized
def test_mapped_grids_share_an_image_and_its_gradient():
    def f(x, grids):
        return with_gradients(jax.vmap(xops.grid_sample, (None, 0)), x, grids)

    assert temporary_bytes(f, spec(256, 256, 16), spec(100, 8, 2)) < 2 * 256 * 256 * 16 * 4


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, jnp.float8_e4m3fn])
def test_a_narrow_identity_leaves_a_large_image_in_place(rng, dtype):
    image, theta = rng.uniform(size=(512, 512, 1)).astype(np.float32), np.eye(2, 3).astype(dtype)
    helpers.assert_near(xops.grid_sample(image, xops.affine_grid(theta, (512, 512))), image)
    assert jax.grad(lambda theta: xops.affine_grid(theta, (2, 2)).sum())(theta).dtype == dtype


def test_narrow_coordinates_are_worked_on_in_float32(rng):
    x = rng.normal(size=(1, 3, 1000, 1)).astype(np.float32)
    grid = rng.uniform(-1, 1, (1, 9, 2)).astype(jnp.bfloat16)
    boxes, ids = np.array([[300, 0.5, 996, 2.5]], jnp.bfloat16), np.int32([0])
    np.testing.assert_allclose(xops.grid_sample(x, grid), reference.grid_sample(x, grid), atol=1e-6)
    pooled = [module.roi_align(x, boxes, ids, (1, 4)) for module in (xops, reference)]
    helpers.assert_near(*pooled)
    # Their areas pass the largest float16, and they overlap by just over a half.
    pair = np.float16([[0, 0, 2000, 2000], [0, 0, 2000, 1001]])
    assert xops.non_max_suppression(pair, [2, 1], 2)[0].tolist() == [0, -1]


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_a_cell_of_weight_zero_has_no_effect(platform):
    x = np.float32([[1, np.nan], [-np.inf, 2]])[..., None]

    def copies(x):
        grid = xops.affine_grid(np.eye(2, 3), (2, 2))
        box = xops.roi_align(x[None], [0, 0, 2, 2], 0, (2, 2), samples=1)
        return [xops.grid_sample(x, grid), xops.grid_sample(x, grid, method="cubic"), box]

    helpers.assert_same(helpers.run_lowering(copies, platform, x), [x] * 3)


@pytest.mark.parametrize("size", [(4096, 3), (2**20, 1)])
def test_the_gradient_of_a_tall_affine_grid_does_not_drift(size):
    gradient = jax.grad(lambda theta: (0.1 * xops.affine_grid(theta, size)).sum())(jnp.eye(2, 3))
    total = 0.1 * size[0] * size[1]
    np.testing.assert_allclose(gradient, [[0, 0, total]] * 2, atol=1e-3 * total)
