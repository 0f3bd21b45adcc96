"""The parts of U-Nets, detectors, transformers and recurrent networks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import quant
from tests.quant.convert.checking import assert_faithful, batch, layers, weights
from tests.quant.oracles import run_tflite

NHWC = ("NHWC", "HWIO", "NHWC")
TOKEN, GAIN = weights(1, 1, 6, 4) * 2, 1 + weights(4, 4)[0] / 2
CAUSAL = np.tril(np.ones((6, 6), bool))


def pad(x, mode, height=(2, 1), width=(1, 3)):
    return jnp.pad(x, [(0, 0), height, width, (0, 0)], mode)


def up(x, size, strides, padding, **options):
    kernel = weights(*size, 4, 3)
    return lax.conv_transpose(x, kernel, strides, padding, **options)


def token(x):
    return jnp.broadcast_to(TOKEN, (len(x), 1, 6, 4))


def rms_norm(x):
    return x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * GAIN


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)


def rows(x):
    """Of different sizes, and far from zero."""
    return x.reshape(len(x), 6, 24) * np.linspace(0.6, 1.5, 6)[:, None] + 2


def attend(x, mask):
    logits = jnp.einsum("bqhd,bkhd->bhqk", x, x[:, ::-1]) / 2
    return jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(mask(logits)), x)


# Each case is a function of (batch, 6, 6, 4) images, and its layers, if they are few.
SLICES = [
    (lambda x: x[:, -1], "STRIDED_SLICE RESHAPE"),
    (lambda x: x[:, 1:5, ::2, 1:], "STRIDED_SLICE"),
    (lambda x: x[..., ::-1], "STRIDED_SLICE"),
    (lambda x: jnp.split(x, [1], -1)[1], "STRIDED_SLICE"),
    (lambda x: jnp.unstack(x, axis=2)[4], "STRIDED_SLICE RESHAPE"),
    (lambda x: lax.dynamic_slice_in_dim(x, 5, 2, 1), "STRIDED_SLICE"),
    (
        lambda x: lax.pad(x, 0.0, [(0, 0, 0), (-1, 2, 0), (0, -2, 0), (0, 0, 0)]),
        "STRIDED_SLICE PAD",
    ),
    (lambda x: x[:, :, np.array([5, 3, 1, 2])], "STRIDED_SLICE STRIDED_SLICE CONCATENATION"),
    (lambda x: x.reshape(-1, 6, 3, 2, 2, 2)[:, 1:, :, 1], None),
    (lambda x: pad(x, "reflect"), "MIRROR_PAD"),
    (lambda x: pad(x, "symmetric", height=(0, 2)), "MIRROR_PAD"),
    (lambda x: pad(x, "edge"), None),
    (lambda x: jnp.concatenate([token(x), x], 1) + weights(7, 6, 4), "PAD ADD"),
    (lambda x: jnp.concatenate([x, token(x), jnp.tanh(x), -token(x)], 1), None),
]
TRANSPOSED = [
    (lambda x: nn.relu(up(x, (2, 2), (2, 2), "VALID") + GAIN[:3]), "CONV_2D+relu DEPTH_TO_SPACE"),
    (lambda x: up(x * 2 + 1, (3, 3), (2, 2), "SAME"), None),
    (lambda x: up(x, (4, 4), (2, 2), "SAME"), "PAD CONV_2D DEPTH_TO_SPACE STRIDED_SLICE"),
    (lambda x: up(x, (2, 5), (3, 2), "VALID") + GAIN[:3], None),
    (lambda x: up(x, (3, 2), (2, 2), [(-2, 4), (3, -1)], rhs_dilation=(1, 2)), None),
    (lambda x: up(x[:, 0], (5,), (3,), "SAME"), None),
]
FUNCTIONS = [
    (nn.gelu, "GELU"),
    (lambda x: nn.gelu(x, approximate=False), "GELU"),
    (lambda x: x * (1 + lax.erf(x / 2**0.5)) / 2, "GELU"),
    (nn.elu, "ELU"),
    (nn.selu, None),
    (lambda x: nn.celu(x, 0.5), "MUL ELU MUL"),
    (lambda x: jnp.where(x >= 0, x, (GAIN - 1) * x), "PRELU"),
    (nn.softplus, "RELU ABS LOGISTIC LOG SUB"),
    (nn.soft_sign, None),
    (nn.log_softmax, "LOG_SOFTMAX"),
    (lambda x: jnp.exp(x / 2), "MUL EXP"),
    (lambda x: jnp.expm1(x / 2) + jnp.exp2(x / 2), None),
    (lambda x: jnp.log2(abs(x) + 1), None),
    (lambda x: jnp.log1p(abs(x)), "ABS ADD+relu LOG"),
    (lambda x: jnp.sqrt(abs(x) + 1), "ABS ADD+relu SQRT"),
    (lambda x: jnp.tanh(x) ** 3, "TANH MUL MUL"),
    (lambda x: 2 / (2 + abs(x)), None),
]
NORMS = [
    (rms_norm, None),
    (lambda x: layer_norm(rows(x)), None),
    (lambda x: nn.standardize(x.reshape(-1, 36, 2, 2) + 3, (1, 3)), None),
]
ATTENTION = [
    (lambda x: attend(x, lambda logits: logits + np.where(CAUSAL, 0, -np.inf)), None),
    (lambda x: nn.dot_product_attention(x, x[:, ::-1], x, is_causal=True), None),
    (lambda x: jnp.einsum("bhwc,bc->bwh", x, x[:, 0, 0]), None),
]
GROUPS = {"slices": SLICES, "transposed": TRANSPOSED, "functions": FUNCTIONS}
GROUPS |= {"norms": NORMS, "attention": ATTENTION}


def assert_converts(fn, inputs, path, sqnr_db=24):
    """As `assert_faithful`, for one example too, and nearly so in the other runtimes."""
    fn = jax.jit(fn)  # Or each primitive would be compiled alone.
    model = quant.convert(fn, [inputs])
    codes = assert_faithful(model, fn, inputs, path, sqnr_db)
    file = path.read_bytes()
    reference = run_tflite(file, codes)
    for got, want in zip(run_tflite(file, [x[:1] for x in codes]), reference, strict=True):
        np.testing.assert_array_equal(got, want[:1])
    for got, want in zip(run_tflite(file, codes, "litert_xnnpack"), reference, strict=True):
        assert np.mean(abs(got.astype(int) - want) <= 3) > 0.95
    return model


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.slow
def test_spellings(group, tmp_path):
    """One model with an input and an output for each case, which compiles faster than many."""
    cases = sorted(GROUPS[group], key=lambda case: case[1] is None)

    def fn(*xs):
        return [f(x) for (f, _), x in zip(cases, xs, strict=True)]

    model = assert_converts(fn, (batch(6, 6, 4),) * len(cases), tmp_path / "model.tflite")
    expected = " ".join(names for _, names in cases if names)
    assert layers(model)[: len(expected)] == expected


@pytest.mark.slow
@pytest.mark.frameworks
def test_flax_norms_and_attention(tmp_path):
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    group_norm, norm = nnx.GroupNorm(16, 4, rngs=rngs), nnx.LayerNorm(16, rngs=rngs)
    norm.scale[...] = 1 + weights(9, 16)[0]
    attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)

    def fn(x):
        return group_norm(x), attention(norm(x), mask=nnx.make_causal_mask(x[..., 0]))

    assert_converts(fn, (batch(5, 16),), tmp_path / "model.tflite", 22)


@pytest.mark.slow
def test_ids_masks_and_pixels(tmp_path):
    table, rng = jnp.asarray(weights(300, 8) * 17), np.random.default_rng(0)
    ids = rng.integers(1, 300, (16, 6), np.int32)
    lengths = rng.integers(2, 7, (16, 1))
    shown, pixels = np.arange(6) < lengths, rng.integers(0, 256, (16, 4, 3), np.uint8)

    def fn(ids, mask, shown, pixels, letters):
        x = table[ids]
        logits = x @ x.swapaxes(1, 2) / 8
        return (
            jnp.take(table, ids[:, -1], axis=0),
            nn.softmax(jnp.where((ids != 0)[:, None] & CAUSAL, logits, -1e9)),
            nn.softmax(logits + jnp.where(~shown, -1e9, 0)[:, None]),
            (x * mask[..., None]).sum(1) / jnp.maximum(mask.sum(1, keepdims=True), 1e-9),
            jnp.where(shown[..., None], x, 0),
            (pixels / 255 - 0.5) @ weights(3, 5),
            jax.vmap(jax.vmap(lambda i: table[:256][i]))(letters),
        )

    inputs = ids * shown, shown.astype(np.int32), shown, pixels, pixels[..., 0]
    model = assert_converts(fn, inputs, tmp_path / "model.tflite")
    assert [x.dtype for x in model.inputs] == [x.dtype for x in inputs]


def test_pixels_stay_exact_whatever_the_ends_and_the_calibration():
    pixels = np.random.default_rng(0).integers(0, 100, (8, 3), np.uint8)
    model = quant.convert(lambda x: x / 255 @ weights(3, 2), [pixels], io="float32")
    for each in model, model.recalibrate([pixels]):
        (given,), (result,) = each.inputs, each.outputs
        assert (given.dtype, given.params.scale, given.params.zero_point) == (np.uint8, 1, 0)
        assert result.dtype == np.float32


def gru(h, x):
    reset, update, new = jnp.split(x @ weights(4, 96), 3, -1)
    from_reset, from_update, from_new = jnp.split(h @ weights(32, 96), 3, -1)
    new = jnp.tanh(new + nn.sigmoid(reset + from_reset) * from_new)
    update = nn.sigmoid(update + from_update)
    return (h := (1 - update) * new + update * h), h


def lstm(state, x):
    h, c = state
    i, f, g, o = jnp.split(jnp.concatenate([x, h], -1) @ weights(12, 32) + weights(32), 4, -1)
    c = nn.sigmoid(f + 1) * c + nn.sigmoid(i) * jnp.tanh(g)
    return (nn.sigmoid(o) * jnp.tanh(c), c), None


@pytest.mark.slow
def test_recurrent_cells_under_scan(tmp_path):
    def fn(x):
        steps, zeros = x.swapaxes(0, 1), jnp.zeros((len(x), 8))
        _, states = lax.scan(gru, jnp.zeros((len(x), 32)), steps, reverse=True)
        (last, _), _ = lax.scan(lstm, (zeros, zeros), steps[:2])
        return states.swapaxes(0, 1), last

    model = assert_converts(fn, (batch(3, 4),), path := tmp_path / "model.tflite")
    stored = [np.asarray(w) for w in model._stored.values() if w.shape == (96, 32)]
    assert len(stored) == 2 and path.read_bytes().count(stored[0].tobytes()) == 1


def test_a_refusal_lists_everything_with_its_line():
    def fn(x):
        y = jnp.sin(x) @ weights(4, 4)
        y = nn.softmax(jnp.sort(y, 1))
        return jnp.cos(y) + jnp.cos(x)

    with pytest.raises(ValueError, match="cannot convert 3 operations") as caught:
        quant.convert(fn, [batch(4)], precision="int8")
    entries, first = str(caught.value).splitlines()[1::2], fn.__code__.co_firstlineno
    for line, (entry, name) in enumerate(zip(entries, ["sin", "sort", "cos"], strict=True), 1):
        assert f"`jnp.{name}` at {__file__}:{first + line}:" in entry
