"""A streaming, a float16 and a converted model, against LiteRT's default interpreter."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import quant
from benchmarks import models
from benchmarks.harness import Race, jitted, normal, peer

FRAMES, STREAMS = 1000, 64
WAKE_WORD = "wider/okay_nabu"
FACES = "wider/face_detection_front"


def fine_tuning(name, model, forward, x):
    """One step of gradient descent on the squares of what `forward(model, x)` gives."""

    def loss(weights, x):
        outputs = forward(model.with_weights(weights), x)
        arrays = jax.tree.leaves(outputs, lambda y: isinstance(y, quant.QArray))
        return sum(jnp.mean(jnp.asarray(y) ** 2) for y in arrays)

    def update(weights, x):
        return jax.tree.map(lambda w, g: w - 1e-4 * g, weights, jax.grad(loss)(weights, x))

    contenders = {
        "xops": jitted(update, model.weights(), x),
        "inference": jitted(forward, model, x),
    }
    return Race(f"{name}, fine-tuning step", contenders, unlike={"inference"})


def call(model, x):
    return model(x)


def listen(model, frames):
    return lax.scan(model.step, model.init_state(frames.shape[1]), frames)[1]


def wake_word(litert):
    model = quant.tflite.load(file := models.path(WAKE_WORD), "litert_xnnpack")
    (port,) = model.inputs
    frames = models.random_codes(port, FRAMES * STREAMS).reshape(FRAMES, STREAMS, *port.shape[1:])
    contenders = {"xops": jitted(lambda frames: listen(model, frames).values, frames)}
    if litert:
        # An interpreter holds the state of one stream. A second thread only slows it down.
        streams = [models.interpreter(litert, file, "AUTO", port.shape, 1) for _ in range(STREAMS)]

        def one_by_one():
            heard = [[run(x[None]) for x in frames[:, i]] for i, run in enumerate(streams)]
            return np.concatenate(heard, axis=1)

        contenders["XNNPACK"] = one_by_one
    yield Race(f"wake word, {FRAMES} frames of {STREAMS} streams", contenders)
    yield fine_tuning(f"wake word, 100 frames of {STREAMS} streams", model, listen, frames[:100])


def faces(litert):
    model = quant.tflite.load(file := models.path(FACES), "litert_xnnpack")
    images = normal(32, *model.inputs[0].shape[1:]) / 2
    contenders = {"xops": jitted(lambda x: model(x), images[:1])}
    if litert:
        run = models.interpreter(litert, file, "AUTO", images[:1].shape)
        contenders["XNNPACK"] = lambda: run(images[:1])
    yield Race("BlazeFace with float16 weights, batch 1", contenders, 1e-4)
    yield fine_tuning("BlazeFace with float16 weights, batch 32", model, call, images)


def encoder(layers=4, width=256, heads=4):
    """A transformer with random weights, from tokens' features to their mean."""
    shapes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    blocks = [
        [normal(*shape, seed=6 * i + j) / shape[0] ** 0.5 for j, shape in enumerate(shapes)]
        for i in range(layers)
    ]

    def encode(x):
        for *projections, merge, up, down in blocks:
            y = jax.nn.standardize(x)
            q, k, v = ((y @ w).reshape(*x.shape[:2], heads, -1) for w in projections)
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * (heads / width) ** 0.5
            x += jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape) @ merge
            x += jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
        return x.mean(1)

    return encode


def transformer(litert):
    name, tokens = "converted transformer, 8x128 tokens", normal(8, 128, 256)
    model = quant.convert(encoder(), [tokens], runtime="litert_xnnpack", precision="int8")
    codes = np.asarray(quant.quantize(tokens, model.inputs[0].params).values)
    contenders = {
        "xops": jitted(lambda x: model(x).values, codes),
        "JAX": jitted(encoder(), tokens),
    }
    if litert:
        with tempfile.TemporaryDirectory() as folder:
            quant.tflite.save(model, file := Path(folder) / "transformer.tflite")
            run = models.interpreter(litert, file, "AUTO", codes.shape)
        contenders["XNNPACK"] = lambda: run(codes)
    yield Race(name, contenders, unlike={"JAX"})
    yield fine_tuning(name, model, call, codes)


def races():
    litert = peer("ai_edge_litert.interpreter")
    yield from transformer(litert)
    if models.available():
        yield from wake_word(litert)
        yield from faces(litert)
