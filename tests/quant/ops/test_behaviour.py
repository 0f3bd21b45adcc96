"""What no runtime can judge: per-channel parameters, calibration, edge cases and lowerings."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import export
from jax.sharding import NamedSharding, PartitionSpec

import quant
import xops
from quant._ops.elementwise import activations
from tests import helpers
from tests.quant.ops import live

SCALES, ZERO_POINTS = np.float32([0.02, 0.11]), np.int32([-20, 90])


def every_op(x):
    """The codes of each op whose arithmetic depends on the runtime, for images `x`."""
    out = quant.QParams(1 / 128, 0, runtime=x.params.runtime)
    results = [
        quant.mean(x, (1, 2), out=out),
        quant.softmax(x, 2),
        quant.avg_pool(x, (5, 4), 2, "same"),
        quant.resize(x, (7, 9)),
        activations.leaky_relu(x, 0.1, out),
    ]
    return [result.values for result in results]


@pytest.mark.parametrize("runtime", ["litert_reference", "litert_xnnpack", "onnxruntime"])
@pytest.mark.slow
def test_channels_with_their_own_parameters_equal_a_loop_on_every_platform(runtime, rng):
    codes = live.random_codes(rng, (2, 6, 20, 2), "int8")

    def f(codes, scale, zero_point):
        return every_op(quant.QArray(codes, quant.QParams(scale, zero_point, runtime=runtime)))

    one = jax.jit(f)
    loop = [one(codes[..., [i]], SCALES[i], ZERO_POINTS[i]) for i in range(2)]
    expected = [np.concatenate(parts, -1) for parts in zip(*loop, strict=True)]
    args = codes, SCALES, ZERO_POINTS
    helpers.assert_fits_accelerators(helpers.exported(f, "cuda", *args))
    helpers.assert_same(helpers.run_lowering(f, "cuda", *args), expected)


@pytest.mark.parametrize("runtime", ["litert_xnnpack", "onnxruntime"])
@pytest.mark.slow
def test_float_kernels_shard_and_export_and_ignore_x64(runtime, rng):
    codes, params = live.random_codes(rng, (2, 6, 20, 2), "uint8"), live.Grid(0.05, 99)

    def f(codes):
        return every_op(live.qarray(runtime, codes, params))

    (spec,) = export.symbolic_args_specs([codes], ["batch, ..."])
    expected = export.export(jax.jit(f))(spec).call(codes)
    mesh = helpers.mesh(batch=2)
    with jax.set_mesh(mesh), jax.enable_x64(True):
        split = jax.device_put(codes, NamedSharding(mesh, PartitionSpec("batch")))
        compiled = jax.jit(f).lower(split).compile()
        assert helpers.collectives(compiled) == []
        helpers.assert_same(compiled(split), expected)


@hypothesis.given(
    st.floats(2.0**-20, 2.0**20, width=32), st.integers(-128, 127), st.integers(0, 2**32 - 1)
)
def test_calibrated_mean_is_within_a_step_or_two_of_the_true_one(scale, zero_point, seed):
    codes = live.random_codes(np.random.default_rng(seed), (8, 13), "int8")
    actual = quant.mean(quant.QArray(codes, quant.QParams(scale, zero_point)), 1)
    expected = (codes.mean(1) - zero_point) * scale
    assert abs(np.asarray(actual.dequantize()) - expected).max() <= actual.scale * 1.001
    assert np.ptp(np.append(actual.values, actual.zero_point).astype(int)) >= 253


def test_mean_takes_a_symbolic_count(rng):
    def f(codes):
        return quant.mean(quant.QArray(codes, quant.QParams(0.3, 5)), 0, out=out).values

    codes, out = live.random_codes(rng, (7, 50), "int8"), quant.QParams(0.1, 0)
    (spec,) = export.symbolic_args_specs([codes], ["batch, ..."])
    helpers.assert_same(export.export(jax.jit(f))(spec).call(codes), f(codes))


def test_mean_fills_int32_and_refuses_to_overflow_it():
    params = quant.QParams(1.0, -128)

    def f(count):
        return quant.mean(quant.QArray(jnp.full(count, 127, jnp.int8), params), out=params).values

    assert jax.jit(f, static_argnums=0)(8421504) == 127
    with pytest.raises(ValueError, match="mean: at most 8421504 cells"):
        jax.eval_shape(lambda: f(8421505))


def test_avg_pool_of_only_padding_is_real_zero_and_rounding_can_be_chosen():
    x = quant.QArray([[1], [2], [5]], quant.QParams(0.5, 10))
    pooled = quant.avg_pool(x, (2,), padding=2, ceil_mode=True, rounding="floor")
    assert pooled.values[:, 0].tolist() == [10, 1, 5]


def test_softmax_of_enormous_steps_is_one_hot():
    x = quant.QArray([-128, 126, 127], quant.QParams(1e37, 0, runtime="onnxruntime"))
    assert quant.softmax(x).values.tolist() == [-128, -128, 127]


def test_max_pool_returns_indices():
    x = quant.QArray([[1, 7, 7, 2, 3]], quant.QParams(0.5, 10))
    pooled, indices = quant.max_pool(x, (3,), 2, return_indices=True, channels_first=True)
    assert (pooled.values.tolist(), indices.tolist()) == ([[7, 7]], [[1, 2]])


@pytest.mark.parametrize(
    "options",
    [{"size": (9,), "method": "cubic"}, {"size": (2,), "antialias": True}, {"scale": (1.5,)}],
    ids=str,
)
def test_resize_without_a_kernel_rounds_the_float_result(options, rng):
    x = quant.QArray(live.random_codes(rng, (5, 8), "int8") // 2, quant.QParams(0.5, 10))
    error = quant.resize(x, **options).dequantize() - xops.resize(x.dequantize(), **options)
    assert abs(error).max() <= 0.25


def test_nearest_resize_sends_each_gradient_to_the_cell_that_was_copied(rng):
    def f(x):
        q = quant.quantize(x, quant.QParams(1.0, 0, runtime="onnxruntime"))
        return quant.resize(q, (21,), method="nearest", coordinates="half_pixel").dequantize()

    x, cotangent = np.arange(14, dtype=np.float32)[:, None], rng.normal(size=(21, 1))
    y, gradient = jax.jit(lambda x: (f(x), jax.grad(lambda x: (f(x) * cotangent).sum())(x)))(x)
    expected = np.bincount(np.asarray(y, int)[:, 0], cotangent[:, 0], 14)
    helpers.assert_near(gradient[:, 0], expected.astype(np.float32))


def test_pad_quantizes_and_differentiates_its_constant():
    def f(value):
        x = quant.QArray([1], quant.QParams(0.5, 10))
        return quant.pad(x, (2, 1), constant_values=value).dequantize().sum()

    both = jax.jit(jax.value_and_grad(f))
    assert both(1.1) == (3 * 1.0 - 4.5, 3)
    assert both(-np.inf) == (3 * -69.0 - 4.5, 0)


def test_concatenate_gives_no_gradient_to_what_it_clips():
    def f(x):
        first = quant.quantize(x, quant.QParams(0.5, 0, np.uint8))
        second = quant.quantize(-x, quant.QParams(1.0, 128, np.uint8))
        return quant.concatenate([first, second], out=first.params)

    gradient = jax.jit(jax.grad(lambda x: f(x).dequantize() @ jnp.float32([1, 2, 4, 8])))
    assert gradient(jnp.float32([3, -3])).tolist() == [1, -8]


@pytest.mark.parametrize(
    ("arrays", "error", "match"),
    [
        ([], ValueError, "at least one"),
        ([{"shape": (2, 2)}, {"shape": (2, 3)}], ValueError, "differ only along axis 0"),
        ([{}, {"runtime": "onnxruntime"}], ValueError, "one runtime"),
    ],
)
def test_concatenate_refuses_arrays_that_do_not_go_together(arrays, error, match):
    def make(shape=(2,), **options):
        return quant.QArray(np.zeros(shape, np.int8), quant.QParams(1.0, 0, **options))

    with pytest.raises(error, match=f"concatenate: .*{match}"):
        quant.concatenate([make(**options) for options in arrays])


def test_inference_holds_no_float_twin():
    def f(x):
        q = quant.quantize(x, quant.QParams(0.1, 0))
        return activations.tanh(quant.softmax(q), quant.QParams(1 / 128, 0)).dequantize()

    module = jax.jit(f).lower(jnp.zeros((2, 5))).as_text()
    assert "stablehlo.exponential" not in module
    assert "stablehlo.tanh" not in module


def test_a_table_is_filled_once_and_not_by_each_element():
    params = quant.QParams(0.1, 0)
    x = quant.QArray(np.zeros(5000, np.int8), params)
    text = jax.jit(activations.logistic).lower(x, params).compile().as_text()
    assert "f32[256]" in text
    assert not [body for body in text.split("\n\n") if "s32[5000" in body and "f32[256]" in body]
