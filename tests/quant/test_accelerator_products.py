"""Each way in which an accelerator multiplies large operands, run on the CPU."""

import jax.numpy as jnp
import numpy as np
import pytest

import quant
from quant._compiler import thresholds
from tests import helpers
from tests.quant.ops.test_contraction import assert_product, codes, floats


@pytest.mark.parametrize("subscripts", ["mk,kn->mn", "mk,nk->mn"])
def test_blocks_with_one_row_a_few_and_many(rng, monkeypatch, subscripts):
    monkeypatch.setattr(thresholds, "GPU_BAND_BYTES", 1000)
    order = 1 if subscripts[3] == "k" else -1
    weights = codes(rng, (30, 21)[::order], "int4", (4, 21)[::order], (8, 1)[::order])
    assert_product(subscripts, [(floats(rng, rows, 30), weights) for rows in (1, 2, 9)], "tpu")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
@pytest.mark.parametrize("kind", ["uint8", "int16"])
def test_half_precision_rounds_only_the_result(rng, dtype, kind):
    (weights, real), x = (
        codes(rng, (40, 5), kind, (1, 5)),
        (rng.normal(size=(3, 40)) / 99).astype(dtype),
    )
    y = helpers.run_lowering(lambda *xs: quant.einsum("mk,kn->mn", *xs), "cuda", x, weights)
    helpers.assert_near(y, (x.astype(np.float64) @ real).astype(dtype))


@pytest.mark.parametrize("shape", [(11, 6), (7, 2, 6)])
def test_a_rescaled_product_in_bands_has_the_codes_of_the_whole(rng, monkeypatch, shape):
    monkeypatch.setattr(thresholds, "GPU_BAND_BYTES", 80)
    rows = (shape[0], *[1] * (len(shape) - 1))
    (a, _), (b, _) = codes(rng, shape, "uint8", rows), codes(rng, (6, 5), "int8", (1, 5))
    bias, out = (
        rng.normal(size=(*shape[:-1], 5)) * 999,
        quant.QParams(rng.uniform(300, 600, rows), 3),
    )

    def f(*args):
        return quant.matmul(*args[:3], activation="relu", out=args[3]).values

    args = a, b, np.float32(bias), out
    assert "stablehlo.while" in helpers.exported(f, "cuda", *args).mlir_module()
    helpers.assert_same(helpers.run_lowering(f, "cuda", *args), f(*args))
