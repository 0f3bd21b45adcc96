"""Long sums, the ends of each dtype's range, and sizes past int32."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xops
from tests import helpers
from tests.table import windows as oracle

pytestmark = pytest.mark.slow

each_platform = pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])


def tenths(*shape):
    return np.full(shape, 0.1, np.float32)


def pull(f, x, cotangent):
    return jax.vjp(f, x)[1](cotangent)[0]


@each_platform
def test_long_sums_do_not_drift(platform):
    n = 2**19

    def means(x):
        ones = jnp.ones_like(x)
        return [
            xops.adaptive_avg_pool(x.reshape(64, 64, -1, 1), (1, 1, 1)),
            xops.avg_pool(x, (n - 5,), 2),
            xops.avg_pool(x, (n // 2 - 1,), dilation=2),
            xops.depthwise_conv(x, ones[3:, None]) / (n - 3),
            pull(partial(xops.depthwise_conv, ones), ones[:3, None], x[2:]) / (n - 2),
            pull(partial(xops.resize, size=(n // 4,), method="nearest"), x[:1], x[::4]) * 4 / n,
        ]

    for y in helpers.run_lowering(means, platform, tenths(n, 1)):
        np.testing.assert_allclose(y, 0.1, rtol=1e-4)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (6, 1), (4, 3)])
def test_a_long_window_holds_the_right_cells(rng, stride, dilation):
    width = 16403
    x = rng.integers(-9, 10, (width * dilation + 20, 1)).astype(np.float32)
    kernel = rng.integers(-9, 10, width).astype(np.float32)
    padded = np.pad(x[:, 0].astype(np.float64), (7, 2))
    cells = np.lib.stride_tricks.sliding_window_view(padded, (width - 1) * dilation + 1)
    cells = cells[::stride, ::dilation]
    layout = {"strides": stride, "padding": ((7, 2),), "dilation": dilation}
    mean = xops.avg_pool(x, (width,), count_include_pad=True, **layout)
    np.testing.assert_allclose(mean[:, 0], cells.mean(1), rtol=1e-6)
    total = xops.depthwise_conv(x, kernel[:, None, None], **layout)
    np.testing.assert_array_equal(total[:, 0], cells @ kernel)


def test_gradient_of_a_maximum_that_very_many_windows_pick(rng):
    side = 400
    x = rng.uniform(size=(3, 3, 2)).astype(np.float32)
    pool = partial(xops.adaptive_max_pool, size=(2 * side, side + 1))
    _, indices = pool(x, return_indices=True)
    cotangent = tenths(2 * side, side + 1, 2)
    expected = [np.bincount(np.ravel(indices[..., c]), minlength=9) * 0.1 for c in range(2)]
    actual = jax.jit(partial(pull, pool))(x, cotangent)
    np.testing.assert_allclose(actual.reshape(9, 2).T, expected, rtol=5e-5)


@each_platform
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16, jnp.float8_e4m3fn])
def test_the_largest_float_resizes_to_itself(platform, dtype):
    def resizes(x):
        return [
            xops.resize(x, (11, 5)),
            xops.resize(x[1:, 1:], (3, 3)),
            xops.resize(x, (11, 5), method="cubic"),
        ]

    ends = np.array([jnp.finfo(dtype).max, jnp.finfo(dtype).min], dtype)
    for y in helpers.run_lowering(resizes, platform, np.tile(ends, (7, 7, 1))):
        helpers.assert_near(y, np.broadcast_to(ends, y.shape))


@pytest.mark.parametrize("width", [3, 40])
def test_a_mean_is_right_at_both_ends_of_the_range(width):
    x = np.tile(np.float32([3e38 / width, 2e-38, 1, 1, 3e38]), (width, 1))
    x[0, 2:4] = np.inf, np.nan
    expected = x.mean(0, np.float64)
    np.testing.assert_allclose(xops.avg_pool(x, (width,))[0], expected, rtol=1e-6)
    halves = np.full((width, 1), 65504, np.float16)
    helpers.assert_same(xops.avg_pool(halves, (width,)), halves[:1])


def average_pools(x, module=xops):
    return [
        module.avg_pool(x, (2, 2)),
        module.avg_pool(x, (5, 3), 2, "same"),
        module.avg_pool(x, (3, 3), 1, 1, count_include_pad=True),
        module.avg_pool(x, (7, 10), 2),
        module.adaptive_avg_pool(x, (1, 1)),
        module.adaptive_avg_pool(x, (3, 4)),
    ]


@each_platform
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_the_mean_of_the_largest_floats_is_finite(rng, platform, dtype):
    x = np.full((9, 10, 4), float(jnp.finfo(dtype).max)) * [1, -1, 1, 1]
    x[..., 2] *= rng.choice([-1, 1], (9, 10))
    x[0, 0, 3] = -np.inf
    actual = helpers.run_lowering(average_pools, platform, x.astype(dtype))
    helpers.assert_near(actual, [y.astype(dtype) for y in average_pools(x, oracle)])


def test_the_mean_of_the_lowest_float_under_vmap_on_a_mesh_and_in_float64():
    def pool(x):
        return xops.avg_pool(x, (3,))[..., 0, 0]

    ends = np.float32([np.finfo(np.float32).min, 2e-38])
    x = ends[:, None, None].repeat(3, 1)
    np.testing.assert_allclose(jax.vmap(pool)(x), ends, rtol=2e-7)
    with jax.set_mesh(helpers.mesh(jax.sharding.AxisType.Auto, rows=min(jax.device_count(), 2))):
        np.testing.assert_allclose(pool(jax.device_put(x, jax.P("rows"))), ends, rtol=2e-7)
    with jax.enable_x64(True):
        lowest = np.finfo(np.float64).min
        np.testing.assert_allclose(pool(np.full((3, 1), lowest)), lowest, rtol=3e-16)


@each_platform
def test_a_gradient_is_finite_though_its_terms_would_overflow(platform):
    top = np.finfo(np.float32).max
    signs = np.float32([[1, 1], [1, 1], [-1, 1], [-1, -1], [1, -1]])
    cell = np.zeros((1, 2), np.float32)
    copies = [  # Each makes five of one cell.
        partial(xops.adaptive_avg_pool, size=(5,)),
        partial(xops.avg_pool, window=(5,), strides=1, padding=4),
        partial(xops.resize, size=(5,), method="nearest"),
        partial(xops.resize, size=(5,), method="cubic"),
    ]

    def gradients(cotangent):
        return [pull(f, cell, cotangent) for f in copies]

    actual = helpers.run_lowering(gradients, platform, signs * top)
    helpers.assert_near(actual, [cell + top] * len(copies))


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("width", [3, 51])
def test_an_infinite_weight_over_padding_adds_nothing(width, channels_first):
    kernel = np.float32([np.inf, *[1] * (width - 1)])[:, None, None]
    x = np.ones((1, 2) if channels_first else (2, 1), np.float32)
    y = xops.depthwise_conv(x, kernel, 1, ((1, width - 2),), channels_first=channels_first)
    assert y.ravel().tolist() == [2, np.inf]


@each_platform
@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float4_e2m1fn, jnp.int4, jnp.uint4])
def test_dtypes_without_infinity(platform, dtype):
    info = jnp.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype)
    wide = np.int32 if jnp.issubdtype(dtype, jnp.integer) else np.float32
    x = np.array([info.min, info.min, 1, info.max, info.max], wide)[:, None]

    def pools(x, module=xops):
        return [
            module.avg_pool(x, (2,), 1, 1),
            *module.max_pool(x, (2,), 1, 1, return_indices=True),
            *module.max_pool(x, (30,), 2, ((29, 0),), return_indices=True),
        ]

    actual = helpers.run_lowering(pools, platform, x.astype(dtype))
    for y, expected in zip(actual, pools(x, oracle), strict=True):
        assert np.asarray(y).tolist() == expected.astype(y.dtype).tolist()


def test_unpooling_needs_a_dtype_with_a_zero():
    with pytest.raises(TypeError, match="max_unpool: the dtype of `x` must have a zero"):
        xops.max_unpool(np.ones((1, 1), jnp.float8_e8m0fnu), [[0]], (2,))


def test_unpooling_drops_huge_indices_in_a_list():
    y = xops.max_unpool([[1], [2], [3]], [[2**32], [1], [np.int64(-(2**40))]], (2,))
    assert y.tolist() == [[0], [2]]


def test_a_convolution_of_narrowed_integers_is_right_or_raises():
    x = np.array([[2**30], [2**30]])
    assert xops.depthwise_conv(x, [[[3]], [[-2]]]).tolist() == [[2**30]]
    with pytest.raises(ValueError, match=r"depthwise_conv: the result must fit .* 2147483648"):
        xops.depthwise_conv(x, [[[1]], [[1]]])


HUGE = {
    "max_pool": lambda x: xops.max_pool(x, (2,)),
    "adaptive_max_pool": lambda x: xops.adaptive_max_pool(x, (1,)),
    "adaptive_avg_pool": lambda x: xops.adaptive_avg_pool(x, (3,)),
    "max_unpool": lambda x: xops.max_unpool(x, x.astype(jnp.int32), (2,)),
    "resize": lambda x: xops.resize(x, (2,)),
    "depthwise_conv": lambda x: xops.depthwise_conv(x, jnp.ones((50, 1, 1))),
}


@pytest.mark.parametrize("name", HUGE)
def test_sizes_that_int32_cannot_index_are_refused(name):
    with pytest.raises(ValueError, match=rf"{name}: .* fewer than 2\*\*31 cells"):
        jax.eval_shape(HUGE[name], jax.ShapeDtypeStruct((2**31, 1), np.float32))


def test_a_small_kernel_has_a_gradient_past_int32():
    x = jax.ShapeDtypeStruct((2**31 + 2, 1), np.float32)
    gradient = jax.grad(lambda kernel, x: xops.depthwise_conv(x, kernel).sum())
    assert helpers.exported(gradient, "cpu", tenths(3, 1, 1), x).out_avals[0].shape == (3, 1, 1)


def test_indices_are_right_where_padding_makes_offsets_pass_int32(rng):
    x = rng.normal(size=(1, 2**16, 1)).astype(np.float32)
    layout = {"padding": ((2**15, 0), 0), "dilation": (2**15, 1), "strides": (1, 2**12)}
    _, indices = xops.max_pool(x, (2, 2), return_indices=True, **layout)
    starts = np.arange(0, 2**16, 2**12)
    assert indices.ravel().tolist() == (starts + (x[0, starts + 1] > x[0, starts])[:, 0]).tolist()


@each_platform
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_a_maximum_of_freshly_rounded_cells_keeps_its_gradient(rng, platform, dtype):
    def total(x):
        return xops.max_pool((x * np.float32(1.1)).astype(dtype), (2,)).astype(np.float32).sum()

    x = rng.normal(size=(200, 8)).astype(np.float32)
    gradient = np.asarray(helpers.run_lowering(jax.grad(total), platform, x))
    np.testing.assert_array_equal(gradient.reshape(100, 2, 8).sum(1), np.float32(1.1))


@each_platform
def test_kernels_mapped_twice_export_with_a_symbolic_batch(rng, platform):
    def gradients(x, kernel):
        return jax.grad(lambda *xs: (xops.depthwise_conv(*xs, 2) ** 2).sum(), (0, 1))(x, kernel)

    f = jax.vmap(jax.vmap(gradients, (0, None)))
    args = [rng.normal(size=shape).astype(np.float32) for shape in [(3, 2, 9, 4), (3, 3, 4, 1)]]
    specs = jax.export.symbolic_args_specs(args, "batch, ...")
    helpers.assert_near(helpers.exported(f, platform, *specs).call(*args), f(*args))
