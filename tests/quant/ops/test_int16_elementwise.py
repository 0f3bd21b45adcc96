"""Elementwise ops on int16 codes, against the live runtimes."""

import operator

import numpy as np
import pytest

import quant
from quant import QArray
from quant._ops.elementwise import activations, add
from quant._ops.elementwise.activations import leaky_relu, relu, relu6
from quant._ops.quantize import quantize_layer
from tests.quant.ops.int16 import (
    EVERY_CODE,
    INT16,
    assert_codes,
    codes,
    live,
    params,
    runtimes,
    scales,
)
from tests.quant.ops.live import random_codes
from tests.quant.oracles import Op, Tensor, build_tflite, run_tflite


@runtimes
@pytest.mark.parametrize(
    ("source", "target"), [("int16", "int16"), ("int16", "int8"), ("int8", "int16")]
)
def test_requantize(runtime, source, target, rng):
    x = EVERY_CODE if source == "int16" else np.int8(EVERY_CODE[:, :256])
    for trial in range(9):
        zeros = (0, 0) if source == target else rng.integers(-128, 128, 2)
        scale, middle = (
            scales(rng, -12, -4),
            8 * (np.dtype(source).itemsize - np.dtype(target).itemsize),
        )
        ratio = scales(rng, middle - 2, middle + 2) if trial % 3 else 2.0 ** (middle + trial // 3)
        q = QArray(x, params(scale, runtime, zeros[0], source))
        out = params(scale * ratio, runtime, zeros[1], target)
        assert_codes(quant.requantize(q, out), live("QUANTIZE", [q], out))


def test_requantize_from_uint8():
    x, out = (
        QArray(np.arange(256, dtype=np.uint8)[None], params(0.3, dtype="uint8", zero_point=9)),
        params(0.002),
    )
    assert_codes(quant.requantize(x, out), live("QUANTIZE", [x], out))


@runtimes
def test_quantize_and_dequantize(runtime, rng):
    for trial in range(20):
        out = params(scales(rng, -14, -2) if trial else 0.25, runtime)
        ties = rng.integers(-33000, 33000, (1, 1007)) >> rng.integers(0, 16, (1, 1007))
        x = np.float32((ties + 0.5) * out.scale)
        x = np.nextafter(x, x + np.float32(rng.integers(-1, 2, x.shape)))
        real, coded = Tensor(x.shape, np.float32), Tensor(x.shape, INT16, out.scale)
        model = build_tflite([Op("QUANTIZE", [real], [coded])])
        q = quantize_layer(x, out)
        assert_codes(q, run_tflite(model, [x], runtime)[0])
        if runtime != "litert_xnnpack":
            assert_codes(quant.quantize(x, out), q.values)
        model = build_tflite([Op("DEQUANTIZE", [coded], [real])])
        np.testing.assert_array_equal(q.dequantize(), run_tflite(model, [q.values], runtime)[0])


@runtimes
@pytest.mark.parametrize("name", ["add", "sub", "mul"])
def test_arithmetic(name, runtime, rng):
    for trial in range(12):
        s = (
            scales(rng, -12, -8, 3)
            if trial % 2
            else np.float32(3e-4 * 2.0 ** rng.integers(0, 3, 3))
        )
        a = QArray(codes(rng, (40, 100)), params(s[0], runtime))
        b = QArray(codes(rng, (40, 1 if name == "sub" else 100)), params(s[1], runtime))
        out = params(
            s[0] * 2.0 ** rng.integers(-2, 2) if name == "mul" and trial % 4 else s[2], runtime
        )
        y = getattr(quant, name)(a, b, activation="relu6" if name == "add" else None, out=out)
        options = {"fusedActivationFunction": "RELU6"} if name == "add" else {}
        assert_codes(y, live(name.upper(), [a, b], out, **options))


@runtimes
@pytest.mark.parametrize("name", ["add", "sub"])
def test_scales_that_are_powers_of_two(name, runtime, rng):
    x, y = random_codes(rng, (2, 1, 2000), INT16)
    layer = getattr(add, f"{name}_layer")
    for first, second in (1, 0.25), (0.5, 1), (1, 1), (1.0005, 0.4998), (1, 0.5005), (1, 2**-15):
        a, b = QArray(x, params(first / 64, runtime)), QArray(y, params(second / 64, runtime))
        out = params(1 / 64, runtime)
        for shifts in True, False:
            expected = live(name.upper(), [a, b], out, potScaleInt16=shifts)
            assert_codes(layer(a, b, None, out, shifts), expected, (first, second, shifts))


@pytest.mark.parametrize("name", ["add", "sub", "mul"])
def test_zero_points_that_litert_refuses_overflow_nothing(name, rng):
    x, y = codes(rng, (2, 4, 500))
    x[0, :2], y[0, :2] = 2**15 - 1, [-(2**15), 2**15 - 1]
    a, b = QArray(x, params(0.01, zero_point=-(2**15))), QArray(y, params(0.009, zero_point=32000))
    out = params(13 if name == "mul" else 0.05, zero_point=-77)
    real = getattr(operator, name)(np.float64(a.dequantize()), np.float64(b.dequantize()))
    error = getattr(quant, name)(a, b, out=out).values - (real / np.float64(out.scale) - 77)
    assert abs(error).max() < 0.8


@runtimes
@pytest.mark.parametrize("name", ["logistic", "tanh"])
def test_sigmoids(name, runtime, rng):
    out = params(2.0**-15, runtime)
    powers = [2.0**-n * near for n in (10, 11, 12, 13) for near in (1, 1.0006, 0.9994, 1.0008)]
    for scale in [*powers, *scales(rng, -20, 2, 12), 32767.5 / 12288 / 2**12, 1e-11, 5.0]:
        x = QArray(EVERY_CODE, params(scale, runtime))
        assert_codes(getattr(activations, name)(x, out), live(name.upper(), [x], out), scale)


@runtimes
def test_rectifiers(runtime, rng):
    for trial in range(8):
        x = QArray(EVERY_CODE, params(scales(rng, -13, -9), runtime))
        out = params(x.scale * (scales(rng, -2, 2) if trial % 2 else 2.0 ** (trial - 2)), runtime)
        assert_codes(relu(x, out), live("RELU", [x], out))
        assert_codes(relu6(x, out), live("RELU6", [x], out))
        assert_codes(leaky_relu(x, 0.3, out), live("LEAKY_RELU", [x], out, alpha=0.3))
