"""int8 models against what LiteRT gave for them, which is stored so that it need not be there."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

from tests import helpers
from tests.quant.models import raw

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[1] / "data/litert"
BATCHES = {"every_layer": 3, "uint8": 32, "images": 40, "images_xnnpack": 40, "encoder": 4}
"""Each model's batch. That of the images is large enough for a GPU to take it in bands."""


def stored(name):
    """A model, its inputs, and LiteRT's outputs."""
    model = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    with np.load(FOLDER / f"{name}.npz") as outputs:
        return model, inputs_for(model, BATCHES[name]), list(outputs.values())


def inputs_for(model, batch):
    """Random codes, with a spread for each example. NumPy never changes this generator's stream."""
    rng, inputs = np.random.RandomState(0), []
    for port in model.inputs:
        spread = rng.randint(32, 257, (batch, *[1] * len(port.shape[1:])))
        codes = rng.randint(0, 256, (batch, *port.shape[1:])) % spread
        inputs.append(codes.astype(port.dtype))
    return inputs


@pytest.mark.parametrize("name", BATCHES)
def test_outputs_have_litert_s_bits(name):
    model, inputs, expected = stored(name)
    if jax.default_backend() == "cpu":
        outputs = helpers.run_lowering(lambda *xs: model(*xs), "cuda", *inputs)
    else:
        outputs = model(*inputs)
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    for got, want in zip(map(raw, outputs), expected, strict=True):
        assert got.shape == want.shape
        np.testing.assert_array_equal(got, want)  # An index of LiteRT's may be int64.
