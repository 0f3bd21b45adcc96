"""On accelerators, no result may depend on the order in which a scatter is applied."""

import re

import jax
import numpy as np
import pytest

import xops
from tests import helpers


def with_gradient(f):
    def both(x, indices, updates):
        result, pull = jax.vjp(lambda x, updates: f(x, indices, updates), x, updates)
        return result, pull(jax.numpy.cos(result))

    return both


def _update(reduce):
    return lambda x, i, u: xops.scatter_nd_update(x, i, u, reduce=reduce, deterministic=True)


def _segments(reduce):
    return lambda x, i, u: xops.segment_reduce(u, i[:, 0], 3, reduce=reduce, deterministic=True)


CALLS = {
    "gather": lambda x, i, u: xops.gather_nd(x, i, deterministic=True),
    "scatter": lambda x, i, u: xops.scatter_nd(i, u, x.shape, deterministic=True),
    **{f"update {reduce}": _update(reduce) for reduce in ("set", "add", "mul", "min", "max")},
    **{f"segment {reduce}": _segments(reduce) for reduce in ("sum", "mean", "prod", "min", "max")},
    "segment logsumexp": _segments("logsumexp"),
    "segment softmax": lambda x, i, u: xops.segment_softmax(u, i[:, 0], 3, deterministic=True),
    "along an axis": lambda x, i, u: xops.scatter_along_axis(
        x, i.repeat(2, 1), u, 0, reduce="mean", deterministic=True
    ),
}


def arguments(rng, rows):
    x, updates = (rng.uniform(0.8, 1.2, (n, 2)).astype(np.float32) for n in (3, rows))
    return x, rng.integers(-1, 4, (rows, 1), np.int32), updates


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("platform", helpers.ACCELERATORS)
def test_sorts_and_then_scatters_to_unique_indices(name, platform, rng):
    module = helpers.exported(with_gradient(CALLS[name]), platform, *arguments(rng, 4))
    text = module.mlir_module()
    helpers.assert_fits_accelerators(module)
    scatters = re.findall(r'"stablehlo\.scatter".*', text)
    assert "stablehlo.sort" in text
    assert scatters
    assert all("unique_indices = true" in line for line in scatters)


@pytest.mark.parametrize("name", ["gather", "update set", "update mul", "update min"])
def test_sorted_reduction_agrees_with_the_cpu(name, rng):
    f, args = with_gradient(CALLS[name]), arguments(rng, 13)
    helpers.assert_near(helpers.run_lowering(f, "cuda", *args), jax.jit(f)(*args))


def test_one_run_may_span_every_row():
    x = np.arange(65, dtype=np.int32)
    args = None, np.zeros((65, 1), np.int32), x
    assert helpers.run_lowering(CALLS["segment sum"], "tpu", *args).tolist() == [x.sum(), 0, 0]


@pytest.mark.parametrize("platform", helpers.ACCELERATORS)
def test_set_picks_its_winners_before_it_scatters_floats(platform, rng):
    text = helpers.exported(xops.scatter_nd_update, platform, *arguments(rng, 4)).mlir_module()
    scatters = re.findall(r'"stablehlo\.scatter"(.*)\n.*?tensor<(\w+)>', text)
    unique = {dtype: "unique_indices = true" in attributes for attributes, dtype in scatters}
    assert unique == {"i32": False, "f32": True}
