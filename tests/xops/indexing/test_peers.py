"""Indexing against ONNX's node cases and against PyTorch."""

from functools import partial

import jax
import numpy as np
import pytest

import xops
from tests import helpers
from tests.onnx_cases import node_cases


def _onnx_scatter(scatter, x, indices, updates, reduction="none", **options):
    reduce = "set" if reduction == "none" else reduction
    result = scatter(x, indices, updates, reduce=reduce, mode="error", **options)
    return np.floor(result).astype(x.dtype) if x.dtype.kind == "i" else result


def test_every_onnx_node_case():
    adapters = {
        "GatherND": partial(xops.gather_nd, mode="error"),
        "ScatterND": partial(_onnx_scatter, xops.scatter_nd_update),
        "ScatterElements": partial(_onnx_scatter, xops.scatter_along_axis, axis=0),
    }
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


NAMES = {"add": "sum", "mul": "prod", "min": "amin", "max": "amax", "mean": "mean"}


@pytest.mark.parametrize(("reduce", "name"), NAMES.items())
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


@pytest.mark.unoptimized
@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize(("reduce", "name"), NAMES.items())
def test_scatter_along_axis_is_scatter_reduce(reduce, name, include_self):
    axis = list(NAMES).index(reduce) % 3
    shape = [7 if i == axis else 4 - i for i in range(3)]

    def draw(rng):
        # PyTorch lets an `x` that it leaves out take a share of a tie, so here none ties.
        x = small(rng, 4, 4, 3) + (0 if include_self else 0.5)
        return x, rng.integers(x.shape[axis], size=shape), small(rng, *shape)

    assert_matches_torch(
        partial(xops.scatter_along_axis, axis=axis, reduce=reduce, include_self=include_self),
        lambda torch, x, i, u: x.scatter_reduce(axis, i, u, name, include_self=include_self),
        draw,
    )


@pytest.mark.unoptimized
@pytest.mark.parametrize("name", ["logsumexp", "var", "std", "softmax"])
def test_statistics_are_those_of_each_segment(name):
    def draw(rng):
        ids = rng.permutation(np.arange(20) % 5 - 1)
        return np.float32(0), ids, np.float32(rng.normal(size=(20, 3)))

    def ours(_, ids, x):
        if name == "softmax":
            return xops.segment_softmax(x, ids, 4)
        return xops.segment_reduce(x, ids, 4, reduce=name)

    def theirs(torch, _, ids, x):
        order = ids.argsort()
        segments = x[order].view(5, 4, 3)  # The first is dropped.
        if name == "softmax":
            return segments.softmax(1).view(20, 3)[order.argsort()] * (ids >= 0)[:, None]
        options = {} if name == "logsumexp" else {"correction": 0}
        return getattr(torch, name)(segments[1:], 1, **options)

    assert_matches_torch(ours, theirs, draw)
