"""Fourier transforms and complex tensors, against LiteRT and NumPy."""

import pickle

import jax
import numpy as np
import pytest

import quant
from tests.quant.oracles import Op, Tensor, build_tflite, constant, run_tflite


def chain(x, *steps):
    """The ops that apply each `(name, other operands, dtype, options)` to the last one's result."""
    ops = []
    for name, others, dtype, options in steps:
        operands = [t if isinstance(t, Tensor) else constant(t) for t in others]
        ops.append(Op(name, [x, *operands], [x := Tensor((), dtype)], **options))
    return ops


def transform(shape, lengths):
    return build_tflite(chain(Tensor(shape, np.float32), ("RFFT2D", [lengths], np.complex64, {})))


def spectrogram(window):
    """Some bins of 3 frames, as TensorFlow lowers `abs(rfft(frames * window))`."""
    steps = [
        ("MUL", [constant(window, name="window")], np.float32, {}),
        ("EXPAND_DIMS", [-2], np.float32, {}),
        ("RFFT2D", [[1, 8]], np.complex64, {}),
        ("SQUEEZE", [], np.complex64, {"squeezeDims": [-2]}),
        ("STRIDED_SLICE", [[0, 0, 1], [1, 3, 5], [1, 1, 1]], np.complex64, {}),
        ("COMPLEX_ABS", [], np.float32, {}),
    ]
    return build_tflite(chain(Tensor((1, 3, 6), np.float32), *steps))


@pytest.mark.parametrize("lengths", [[1, 8], [4, 2], [2, 4], [8, 16]])
def test_lengths_pad_and_crop_as_in_litert(lengths, rng):
    data, x = transform((1, 3, 5), lengths), np.float32(rng.normal(size=(3, 3, 5)))
    (expected,) = run_tflite(data, [x], one_by_one=True)
    np.testing.assert_allclose(quant.tflite.load(data)(x), expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("runtime", ["litert_reference", "litert_xnnpack"])
def test_every_layer_of_complex_numbers_matches_litert(runtime, rng):
    z = Tensor((1, 4, 6), np.complex64)
    turns = np.complex64(np.exp(1j * np.arange(6)))
    steps = [
        *((name, [], np.float32, {}) for name in ("COMPLEX_ABS", "REAL", "IMAG", "CAST")),
        *(("CAST", [], dtype, {}) for dtype in (np.int32, np.bool_, np.complex64)),
        ("RESHAPE", [[1, 24]], np.complex64, {}),
        ("EXPAND_DIMS", [1], np.complex64, {}),
        ("TRANSPOSE", [[0, 2, 1]], np.complex64, {}),
        ("SLICE", [[0, 1, 1], [1, 2, 3]], np.complex64, {}),
        ("TILE", [[1, 1, 2]], np.complex64, {}),
        ("BROADCAST_TO", [[1, 2, 4, 6]], np.complex64, {"version": 2}),
        ("MUL", [turns], np.complex64, {}),
    ]
    ops = [op for step in steps for op in chain(z, step)]
    ops += chain(z, ("IMAG", [], np.float32, {}), ("CAST", [], np.complex64, {}))
    data, x = build_tflite(ops), np.complex64(rng.integers(-4, 5, (2, 4, 6, 2)) @ [0.75, 1j])
    expected = run_tflite(data, [x], runtime, one_by_one=True)
    for got, want in zip(quant.tflite.load(data, runtime)(x), expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6, strict=True)


def test_a_spectrogram_trains_and_is_saved(rng, tmp_path):
    window, direction = np.float32(rng.normal(size=(2, 6)))
    model = pickle.loads(pickle.dumps(quant.tflite.load(spectrogram(window))))
    x = np.float32(rng.normal(size=(2, 3, 6)))
    x[0, 0] = 0  # A silent frame must not make the gradient NaN.

    def in_numpy(by):
        return abs(np.fft.rfft(np.float64(x) * (window + by * np.float64(direction)), 8))[..., 1:]

    gradient = jax.jit(jax.grad(lambda w: model.with_weights(w)(x).sum()))(model.weights())
    slope = (in_numpy(1e-6) - in_numpy(-1e-6)).sum() / 2e-6
    np.testing.assert_allclose(gradient["window"] @ direction, slope, rtol=1e-4)

    tuned = model.with_weights({"window": window + direction})
    quant.tflite.save(tuned, tmp_path / "tuned.tflite")
    (saved,) = run_tflite((tmp_path / "tuned.tflite").read_bytes(), [x], one_by_one=True)
    np.testing.assert_allclose(saved, in_numpy(1), atol=1e-5)
    np.testing.assert_allclose(jax.vmap(tuned)(x[:, None])[:, 0], saved, atol=1e-5)


@pytest.mark.slow
def test_a_report_compares_complex_tensors(rng):
    model = quant.tflite.load(spectrogram(np.ones(6, np.float32)))
    report = model.report(np.float32(rng.normal(size=(2, 3, 6))))
    assert len(report) == 6 and all(entry.max_error < 1e-5 for entry in report.values())


@pytest.mark.parametrize(
    ("shape", "lengths", "cause"),
    [
        ((2, 8), [1, 6], "powers of two"),
        ((2, 8), [2, 1], "the second at least 2"),
        ((2, 8), [8], "must be 2 numbers"),
        ((2, 8), [2**30, 2**30], "absurd shape"),
        ((8,), [1, 8], "at least 2 axes"),
    ],
)
def test_bad_transforms_are_refused(shape, lengths, cause):
    with pytest.raises(ValueError, match=f"RFFT2D: .*{cause}"):
        quant.tflite.load(transform(shape, lengths))


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("ADD", {}, "not supported: ADD from complex64"),
        ("MUL", {"fusedActivationFunction": "RELU"}, "a fused activation of complex numbers"),
    ],
)
def test_what_litert_lacks_for_complex_numbers_is_refused(name, options, cause):
    z = Tensor((1, 4), np.complex64)
    with pytest.raises(ValueError, match=cause):
        quant.tflite.load(build_tflite(chain(z, (name, [z], np.complex64, options))))
