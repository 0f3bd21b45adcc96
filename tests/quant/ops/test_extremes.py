"""Wide integers, the ends of a float's range, sizes past int32 and long sums."""

import operator
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
from quant import QArray, QParams
from quant._arithmetic.ratios import ratio32
from quant._products import integer_conv
from tests import helpers
from tests.quant.ops import exact

pytestmark = pytest.mark.slow

UNIT = QParams(1, 0)
HUGE = float(np.finfo(np.float32).max)
RUNTIMES = ["litert_reference", "litert_xnnpack", "onnxruntime"]


def real(q):
    """The real values in float64, without `dequantize`."""
    return (np.float64(q.values) - np.float64(q.zero_point)) * np.float64(q.scale)


def assert_within_a_step(q, expected):
    expected = np.asarray(expected, np.float64)
    step = max(np.ptp(np.append(expected, 0)) / 255, np.finfo(np.float32).tiny)
    np.testing.assert_allclose(np.float64(q.dequantize()), expected, rtol=0, atol=1.01 * step)


@pytest.mark.parametrize(
    "wide", [np.array([2**32]), np.uint64(2**32), [2**32], 2**32, 2**70], ids=repr
)
def test_a_wide_integer_is_a_real_number(wide):
    q, value = QArray([3], UNIT), np.float64(wide)
    assert (q < wide).all() and (q != wide).all() and not (q >= wide).any()
    for f in operator.add, operator.sub, operator.mul, operator.truediv:
        assert_within_a_step(f(q, wide), f(np.float64([3]), value))
    for padded in [
        quant.pad(q, (0, 1), constant_values=wide),
        quant.pad(q, (0, 1), "linear_ramp", end_values=wide),
    ]:
        assert padded.values.tolist() == [3, 127]


def test_a_wide_integer_beside_a_tracer_is_a_real_number():
    codes = jax.jit(lambda x: quant.quantize([x, np.int64(2**32)], UNIT).values)(1.0)
    assert codes.tolist() == [1, 127]


@pytest.mark.parametrize(
    "call",
    [
        lambda q, n: q[n],
        lambda q, n: q[:, [0, n]],
        lambda q, n: q[np.array([n])],
        lambda q, n: quant.apply(jnp.add, q, np.array([n])),
        lambda q, n: quant.matmul(q, q, np.array([n])),
        lambda q, n: jax.jit(lambda m: quant.matmul(q, q, [m, n]))(1),
        lambda q, n: jax.jit(lambda m: QParams(1.0, [m, n]))(1),
        lambda q, n: QParams(2**70, 0),
        lambda q, n: QArray([2**70], UNIT),
        lambda q, n: quant.matmul(q, q, [2**70]),
    ],
)
def test_a_wide_integer_that_is_no_real_number_is_refused(call):
    with pytest.raises(ValueError, match="must fit"):
        call(QArray([[1, 2], [3, 4]], UNIT), np.int64(2**32))


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2"])
def test_the_largest_floats_survive_their_own_calibration(name):
    largest = float(jnp.finfo(name).max)
    x = jnp.asarray(np.float32([-largest, 0, largest]), name)
    params = quant.calibrate(x)
    for y in quant.fake_quantize(x, params), quant.quantize(x).dequantize():
        np.testing.assert_allclose(np.float64(y), [-largest, 0, largest], rtol=1 / 250)

    def first(x, scale):
        return quant.fake_quantize(x, QParams(scale, params.zero_point))[1].astype(jnp.float32)

    dx, dscale = jax.grad(first, (0, 1))(x, params.scale)
    assert (np.float64(dx).tolist(), dscale) == ([0, 1, 0], 0)


def test_a_scale_whose_reciprocal_is_subnormal_still_divides():
    assert quant.quantize([3e38], QParams(1e38, 0, runtime="litert_xnnpack")).values == 3


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_products_whose_scales_underflow_together(runtime):
    @jax.jit
    def results(q):
        return [
            q @ q,
            q * q,
            quant.matmul(q, q, 3e-36),
            quant.conv(q[:, None], q[:, None, None]),
            quant.depthwise_conv(q[:, None], q[:, None, None]),
        ]

    q = quant.quantize([1e-18, 2e-18], runtime=runtime)
    dot = real(q) @ real(q)
    for y, expected in zip(results(q), [dot, real(q) ** 2, dot + 3e-36, dot, dot], strict=True):
        assert_within_a_step(y, expected)


def test_a_product_whose_scales_underflow_together_has_its_gradient():
    def f(x, bias):
        return quant.matmul(quant.quantize(x), quant.quantize(x), bias).dequantize()

    dx, dbias = jax.jit(jax.grad(f, (0, 1)))(np.float32([1e-18, 2e-18]), 1e-36)
    np.testing.assert_allclose([*dx, dbias], [2e-18, 4e-18, 1], rtol=0.01)


def test_a_traced_ratio_keeps_a_subnormal_product_as_numpy_does(rng):
    a, b, c = np.float32(
        2.0 ** rng.uniform([[-80], [-80], [-126]], [[-55], [-55], [-60]], (3, 2000))
    )
    expected = a * b / c
    expected[expected < np.finfo(np.float32).tiny] = 0
    helpers.assert_same(jax.jit(ratio32)(a, b, c), expected)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("scale", [2e-37, 2e36])
def test_sums_and_means_at_the_ends_of_float32(runtime, scale):
    @jax.jit
    def results(q):
        return quant.mean(q), q[:2] - q[1:3], quant.avg_pool(q[:4, None], (2,))

    q = QArray(np.tile(np.int8([127, 101]), 500), QParams(scale, 0, runtime=runtime))
    mean, difference, pooled = results(q)
    assert_within_a_step(mean, real(q).mean())
    assert_within_a_step(difference, real(q)[:2] - real(q)[1:3])
    assert pooled.values.tolist() == [[114], [114]]


def test_a_result_that_overflows_saturates():
    q = quant.quantize([0, 1e38, 3e38])
    assert_within_a_step(q + q, [0, 2e38, HUGE])


def abstract(*shape):
    return jax.eval_shape(lambda: QArray(jnp.zeros(shape, jnp.int8), UNIT))


@pytest.mark.parametrize(
    ("name", "kernel"), [("conv", (3, 3, 64, 2)), ("depthwise_conv", (8, 8, 64, 1))]
)
def test_no_gather_indexes_an_axis_past_int32(name, kernel):
    def gathered_axes(size):
        f, x = partial(getattr(quant, name), out=UNIT), abstract(1, size, size, 64)
        module = helpers.exported(f, "cuda", x, abstract(*kernel)).mlir_module()
        shapes = re.findall(r'"stablehlo.gather".* : \(tensor<([\dx]+)x[a-z]', module)
        return [int(n) for shape in shapes for n in shape.split("x")]

    assert gathered_axes(60)
    assert all(n < 2**31 for n in gathered_axes(6000))


@pytest.mark.parametrize(
    ("name", "kernel", "platform"),
    [
        ("conv", (2, 3, 5, 9), "cuda"),
        ("conv", (8, 7, 5, 2), "cpu"),
        ("depthwise_conv", (8, 7, 5, 1), "cuda"),
    ],
)
def test_the_way_for_such_an_image_is_exact(rng, monkeypatch, name, kernel, platform):
    monkeypatch.setattr(integer_conv, "INT32_MAX", 0)
    x, kernel = (rng.integers(-128, 128, shape, np.int8) for shape in [(2, 13, 11, 5), kernel])
    options = {"strides": (2, 1), "padding": "same"}
    total = getattr(exact, name)(np.int64(x), np.int64(kernel), **options)

    def f(x, kernel):
        operands = QArray(x, UNIT), QArray(kernel, UNIT), np.int32(1 - total)
        return getattr(quant, name)(*operands, **options, out=UNIT).values

    assert (helpers.run_lowering(f, platform, x, kernel) == 1).all()


@pytest.mark.parametrize(
    ("op", "f", "shape"),
    [
        ("conv", lambda q: quant.conv(q, QArray([[[1]], [[1]]], UNIT)), (2**31, 1)),
        ("avg_pool", lambda q: quant.avg_pool(q, (2,)), (2**31, 1)),
        ("max_pool", lambda q: quant.max_pool(q, (2**16, 2**16)), (2**16, 2**16, 1)),
        ("resize", lambda q: quant.resize(q, (2**31,), method="nearest"), (2, 1)),
        ("softmax", quant.softmax, (2**31,)),
        ("calibrate", partial(quant.calibrate, method="percentile"), (2**16, 2**15)),
        ("calibrate", partial(quant.calibrate, method="percentile", axis=0), (2**31, 1)),
        ("Observer", quant.Observer(method="mse").update, (2**16, 2**15)),
        ("Observer", quant.Observer(method="mse", axis=0).update, (2**18, 1)),
    ],
)
def test_what_int32_cannot_count_is_refused_by_name(op, f, shape):
    with pytest.raises(ValueError, match=f"{op}: .*(at most|int32)"):
        jax.eval_shape(f, abstract(*shape))


def test_a_percentile_takes_millions_of_channels():
    calibrate = partial(quant.calibrate, method="percentile", axis=0)
    assert jax.eval_shape(calibrate, abstract(2**23, 1)).scale.shape == (2**23, 1)


def test_what_counts_nothing_takes_any_size():
    def f(q):
        return quant.compare(q, q), quant.calibrate(q), quant.Observer().update(q)

    assert jax.jit(f).lower(abstract(2**16, 2**16)).out_info[0].clipped.shape == ()


def test_nearest_resize_sums_a_million_gradients():
    def f(x, cotangent):
        y = quant.resize(quant.quantize(x, UNIT), (2_000_000,), method="nearest")
        return (y.dequantize() * cotangent).sum()

    gradient = jax.jit(jax.grad(f))(np.ones((2, 1), np.float32), jnp.full((2_000_000, 1), 0.1))
    np.testing.assert_allclose(gradient, 1e5, rtol=1e-4)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_thin_layer_sums_a_million_gradients(transposed):
    def f(w, bias, scale, x, cotangent):
        w, x = quant.quantize(w, QParams(scale, 0)), quant.quantize(x, UNIT)
        y = quant.matmul(*((w, x.T) if transposed else (x, w)), bias, out=UNIT).dequantize()
        return ((y.T if transposed else y) * cotangent).sum()

    x = jnp.ones((1_000_000, 2))
    dw, dbias, dscale = jax.jit(jax.grad(f, (0, 1, 2)))(jnp.full((2, 2), 0.75), 0.0, 1.0, x, x / 10)
    np.testing.assert_allclose([*dw.ravel(), dbias / 2, dscale], 1e5, rtol=1e-4)
