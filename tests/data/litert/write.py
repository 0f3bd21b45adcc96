"""Writes the models in this folder, and LiteRT 2.4.1's outputs for them.

    python -m tests.data.litert.write

The weights are random. `tests/quant/model/test_stored_results.py` holds the outputs to LiteRT.
"""

import pickle
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax import lax

import quant
import xops
from benchmarks.harness import normal
from benchmarks.networks import encoder
from tests.device.test_models import BATCHES, FOLDER, inputs_for
from tests.quant.model.test_stored_results import in_litert
from tests.quant.models import every_layer, small_network


def conv(x, side, channels, stride=1):
    shape = (side, side, x.shape[-1], channels)
    kernel = normal(*shape, seed=channels) * (2 / np.prod(shape[:-1])) ** 0.5
    layout = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", None, None, layout)
    return y + normal(channels) / 9


def classifier(x):
    """A stem, a residual block and an inverted one, as in ResNet and MobileNet."""
    x = jax.nn.relu(conv(x, 3, 16))
    x = jax.nn.relu(x + conv(x, 3, 16))
    x = jax.nn.relu6(conv(xops.max_pool(x, (2, 2)), 1, 48))
    x = jax.nn.relu6(xops.depthwise_conv(x, normal(3, 3, 48, 1) / 3, 2, "same"))
    x = xops.avg_pool(conv(x, 1, 24), (4, 4))
    logits = x.reshape(len(x), -1) @ (normal(384, 10) / 20)
    return logits, jax.nn.softmax(logits)


def main():
    images = [normal(8, 64, 64, 3) * np.linspace(0.5, 2, 8, dtype="f").reshape(-1, 1, 1, 1)]
    models = {
        "every_layer": quant.tflite.load(every_layer(np.int8).build()),
        "uint8": quant.tflite.load(small_network(np.uint8).build()),
        "images": quant.convert(classifier, images),
        "images_xnnpack": quant.convert(classifier, images, runtime="litert_xnnpack"),
        "encoder": quant.convert(encoder(layers=1, width=32, heads=2), [normal(8, 12, 32)]),
    }
    for name, model in models.items():
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(model, 4))
        with tempfile.TemporaryDirectory() as folder:
            outputs = in_litert(model, inputs_for(model, BATCHES[name]), Path(folder))
        np.savez_compressed(FOLDER / f"{name}.npz", *outputs)


if __name__ == "__main__":
    main()
