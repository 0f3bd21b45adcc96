"""An odd number of values or of short rows, of which a CPU computes the last few apart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
from tests import helpers

ROWS = 11_015
SCALES = np.float32([0.5, 0.25, 1])
each_shape = pytest.mark.parametrize("shape", [(33_005,), (ROWS, 3), (1, ROWS, 3)], ids=str)


@each_shape
@pytest.mark.parametrize("runtime", ["litert_reference", "litert_xnnpack", "onnxruntime"])
def test_elementwise_ops_whose_results_need_no_rounding(rng, shape, runtime):
    def params(scale, zero_point):
        return quant.QParams(scale, zero_point, runtime=runtime)

    m, n = rng.integers(-60, 60, (2, *shape))
    a, b = quant.QArray(np.int8(m + 3), params(1.0, 3)), quant.QArray(np.int8(n), params(0.5, 0))
    out = params(0.5, -5)

    def results(a, b):
        binary = [op(a, b, out=out) for op in (quant.add, quant.sub, quant.mul)]
        return [q.values for q in (*binary, quant.requantize(a, out))]

    steps = 2 * m + n, 2 * m - n, m * n, 2 * m
    expected = [np.int8(np.clip(x - 5, -128, 127)) for x in steps]
    helpers.assert_same(results(a, b), expected)
    helpers.assert_same(jax.jit(results)(a, b), expected)


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.int8, jnp.int16])
@pytest.mark.parametrize("scale", [SCALES[0], SCALES, np.resize(SCALES, (ROWS, 1))], ids=np.ndim)
def test_quantizing_and_its_gradient(rng, dtype, scale):
    x = 40 * rng.standard_normal((ROWS, 3), np.float32)
    params = quant.QParams(scale, 0, dtype, runtime="onnxruntime")
    steps = np.rint(x / scale)
    codes = np.clip(steps, jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    helpers.assert_same(quant.quantize(x, params).values, codes.astype(dtype))
    for f in quant.fake_quantize, lambda x, params: quant.quantize(x, params).dequantize():
        real, pull = jax.vjp(lambda x, f=f: f(x, params), x)
        np.testing.assert_array_equal(real, codes * scale)
        np.testing.assert_array_equal(pull(x)[0], np.where(codes == steps, x, 0))


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float4_e2m1fn])
def test_quantizing_to_floats(rng, dtype):
    x = np.float32(rng.uniform(-3, 3, (ROWS, 3)))
    codes = quant.quantize(x, quant.QParams(0.5, 0, dtype)).values
    np.testing.assert_array_equal(np.float32(codes), np.float32((2 * x).astype(dtype)))


def test_apply_keeps_the_rows_apart_through_a_fake_quantizer(rng):
    x = rng.standard_normal((ROWS, 3), np.float32)
    q = quant.quantize(x, axis=0)
    result = quant.apply(lambda x: quant.fake_quantize(x, quant.QParams(0.05, 0)), q)
    assert result.params.scale.shape == (ROWS, 1)


@each_shape
def test_compare_counts_the_last_value(rng, shape):
    want = rng.standard_normal(shape, np.float32)
    got = want.copy()
    got.flat[-1] += 50
    report = quant.compare(got, want)
    got, want = np.float64(got).ravel(), np.float64(want).ravel()
    norm = np.linalg.norm
    expected = 50, 20 * np.log10(norm(want) / 50), got @ want / (norm(got) * norm(want))
    np.testing.assert_allclose([report.max_error, report.sqnr_db, report.cosine], expected, 1e-5)
