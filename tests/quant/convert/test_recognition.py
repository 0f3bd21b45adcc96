"""Each spelling becomes the layers that it should, and they compute it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import quant
import xops
from tests.quant.convert.checking import assert_faithful, batch, layers, weights
from tests.quant.oracles import run_tflite

MEAN, STD = np.float32([0.4, -0.2, 0.1]), np.float32([1.2, 0.8, 2.0])
BIAS, VARIANCE = MEAN.copy(), STD.copy()  # A weight that layers share would not fold.
NHWC = ("NHWC", "HWIO", "NHWC")


def conv(x, out=4, size=3, strides=1, padding="SAME", groups=1, **options):
    kernel = weights(size, size, x.shape[-1] // groups, out)
    return lax.conv_general_dilated(
        x,
        kernel,
        (strides,) * 2,
        padding,
        dimension_numbers=NHWC,
        feature_group_count=groups,
        **options,
    )


def dense(x, out=5):
    return x @ weights(x.shape[-1], out) + weights(out)


def flat(x):
    return x.reshape(len(x), -1)


def window(x, add, init, size, strides, padding):
    padding = padding if isinstance(padding, str) else [(0, 0), padding, padding, (0, 0)]
    return lax.reduce_window(x, init, add, (1, size, size, 1), (1, strides, strides, 1), padding)


def total(x, *geometry):
    return window(x, lax.add, 0.0, *geometry)


def largest(x, *geometry):
    return window(x, lax.max, -jnp.inf, *geometry)


def first(x):
    return x.transpose(0, 3, 1, 2)


def softmax(x, axis):
    e = jnp.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


# Each case is a function of (batch, 8, 8, 3) images, and its layers.
ACTIVATIONS = [
    (nn.relu, "RELU"),
    (lambda x: jnp.where(x > 0, x, 0), "RELU"),
    (lambda x: x * (x > 0), "RELU"),
    (nn.relu6, "RELU6"),
    (lambda x: conv(x).clip(0, 6), "CONV_2D+relu6"),
    (lambda x: conv(nn.hard_tanh(conv(x)), size=1), "CONV_2D+relu_n1_to_1 CONV_2D"),
    (lambda x: jnp.minimum(conv(x), -0.5), "CONV_2D+relu DEPTHWISE_CONV_2D"),
    (nn.sigmoid, "LOGISTIC"),
    (lambda x: 1 / (1 + jnp.exp(-x)), "LOGISTIC"),
    (jnp.tanh, "TANH"),
    (nn.hard_swish, "HARD_SWISH"),
    (lambda x: x * jnp.clip(x / 6 + 0.5, 0, 1), "HARD_SWISH"),
    (nn.leaky_relu, "LEAKY_RELU"),
    (lambda x: jnp.maximum(x, 0.2 * x), "LEAKY_RELU"),
    (nn.silu, "LOGISTIC MUL"),
    (nn.softmax, "SOFTMAX"),
    (lambda x: (e := jnp.exp(x)) * (1 / e.sum(-1, keepdims=True)), "SOFTMAX"),
    (lambda x: softmax(x, 1), "TRANSPOSE SOFTMAX TRANSPOSE"),
    (lambda x: jnp.exp(x) / jnp.exp(x).sum(-1)[..., None], "SOFTMAX"),
]
FOLDING = [
    (lambda x: nn.relu((conv(x, 3) + BIAS - 0.1) * lax.rsqrt(VARIANCE) + 1), "CONV_2D+relu"),
    (lambda x: conv((x - MEAN) / STD, padding="VALID"), "CONV_2D"),
    (lambda x: conv(x / 255), "CONV_2D"),
    (lambda x: conv((x - MEAN) / STD), "ADD CONV_2D"),
    (lambda x: conv((x - MEAN) / STD, 6, padding="VALID", groups=3), "DEPTHWISE_CONV_2D"),
    (lambda x: dense(flat(first((x - MEAN) / STD))), "FULLY_CONNECTED"),
    (lambda x: dense((x * STD + 1).mean((1, 2))), "MEAN FULLY_CONNECTED"),
    (lambda x: nn.relu(largest(conv(x), 2, 2, "VALID")), "CONV_2D+relu MAX_POOL_2D"),
    (lambda x: nn.relu(x + conv(x, 3)), "CONV_2D ADD+relu"),
    (lambda x: (y := conv(x)) * 2 + nn.relu(y), "CONV_2D MUL RELU ADD"),
    (lambda x: jax.checkpoint(jax.jit(conv))(lax.stop_gradient(x)), "CONV_2D"),
    (lambda x: lax.cond(True, conv, lambda x: -conv(x), x), "CONV_2D"),
    (lambda x: flat(x) @ weights(192) / 9 + 0.5, "FULLY_CONNECTED RESHAPE"),
    (lambda x: 1 - x, "DEPTHWISE_CONV_2D"),
]
LINEAR = [
    (lambda x: conv(x, strides=2, padding=[(1, 1)] * 2), "PAD CONV_2D"),
    (lambda x: conv(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), padding="VALID"), "CONV_2D"),
    (lambda x: conv(conv(x), groups=2, rhs_dilation=(2, 1)), "CONV_2D CONV_2D"),
    (lambda x: first(conv(x)), "CONV_2D TRANSPOSE"),
    (lambda x: xops.depthwise_conv(x, weights(3, 3, 3, 2), 2, "same"), "DEPTHWISE_CONV_2D"),
    (
        lambda x: lax.conv(first(x).reshape(len(x), 3, 64), weights(2, 3, 5), (2,), "SAME"),
        "TRANSPOSE RESHAPE TRANSPOSE RESHAPE CONV_2D TRANSPOSE RESHAPE",
    ),
    (dense, "FULLY_CONNECTED"),
    (lambda x: dense(x.reshape(-1, 3)).reshape(len(x), -1), "RESHAPE FULLY_CONNECTED RESHAPE"),
    (
        lambda x: jnp.einsum("bhwc,cwhij->bji", x, weights(3, 8, 8, 2, 3)),
        "FULLY_CONNECTED RESHAPE TRANSPOSE",
    ),
    (lambda x: jax.vmap(lambda v: weights(4, 192) @ v)(flat(x)), "FULLY_CONNECTED"),
]
WINDOWS = [
    (lambda x: total(x, 2, 2, "VALID") / 4, "AVERAGE_POOL_2D"),
    (lambda x: total(x, 3, 1, "SAME") / 9, "PAD AVERAGE_POOL_2D"),
    (lambda x: total(x, 3, 2, "SAME") / total(jnp.ones_like(x), 3, 2, "SAME"), "AVERAGE_POOL_2D"),
    (lambda x: x.reshape(-1, 4, 2, 2, 4, 3).mean((2, 4)), "AVERAGE_POOL_2D"),
    (lambda x: largest(nn.relu(x), 3, 2, (1, 1)), "RELU PAD MAX_POOL_2D"),
    (lambda x: largest(x, 3, 2, (1, 1)), "MAX_POOL_2D MAX_POOL_2D"),
    (lambda x: window(x, jnp.maximum, -jnp.inf, 2, 2, "VALID"), "MAX_POOL_2D"),
    (lambda x: window(x, lambda a, b: a + b, 0.0, 2, 2, "VALID") / 4, "AVERAGE_POOL_2D"),
    (lambda x: x.max((1, 2)), "MAX_POOL_2D RESHAPE"),
    (lambda x: xops.avg_pool(x, (3, 3), 2, 1), "AVERAGE_POOL_2D AVERAGE_POOL_2D"),
    (lambda x: xops.max_pool(x, (3, 3), 2, ceil_mode=True), "MAX_POOL_2D"),
    (lambda x: xops.adaptive_avg_pool(x, (2, 4)), "AVERAGE_POOL_2D"),
    (lambda x: xops.resize(x, (16, 16), coordinates="align_corners"), "RESIZE_BILINEAR"),
    (lambda x: xops.resize(x, (12, 5), method="nearest"), "RESIZE_NEAREST_NEIGHBOR"),
    (lambda x: jax.image.resize(x, (len(x), 16, 16, 3), "bilinear"), "RESIZE_BILINEAR"),
    (lambda x: jax.image.resize(x, (len(x), 12, 16, 3), "nearest"), "RESIZE_NEAREST_NEIGHBOR"),
    (lambda x: x.repeat(2, 1).repeat(3, 2), "RESIZE_NEAREST_NEIGHBOR"),
]
SHAPES = [
    (lambda x: x, "RESHAPE"),
    (lambda x: x[:, None].squeeze(1)[..., None], "RESHAPE"),
    (lambda x: x - x.mean((1, 2), keepdims=True), "MEAN SUB"),
    (
        lambda x: x * nn.sigmoid(dense(x.mean((1, 2)), 3))[:, None, None],
        "MEAN FULLY_CONNECTED LOGISTIC RESHAPE MUL",
    ),
    (lambda x: x.sum(-1), "MEAN RESHAPE MUL"),
    (lambda x: x**2, "MUL"),
    (lambda x: jnp.pad(x, [(0, 0), (1, 2), (0, 0), (0, 1)]), "PAD"),
    (lambda x: jnp.concatenate([conv(x), jnp.tanh(x)], -1), "CONV_2D TANH QUANTIZE CONCATENATION"),
    (lambda x: jnp.stack([y := x.mean(1), nn.relu(y)], 1), "MEAN RELU CONCATENATION"),
    (lambda x: jnp.broadcast_to(x.mean(1, keepdims=True), x.shape), "MEAN ADD"),
    (lambda x: x + jnp.tile(x.mean((1, 2), keepdims=True), (8, 8, 1)), "MEAN ADD"),
    (lambda x: jnp.concatenate([x] * 12, 2), "CONCATENATION CONCATENATION"),
    (
        lambda x: flat(x.reshape(-1, 4, 2, 4, 2, 3).transpose(0, 1, 3, 2, 4, 5)),
        "RESHAPE TRANSPOSE RESHAPE",
    ),
    (lambda x: conv(x).argmax(-1), "CONV_2D ARG_MAX"),
]
GROUPS = {"activations": ACTIVATIONS, "folding": FOLDING, "linear": LINEAR}
GROUPS |= {"windows": WINDOWS, "shapes": SHAPES}


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.slow
def test_spellings(group, tmp_path):
    """One model with an input and an output for each case, which compiles faster than many."""
    cases, path = GROUPS[group], tmp_path / "model.tflite"

    def fn(*xs):
        return [f(x) for (f, _), x in zip(cases, xs, strict=True)]

    inputs = (batch(8, 8, 3),) * len(cases)
    model = quant.convert(fn, [inputs])
    remaining = layers(model).split()
    for i, (_, expected) in enumerate(cases):
        count = len(expected.split())
        assert (i, " ".join(remaining[:count])) == (i, expected)
        del remaining[:count]
    assert remaining == []

    codes = assert_faithful(model, fn, inputs, path)
    reference = run_tflite(path.read_bytes(), codes)
    for runtime in ("litert_xnnpack", "tflite_micro"):
        for got, want in zip(run_tflite(path.read_bytes(), codes, runtime), reference, strict=True):
            assert np.mean(abs(got.astype(int) - want) <= 2) > 0.98


@pytest.mark.slow
def test_a_dead_channel_of_batch_norm_does_not_swamp_the_others(tmp_path):
    """Its scale is 1 / sqrt(epsilon) if nothing reaches it, or tiny if its gain has decayed."""
    starved, decayed = np.float32([316, 1, 1.2, 0.8]), np.float32([1e-5, 1, 1.2, 0.8])

    def fn(x):
        y = nn.relu(conv(x) - np.float32([100, 0, 0, 0]))
        return (
            conv(y * starved + 0.3, padding="VALID"),
            conv(y * decayed + 0.3),
            dense(flat(y * starved + 0.3)),
            dense(y.mean(1) * starved + 0.3),
            nn.relu(flat(y) * np.tile(starved, 64) - 0.3),
        )

    inputs = (batch(8, 8, 3),)
    assert_faithful(quant.convert(fn, [inputs]), fn, inputs, tmp_path / "model.tflite", 28)


def test_tiling(tmp_path):
    def fn(x):
        return jnp.tile(x, (2, 3))

    inputs = (batch(4, 1),)
    assert_faithful(quant.convert(fn, [inputs]), fn, inputs, tmp_path / "model.tflite")


@pytest.mark.slow
def test_factors_that_cancel_still_broadcast():
    rates, x = np.float32([1, 0.5, 0.25, 2]), batch(1)
    model = quant.convert(lambda x: x * rates * (1 / rates), [x])
    assert quant.compare(model(x), np.tile(x, 4)).sqnr_db > 30
