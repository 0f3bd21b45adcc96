"""Dense layers and convolutions of int16 codes, against the live runtimes."""

from fractions import Fraction

import jax
import numpy as np
import pytest

import quant
from quant import QArray
from quant._arithmetic import rescaling
from quant._arithmetic.ratios import ratio64
from quant._arithmetic.rescaling import LIMIT
from quant._arithmetic.wide import Wide
from tests.helpers import run_lowering
from tests.quant.ops import exact
from tests.quant.ops.int16 import (
    INT16,
    assert_codes,
    codes,
    live,
    params,
    runtimes,
    scales,
)
from tests.quant.ops.live import TFLITE, random_codes
from tests.quant.oracles import constant


def weighted(rng, runtime, x_shape, w_shape, bias_dtype, trial):
    """A layer's operands, with the channels last. Half have a ratio that makes ties common."""
    x, w = codes(rng, x_shape), random_codes(rng, w_shape, np.int8)
    x_scale, channels = scales(rng, -14, -6), w_shape[-1]
    w_scale = scales(rng, -14, 1, channels)
    w_scale[::2] = 2.0 ** rng.integers(-12, 2, len(w_scale[::2])) * rng.choice([1, 1.5])
    out = params(x_scale if trial % 2 else x_scale * scales(rng, -1, 1), runtime)
    bias = None
    if bias_dtype is not None:
        bias = np.int64(rng.uniform(-9000, 9000, channels) / w_scale).astype(bias_dtype)
    if bias_dtype == np.int64:  # Channels whose bias needs both words.
        w_scale[:4] *= 2.0**-16
        bias[:4] <<= 16
    w = QArray(w, params(w_scale, runtime, dtype=np.int8))
    return QArray(x, params(x_scale, runtime)), w, bias, out


def stored_bias(bias, x, w):
    return [] if bias is None else [constant(bias, x.scale * np.ravel(w.scale))]


@runtimes
@pytest.mark.parametrize("bias_dtype", [np.int64, np.int32, None])
def test_dense(runtime, bias_dtype, rng):
    for trial in range(6):
        x, w, bias, out = weighted(rng, runtime, (60, 9), (9, 70), bias_dtype, trial)
        weights = constant(np.asarray(w.values).T, w.scale)
        constants = [weights, *(stored_bias(bias, x, w) or [None])]
        y = quant.matmul(x, w, bias, out=out)
        assert_codes(y, live("FULLY_CONNECTED", [x], out, y.shape, constants))
        assert_codes(y[:1], live("FULLY_CONNECTED", [x[:1]], out, (1, 70), constants))


@pytest.mark.slow
@pytest.mark.parametrize("runtime", TFLITE[:2])
def test_dense_with_int16_weights(runtime, rng):
    x, w = codes(rng, (50, 40)), random_codes(rng, (40, 30), INT16)
    for bias in rng.integers(-(2**33), 2**33, 30), np.int32(rng.integers(-(2**30), 2**30, 30)):
        a, b = (QArray(v, params(scales(rng, -12, -11), runtime)) for v in (x, w))
        out = params(scales(rng, -5, -3), runtime)
        constants = [constant(w.T, b.scale), *stored_bias(bias, a, b)]
        y = quant.matmul(a, b, bias, out=out)
        assert_codes(y, live("FULLY_CONNECTED", [a], out, y.shape, constants))


def check_conv(rng, runtime, bias_dtype, groups):
    options = {"strideH": 2, "strideW": 1, "padding": "SAME", "fusedActivationFunction": "RELU6"}
    for trial in range(6):
        x, w, bias, out = weighted(
            rng, runtime, (1, 9, 8, 4), (3, 2, 4 // groups, 40), bias_dtype, trial
        )
        weights = constant(np.moveaxis(np.asarray(w.values), -1, 0), w.scale)
        constants = [weights, *stored_bias(bias, x, w)]
        if groups == 1 and bias_dtype == np.int64:
            y = quant.conv(x, w, bias, (2, 1), "same", activation="relu6", out=out)
        else:
            y = quant.conv(x, w, bias, (2, 1), "same", groups=groups, out=out)
            options["fusedActivationFunction"] = "NONE"
        assert_codes(y, live("CONV_2D", [x], out, y.shape, constants, **options))


@pytest.mark.parametrize(
    ("runtime", "bias_dtype"), [("litert_reference", np.int64), ("litert_xnnpack", np.int32)]
)
def test_conv(runtime, bias_dtype, rng):
    check_conv(rng, runtime, bias_dtype, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "bias_dtype", "groups"),
    [
        ("litert_reference", np.int32, 1),
        ("litert_xnnpack", np.int64, 1),
        ("litert_xnnpack", np.int32, 2),
        *[("tflite_micro", dtype, 1) for dtype in (np.int64, np.int32, None)],
    ],
)
def test_other_convs(runtime, bias_dtype, groups, rng):
    check_conv(rng, runtime, bias_dtype, groups)


@runtimes
def test_depthwise_conv(runtime, rng):
    options = {"strideH": 1, "strideW": 1, "padding": "SAME", "depthMultiplier": 2}
    for trial in range(6):
        x, w, bias, out = weighted(rng, runtime, (1, 9, 8, 20), (1, 2, 2, 40), np.int64, trial)
        constants = [constant(np.asarray(w.values), w.scale, axis=3), *stored_bias(bias, x, w)]
        kernel = w.reshape(2, 2, 20, 2)
        y = quant.depthwise_conv(x, kernel, bias, padding="same", out=out)
        assert_codes(y, live("DEPTHWISE_CONV_2D", [x], out, y.shape, constants, **options))


def test_sums_past_int32_with_zero_points_and_constant_scales(rng):
    x, w = np.full((3, 3000), 2**15 - 1, INT16), random_codes(rng, (3000, 8), np.uint8)
    x[1], x[2], w[:, 0], w[:, 1] = -(2**15), random_codes(rng, 3000, INT16), 0, 255
    total = (np.int64(x) + 20001) @ (np.int64(w) - 100)
    assert abs(total).max() > 2**34
    ratio, bias = np.float32(1.1e-6), rng.integers(-(2**31), 2**31, 8)
    mantissa, exponent = np.frexp(np.float64(ratio))
    high = (np.array(total + bias, object) * int(mantissa * 2**31) + 2**30) >> 31
    expected = {
        "litert_reference": exact.away((total + bias) * np.float64(ratio)),
        "tflite_micro": exact.away(np.int64(high) * 2.0**exponent),
    }
    for runtime, steps in expected.items():
        w_params, out = params(ratio, runtime, 100, np.uint8), params(1, runtime, 7)

        def layer(x, runtime=runtime, w_params=w_params, out=out):
            a = QArray(x, params(1, runtime, -20001))
            return quant.matmul(a, QArray(w, w_params), np.int32(bias), out=out)

        assert_codes(jax.jit(layer)(x), np.clip(steps + 7, -(2**15), 2**15 - 1).astype(INT16))


def test_the_float64_rule_needs_no_float64(rng):
    """The words that an accelerator multiplies, around ties and far outside the codes."""
    a, b, c = scales(rng, -20, 0, (3, 4000))
    c[:2000], b[:2000] = a[:2000] * np.float32(3), 2.0 ** rng.integers(-34, 0, 2000)
    ratio = np.float64(a) * b / c
    x = np.int64(np.clip((rng.integers(-40000, 40000, 4000) + 0.5) / ratio, -(2**52), 2**52))
    x += rng.integers(-1, 2, 4000) * rng.integers(0, 2, 4000)
    x[-100:] = rng.integers(-(2**52), 2**52, 100) >> rng.integers(0, 53, 100)
    expected = exact.away(np.clip(x * ratio, -LIMIT, LIMIT))
    unrounded = [
        int(abs(n * Fraction(r)) + Fraction(1, 2)) for n, r in zip(x.tolist(), ratio, strict=True)
    ]
    assert (np.minimum(unrounded, LIMIT) != abs(expected)).any()
    words = Wide(np.int32(x >> 32), x.astype(np.uint32))
    for platform in "cpu", "tpu":
        y = run_lowering(rescaling._wide_times_float64, platform, *words, *ratio64(a, b, c))
        np.testing.assert_array_equal(y, expected)
