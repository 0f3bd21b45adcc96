"""Indexing against ONNX's node cases and against PyTorch."""

from functools import partial

import jax
import numpy as np
import pytest

import xops
from tests import helpers
from tests.onnx_cases import node_cases


def _onnx_scatter(x, indices, updates, reduction="none"):
    reduce = {"none": "set", "mean": "add"}.get(reduction, reduction)
    result = xops.scatter_nd_update(x, indices, updates, reduce=reduce, mode="error")
    if reduction != "mean":
        return result
    counts = 1 + xops.scatter_nd(indices, 1, x.shape)
    return result // counts if x.dtype.kind == "i" else result / counts


def test_every_onnx_node_case():
    adapters = {"GatherND": partial(xops.gather_nd, mode="error"), "ScatterND": _onnx_scatter}
    for case in node_cases(*adapters):
        with jax.enable_x64(case.inputs[0].itemsize == 8):
            result = adapters[case.op_type](*case.inputs, **case.attributes)
        np.testing.assert_array_equal(result, case.outputs[0], case.name, strict=True)


def assert_matches_torch(ours, theirs, draw):
    """Values and gradients agree at many draws of `(x, indices, updates)`."""
    torch = pytest.importorskip("torch")

    @jax.jit
    def both(x, indices, updates, cotangent):
        result, pull = jax.vjp(lambda x, updates: ours(x, indices, updates), x, updates)
        return result, *pull(cotangent)

    for seed in range(20):
        rng = np.random.default_rng(seed)
        x, indices, updates = draw(rng)
        leaves = [torch.tensor(v, requires_grad=True) for v in (x, updates)]
        result = theirs(torch, leaves[0], torch.tensor(indices), leaves[1])
        cotangent = rng.normal(size=result.shape).astype(np.float32)
        pulled = torch.autograd.grad(
            result, leaves, torch.tensor(cotangent), materialize_grads=True
        )
        expected = [y.detach().numpy() for y in (result, *pulled)]
        helpers.assert_near(both(x, indices, updates, cotangent), expected)


def small(rng, *shape):
    """Few distinct values, so that ties and zeros abound."""
    return rng.integers(-2, 3, shape).astype(np.float32)


def rows(rng):
    return small(rng, 5, 3), rng.integers(0, 5, (8, 1)), small(rng, 8, 3)


def pairs(rng):
    return small(rng, 3, 4, 2), rng.integers([-3, -4], [3, 4], (2, 5, 2)), small(rng, 2, 5, 2)


def test_gather_is_advanced_indexing():
    assert_matches_torch(
        lambda x, i, _: xops.gather_nd(x, i), lambda torch, x, i, _: x[i.unbind(-1)], pairs
    )


def test_scatter_is_an_accumulating_index_put():
    assert_matches_torch(
        lambda x, i, u: xops.scatter_nd(i, u, x.shape),
        lambda torch, x, i, u: torch.zeros(x.shape).index_put(i.unbind(-1), u, accumulate=True),
        pairs,
    )


def test_set_is_one_assignment_after_another():
    def assign(torch, x, indices, updates):
        x = x.clone()
        for index, update in zip(indices.flatten(0, 1), updates.flatten(0, 1), strict=True):
            x[tuple(index)] = update
        return x

    assert_matches_torch(xops.scatter_nd_update, assign, pairs)


@pytest.mark.parametrize(
    ("reduce", "name"), [("add", "sum"), ("mul", "prod"), ("min", "amin"), ("max", "amax")]
)
def test_update_is_scatter_reduce(reduce, name):
    assert_matches_torch(
        partial(xops.scatter_nd_update, reduce=reduce),
        lambda torch, x, i, u: x.scatter_reduce(0, i.expand_as(u), u, name),
        rows,
    )


@pytest.mark.parametrize("name", ["sum", "mean", "prod", "amin", "amax"])
def test_segments_are_scatter_reduce_without_self(name):
    def theirs(torch, x, indices, updates):
        start = torch.full(x.shape, 9.0)
        return start.scatter_reduce(0, indices.expand(8, 3), updates, name, include_self=False)

    reduce = name.removeprefix("a")
    assert_matches_torch(
        lambda x, i, u: xops.segment_reduce(u, i[:, 0], 5, reduce=reduce, fill_value=9),
        theirs,
        rows,
    )
