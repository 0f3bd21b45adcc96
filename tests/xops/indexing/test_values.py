"""Values at the edges: index dtypes and modes, precision, empty segments and overflowing masks."""

from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax import export
from jax.experimental import checkify

import xops
from tests import helpers
from tests.table import indexing as reference
from tests.table.spec import INTS

TABLE = np.arange(300, dtype=np.float32) + 1


def test_scatter_places_elements_and_whole_rows():
    f = partial(xops.scatter_nd, [[1], [6], [4]], shape=[8])
    updates = np.float32([10.2, 5.1, 12.7])
    helpers.assert_same(f(updates), np.float32([0, 10.2, 0, 0, 12.7, 0, 5.1, 0]))
    helpers.assert_same(jax.grad(lambda u: f(u).sum())(updates), np.ones(3, np.float32))
    rows = xops.scatter_nd([[2], [0]], [[1, 2], [3, 4]], (3, 2))
    helpers.assert_same(rows, np.int32([[3, 4], [0, 0], [1, 2]]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_half_precision_accumulates_in_float32(dtype):
    def totals(ones, ids):
        indices, zero = ids[:, None], jnp.zeros(1, dtype)
        pull = jax.grad(lambda x, fill: xops.gather_nd(x, indices, fill_value=fill).sum(), (0, 1))
        return [
            xops.scatter_nd(indices, ones, 1),
            xops.scatter_nd_update(zero, indices, ones, reduce="add"),
            xops.segment_reduce(ones, ids, 1),
            xops.segment_reduce(ones * 4000, ids, 1, reduce="mean"),
            pull(zero, zero[0])[0],
            pull(zero[:0], zero[0])[1][None],
            jax.grad(lambda u: xops.scatter_nd(indices, u, 1)[0])(zero[0])[None],
        ]

    results = jax.jit(totals)(np.ones(4000, dtype), np.zeros(4000, np.int32))
    helpers.assert_same(results, [np.array([4000], dtype)] * len(results))


def test_a_thousand_bfloat16_ones_sum_to_a_thousand():
    assert xops.scatter_nd(np.zeros((1000, 1), int), jnp.ones(1000, jnp.bfloat16), 1) == 1000


@pytest.mark.parametrize("x64", [False, True], ids=["x32", "x64"])
def test_extreme_indices_of_every_dtype(x64):
    wanted = [0, 100, 127, 200, 255, 299, 300, 2**32 + 1, -1, -128, -300, -301, 1 - 2**32]
    every = [
        np.array([[min(max(i, info.min), info.max)] for i in [*wanted, info.min, info.max]], dtype)
        for dtype in INTS
        if (info := np.iinfo(dtype)) and (x64 or info.bits < 64)
    ]

    def calls(ops, every):
        return [
            (ops.gather_nd(TABLE, i, mode=mode), ops.scatter_nd(i, TABLE[:15], (300,), mode=mode))
            for i in every
            for mode in ("drop", "clip")
        ]

    with jax.enable_x64(x64):
        helpers.assert_same(jax.jit(partial(calls, xops))(every), calls(reference, every))


@pytest.mark.parametrize("convert", [np.int64, np.uint64, list, lambda i: list(np.int64(i))])
def test_host_indices_beyond_int32_do_not_wrap(convert):
    indices, x = convert([[2**32 + 1], [2**32 - 1], [2]]), np.float32([1, 2, 3])
    assert xops.gather_nd(x, indices).tolist() == [0, 0, 3]
    assert xops.gather_nd(x, indices, mode="clip").tolist() == [3, 3, 3]
    assert xops.scatter_nd(indices, x, 3).tolist() == [0, 0, 3]
    assert xops.scatter_nd_update(x, indices, -x).tolist() == [1, 2, -3]
    assert xops.segment_reduce(x, convert([2**32 + 1, 2**32, 2]), 3).tolist() == [0, 0, 3]
    assert xops.restore_padding(x, indices, (3,)).tolist() == [0, 0, 3]
    with pytest.raises(IndexError, match=r"got \[4294967297\] at position \[0\]"):
        xops.gather_nd(x, indices, mode="error")


@pytest.mark.parametrize(
    "f",
    [
        partial(xops.gather_nd, TABLE[:3]),
        lambda indices, **options: xops.scatter_nd(indices, TABLE[:2], 3, **options),
        lambda indices, **options: xops.scatter_nd_update(TABLE[:3], indices, 9, **options),
    ],
    ids=["gather_nd", "scatter_nd", "scatter_nd_update"],
)
def test_error_mode_is_never_silent(f):
    strict, good, bad = partial(f, mode="error"), np.int32([[-3], [2]]), np.int32([[-4], [2]])
    helpers.assert_same(strict(good), f(good))
    with pytest.raises(IndexError, match=r"got \[-3\]"):
        strict(good, wrap_negative=False)
    with pytest.raises(IndexError, match=r"got \[-4\]"):
        jax.jit(lambda: strict(bad))()
    with pytest.raises(ValueError, match="checkify"):
        jax.jit(strict)(good)
    with pytest.raises(ValueError, match="1 out of range"):
        jax.vmap(strict)(np.stack([good, bad]))

    checked = jax.jit(checkify.checkify(jax.vmap(strict)))
    error, result = checked(np.stack([good, good]))
    assert error.get() is None
    helpers.assert_same(result[1], f(good))
    assert "sizes (3,), got 1 out of range" in checked(np.stack([good, bad]))[0].get()


def _every_option(ops, x, indices, updates):
    options = [{}, {"mode": "clip"}, {"wrap_negative": False}]
    return [ops.gather_nd(x, indices, batch_dims=1, fill_value=-7, **o) for o in options] + [
        ops.scatter_nd_update(x, indices, updates, batch_dims=1, reduce=reduce, **options[i % 3])
        for i, reduce in enumerate(reference.COMBINE)
    ]


_compiled_options = jax.jit(partial(_every_option, xops))


@given(
    arrays(np.int8, (2, 3, 2)),
    arrays(np.int8, (2, 7, 2), elements=st.integers(-4, 3), fill=st.nothing()),
    arrays(np.int8, (2, 7), fill=st.nothing()),
)
def test_any_indices_match_a_loop(x, indices, updates):
    with np.errstate(over="ignore"):
        expected = _every_option(reference, x, indices, updates)
    helpers.assert_same(_compiled_options(x, indices, updates), expected)


@given(arrays(np.int32, 9, fill=st.nothing()), arrays(np.int32, 9, elements=st.integers(0, 1)))
def test_integer_mean_is_that_of_the_exact_sum(x, ids):
    groups = [x[ids == segment].tolist() for segment in range(2)]
    expected = [float(Fraction(sum(group), max(len(group), 1))) for group in groups]
    np.testing.assert_allclose(xops.segment_reduce(x, ids, 2, reduce="mean"), expected, 3e-7)


def test_integer_mean_neither_cancels_nor_drifts():
    assert xops.segment_reduce([2**31 - 1, -(2**31)], [0, 0], 1, reduce="mean") == -0.5
    many = np.full(2**19, 101, np.int8)
    assert xops.segment_reduce(many, np.zeros_like(many), 1, reduce="mean") == 101


def test_empty_segments_get_the_identity_or_the_fill_value():
    def empty(x, fill_value):
        return [
            xops.segment_reduce(x, [1], 1, reduce=reduce, fill_value=fill_value)[0]
            for reduce in ("sum", "mean", "prod", "min", "max")
        ]

    empty = jax.jit(empty)
    assert empty(np.float32([5]), None) == [0, 0, 1, np.inf, -np.inf]
    assert empty(np.int8([5]), None) == [0, 0, 1, 127, -128]
    assert empty(np.array([True]), None) == [0, 0, 1, True, False]
    assert empty(np.int8([5]), 3) == [3] * 5
    with pytest.raises(TypeError, match="traced `fill_value` must be an integer"):
        empty(np.int8([5]), np.nan)


def test_dtypes():
    indices = [[0], [0], [2]]
    assert xops.scatter_nd(indices, [True, True, False], 3).tolist() == [True, False, False]
    assert xops.segment_reduce([True, True, False], [0, 0, 0], 1).tolist() == [2]
    assert xops.segment_reduce([1j, 3j], [0, 0], 1, reduce="mean").tolist() == [2j]
    assert xops.scatter_nd_update([1, 2, 3], indices, 0.5).tolist() == [0.5, 2, 0.5]
    assert xops.scatter_nd_update(np.int8([1, 2, 3]), indices, 5).dtype == np.int8
    assert xops.segment_reduce([], [], 2).tolist() == [0, 0]


def test_too_many_traced_tokens_poison_rows_and_gradient():
    x, mask = np.float32([1, 2, 3, 4]), np.array([True, False, True, True])
    rows, indices, count = jax.jit(partial(xops.remove_padding, size=2))(x, mask)
    assert np.isnan(rows).all()
    assert (indices.tolist(), count) == ([[0], [2]], 3)
    gradient = jax.jit(jax.grad(lambda x, mask: xops.remove_padding(x, mask, 2)[0].sum()))(x, mask)
    assert np.isnan(gradient[0])


@given(arrays(bool, (3, 4), fill=st.nothing()))
def test_restoring_what_was_removed_zeroes_the_padding(mask):
    x = np.where(mask[..., None], TABLE[:24].reshape(3, 4, 2), np.nan)
    rows, indices, count = xops.remove_padding(x, mask, 13)
    helpers.assert_same((rows, indices, count), reference.remove_padding(x, mask, 13))
    junk = np.where(np.arange(13)[:, None] < count, rows, np.nan)
    helpers.assert_same(xops.restore_padding(junk, indices, x.shape), np.nan_to_num(x))


def test_exports_with_a_symbolic_number_of_rows(rng):
    def f(x, ids):
        rows, indices, _ = xops.remove_padding(x, ids > 0, x.shape[0])
        return [
            xops.restore_padding(rows, indices, x.shape),
            xops.scatter_nd(ids[:, None, None], x[:, :1], x.shape, batch_dims=1),
            xops.segment_reduce(x, ids, x.shape[0], reduce="mean"),
            xops.segment_reduce(ids.astype(np.int8), ids, 2, reduce="mean"),
            xops.segment_reduce(x, ids, 2, deterministic=True),
        ]

    args = rng.normal(size=(9, 2)).astype(np.float32), rng.integers(-1, 3, 9, np.int32)
    specs = export.symbolic_args_specs(args, ["n, 2", "n"])
    anywhere = [export.DisabledSafetyCheck.platform()]
    exported = export.export(jax.jit(f), platforms=["tpu"], disabled_checks=anywhere)(*specs)
    helpers.assert_near(exported.call(*args), jax.jit(f)(*args))


@pytest.mark.parametrize("width", [32, 64])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, np.bool_, np.complex64])
def test_rows_of_a_few_vectors_keep_their_bits(rng, width, dtype):
    special = [-0.0, np.nan, np.inf, 1, -2] if jnp.issubdtype(dtype, jnp.floating) else [0, 1, 7]
    table = rng.choice(special, (2, 5, 3, width)).astype(dtype)
    rows = np.int32([[4, 5, -1, -6], [0, 2**31 - 1, 2, 2]])
    expected = np.stack([table[0, [4, 0, 4, 0]], table[1, [0, 0, 2, 2]]])
    expected[(rows >= 5) | (rows < -5)] = 0
    helpers.assert_same(xops.gather_nd(table, rows[..., None], batch_dims=1), expected)
