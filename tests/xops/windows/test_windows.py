"""Worked examples, extreme values and large windows."""

from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xops
import xops_grad
from tests import helpers
from tests.table import windows as oracle

RAMP = np.arange(1, 6, dtype=np.float32)[:, None]


def test_worked_examples():
    for fill in [np.int32(5), np.int8(100), np.uint8(200), np.uint16(65535)]:
        helpers.assert_same(
            xops.avg_pool(np.full((2, 2, 1), fill), (2, 2)), np.full((1, 1, 1), fill)
        )
    ones = np.ones((64, 64, 1), jnp.bfloat16)
    helpers.assert_same(xops.avg_pool(ones, (64, 64)), ones[:1, :1])
    assert xops.avg_pool(RAMP, (2,), ceil_mode=True).tolist() == [[1.5], [3.5], [5]]
    assert xops.adaptive_avg_pool(RAMP, (3,)).tolist() == [[1.5], [3], [4.5]]
    gradient = jax.grad(lambda x: xops.max_pool(x, (2,), 1, dilation=2).sum())(RAMP)
    assert gradient.tolist() == [[0], [0], [1], [1], [1]]


@pytest.mark.parametrize("window", [(8, 10), (4, 20), (16, 32)], ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"padding": [(5, 1), (0, 9)], "ceil_mode": True}], ids=["cropped", "padded"]
)
@pytest.mark.slow
def test_large_tiles_over_many_channels(rng, window, options):
    codes = rng.integers(-128, 128, (19, 43, 16), np.int8)
    reals = np.where(codes == 7, np.float32(rng.choice([np.nan] + [1] * 50, codes.shape)), codes)
    for x in (codes, reals):
        helpers.assert_same(
            xops.max_pool(x, window, **options), oracle.max_pool(x, window, **options)
        )
        helpers.assert_near(
            xops.avg_pool(x, window, **options), oracle.avg_pool(x, window, **options)
        )


def test_float_average_is_a_true_division():
    x = np.arange(1, 200, dtype=np.float32) * np.ones((41, 1), np.float32)
    assert (x.sum(0) * np.float32(1 / 41) != x[0]).any()
    with jax.default_device(jax.devices("cpu")[0]):
        helpers.assert_same(xops.avg_pool(x, (41,)), x[:1])


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
@given(data=st.data())
def test_integer_average_is_exact(dtype, data):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = st.integers(low, high) | st.sampled_from([low, low + 1, 0, 1, high - 1, high])
    x = np.array(data.draw(st.lists(values, min_size=6, max_size=6)), dtype)[:, None]
    with jax.enable_x64(True):
        actual = every_rounding(x)
    expected = [oracle.avg_pool(x, (4,), 1, 3, rounding=mode) for mode in oracle.ROUNDINGS]
    helpers.assert_same(actual, np.stack(expected))


@jax.jit
def every_rounding(x):
    return jnp.stack([xops.avg_pool(x, (4,), 1, 3, rounding=mode) for mode in oracle.ROUNDINGS])


@pytest.mark.parametrize(("dtype", "side"), [(np.int32, 300), (np.uint8, 3000)])
def test_integer_average_of_a_window_whose_sum_overflows(dtype, side, rng):
    info = np.iinfo(dtype)
    x = rng.integers(info.max - 9, info.max, (side, side, 2), dtype, endpoint=True)
    x[..., 1] = ~x[..., 1]
    totals = x.sum((0, 1), np.int64).tolist()
    expected = [oracle.ROUNDINGS["half_away"](Fraction(total, side**2)) for total in totals]
    assert totals[0] > 2**31
    assert xops.avg_pool(x, (side, side)).tolist() == [[expected]]


def test_integer_average_refuses_a_window_that_int32_cannot_count():
    x = jax.ShapeDtypeStruct((2**15, 2**15, 1), np.uint8)
    with pytest.raises(ValueError, match=r"adaptive_avg_pool: .* at most 2\*\*29 cells"):
        jax.eval_shape(partial(xops.adaptive_avg_pool, size=(1, 1)), x)


def test_dilated_average_has_the_gradient_of_its_formula(rng):
    x = rng.normal(size=(40, 1)).astype(np.float32)
    layouts = [
        {"window": (3,), "strides": 2, "dilation": 3, "padding": ((8, 1),), "ceil_mode": True},
        {"window": (2,), "strides": 4, "dilation": 2, "padding": 1, "count_include_pad": True},
        {"window": (30,), "strides": 2, "dilation": 2, "padding": ((61, 3),)},
    ]
    jacobians = jax.jit(jax.jacrev(lambda x: [xops.avg_pool(x, **kw)[:, 0] for kw in layouts]))(x)
    expected = [oracle.avg_pool(np.eye(40, dtype=np.float32), **kw)[..., None] for kw in layouts]
    helpers.assert_near(jacobians, expected)


@pytest.mark.parametrize("side", [2, 80])
def test_nan_wins_and_padding_never_does(side):
    x = np.full((side, side, 3), -np.inf, np.float32)
    x[0, 1, 1] = x[1, 0, 1] = x[0, 0, 2] = np.nan
    x[1, 1, 1:] = np.inf
    pool = partial(xops.max_pool, window=(side + 1, side), padding=((1, 0), 0), return_indices=True)
    for y, indices in [pool(x), helpers.run_lowering(pool, "cuda", x)]:
        np.testing.assert_array_equal(y, [[[-np.inf, np.nan, np.nan]]])
        assert indices.tolist() == [[[0, side, 0]]]


def test_nan_survives_every_algorithm_for_large_windows():
    x = np.zeros((90, 90, 8), np.float32)
    x[45, 45, ::2] = np.nan

    def pools(x):
        sliding = [xops.max_pool(x, (60, 60), 7), xops.max_pool(x, (90, 90))]
        return [*sliding, xops.adaptive_max_pool(x[:89, 1:], (1, 2))[:, :1]]

    for y in jax.jit(pools)(x):
        np.testing.assert_array_equal(y, np.broadcast_to(x[45, 45], y.shape))


def test_a_nan_cotangent_reaches_only_its_own_window():
    def gradients(x, cotangent):
        pools = [xops.avg_pool, xops.max_pool]
        return [jax.vjp(partial(f, window=(2,), strides=3), x)[1](cotangent)[0] for f in pools]

    average, maximum = jax.jit(gradients)(RAMP, np.float32([[np.nan], [2]]))
    np.testing.assert_array_equal(average[:, 0], [np.nan, np.nan, 0, 1, 1])
    np.testing.assert_array_equal(maximum[:, 0], [0, np.nan, 0, 0, 2])


def test_half_precision_gradients_accumulate_in_float32():
    x = jnp.zeros((999, 1), jnp.bfloat16).at[499].set(1)
    losses = [
        lambda x: xops.max_pool(x, (500,), 1).sum(),
        lambda x: xops.resize(x[499:500], (500,), method="nearest").sum(),
        lambda x: xops.depthwise_conv(jnp.ones_like(x[:500]), x[499:500, None]).sum(),
    ]
    assert jax.jit(lambda x: [jax.grad(f)(x)[499, 0] for f in losses])(x) == [500] * 3


def test_bools():
    x = np.array([[True], [False], [False], [False]])
    helpers.assert_same(xops.max_pool(x, (2,)), np.array([[True], [False]]))
    helpers.assert_same(xops.avg_pool(x, (2,)), np.float32([[0.5], [0]]))
    helpers.assert_same(xops.resize(x, (2,), method="nearest"), x[::2])


def test_unpooling_overlapping_windows_restores_a_maximum_once():
    def restore(x):
        return xops.max_unpool(*xops.max_pool(x, (3,), 1, return_indices=True), (5,))

    x = np.float32([[1], [2], [9], [3], [4]])
    y, pull = jax.vjp(restore, x)
    assert y.tolist() == [[0], [0], [9], [0], [0]]
    assert pull(RAMP)[0].tolist() == [[0], [0], [3], [0], [0]]


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.int64, np.uint64])
def test_unpooling_takes_every_index_dtype(dtype, x64):
    info = np.iinfo(dtype)
    indices = np.array([5, info.max, info.min + 2, min(2**32 + 7, info.max - 1), 100], dtype)
    with jax.enable_x64(x64):
        actual = xops.max_unpool(RAMP, indices[:, None], (300,))
    helpers.assert_same(actual, oracle.max_unpool(RAMP, indices[:, None], (300,)))


def test_large_windows_differentiate_to_second_order(rng):
    def f(x, kernel):
        return xops.depthwise_conv(xops.max_pool(x**2, (29,), 1), kernel, 2) ** 2

    xops_grad.check_gradients(f, rng.normal(size=(82, 2)), rng.normal(size=(50, 2, 1)))


def test_large_kernel_runs_inside_shard_map(rng):
    x, kernel = (rng.normal(size=shape).astype(np.float32) for shape in [(2, 54, 2), (50, 2, 1)])
    mesh, split = helpers.mesh(jax.sharding.AxisType.Auto, batch=2), jax.P("batch")
    sharded = jax.shard_map(
        xops.depthwise_conv, mesh=mesh, in_specs=(split, jax.P()), out_specs=split
    )

    def gradients(f):
        return jax.jit(jax.grad(lambda *args: (f(*args) ** 2).sum(), (0, 1)))(x, kernel)

    helpers.assert_near(gradients(sharded), gradients(xops.depthwise_conv))


WINDOWED = {
    "avg_pool": lambda x, k: xops.avg_pool(x, (k, k), 1, "same"),
    "max_pool": lambda x, k: xops.max_pool(x, (k, k), 1, "same"),
    "depthwise_conv": lambda x, k: xops.depthwise_conv(x, x[:k, :k, :, None], 1, "same"),
}


@pytest.mark.parametrize("name", WINDOWED)
def test_program_and_temporaries_do_not_grow_as_the_window_does(name):
    x = jax.ShapeDtypeStruct((256, 256, 4), np.float32)

    def lowered(k):
        f = jax.value_and_grad(lambda x: (WINDOWED[name](x, k) ** 2).sum())
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.jit(f).lower(x)

    small, large, huge = (lowered(k).as_text().count("\n") for k in (31, 101, 255))
    if name == "depthwise_conv":
        assert large == small
    assert huge < 2 * small  # A pool has a stage for each factor of 8 in its width.
    assert lowered(101).compile().memory_analysis().temp_size_in_bytes < 12 * 4 * x.size


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("size", [(37, 6), (5, 71)])
@pytest.mark.slow
def test_a_depthwise_kernel_s_gradient_over_many_rows(rng, size, channels_first):
    x = np.float32(rng.integers(-4, 5, (2, *size, 3)))
    kernel = np.float32(rng.integers(-2, 3, (3, 2, 3, 1)))

    def ours(kernel):
        images = np.moveaxis(x, -1, 1) if channels_first else x
        options = {"dilation": (2, 1), "channels_first": channels_first}
        return xops.depthwise_conv(images, kernel, (1, 2), "same", **options)

    def stock(kernel):
        layout = ("NHWC", "HWOI", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (1, 2), "SAME", None, (2, 1), layout, 3)

    actual, expected = (jax.grad(lambda k, f=f: (f(k) ** 2).sum())(kernel) for f in (ours, stock))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("window", "strides"), [((3, 3), 2), ((6, 6), 6), ((7, 7), 1)])
def test_the_winner_is_that_of_the_cells_as_they_were_rounded(window, strides, rng):
    x = np.float32(1 + rng.uniform(0, 0.02, (24, 24, 16)))

    def pool(x):
        return xops.max_pool((2 * x).astype(jnp.bfloat16), window, strides, return_indices=True)

    expected = oracle.max_pool((2 * x).astype(jnp.bfloat16), window, strides, return_indices=True)
    helpers.assert_same(jax.jit(pool)(x), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint32, np.int8])
@pytest.mark.parametrize(
    "layout",
    [
        {"window": (75,), "strides": 1, "padding": ((80, 3),)},
        {"window": (300,), "strides": 2, "padding": "same"},
        {"window": (41,), "strides": 3, "dilation": 2, "padding": 7},
        {"window": (40,), "padding": ((45, 9),)},
    ],
    ids=str,
)
def test_long_windows_with_ties_and_extremes(layout, dtype, rng):
    if dtype is np.float32:
        values = np.float32([-np.inf, -0.0, 0.0, 1, np.inf, np.nan])
    else:
        values = np.array([np.iinfo(dtype).min, 0, 1, 2, 3, np.iinfo(dtype).max], dtype)
    x = np.stack([rng.choice(values[:n], 340) for n in (1, 3, 4)], -1)
    x[[50, 60, 200], 2] = values[[5, 5, 4]]
    actual = xops.max_pool(x, **layout, return_indices=True)
    for got, want in zip(actual, oracle.max_pool(x, **layout, return_indices=True), strict=True):
        np.testing.assert_array_equal(got, want)
    x = np.float32(rng.normal(size=(340, 2)))
    y, pull = jax.vjp(partial(xops.avg_pool, **layout), x)
    weights = oracle.avg_pool(np.eye(340, dtype=np.float32), **layout)
    helpers.assert_near((y, *pull(y)), (weights @ x, weights.T @ np.asarray(y)))
