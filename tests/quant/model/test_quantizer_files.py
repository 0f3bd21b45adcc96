"""Files that AI Edge Quantizer wrote, against LiteRT. `tests/data/quantizer` has their script."""

from pathlib import Path

import numpy as np
import pytest

import quant
from tests.quant.models import raw
from tests.quant.oracles import run_tflite, trace_tflite

FOLDER = Path(__file__).parents[2] / "data" / "quantizer"
FLOAT_RECIPES = [f"{kind}_wi{bits}_afp32" for kind in ("dynamic", "weight_only") for bits in (8, 4)]


def test_every_tensor_of_the_16x8_recipe_has_the_references_bits(rng):
    data = (FOLDER / "static_wi8_ai16.tflite").read_bytes()
    x = np.int16(rng.normal(0, 8000, (8, 4, 4, 3)).clip(-(2**15), 2**15 - 1))
    expected = trace_tflite(data, [x], one_by_one=True)
    found = quant.tflite.load(data).trace(x)
    assert len(expected) == 11
    for name, codes in expected.items():
        np.testing.assert_array_equal(raw(found[name]), codes, name, strict=True)


@pytest.mark.parametrize(
    ("recipe", "runtime"),
    [
        *((recipe, "litert_reference") for recipe in FLOAT_RECIPES[1:]),
        pytest.param(FLOAT_RECIPES[0], "litert_reference", marks=pytest.mark.slow),
        pytest.param(FLOAT_RECIPES[0], "litert_xnnpack", marks=pytest.mark.slow),
    ],
)
def test_recipes_with_float_activations_match(recipe, runtime, rng):
    data = (FOLDER / f"{recipe}.tflite").read_bytes()
    x = np.float32(rng.normal(size=(4, 4, 4, 3)))
    (expected,) = run_tflite(data, [x], runtime, one_by_one=True)
    found = quant.tflite.load(data, runtime)(x)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "oracle"),
    [("litert_xnnpack", "litert_xnnpack"), ("litert_reference", "litert_optimized")],
)
def test_the_blockwise_recipe_matches(runtime, oracle):
    data, tokens = (FOLDER / "dynamic_wi4b32_afp32.tflite").read_bytes(), np.int32([5, 0, 3])
    model = quant.tflite.load(data, runtime)
    assert [tensor.block for tensor in model._graph.tensors.values() if tensor.scale] == [32] * 3
    np.testing.assert_allclose(model(tokens), run_tflite(data, [tokens], oracle)[0], atol=1e-6)
