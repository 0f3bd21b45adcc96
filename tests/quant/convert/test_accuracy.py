"""Faults of plain calibration: those that are mended, and those that get a warning."""

import inspect

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import quant
import xops
from quant._convert.data import Sample
from tests.quant.convert.checking import assert_faithful, batch, layers, weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::quant.AccuracyWarning")]

X, A, B = batch(6), weights(6, 4), weights(6, 4, seed=1)
MASK = np.float32(batch(4, seed=3) > 0) * np.float32([0, 1, 1, 1])


def masked(x, mask):
    logits, causal = x @ A, np.triu(np.full((2, 2), -1e4, np.float32), 1)
    return (
        nn.softmax(x @ B + np.float32([0, 0, 0, -1e9])),
        nn.softmax(logits.reshape(-1, 2, 2) + causal),
        nn.softmax(logits + (1 - mask) * np.finfo(np.float32).min),
        nn.softmax(logits - 100 * mask),
        nn.softmax((logits - 1e9 * mask) / 2),
        nn.relu(logits + -1e9 * mask),
        nn.relu(logits - 1e9 * mask),
        nn.sigmoid(logits - 1e9 * mask),
    )


@pytest.mark.parametrize("runtime", ["litert_reference", "litert_xnnpack"])
def test_additive_masks_just_work(runtime, tmp_path):
    model = quant.convert(masked, [(X, MASK)], runtime=runtime)
    assert_faithful(model, masked, [X, MASK], tmp_path / "model.tflite", sqnr_db=30)


def test_a_dead_layer_spares_the_bias_after_it(tmp_path):
    def fn(x):
        return nn.relu(x @ np.float32([[-1]])) @ np.float32([[2, 2]]) + np.float32([0.01, 0.005])

    x = np.float32([[1], [2]])
    model = quant.convert(fn, [x], runtime="litert_xnnpack")
    assert_faithful(model, fn, [x], tmp_path / "model.tflite", sqnr_db=45)


def test_a_join_spares_the_other_readers_of_its_parts(tmp_path):
    def fn(x):
        narrow = nn.relu(x @ A)
        return jnp.concatenate([narrow, 1000 * (x @ B)], 1).mean(1), narrow @ A.T

    model = quant.convert(fn, [X])
    assert layers(model).count("QUANTIZE") == 1
    assert_faithful(model, fn, [X], tmp_path / "model.tflite", sqnr_db=30)


RUINED = [
    (
        lambda x: jnp.concatenate([640 * nn.sigmoid(x @ A), nn.sigmoid(x @ B)], 1),
        r"(?s)The part `\w+` of `output_0`.*separate outputs.*CONCATENATION",
    ),
    (
        lambda x: x @ (A * np.float32([640, 640, 1, 1])),
        r"(?s)`output_0\[..., \[2, 3\]\]` has an SQNR.*like sizes.*FULLY_CONNECTED",
    ),
    (
        lambda x: nn.sigmoid(x @ A - 12),
        r"(?s)fixes the step of `output_0`.*LOGISTIC",
    ),
    (
        lambda x: jnp.argmax(x @ A + 1e4, 1),
        r"(?s)agrees with float only.*`fully_connected_0` spans",
    ),
]


@pytest.mark.parametrize(("fn", "match"), RUINED, ids=["part", "channels", "fixed", "argmax"])
def test_a_warning_names_the_layer_the_line_the_cause_and_the_remedy(fn, match):
    with pytest.warns(quant.AccuracyWarning, match=match) as caught:
        quant.convert(fn, [X], precision="int8")
    (warning,) = caught
    assert warning.filename == __file__
    assert f"{__file__}:{inspect.getsourcelines(fn)[1]}" in str(warning.message)


def test_a_state_that_is_calibrated_on_zeros_gets_a_warning():
    with pytest.warns(quant.AccuracyWarning, match="`input_1` is zero in all the calibration"):
        quant.convert(lambda x, h: jnp.tanh(x @ A + h @ B), [(X, 0 * X)])


def test_a_learned_scale_that_would_abort_gets_a_warning():
    with pytest.warns(
        quant.AccuracyWarning, match="has the fixed scale 1e-09.* may overflow or abort"
    ):
        quant.convert(lambda x: nn.softmax(quant.fake_quantize(x, quant.QParams(1e-9, 0))), [X])


def test_the_sample_is_bounded_and_spans_the_stream():
    sample, batches = Sample(8), np.array_split(np.arange(1000), 77)
    assert len(list(sample.drawn_from([x] for x in batches))) == 77
    kept = np.concatenate([x for (x,) in sample.batches()])
    np.testing.assert_array_equal(kept, np.arange(0, 1000, 32))


def test_channels_that_differ_300_fold_are_equalized(tmp_path):
    sizes = np.geomspace(1, 300, 8, dtype=np.float32)
    first, second = (
        weights(3, 3, 3, 8) * sizes,
        weights(3, 3, 8, 1) * (sizes[::-1] / sizes)[:, None],
    )
    last = weights(2 * 2 * 8, 4) / np.tile(sizes[::-1], 4)[:, None]

    def fn(x):
        x = lax.conv_general_dilated(x, first, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        x = nn.relu(xops.depthwise_conv(nn.relu(x + 0.1 * sizes), second))
        return xops.max_pool(x, (2, 2)).reshape(len(x), -1) @ last

    x = batch(6, 6, 3)
    assert_faithful(quant.convert(fn, [x]), fn, [x], tmp_path / "model.tflite", sqnr_db=28)


def test_channels_that_differ_a_little_keep_their_weights():
    first = A * np.float32([1, 2, 4, 0])
    found = quant.convert(lambda x: nn.relu(x @ first) @ B.T, [X]).weights()
    assert (abs(found["fully_connected_0/weights"].T - first) <= abs(first).max(0) / 253).all()


def encoder(norm_first, outlier):
    """Two blocks that write an `outlier` times too much into one channel of a few tokens."""

    def norm(x, seed):
        gain = 1 + weights(64, seed=seed) / 5
        return nn.standardize(x) * gain + weights(64, seed=seed + 1) / 5

    def fn(x):
        x = x @ weights(6, 64) + weights(8, 64)
        for seed in 0, 2:
            down = weights(32, 64, seed=seed)
            down[0, 5] = outlier
            hidden = (norm(x, seed) if norm_first else x) @ weights(64, 32, seed=seed)
            x += nn.relu(hidden - 2 * np.eye(32, dtype=np.float32)[0]) @ down
            x = x if norm_first else norm(x, seed)
        return norm(x[:, 1:], 4) if norm_first else x

    return fn


@pytest.mark.parametrize("norm_first", [True, False])
def test_a_residual_stream_with_an_outlier_channel_is_rotated(norm_first, tmp_path):
    fn, x = encoder(norm_first, 40), batch(8, 6)
    model = quant.convert(fn, [x], precision="int8")
    assert_faithful(model, fn, [x], tmp_path / "model.tflite", sqnr_db=19)
    assert quant.compare(model.recalibrate([x])(x), fn(x)).sqnr_db > 19


def test_a_healthy_residual_stream_keeps_its_weights():
    model = quant.convert(encoder(False, 0), [batch(8, 6)], precision="int8")
    assert layers(model).count("FULLY_CONNECTED") == 5
    found = model.weights()["fully_connected_0/weights"].T
    np.testing.assert_allclose(found, weights(6, 64), atol=0.01)
