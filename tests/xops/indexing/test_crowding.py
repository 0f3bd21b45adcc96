"""Crowded slots of large tables: they are found at run time, and only they cost anything."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import xops
from tests import helpers
from tests.xops.indexing.test_long_sums import PLATFORMS, TENTH, N, assert_no_drift
from xops._indexing import sums
from xops.extend._precision import LONG_SUM, SINGLE_STAGE_SUM

pytestmark = pytest.mark.slow

SLOTS = 250_000


def half_on_one(rng, count=2 * N):
    ids = rng.integers(SLOTS, size=count, dtype=np.int32)
    return np.where(rng.random(count) < 0.5, np.int32(7), ids)


def tenths_at(ids):
    return np.bincount(ids, minlength=SLOTS)[:, None] * np.full(4, TENTH)


def embedding_gradient(ids, dtype=np.float32):
    def loss(table):
        return (xops.gather_nd(table, ids[..., None]) * 0.1).sum()

    return jax.grad(loss)(jnp.ones((SLOTS, 4), dtype))


def map_with_branches(f, platform, xs):
    """`vmap(f)(xs)`, having checked that no branch became a select, which runs both sides."""
    one, mapped = helpers.exported(f, platform, xs[0]), helpers.exported(jax.vmap(f), platform, xs)
    assert mapped.mlir_module().count("stablehlo.case") == one.mlir_module().count("stablehlo.case")
    return mapped.call(xs)


@PLATFORMS
def test_the_gradient_of_an_embedding_with_one_common_token(platform, rng):
    ids = half_on_one(rng, 10**6)
    assert_no_drift(helpers.run_lowering(embedding_gradient, platform, ids), tenths_at(ids))


@pytest.mark.parametrize("shape", [(2**21,), (2**11, 2**10), (2**15, 8, 8)], ids=str)
def test_no_order_of_the_indices_hides_a_crowded_slot(shape, rng):
    is_crowded = jax.jit(lambda ids: sums.is_crowded((SLOTS,), ids.reshape(*shape, 1), 0))
    others = rng.integers(SLOTS, size=2**21, dtype=np.int32)
    spread = np.arange(SINGLE_STAGE_SUM)
    periodic = [spread * period + period - 1 for period in range(1, 129)]
    for places in *periodic, spread * 128, ~spread, rng.permutation(2**21)[spread]:
        ids = others.copy()
        ids[places] = SLOTS - 1
        assert is_crowded(ids)


def test_what_is_not_crowded(rng):
    def is_crowded(shape, indices):
        return jax.jit(partial(sums.is_crowded, shape, batch_dims=0))(np.int32(indices))

    full = np.arange(64 * LONG_SUM)[:, None] % 64
    assert not is_crowded((64,), full)
    assert not is_crowded((64,), np.sort(full, 0))
    assert not is_crowded((8, 8), np.hstack([full // 8, full % 8]))
    assert not is_crowded((SLOTS,), rng.integers(SLOTS, size=full.shape))
    assert not is_crowded((64,), np.where(full < 32, -1, np.where(full < 48, 64, full)))


@pytest.mark.parametrize("width", [1, 4])
def test_with_no_crowded_slot_the_sums_are_those_of_a_plain_scatter(width, rng):
    ids, rows = rng.integers(50, size=50_000), rng.random((50_000, width), np.float32)
    expected = np.zeros((50, width), np.float32)
    np.add.at(expected, ids, rows)
    totals = helpers.run_lowering(partial(xops.segment_reduce, num_segments=50), "cpu", rows, ids)
    helpers.assert_same(totals, expected)


@PLATFORMS
def test_each_op_and_derivative(platform, rng):
    def f(ids, rows):
        zeros, along = jnp.zeros((SLOTS, 4)), jnp.broadcast_to(ids[:, None], rows.shape)

        def squares(table):
            return (rows * xops.gather_nd(table, ids[:, None]) ** 2).sum() / 2

        def tangent(reduce):
            update = partial(xops.scatter_nd_update, zeros + 1, ids[:, None], reduce=reduce)
            return jax.jvp(update, [jnp.ones_like(rows)], [rows])[1]

        return [
            jax.jvp(jax.grad(squares), [zeros], [zeros + 1])[1],
            jax.grad(lambda table: jax.grad(squares)(table).sum())(zeros),
            xops.scatter_along_axis(zeros, along, rows, 0, reduce="add"),
            xops.restore_padding(rows, ids[:, None], zeros.shape),
            jnp.exp(xops.segment_reduce(jnp.log(rows), ids, SLOTS, reduce="logsumexp")),
            tangent("add"),
            tangent("mul"),
        ]

    ids = half_on_one(rng)
    rows = np.full((len(ids), 4), 0.1, np.float32)
    assert_no_drift(helpers.run_lowering(f, platform, ids, rows), tenths_at(ids))


@PLATFORMS
def test_one_crowded_entry_of_a_vmap(platform, rng):
    ids = np.stack([rng.integers(SLOTS, size=2 * N, dtype=np.int32), half_on_one(rng)])
    gradients = map_with_branches(embedding_gradient, platform, ids)
    assert_no_drift(gradients, np.stack([tenths_at(entry) for entry in ids]))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("mapped", [False, True])
def test_split_ids(kind, mapped, rng):
    mesh = helpers.mesh(kind, a=min(len(jax.devices("cpu")), 2))
    ids = half_on_one(rng, 4 * N).reshape(2, -1)
    expected = np.stack([tenths_at(entry) for entry in ids])
    ids = jax.device_put(ids, NamedSharding(mesh, P("a")))
    with jax.set_mesh(mesh):
        f = jax.vmap(embedding_gradient) if mapped else embedding_gradient
        compiled = jax.jit(f).lower(ids).compile()
        assert_no_drift(compiled(ids), expected if mapped else expected.sum(0))
    if mapped:
        assert helpers.collectives(compiled) == []


def test_an_update_in_place_does_not_copy_the_table():
    f = jax.jit(partial(xops.scatter_nd_update, reduce="add"), donate_argnums=0)
    with jax.default_device(jax.devices("cpu")[0]):
        table = jnp.zeros((SLOTS, 8))
        compiled = f.lower(table, np.zeros((20_000, 1), np.int32), 1.0).compile()
    copies = [line for line in compiled.as_text().splitlines() if " copy(" in line]
    assert not [line for line in copies if f"f32[{SLOTS},8]" in line]


def sampling_gradient(grid, mode, channels):
    def loss(image):
        return (xops.grid_sample(image, grid, method=mode, align_corners=True) * 0.1).sum()

    return jax.grad(loss)(jnp.ones((513, 513, channels)))


@PLATFORMS
@pytest.mark.parametrize(("mode", "channels"), [("nearest", 1), ("linear", 4), ("cubic", 1)])
def test_many_samples_of_one_cell(platform, mode, channels):
    grids = np.zeros((2, 400, N // 400, 2), np.float32)
    grids[1] = 9  # Outside the image.
    expected = np.zeros((2, 513, 513, channels))
    expected[0, 256, 256] = N * TENTH
    f = partial(sampling_gradient, mode=mode, channels=channels)
    assert_no_drift(helpers.run_lowering(f, platform, grids[0]), expected[0])
    assert_no_drift(map_with_branches(f, platform, grids), expected)


@PLATFORMS
@pytest.mark.parametrize(("boxes", "samples"), [(N // 4, 2), (1, 511)])
def test_many_boxes_or_samples_in_one_cell(platform, boxes, samples):
    def f(images, corners):
        pool = partial(xops.roi_align, boxes=corners, size=(1, 1), samples=samples)
        values, pull = jax.vjp(partial(pool, image_ids=np.zeros(boxes, np.int32)), images)
        return values, pull(values)[0][0, 8, 8] / boxes

    args = np.full((1, 512, 512, 4), 0.1, np.float32), np.full((boxes, 4), 8.5, np.float32)
    assert_no_drift(helpers.run_lowering(f, platform, *args), TENTH)


@PLATFORMS
def test_the_gradient_of_a_grid_over_many_channels(platform):
    def f(image, grid):
        return jax.grad(lambda grid: xops.grid_sample(image, grid, align_corners=True).sum())(grid)

    image = np.zeros((2, 2, N), np.float32)
    image[:, 1] = 0.2
    gradient = helpers.run_lowering(f, platform, image, np.zeros((1, 1, 2), np.float32))
    assert_no_drift(np.sort(np.ravel(gradient)), [0, N * TENTH])
