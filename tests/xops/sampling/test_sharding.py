"""Axes other than the batch may be split too."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import xops
from tests import helpers
from tests.test_laws import pull_back

pytestmark = [pytest.mark.slow, pytest.mark.unoptimized]


def test_split_points_rows_and_channels(rng):
    image, grid, scores = (np.float32(rng.normal(size=s)) for s in [(4, 6, 2), (8, 2), (8, 2)])
    ids = rng.integers(-1, 4, (8, 2), np.int32)

    def ops(image, grid, scores, ids, first_ids):
        return [
            xops.grid_sample(image, grid),
            xops.unfold(image, (2, 3)),
            xops.segment_softmax(scores, first_ids, 3),
            xops.scatter_along_axis(scores, ids, grid, 0, reduce="mean"),
        ]

    f = jax.jit(lambda *xs: (ops(*xs), pull_back(ops, xs)))
    arrays = image, grid, scores, ids, ids[:, 0]
    specs = P("a", None, "b"), P("a"), P("a", "b"), P("a", "b"), P("a")
    expected, mesh = f(*arrays), helpers.mesh(AxisType.Explicit, a=2, b=2)
    with jax.set_mesh(mesh):
        actual = f(*jax.device_put(arrays, tuple(NamedSharding(mesh, spec) for spec in specs)))
    helpers.assert_near(actual, expected)
    rows_and_channels = P("a", "b")
    assert [jax.typeof(y).sharding.spec for y in actual[0]] == [
        rows_and_channels,
        P(None, None, None, None, "b"),
        rows_and_channels,
        rows_and_channels,
    ]
