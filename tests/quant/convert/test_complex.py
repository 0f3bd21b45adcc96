"""Complex numbers: rotary embeddings and Fourier transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import quant
from tests.quant.convert.checking import assert_faithful, batch, layers, weights

pytestmark = pytest.mark.slow

X = batch(6, 2, 8)
ANGLES = np.float32(np.outer(np.arange(20), 100 ** -np.linspace(0, 1, 4)))
PHASES = np.exp(1j * ANGLES).astype(np.complex64)
POSITIONS = np.arange(16, dtype=np.int32) % 14


def pairs(x):
    x = x.reshape(*x.shape[:-1], -1, 2)
    return lax.complex(x[..., 0], x[..., 1])


def unpaired(z):
    return jnp.stack([z.real, z.imag], -1).reshape(*z.shape[:-1], -1)


def halves(x, _):
    a, b = jnp.split(x, 2, -1)
    z = (a + 1j * b) * jnp.exp(-1j * ANGLES[3:9, None]).conj()
    return jnp.concatenate([jnp.real(z), jnp.imag(z)], -1)


def from_a_position(x, start):
    return unpaired(pairs(x) * lax.dynamic_slice_in_dim(PHASES, start, 6)[:, None])


ROTARY = {
    "pairs": lambda x, _: unpaired(pairs(x) * PHASES[:6, None]),
    "halves": halves,
    "a view": lambda x, _: (x.view(jnp.complex64) * PHASES[:6, None]).view(jnp.float32),
    "looked up": lambda x, i: unpaired(pairs(x) * jnp.asarray(PHASES)[i][:, None, None]),
    "taken": lambda x, i: unpaired(pairs(x) * jnp.take(PHASES, i, 0)[:, None, None]),
    "sliced": jax.vmap(from_a_position),
    "from angles": lambda x, i: unpaired(
        pairs(x) * jnp.exp(1j * (i[:, None, None, None] * ANGLES[1]))
    ),
    "computed": lambda x, i: unpaired(pairs(x) * jnp.exp(1j * i[:, None, None, None] * ANGLES[1])),
}


@pytest.mark.parametrize("name", ROTARY)
def test_rotary_embeddings(name, tmp_path):
    model = quant.convert(ROTARY[name], [(X, POSITIONS)], precision="int8")
    inputs, has_floats = (X, POSITIONS), name in ("computed", "from angles")
    assert_faithful(model, ROTARY[name], inputs, tmp_path / "model.tflite", 30, has_floats)
    assert not model.weights()


def recurrence(x):
    def step(state, x):
        return (state := 0.8 * PHASES[1] * state + x), state

    z = pairs(x[:, :, 0]).swapaxes(0, 1)
    return abs(lax.scan(step, jnp.zeros_like(z[0]), z)[1]).swapaxes(0, 1)


def test_arithmetic_and_transforms_are_exact_in_floats():
    def fn(x):
        z, long = pairs(x), jnp.tile(x.reshape(len(x), -1), 11)[:, :1000] * np.arange(1000) / 1e3
        results = [
            z**2 / (z.conj() + 9),
            jnp.exp(z).sum(1) @ PHASES[:4],
            lax.complex(x, 1.0) * jnp.angle(z[..., :1]),
            jnp.fft.fft(z, axis=1),
            jnp.fft.ifft(x, n=5, norm="ortho"),
            jnp.fft.rfft(x, n=11),
            jnp.fft.rfft2(x, axes=(1, 3)),
            jnp.fft.irfft(z) + jnp.fft.irfft(z, n=7)[..., :6],
            jnp.fft.irfft2(z, axes=(1, 3)),
            jnp.fft.rfft(long),
            jnp.fft.irfft(jnp.fft.rfft(long, 1024) * 1j),
            recurrence(x),
        ]
        return [jnp.stack([y.real, y.imag], -1) for y in results]

    model = quant.convert(fn, [X], precision="float32")
    for got, want in zip(model(X[8:]), fn(X[8:]), strict=True):
        assert quant.compare(got, want).sqnr_db > 90


@pytest.mark.parametrize("length", [64, 4096])
def test_a_spectrum_is_small_and_never_trains(length, tmp_path):
    def fn(x):
        return abs(jnp.fft.rfft(x)) ** 2

    x = batch(length)
    model = quant.convert(fn, [x], precision="int8")
    assert_faithful(model, fn, [x], path := tmp_path / "model.tflite", 22)
    assert "SQRT" not in layers(model) and not model.weights()
    assert path.stat().st_size < 50_000


def test_log_mel_bands(tmp_path):
    window, bands = np.hanning(100), abs(weights(65, 10))
    frames = 40 * np.arange(48)[:, None] + np.arange(100)

    def fn(x):
        spectrum = jnp.fft.rfft(x[:, frames] * window, 128)
        return jnp.log((spectrum.real**2 + spectrum.imag**2) @ bands + 1e-6)

    x = batch(2000)
    model = quant.convert(fn, [x])
    assert_faithful(model, fn, [x], tmp_path / "model.tflite", 25, has_floats=True)
    assert [w.shape for w in model.weights().values() if w.ndim > 1] == [(10, 65)]


def test_other_ways_to_cut_frames():
    def fn(x):
        frames = jax.vmap(lambda i: lax.dynamic_slice_in_dim(x, i, 16, 1), 0, 1)(8 * jnp.arange(5))
        return abs(jnp.fft.rfft(frames)), abs(jax.scipy.signal.stft(x, nperseg=16)[2])

    model = quant.convert(fn, [x := batch(64)], precision="float32")
    for got, want in zip(model(x), fn(x), strict=True):
        assert quant.compare(got, want).sqnr_db > 90


@pytest.mark.parametrize(
    ("fn", "match"),
    [
        (jnp.fft.rfft, "must be real, got complex"),
        (lambda x: abs(jnp.log(pairs(x)) * 2), "convert `jnp.log` at .* `real` and `imag` parts"),
        (lambda x: abs(jnp.fft.fft(x, 4099)), "convert `jnp.fft.fft` at .* a power of two"),
        (lambda x: abs(jnp.fft.fft(x, axis=0)), "convert `jnp.fft.fft` at .* the batch axis"),
    ],
)
def test_refusals(fn, match):
    with pytest.raises(ValueError, match=match):
        quant.convert(fn, [X])
