"""Long float sums, on every lowering, against float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import xops
from tests import helpers

pytestmark = pytest.mark.slow

N = 200_000  # One running float32 total of this many tenths is off by 2e-3.
TENTH = float(np.float32(0.1))
PLATFORMS = pytest.mark.parametrize("platform", ["cpu", "cuda"])


def assert_no_drift(actual, expected):
    for result in jax.tree.leaves(actual):
        np.testing.assert_allclose(np.asarray(result).astype(np.float64), expected, rtol=3e-4)


def every_sum(ids, rows, slots, **options):
    """Each way to add up `rows` by `ids`, in values and in gradients."""
    indices, zeros = ids[:, None], jnp.zeros((slots, *rows.shape[1:]), rows.dtype)
    gather = partial(xops.gather_nd, **options)

    def pull(f):
        return jax.vjp(f, zeros)[1](rows)[0]

    def add(rows):
        return xops.scatter_nd_update(zeros, indices, rows, reduce="add", **options)

    return [
        xops.scatter_nd(indices, rows, zeros.shape, **options),
        xops.segment_reduce(rows, ids, slots, **options),
        jax.jvp(add, [rows], [rows]),
        pull(lambda x: gather(x, indices)),
        pull(lambda x: jax.vmap(partial(gather, x))(indices)),
    ]


@PLATFORMS
@pytest.mark.parametrize(
    ("slots", "width", "options"),
    [(3, 1, {}), (3, 4, {}), (N // 8, 4, {}), (N, 1, {}), (N, 4, {"precise": True})],
    ids=str,
)
def test_all_updates_to_one_slot(platform, slots, width, options):
    args = np.full(N, 2, np.int32), np.full((N, width), 0.1, np.float32)
    totals = helpers.run_lowering(partial(every_sum, slots=slots, **options), platform, *args)
    assert_no_drift(totals, np.outer(np.arange(slots) == 2, np.full(width, N * TENTH)))


@PLATFORMS
@pytest.mark.parametrize("slots", [(5, 4), (50, 40)], ids=str)
def test_each_batch_entry_keeps_its_own_sums(platform, slots, rng):
    # Random, sorted and periodic indices: crowded slots beside sparse ones, and some out of range.
    skewed = rng.geometric(0.5, (30_000, 2)) - 2
    indices = np.int32([skewed, np.sort(skewed, 0), np.resize(skewed[:4], skewed.shape)])
    indices[:, ::100] = rng.integers(0, 60, (300, 2))
    x, updates = (rng.integers(-3, 4, (3, *s, 8)).astype(np.float32) for s in (slots, [30_000]))
    x[:, -1, -1] = -0.0
    indices[(indices == np.subtract(slots, 1)).all(-1)] = -1

    expected = x.copy()
    entry, point = ((indices >= 0) & (indices < slots)).all(-1).nonzero()
    np.add.at(expected, (entry, *indices[entry, point].T), updates[entry, point])
    f = partial(xops.scatter_nd_update, reduce="add", batch_dims=1, wrap_negative=False)
    helpers.assert_same(helpers.run_lowering(f, platform, x, indices, updates), expected)


@PLATFORMS
@pytest.mark.parametrize(("slots", "width"), [(1, 1), (N, 1), (N, 4)])
def test_a_mean_and_its_derivatives_never_drift(platform, slots, width):
    def f(x, ids):
        def mean(x):
            return xops.segment_reduce(x, ids, slots, reduce="mean")[0]

        gradient = jax.grad(lambda x: mean(x).sum())(x)[-1]
        return *jax.jvp(mean, [x], [x]), gradient * N * 0.1

    args = np.full((N, width), 0.1, np.float32), np.zeros(N, np.int32)
    assert_no_drift(helpers.run_lowering(f, platform, *args), TENTH)


@PLATFORMS
def test_more_terms_than_float32_can_count(platform):
    n = 2**24 + 2**20

    def f(one):
        ones, ids = jnp.full(n, one), jnp.full(n, one.astype(jnp.int32))
        return (
            xops.segment_reduce(ones, ids, 2000, reduce="mean")[1] * n,
            xops.discretize(ones, [0], output="count")[1],
        )

    assert_no_drift(helpers.run_lowering(f, platform, np.float32(1)), n)


@PLATFORMS
def test_other_dtypes_and_ops(platform):
    def f(x, ids):
        def pull(f):
            return jax.vjp(f, x[0])[1](x)[0]

        def top(x):
            return xops.segment_reduce(x, ids, 1, reduce="max")[0]

        return [
            xops.segment_reduce(x * 1j, ids, 1).imag,
            xops.segment_reduce(x * 1j, ids, 1, reduce="mean").imag * N,
            xops.segment_reduce(x, ids, 1, deterministic=True),
            xops.restore_padding(x, ids[:, None], (1,)),
            pull(lambda fill: xops.gather_nd(x[:0], ids[:, None], fill_value=fill)),
            jax.jvp(top, [x], [x])[1] * N,
        ]

    args = np.full(N, 0.1, np.float32), np.zeros(N, np.int32)
    assert_no_drift(helpers.run_lowering(f, platform, *args), N * TENTH)


@PLATFORMS
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_rounds_once(platform, dtype):
    def f(x, ids):
        def shared(table):
            return jax.vmap(lambda u: xops.scatter_nd_update(table, [[0]], u[None]))(x)[:, 1]

        mean = xops.segment_reduce(x, ids, 1, reduce="mean")[0]
        return mean, xops.segment_reduce(x, ids, 1)[0], jax.vjp(shared, x[:2])[1](x)[0][1]

    x = np.full(N, 0.1, dtype)
    total = np.asarray(N * float(x[0])).astype(dtype)
    results = helpers.run_lowering(f, platform, x, np.zeros(N, np.int32))
    helpers.assert_same(results, [x[0], total, total])


@PLATFORMS
def test_symbolic_sizes(platform):
    def f(x, ids):
        sums = [xops.segment_reduce(x, ids, slots)[0] for slots in (2, 5000, x.shape[0])]
        return sums, xops.segment_reduce(x, ids, x.shape[0], reduce="mean")[0] * N

    args = np.full((N, 4), 0.1, np.float32), np.zeros(N, np.int32)
    exported = helpers.exported(f, platform, *export.symbolic_args_specs(args, ["n, 4", "n"]))
    assert_no_drift(exported.call(*args), N * TENTH)


@pytest.mark.parametrize("slots", [3, 5000])
def test_partial_sums_suit_accelerators(slots):
    f = partial(xops.segment_reduce, num_segments=slots, reduce="mean")
    specs = (jax.ShapeDtypeStruct((N,), dtype) for dtype in (np.float32, np.int32))
    lowering = helpers.exported(f, "tpu", *specs)
    helpers.assert_fits_accelerators(lowering)
    text = lowering.mlir_module()
    assert "stablehlo.sort" not in text


@pytest.mark.parametrize("slots", [3, 50_000])
def test_opting_out_takes_one_plain_scatter(slots):
    specs = jax.ShapeDtypeStruct((100_000, 64), np.float32), np.zeros(100_000, np.int32)
    for platform in "cpu", "cuda":
        f = partial(xops.segment_reduce, num_segments=slots, precise=False)
        text = helpers.exported(f, platform, *specs).mlir_module()
        assert text.count('"stablehlo.scatter"') == 1
        assert "f64" not in text


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_split_updates_need_only_the_sum_of_the_tables(kind):
    mesh = helpers.mesh(kind, a=4)
    args = np.full((N, 4), 0.1, np.float32), np.zeros(N, np.int32)
    args = jax.device_put(args, NamedSharding(mesh, P("a")))
    with jax.set_mesh(mesh):
        for slots in 3, 5000:
            f = jax.jit(partial(xops.segment_reduce, num_segments=slots)).lower(*args).compile()
            (collective,) = helpers.collectives(f)
            assert "all-reduce" in collective
            assert_no_drift(np.asarray(f(*args))[0], N * TENTH)


@PLATFORMS
@pytest.mark.parametrize("split", ["rows", "batch"])
def test_a_split_table_needs_no_collective(platform, split):
    mesh, slots = helpers.mesh(a=2), 5000
    x, ids = np.full((2, N, 4), 0.1, np.float32), np.zeros((2, N), np.int32)

    def f(x, ids, out_sharding=None):
        reduce = partial(xops.segment_reduce, x, ids, slots, out_sharding=out_sharding)
        return reduce(), reduce(reduce="mean") * N

    if split == "rows":
        f, args, spec = partial(f, out_sharding=P("a")), (x[0], ids[0]), P()
    else:
        f, args, spec = jax.vmap(f), (x, ids), P("a")
    args = jax.device_put(args, NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        compiled = jax.jit(helpers.exported(f, platform, *args).call).lower(*args).compile()
        results = compiled(*args)
    assert helpers.collectives(compiled) == []
    assert_no_drift([np.asarray(result)[..., 0, :] for result in results], N * TENTH)


@PLATFORMS
def test_the_derivatives_of_a_long_product(platform, rng):
    ids = rng.permutation(np.repeat(np.int32([0, 1, 2, 3, 4]), [5, N, 3000, 4096, 1]))
    x = np.ones(len(ids))
    x[rng.integers(len(x), size=40)] = [0.5, 2] * 20

    def f(x, ids):
        gradient = jax.grad(lambda x: xops.segment_reduce(x, ids, 5, reduce="prod").sum())
        return jax.jvp(gradient, [x], [x * 0.1])

    first, second = helpers.run_lowering(f, platform, np.float32(x), ids)
    others = np.array([x[ids == s].prod() for s in range(5)])[ids] / x
    assert_no_drift(first, others)
    assert_no_drift(second, others * TENTH * (np.bincount(ids)[ids] - 1))
