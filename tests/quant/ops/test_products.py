"""Shapes, extremes, gradients and compiled programs, against NumPy and the float ops."""

import re
from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import quant
from quant._arithmetic.pairs import multiply_add
from quant._compiler import thresholds
from quant._ops.linear.bias import Bias, quantize_bias
from tests import helpers
from tests.quant.ops import exact

UNIT = quant.QParams(1, 0)


def codes(rng, shape, dtype="int8", varying=()):
    """Codes over the whole range with unit scale, and zero points that vary along some axes."""
    draw = partial(rng.integers, np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    zero_point = draw([n if i - len(shape) in varying else 1 for i, n in enumerate(shape)])
    return quant.QArray(draw(shape, dtype=dtype), quant.QParams(1, zero_point, dtype))


def assert_accumulates(op, a, b, expected, platform):
    """A bias that cancels the accumulator leaves 1 only if every bit is right."""
    bias = np.int32(1 - expected)

    def traced_and_constant(traced_a, traced_b):
        pairs = (traced_a, traced_b), (quant.QArray(traced_a.values, a.params), b)
        return [op(*pair, bias, out=UNIT).values for pair in pairs]

    results = helpers.run_lowering(traced_and_constant, platform, a, b)
    helpers.assert_same(results, [np.ones(expected.shape, np.int8)] * 2)


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        ((70,), (70, 33), "uint8"),
        ((40, 70), (70,), "int8"),
        ((17, 400), (400, 330), "int8"),
        ((2, 1, 20, 9), (3, 9, 5), "uint8"),
        ((3, 1, 9), (3, 9, 5), "int8"),
    ],
)
def test_matmul_accumulates_exactly(rng, a, b, dtype):
    a, b = codes(rng, a, dtype, [-2]), codes(rng, b, dtype, [-1, -3] if b[1:] else [])
    assert_accumulates(quant.matmul, a, b, exact.steps(a) @ exact.steps(b), "cpu")


@pytest.mark.parametrize(
    ("a", "b"), [((256,), (256, 71)), ((2, 3, 300), (1, 300, 71)), ((1, 127), (127, 200))], ids=str
)
def test_a_few_rows_accumulate_exactly(rng, a, b):
    a, b = codes(rng, a, "uint8", [-2]), codes(rng, b, "uint8", [-1])
    assert_accumulates(quant.matmul, a, b, exact.steps(a) @ exact.steps(b), "cpu")


def test_large_transposed_weights_are_not_copied(rng):
    a, b = codes(rng, (4, 4096)), codes(rng, (1100, 4096))
    product = jax.jit(lambda a, b: quant.matmul(a, b.T, out=UNIT).values)
    assert product.lower(a, b).compile().memory_analysis().temp_size_in_bytes < b.size / 8


def test_matmul_of_symmetric_weights_accumulates_exactly_on_a_gpu(rng):
    a, b = codes(rng, (3, 20, 9), varying=[-3]), codes(rng, (9, 5)).values

    def f(a, b):
        bias = np.int32(1 - expected)
        return quant.matmul(a, quant.QArray(b, UNIT), bias, out=UNIT).values

    expected = exact.steps(a) @ np.int64(b)
    assert (helpers.run_lowering(f, "cuda", a, b) == 1).all()


@pytest.mark.parametrize(
    ("name", "x", "kernel", "options", "platform"),
    [
        ("conv", (2, 2, 5, 4, 6, 4), (2, 3, 2, 2, 6), {"groups": 2, "padding": 1}, "cpu"),
        ("conv", (2, 7, 7, 3), (1, 1, 3, 1), {"strides": 2, "padding": 1}, "cpu"),
        ("conv", (2, 20, 12, 5), (9, 7, 5, 3), {"strides": (2, 3), "dilation": (2, 1)}, "cpu"),
        ("conv", (2, 20, 12, 5), (9, 7, 5, 3), {"strides": (2, 3), "dilation": (2, 1)}, "cuda"),
        ("conv", (2, 7, 6, 3), (3, 3, 3, 7), {"strides": 2, "padding": "same"}, "cpu"),
        ("conv", (2, 7, 6, 3), (3, 3, 3, 16), {"strides": 2, "padding": "same"}, "cpu"),
        ("conv", (2, 7, 6, 3), (3, 3, 3, 16), {"dilation": 2, "padding": "same"}, "cuda"),
        ("conv", (2, 3, 5, 6, 16), (3, 3, 16, 4), {"padding": "same"}, "cpu"),
        ("conv", (2, 5, 17, 16), (2, 3, 16, 5), {"strides": (1, 2), "padding": 1}, "cpu"),
        ("conv", (2, 24, 8), (5, 8, 9), {"padding": "same"}, "cpu"),
        ("conv", (3, 1, 5, 6, 64), (2, 3, 32, 4), {"groups": 2, "padding": "same"}, "cpu"),
        ("depthwise_conv", (2, 9, 9, 3), (8, 7, 3, 2), {"strides": 2, "padding": "same"}, "cpu"),
        ("depthwise_conv", (2, 9, 9, 3), (8, 7, 3, 2), {"strides": 2, "padding": "same"}, "cuda"),
        ("depthwise_conv", (2, 9, 1), (4, 1, 8), {"padding": [(3, 0)]}, "cpu"),
        ("conv", (2, 2, 5, 4, 6, 4), (2, 3, 2, 2, 6), {"groups": 2, "padding": 1}, "tpu"),
        ("conv", (2, 20, 12, 5), (9, 7, 5, 3), {"strides": (2, 3), "dilation": (2, 1)}, "tpu"),
        ("depthwise_conv", (2, 9, 9, 3), (8, 7, 3, 2), {"strides": 2, "padding": "same"}, "tpu"),
        ("depthwise_conv", (2, 9, 1), (4, 1, 8), {"padding": [(3, 0)]}, "tpu"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_convolution_accumulates_exactly(rng, name, x, kernel, options, platform):
    x, kernel = codes(rng, x, "uint8", [-len(x)]), codes(rng, kernel, "int8", [-1])
    expected = getattr(exact, name)(exact.steps(x), exact.steps(kernel), **options)
    assert_accumulates(partial(getattr(quant, name), **options), x, kernel, expected, platform)


@pytest.mark.parametrize("bands", [2, 3, 11])
@pytest.mark.parametrize(("platform", "limit"), [("cpu", "BAND_BYTES"), ("cuda", "GPU_BAND_BYTES")])
@pytest.mark.slow
def test_a_convolution_in_bands_accumulates_exactly(rng, monkeypatch, platform, limit, bands):
    monkeypatch.setattr(thresholds, limit, 2 * 11 * 5 * 72 // bands + 1)
    x, kernel = codes(rng, (2, 22, 5, 8), "uint8", [-4]), codes(rng, (3, 3, 8, bands + 4))
    options = {"strides": (2, 1), "padding": "same", "dilation": (2, 1)}
    expected = exact.conv(exact.steps(x), exact.steps(kernel), **options)
    assert_accumulates(partial(quant.conv, **options), x, kernel, expected, platform)


@pytest.mark.parametrize(("mapped", "groups"), [(False, 1), (True, 1), (False, 4)])
def test_a_large_convolution_holds_no_patch_for_every_window(rng, mapped, groups):
    x, kernel = codes(rng, (32, 128, 128, 16)), codes(rng, (5, 5, 16 // groups, 4 * groups))

    def layer(values):
        q = quant.QArray(values, quant.QParams(1, 3))
        return quant.conv(q, kernel, padding="same", groups=groups, out=UNIT).values

    compiled = jax.jit(jax.vmap(layer) if mapped else layer).lower(x.values).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < (4 + groups) * x.size


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(("channels", "size"), [(3, 6), (16, 6), (32, 6), (32, 96)])
@pytest.mark.slow
def test_patches_of_a_split_batch_stay_on_their_devices(rng, kind, channels, size):
    x, kernel = codes(rng, (2, 4, size, size, channels)), codes(rng, (3, 3, channels, 12))
    out, mesh = quant.QParams(4096, 0), helpers.mesh(kind, a=2, b=2)

    @jax.jit
    def layer(values):
        return quant.conv(quant.QArray(values, x.params), kernel, padding="same", out=out).values

    split = jax.device_put(x.values, NamedSharding(mesh, PartitionSpec("a", "b")))
    compiled = layer.lower(split).compile()
    assert helpers.collectives(compiled) == []
    helpers.assert_same(compiled(split), layer(x.values))


def test_the_longest_sum_is_exact_and_one_more_term_is_refused():
    def extreme(terms):
        return quant.QArray(np.full(terms, 255, np.uint8), quant.QParams(1, 0, np.uint8))

    assert quant.matmul(extreme(33025), extreme(33025), 7 - 33025 * 255**2, out=UNIT).values == 7
    with pytest.raises(ValueError, match=r"overflow int32.*at most 33025 terms"):
        quant.matmul(extreme(33026), extreme(33026))
    centered = quant.QArray(np.full(131071, -128, np.int8), UNIT)
    assert quant.matmul(centered, centered, 7 - 131071 * 128**2, out=UNIT).values == 7


def test_huge_biases_saturate_instead_of_wrapping():
    a, b = quant.QArray([[100]], UNIT), quant.QArray([[100, -100, 1]], UNIT)
    layer = partial(quant.matmul, out=quant.QParams(2.0**25, 0))
    bias = np.int32([2**31 - 1, -(2**31), 2**30 + 2**29])
    constant = jax.jit(lambda a: layer(a, b, bias))(a)
    for y in (layer(a, b, bias), constant, layer(a, b, [np.inf, -1e20, 1.5 * 2**30])):
        assert y.values.tolist() == [[64, -64, 48]]
    assert quantize_bias([np.nan, 2.5, -2.5], 0.5, 2, "tflite_micro").tolist() == [0, 3, -3]


def test_bias_takes_its_value_from_the_codes_and_its_gradient_to_the_real():
    a, b = quant.QArray([[1], [2]], UNIT), quant.QArray([[3]], UNIT)

    def total(real):
        return quant.matmul(a, b, Bias(np.int32([5]), real), out=UNIT).dequantize().sum()

    value, gradient = jax.jit(jax.value_and_grad(total))(np.float32([-99]))
    assert (value, gradient.tolist()) == (19, [2])


@given(st.integers(0, 2**32))
def test_a_calibrated_result_is_within_a_step_of_the_float_op(seed):
    rng = np.random.default_rng(seed)
    x, w = (np.float32(rng.normal(size=(6, 6)) * 10 ** rng.uniform(-3, 3)) for _ in range(2))
    a, b = quant.quantize(x, dtype=np.uint8), quant.quantize(w, axis=1, symmetric=True)
    x, w = np.float64(a.dequantize()), np.float64(b.dequantize())
    for y, expected in [
        (quant.matmul(a, b, activation="relu"), np.maximum(x @ w, 0)),
        (quant.sub(a, b), x - w),
        (quant.mul(a, b), x * w),
    ]:
        assert y.values.dtype == np.uint8
        assert (abs(np.float64(y.dequantize()) - expected) <= 1.01 * y.scale).all()


def test_fused_multiply_add_rounds_once(rng):
    code = np.float32(rng.uniform(-128, 256, 3000))
    factor = np.float32(rng.uniform(0.5, 1, 3000) * 2.0 ** rng.integers(-8, 8, 3000))
    addend = np.float32(rng.normal(size=3000) * 2.0 ** rng.integers(-60, 12, 3000))
    code[::2] = 3  # The product is then often a tie, which a tiny addend must break.
    results = np.asarray(jax.jit(multiply_add)(code, factor, addend))
    for y, n, r, c in zip(results, code, factor, addend, strict=True):
        true = Fraction(float(n)) * Fraction(float(r)) + Fraction(float(c))
        near = [y, *np.nextafter(y, np.float32([-np.inf, np.inf]))]
        own, *others = (abs(Fraction(float(value)) - true) for value in near)
        assert own <= min(others)


def net(x, kernel, depthwise, dense, bias, scale=0.05):
    params, weights = quant.QParams(0.05, -3), quant.QParams(0.02, 0)
    x = quant.quantize(x, params)
    kernel, depthwise, dense = (quant.quantize(w, weights) for w in (kernel, depthwise, dense))
    y = quant.conv(x, kernel, bias, padding="same", activation="relu6", out=params)
    y = quant.depthwise_conv(y, depthwise, activation="relu", out=params)
    return quant.matmul(y, dense, out=quant.QParams(scale, 0)).dequantize()


def net_arguments(rng):
    shapes = (2, 5, 4), (3, 4, 6), (2, 6, 1), (6, 7), (6,)
    return [np.float32(rng.normal(size=shape)) for shape in shapes]


def float_products(f, *args):
    text = jax.jit(f).lower(*args).compile().as_text()
    return re.findall(r"= f32\[([\d,]*)\]\S* (?:dot|convolution)\(", text)


def test_inference_holds_no_float_twin(rng):
    assert float_products(net, *net_arguments(rng)) == []


def test_training_runs_no_float_product_forward(rng):
    """Even where the result's scale is learned, only the two transposes remain."""

    def loss(x, w, scale):
        a, b = quant.quantize(x, UNIT), quant.quantize(w, UNIT)
        y = quant.matmul(a, b, activation="relu6", out=quant.QParams(scale, 0))
        return (y.dequantize() ** 2).sum()

    x, w = np.ones((40, 50), np.float32), np.ones((50, 60), np.float32)
    shapes = float_products(jax.grad(loss, (0, 1, 2)), x, w, 0.5)
    assert sorted(np.prod([*map(int, s.split(","))]) for s in shapes) == [40 * 50, 50 * 60]


def test_gradients_follow_the_real_result_and_not_its_code():
    """Both -0.25 and 0.25 round to zero, but only the positive one passes a relu."""

    def layer(x, bias, scale):
        a, b = quant.quantize(x, quant.QParams(0.25, 0)), quant.QArray([[1]], UNIT)
        y = quant.matmul(a, b, bias, activation="relu", out=quant.QParams(scale, 120))
        return y.dequantize()[:, 0]

    x = np.float32([[-0.5], [0], [2], [30]])
    dx, dbias, dscale = jax.jit(jax.jacrev(layer, (0, 1, 2)))(x, 0.25, 1.0)
    assert np.diag(dx[..., 0]).tolist() == dbias.tolist() == [0, 1, 1, 0]
    assert dscale.tolist() == [0, -0.25, -0.25, 7]


def test_grouped_conv_has_the_float_derivative_to_second_order(rng):
    options = {"groups": 2, "strides": 2, "padding": 1, "dilation": 2}
    x, kernel = (np.float32(rng.integers(-3, 4, shape)) for shape in [(2, 2, 7, 4), (2, 2, 6)])
    weights = np.float32(rng.normal(size=(2, 2, 4, 6)))

    def integer(x, kernel):
        operands = (quant.quantize(v, UNIT) for v in (x, kernel))
        return quant.conv(*operands, **options, out=UNIT).dequantize()

    def derivatives(f):
        gradient = jax.grad(lambda x, k, w: (f(x, k) ** 2 * w).sum(), (0, 1))
        per_example = jax.vmap(gradient, (0, None, 0))(x, kernel, weights)
        return jax.jvp(partial(gradient, w=weights), (x, kernel), (x, 3 * kernel)), per_example

    actual = jax.jit(partial(derivatives, integer))()
    expected = jax.jit(partial(derivatives, partial(exact.conv, **options, xp=jnp)))()
    helpers.assert_near(actual, expected)


def test_a_pointwise_conv_has_the_float_gradients(rng):
    options = {"strides": 2, "padding": 1}
    x, kernel = (np.float32(rng.integers(-2, 3, shape)) for shape in [(2, 5, 4, 8), (1, 1, 8, 9)])

    def integer(x, kernel):
        operands = (quant.quantize(v, UNIT) for v in (x, kernel))
        return quant.conv(*operands, **options, out=UNIT).dequantize()

    def gradients(f):
        return jax.jit(jax.grad(lambda x, k: (f(x, k) ** 2).sum(), (0, 1)))(x, kernel)

    helpers.assert_near(gradients(integer), gradients(partial(exact.conv, **options, xp=jnp)))


def test_constant_parameters_stay_out_of_the_graph(rng):
    x, kernel = codes(rng, (2, 9, 4)), quant.QArray(np.ones((3, 4, 5), np.int8), UNIT)

    def layer(values):
        y = quant.conv(quant.QArray(values, x.params), kernel, np.int32([1] * 5), out=UNIT)
        assert isinstance(y.scale, np.ndarray)
        assert len(jax.tree.leaves(y)) == 3
        return y.values

    assert "ratio" not in str(jax.make_jaxpr(layer)(x.values))


# The narrower convolution already has more patches than one band holds.
@pytest.mark.parametrize(("name", "narrow"), [("conv", 601), ("depthwise_conv", 201)])
def test_a_large_window_costs_no_more_code_or_memory(rng, name, narrow):
    def cost(width):
        f = jax.jit(partial(getattr(quant, name), padding="same", out=UNIT))
        compiled = f.lower(codes(rng, (4000, 4)), codes(rng, (width, 4, 2))).compile()
        return len(compiled.as_text().splitlines()), compiled.memory_analysis().temp_size_in_bytes

    assert np.less(cost(10 * narrow), 2 * np.array(cost(narrow))).all()


@pytest.mark.parametrize("name", ["conv", "depthwise_conv", "matmul"])
@pytest.mark.slow
def test_linear_ops_train_under_strict_promotion(rng, name):
    x, bias = np.float32(rng.normal(size=(2, 4, 8))), np.float32(rng.normal(size=24))
    shape = {"conv": (3, 8, 24), "depthwise_conv": (3, 8, 3), "matmul": (8, 24)}[name]
    kernel = np.float32(rng.normal(size=shape))

    def loss(x, kernel, bias):
        operands = quant.quantize(x), quant.quantize(kernel, axis=-1)
        return getattr(quant, name)(*operands, bias, out=UNIT).dequantize().sum()

    step = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        strictly = step(x, kernel, bias)
    helpers.assert_same(strictly, step(x, kernel, bias))


def test_bad_operands_are_named(rng):
    a, per_channel = codes(rng, (3, 3)), codes(rng, (3, 3), varying=[-1])
    other = quant.QParams(1, 0, runtime="onnxruntime")
    for error, match, call in [
        (TypeError, "add: `b` must be a QArray", lambda: quant.add(a, 1.0)),
        (ValueError, "mul: all parameters must name one", lambda: quant.mul(a, a, out=other)),
        (
            ValueError,
            "`a` must not vary along axis 1",
            lambda: quant.matmul(per_channel, a, out=a.params),
        ),
        (TypeError, "got dtype int8", lambda: quant.matmul(a, a, np.int8(1))),
        (TypeError, "got a QArray", lambda: quant.matmul(a, a, a)),
        (ValueError, "must fit int32", lambda: quant.matmul(a, a, [2**31])),
    ]:
        with pytest.raises(error, match=match):
            call()
