"""Indexing on meshes, against one device."""

import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import xops
from tests import helpers

pytestmark = pytest.mark.slow

ROWS = 44  # No other axis has this size.
_rng = np.random.default_rng(0)
X, UPDATES = (_rng.integers(-3, 4, (n, 4)).astype(np.float32) for n in (ROWS, 12))
PAIRS = np.int32([[3, 43, -1, 50, 3, 22, 21, -50, 3, 11, 22, 0], [1, 0, 0, 1, 1, 3] * 2]).T
INDICES = PAIRS[:, :1]
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def differentiate(f, x, updates):
    """The value of `f(x, updates)`, and the gradient of a loss whose cotangent varies."""
    result, pull = jax.vjp(f, x, updates)
    return result, pull(result * 2 + 1)


def gather_and_scatter(x, indices, updates):
    updates = updates if indices.shape[-1] == 1 else updates.sum(1)
    return (
        differentiate(lambda x, _: xops.gather_nd(x, indices, fill_value=2), x, updates),
        differentiate(lambda _, u: xops.scatter_nd(indices, u, x.shape), x, updates),
    )


def table_ops(x, indices, updates):
    """Every op that reads or writes a table, which they leave split as it is."""
    spec = jax.typeof(x).sharding.spec
    calls = [
        lambda x, _: xops.gather_nd(x, indices),
        lambda x, _: jax.vmap(partial(xops.gather_nd, x))(indices),
        lambda _, u: xops.scatter_nd(indices, u, x.shape, out_sharding=spec),
        lambda _, u: xops.segment_reduce(u, indices[:, 0], ROWS, reduce="mean", out_sharding=spec),
        lambda x, u: xops.scatter_nd_update(x, indices, u),
        lambda x, u: xops.scatter_nd_update(x, indices, u, reduce="max"),
    ]
    return [differentiate(f, x, updates) for f in calls]


@cache
def on_one_device(f, depth=1):
    return jax.jit(f)(X, PAIRS[:, :depth], UPDATES)


def run(f, mesh, specs, arrays=(X, INDICES, UPDATES)):
    inputs = jax.device_put(list(arrays), [NamedSharding(mesh, spec) for spec in specs])
    with jax.set_mesh(mesh):
        compiled = jax.jit(f).lower(*inputs).compile()
        return compiled(*inputs), compiled


@KINDS
@pytest.mark.parametrize(
    ("sizes", "depth", "specs"),
    [
        ({"a": 4}, 1, [P("a"), P(), P(None, "a")]),
        ({"a": 4}, 1, [P(None, "a"), P("a"), P("a")]),
        ({"a": 2, "b": 2}, 1, [P("a", "b"), P("b"), P("a", "b")]),
        ({"a": 2, "b": 2}, 2, [P("b", "a"), P("a", "b"), P("b")]),
        ({"a": 2, "b": 2}, 2, [P(None, "b"), P(None, "a"), P("a")]),
    ],
    ids=str,
)
def test_any_operand_may_be_split_along_any_axis(kind, sizes, depth, specs):
    arrays = X, PAIRS[:, :depth], UPDATES
    results, _ = run(gather_and_scatter, helpers.mesh(kind, **sizes), specs, arrays)
    helpers.assert_near(results, on_one_device(gather_and_scatter, depth))


@pytest.mark.parametrize(
    ("sizes", "specs"),
    [
        ({"a": 4}, [P("a"), P(), P()]),
        ({"a": 2, "b": 2}, [P(("b", "a")), P("a"), P("a")]),
        ({"a": 2, "b": 2}, [P("a"), P("b"), P("b")]),
    ],
    ids=str,
)
def test_a_table_split_by_rows_is_never_whole(sizes, specs):
    results, compiled = run(table_ops, helpers.mesh(**sizes), specs)
    assert not re.search(rf"\w\[(\d+,)*{ROWS}[,\]]", compiled.as_text())
    helpers.assert_near(results, on_one_device(table_ops))


def test_a_gather_from_shards_keeps_every_bit():
    x = np.array([-0.0, np.nan, -np.inf, 1], jnp.bfloat16)
    order = np.int32([[3], [0], [2], [1]])
    result, _ = run(xops.gather_nd, helpers.mesh(a=2), [P("a"), P()], (x, order))
    helpers.assert_same(result, x[order[:, 0]])


@KINDS
def test_out_sharding_is_honoured(kind):
    mesh, spec = helpers.mesh(kind, a=2, b=2), P("b", "a")
    wanted = NamedSharding(mesh, spec)

    def calls(x, indices, updates, out_sharding=None):
        return [
            xops.gather_nd(x, indices, out_sharding=out_sharding),
            xops.scatter_nd(indices, updates, x.shape, out_sharding=out_sharding),
            xops.scatter_nd_update(x, indices, updates, out_sharding=out_sharding),
            xops.segment_reduce(updates, indices[:, 0], ROWS, out_sharding=out_sharding),
        ]

    in_context, _ = run(partial(calls, out_sharding=spec), mesh, [P("a"), P("a"), P()])
    no_context = calls(X, INDICES, UPDATES, wanted)
    for results in in_context, no_context:
        helpers.assert_near(results, on_one_device(lambda *args: calls(*args)))
        assert all(y.sharding.is_equivalent_to(wanted, 2) for y in results)


def test_bad_out_sharding_raises():
    with pytest.raises(ValueError, match="gather_nd: `out_sharding` must name axes"):
        xops.gather_nd(X, INDICES, out_sharding=P("a"))
    with jax.set_mesh(helpers.mesh(a=4)):
        for spec in P("a"), P(None, "a"):
            with pytest.raises(ValueError, match=r"scatter_nd: .* shape \(6,\) evenly"):
                xops.scatter_nd(INDICES, 1.0, 6, out_sharding=spec)


def test_results_follow_their_operands_with_no_mesh_in_context():
    mesh = helpers.mesh(a=2, b=2)
    x = jax.device_put(X, NamedSharding(mesh, P("a", "b")))
    indices = jax.device_put(INDICES, NamedSharding(mesh, P("a")))
    rows = xops.gather_nd(x, indices)
    helpers.assert_same(rows, xops.gather_nd(X, INDICES))
    assert rows.sharding.spec == P("a", "b")
    assert xops.scatter_nd(indices, rows, X.shape).sharding.spec == P(None, "b")
    assert xops.scatter_nd_update(x, indices, rows).sharding == x.sharding


@KINDS
def test_scatter_needs_no_collective_when_only_the_batch_is_split(kind):
    def f(indices, updates):
        scatter = partial(xops.scatter_nd, indices, shape=(4, ROWS, 4), batch_dims=1)
        return differentiate(lambda _, u: scatter(u), 0.0, updates)

    arrays = INDICES.reshape(4, 3, 1), UPDATES.reshape(4, 3, 4)
    results, compiled = run(f, helpers.mesh(kind, a=4), [P("a"), P("a")], arrays)
    assert helpers.collectives(compiled) == []
    helpers.assert_near(results, jax.jit(f)(*arrays))


def test_partial_sums_inside_shard_map():
    def mapped(x, indices, updates):
        def local(x, indices, updates):
            partial_sum = xops.scatter_nd(indices, updates, x.shape)
            return xops.gather_nd(x, indices, fill_value=2), jax.lax.psum(partial_sum, "a")

        f = jax.shard_map(local, in_specs=(P(), P("a"), P("a")), out_specs=(P("a"), P()))
        return [differentiate(lambda x, u, k=k: f(x, indices, u)[k], x, updates) for k in (0, 1)]

    results, _ = run(mapped, helpers.mesh(a=4), [P(), P("a"), P("a")])
    helpers.assert_near(results, on_one_device(gather_and_scatter))


@KINDS
def test_padding_of_a_split_batch(kind):
    def f(x, mask):
        def round_trip(x, _):
            rows, indices, _ = xops.remove_padding(x, mask, 40)
            return xops.restore_padding(rows**2, indices, x.shape)

        return differentiate(round_trip, x, 0.0)

    arrays = X.reshape(4, 11, 4), X[:, 0].reshape(4, 11) > 0
    results, _ = run(f, helpers.mesh(kind, a=2, b=2), [P("a", None, "b"), P("a")], arrays)
    helpers.assert_near(results, jax.jit(f)(*arrays))


@KINDS
@pytest.mark.parametrize("width", [32, 64])
def test_wide_rows_are_gathered_where_their_columns_lie(kind, width):
    table = np.arange(ROWS * width, dtype=np.float32).reshape(ROWS, width)
    mesh, specs = helpers.mesh(kind, a=2, b=2), [P(None, "a"), P("b")]
    result, compiled = run(xops.gather_nd, mesh, specs, (table, INDICES))
    helpers.assert_same(result, np.where(abs(INDICES) < ROWS, table[INDICES[:, 0] % ROWS], 0))
    assert helpers.collectives(compiled) == []
    by_row, _ = run(xops.gather_nd, mesh, [P("a"), P("b")], (table, INDICES))
    helpers.assert_same(by_row, result)


def test_a_complex_table_split_by_rows_keeps_negative_zeros():
    table = np.float32([[-0.0, 1, 2, -0.0]] * ROWS).view(np.complex64)
    result, _ = run(xops.gather_nd, helpers.mesh(a=4), [P("a"), P()], (table, INDICES[:3]))
    helpers.assert_same(np.asarray(result).view(np.float32), table[:3].view(np.float32))


@pytest.mark.parametrize("reduce", ["set", "add", "max"])
def test_columns_that_only_jit_splits_scatter_without_a_collective(rng, reduce):
    x, updates = rng.normal(size=(2, 512, 512)).astype(np.float32)
    indices = rng.integers(0, 512, x.shape, np.int32)
    columns = jax.NamedSharding(helpers.mesh(jax.sharding.AxisType.Auto, x=4), jax.P(None, "x"))

    def f(x, indices, updates):
        return xops.scatter_along_axis(x, indices, updates, 0, reduce=reduce)

    compiled = jax.jit(f, in_shardings=[columns] * 3).lower(x, indices, updates).compile()
    assert "all-gather" not in compiled.as_text() and "all-reduce" not in compiled.as_text()
    np.testing.assert_array_equal(compiled(x, indices, updates), f(x, indices, updates))
