"""The ends of every range: integers past 32 bits, tiny dtypes, huge floats and huge sizes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import xops
from tests import helpers

PLATFORMS = pytest.mark.parametrize("platform", ["cpu", "cuda"])
BIG = 900_000_000

SUMS = {
    "segment_reduce": lambda x, ids: xops.segment_reduce(x, ids, 3),
    "scatter_nd": lambda x, ids: xops.scatter_nd(ids[:, None], x, 3),
    "scatter_nd_update": lambda x, ids: xops.scatter_nd_update(
        np.int32([0, 0, 0]), ids[:, None], x, reduce="add"
    ),
    "restore_padding": lambda x, ids: xops.restore_padding(x, ids[:, None], (3,)),
}


@pytest.mark.parametrize("op", SUMS)
@pytest.mark.parametrize("convert", [np.int64, list])
def test_sums_of_wide_integers_are_right_or_raise(op, convert):
    f, x, together = SUMS[op], convert([BIG] * 3), np.zeros(3, np.int32)
    for call in partial(f, x, together), jax.jit(partial(f, x, together)):
        with pytest.raises(ValueError, match=rf"^{op}: the sums .* int32, got 2700000000\."):
            call()
    assert f(x, np.int32([0, 0, 1])).tolist() == [2 * BIG, BIG, 0]
    assert f(convert([2 * BIG, BIG, -BIG]), together).tolist() == [2 * BIG, 0, 0]
    assert f(np.int32(x), together).tolist() == [3 * BIG - 2**32, 0, 0]
    with pytest.raises(ValueError, match="got -2700000000"):
        f(convert([-BIG] * 3), together)
    with jax.enable_x64(True):
        assert f(convert([BIG] * 3), together).tolist() == [3 * BIG, 0, 0]


@pytest.mark.parametrize("op", SUMS)
def test_traced_ids_are_not_refused_for_what_one_slot_could_total(op):
    total = jax.jit(partial(SUMS[op], np.int64([BIG] * 3)))(np.int32([0, 0, 1]))
    assert total.tolist() == [2 * BIG, BIG, 0]


def test_a_traced_table_is_not_taken_for_zeros():
    add = jax.jit(lambda x: xops.scatter_nd_update(x, [[0]] * 3, [BIG] * 3, reduce="add"))
    assert add(np.int32([-BIG])) == 2 * BIG


@pytest.mark.parametrize(
    "total",
    [
        lambda terms: xops.segment_reduce(terms, [0, 0, 0], 1),
        lambda terms: xops.depthwise_conv(np.int64(terms)[:, None], [[[1]]] * 3)[0],
    ],
    ids=["segment_reduce", "depthwise_conv"],
)
def test_known_sums_are_checked_inside_shard_map(total):
    def run(terms):
        with jax.set_mesh(helpers.mesh(a=2)):
            y = jax.device_put(np.int32([0, 1]), P("a"))
            return jax.jit(jax.shard_map(lambda y: y + total(terms), out_specs=P("a")))(y).tolist()

    assert run([2 * BIG, BIG, -BIG]) == [2 * BIG, 2 * BIG + 1]
    with pytest.raises(ValueError, match="got 2700000000"):
        run([BIG] * 3)


def test_products_scalars_and_tables_count_too():
    product = partial(xops.segment_reduce, num_segments=1, reduce="prod")
    assert product([2**16, -(2**15)], [0, 0]) == -(2**31)
    assert product([2**30] * 40 + [0], [0] * 41) == 0
    for call in [
        lambda: product([2**16, 2**15], [0, 0]),
        lambda: product([2**16] * 4, [0] * 4),
        lambda: xops.segment_reduce(np.uint64([2**31] * 2), [0, 0], 1),
        lambda: xops.scatter_nd([[0]] * 3, BIG, 1),
        lambda: xops.scatter_nd_update(np.uint64([0]), [[0]], -1, reduce="add"),
        lambda: xops.scatter_nd_update([2 * BIG], [[0]], BIG, reduce="add"),
        lambda: xops.scatter_nd_update([BIG], [[0]], np.int8([3]), reduce="mul"),
    ]:
        with pytest.raises(ValueError, match=r"the (sums|products) of .* must fit in u?int32"):
            call()


def test_a_known_value_that_the_result_cannot_hold_raises():
    e4m3, e2m1 = np.ones(1, jnp.float8_e4m3fn), np.ones(1, jnp.float4_e2m1fn)
    for call in [
        lambda: xops.gather_nd([1], [[5]], fill_value=np.int64(2**32)),
        lambda: xops.gather_nd([1], [[5]], fill_value=2.0**24 + 1),
        lambda: xops.gather_nd(e4m3, [[5]], fill_value=-np.inf),
        lambda: xops.gather_nd(e2m1, [[5]], fill_value=np.nan),
        lambda: xops.segment_reduce(e4m3, [0], 2, fill_value=1000),
        lambda: xops.scatter_nd_update(np.int8([1]), [[0]], 300),
        lambda: xops.scatter_nd_update(e4m3, [[0]], 1000.0),
        lambda: xops.scatter_nd_update(jnp.uint32([2**31, 0]), [[1]], [1]),
        lambda: xops.remove_padding(np.int64([2**32]), [True], 1),
    ]:
        with pytest.raises(ValueError, match="must fit"):
            call()
    assert xops.scatter_nd_update(np.uint8([5]), [[0]], -1, reduce="add") == 4
    assert np.isnan(xops.gather_nd(e4m3, [[5]], fill_value=np.nan))


@pytest.mark.parametrize("far", [2**63, 2**70, -(2**70)])
def test_python_indices_of_any_size_stay_out_of_range(far):
    assert xops.gather_nd([1, 2], [[far], [-1]]).tolist() == [0, 2]
    assert xops.segment_reduce([1, 2], [far, 0], 1).tolist() == [2]
    assert jax.jit(lambda i: xops.gather_nd([1, 2], [[far], [i]]))(1).tolist() == [0, 2]
    with pytest.raises(IndexError, match="at position"):
        xops.gather_nd([1, 2], [[far], [-1]], mode="error")


@PLATFORMS
@pytest.mark.parametrize("name", [*helpers.TINY_FLOATS, "int4", "uint4"])
@pytest.mark.slow
def test_tiny_dtypes(platform, name):
    dtype, is_float = jnp.dtype(name), name in helpers.TINY_FLOATS
    limits = (jnp.finfo if is_float else jnp.iinfo)(dtype)
    ids = np.int32([0, 0, 1, 9])

    def f(x):
        reduce = partial(xops.segment_reduce, ids=ids, num_segments=3, deterministic=True)
        results = [reduce(x, reduce=kind)[:2] for kind in ("sum", "prod", "mean", "min", "max")]
        results += [
            xops.scatter_nd_update(x[:2], ids[:, None], x, reduce="add"),
            xops.gather_nd(x, [[2], [9]], fill_value=1),
            xops.remove_padding(x, ids == 0, 2)[0],
        ]
        if is_float:
            _, pull = jax.vjp(lambda x: reduce(x, reduce="max")[:2], x)
            results.append(pull(x[1:3])[0][:3])
        return results, reduce(x, reduce="min")[2]

    results, empty = helpers.run_lowering(f, platform, np.array([2, 2, 1, 4], dtype))
    expected = [[4, 1], [4, 1], [2, 1], [2, 1], [2, 1], [6, 3], [1, 1], [2, 2], [1, 1, 1]]
    for result, values in zip(results, expected[: 8 + is_float], strict=True):
        helpers.assert_same(result, np.float32(values).astype(result.dtype))
    has_infinity = name in ("float8_e3m4", "float8_e4m3", "float8_e5m2")
    assert float(empty) == (np.inf if has_infinity else float(limits.max))


@pytest.mark.parametrize("name", [*helpers.TINY_FLOATS, "int4", "uint4"])
@pytest.mark.slow
def test_every_value_of_a_tiny_dtype_survives(name):
    dtype = jnp.dtype(name)
    bits = (jnp.finfo if name in helpers.TINY_FLOATS else jnp.iinfo)(dtype).bits
    x = np.arange(2**bits, dtype=np.uint8).view(dtype)
    if name == "float8_e8m0fnu":
        x[0] = x[1]  # It is subnormal in float32, which XLA flushes.
    ids = np.arange(len(x))

    def f(x):
        extremes = [xops.segment_reduce(x, ids, len(x), reduce=kind) for kind in ("min", "max")]
        return *extremes, xops.scatter_nd_update(x[::-1], ids[:, None], x)

    helpers.assert_same(jax.jit(f)(x), [x] * 3)
    split = jax.device_put(x, NamedSharding(helpers.mesh(a=2), P("a")))
    helpers.assert_same(xops.gather_nd(split, ids[:, None]), x)


@PLATFORMS
@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float32, np.float64])
@pytest.mark.slow
def test_means_at_both_ends_of_the_range(platform, width, dtype):
    top, tiny = float(jnp.finfo(dtype).max), float(jnp.finfo(dtype).tiny)
    groups = [[top] * 7, [-top] * 3, [top, top, -top, 0], [tiny] * 4, [np.inf, 1], [np.nan, 1]]
    ids = np.repeat(np.arange(6, dtype=np.int32), [len(group) for group in groups])
    x = np.tile(np.concatenate(groups)[:, None], width).astype(dtype)
    mean = partial(xops.segment_reduce, num_segments=6, reduce="mean")
    with jax.enable_x64(dtype == np.float64):
        means = np.asarray(helpers.run_lowering(mean, platform, x, ids)).astype(np.float64)
    np.testing.assert_allclose(means[:, -1], [top, -top, top / 4, tiny, np.inf, np.nan], rtol=3e-7)


def huge(*shape, dtype=np.int32):
    return jax.ShapeDtypeStruct(shape, dtype)


def shared_table_gradient(indices):
    def loss(x):
        return jax.vmap(partial(xops.gather_nd, x))(indices).sum()

    return jax.grad(loss)(jnp.ones(3))


MANY = huge(2**16, 2**15, 1)


@pytest.mark.parametrize(
    ("op", "f", "args"),
    [
        ("gather_nd", xops.gather_nd, [huge(2**31), huge(1, 1)]),
        ("gather_nd", partial(xops.gather_nd, batch_dims=1), [huge(2**31, 2), huge(2**31, 1)]),
        ("gather_nd", jax.vmap(xops.gather_nd), [huge(2**31, 2), huge(2**31, 1)]),
        ("gather_nd", shared_table_gradient, [MANY]),
        ("scatter_nd", lambda i: xops.scatter_nd(i, 1.0, 3), [MANY]),
        ("scatter_nd", lambda i: xops.scatter_nd(i, 1.0, 2**31), [huge(1, 1)]),
        ("scatter_nd_update", xops.scatter_nd_update, [huge(3), MANY, huge()]),
        ("segment_reduce", lambda x: xops.segment_reduce(x, x, 3, reduce="mean"), [MANY]),
        ("remove_padding", lambda x: xops.remove_padding(x, x, 3), [MANY]),
        ("restore_padding", lambda i: xops.restore_padding(1.0, i, (3,)), [MANY]),
    ],
)
def test_what_int32_cannot_count_is_refused_by_name(op, f, args):
    with pytest.raises(ValueError, match=rf"^{op}: .*2\*\*31, got 2147483648"):
        jax.eval_shape(f, *args)


@PLATFORMS
def test_the_largest_sizes_lower(platform):
    def f(table, indices, x):
        return (
            xops.scatter_nd_update(table, indices, x, reduce="add", precise=True),
            xops.segment_reduce(x, indices[:, 0], 2**31 - 1, reduce="mean"),
        )

    n = 2**31 - 1
    args = huge(2**20, 2**20, dtype=np.float32), huge(n, 2), huge(n, dtype=np.float32)
    shapes = [result.shape for result in helpers.exported(f, platform, *args).out_avals]
    assert shapes == [(2**20, 2**20), (n,)]
