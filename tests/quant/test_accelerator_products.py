"""Each way in which an accelerator multiplies large operands, on a GPU or else on the CPU."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
from quant._compiler import thresholds
from tests import helpers
from tests.quant.ops.test_contraction import assert_product, codes, floats

pytestmark = pytest.mark.slow


@pytest.fixture
def everything_is_large(monkeypatch):
    monkeypatch.setattr(thresholds, "GPU_SMALL_PRODUCT", 0)
    monkeypatch.setattr(thresholds, "GPU_PRODUCT_BANDS", 3)


def products(f, *args):
    """The operands' dtype and the precision of each product in the GPU's lowering of `f`."""
    module = helpers.exported(f, "cuda", *args).mlir_module()
    lines = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    dtypes = [re.search(r"\(tensor<(?:\d+x)*(\w+)>, tensor<(?:\d+x)*\1>", line) for line in lines]
    precisions = [re.search(r"precision = \[(\w+)|$", line)[1] or "DEFAULT" for line in lines]
    return {(dtype[1], precision) for dtype, precision in zip(dtypes, precisions, strict=True)}


@pytest.mark.usefixtures("everything_is_large")
@pytest.mark.parametrize("subscripts", ["mk,kn->mn", "mk,nk->mn"])
def test_blocks_with_one_row_a_few_and_many(rng, subscripts):
    order = 1 if subscripts[3] == "k" else -1
    weights = codes(rng, (30, 21)[::order], "int4", (4, 21)[::order], (8, 1)[::order])
    left = [floats(rng, rows, 30) for rows in (1, 2, 9, 70)]
    left += [codes(rng, (rows, 30), "int8", (rows, 1)) for rows in (1, 2, 9)]
    with jax.default_matmul_precision("highest"):
        assert_product(subscripts, [(x, weights) for x in left], "cuda")


@pytest.mark.usefixtures("everything_is_large")
def test_bands_along_any_axis_beside_a_batch(rng):
    weights = [codes(rng, (9, 2, 12, 4), "uint8", own) for own in [(9, 2, 1, 1), (1, 1, 12, 4)]]
    left = floats(rng, 2, 5, 12), codes(rng, (2, 5, 12), "int16", (2, 5, 1))
    pairs = [(left[0], weights[0]), (left[0], weights[1]), (left[1], weights[0])]
    assert_product("bmk,nbko->bmno", pairs, "cuda")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
@pytest.mark.parametrize("kind", ["uint8", "int16"])
def test_half_precision_rounds_only_the_result(rng, dtype, kind):
    (weights, real), x = (
        codes(rng, (40, 5), kind, (1, 5)),
        (rng.normal(size=(3, 40)) / 99).astype(dtype),
    )
    y = helpers.run_lowering(lambda *xs: quant.einsum("mk,kn->mn", *xs), "cuda", x, weights)
    helpers.assert_near(y, (x.astype(np.float64) @ real).astype(dtype))


@pytest.mark.usefixtures("everything_is_large")
def test_float16_multiplies_by_weights_outside_its_own_range(rng):
    scale = np.float32([[1e-12, 1e9], [4e-12, 2e9]])
    values = rng.integers(-8, 8, (8, 2))
    weights = quant.QArray(values.astype("int4"), quant.QParams(scale, 0, "int4", block=(4, 1)))
    x = rng.normal(size=(30, 8)).astype(np.float16)
    f = partial(quant.einsum, "mk,kn->mn", preferred_element_type=np.float32)
    expected = np.float64(x) @ (values * np.repeat(scale, 4, 0).astype(np.float64))
    assert "f16" in dict(products(f, x, weights))
    actual = helpers.run_lowering(f, "cuda", x, weights)
    helpers.assert_near(actual / scale[0], np.float32(expected / scale[0]))


@pytest.mark.usefixtures("everything_is_large")
@pytest.mark.parametrize(
    ("dtype", "asked", "expected"),
    [
        ("bfloat16", None, ("bf16", "DEFAULT")),
        ("float32", None, ("f32", "DEFAULT")),
        ("float32", "highest", ("f32", "HIGHEST")),
    ],
)
@pytest.mark.parametrize(
    "scheme", [quant.Scheme(), quant.Scheme("int4", block=4), quant.Scheme("int4", "int8", block=4)]
)
def test_products_and_their_gradients_have_the_user_s_precision(scheme, dtype, asked, expected):
    def layer(weights, x):
        return jnp.matmul(x, weights, precision=asked)

    step = jax.value_and_grad(lambda *xs: quant.autoquant(layer, scheme)(*xs).sum(), (0, 1))
    with jax.default_matmul_precision("default"):
        assert products(step, jnp.ones((16, 8), dtype), jnp.ones((6, 16), dtype)) == {expected}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_huge_floats_do_not_overflow_before_the_scale_applies(dtype):
    weights = quant.QArray(np.full((64, 2), 127, np.int8), quant.QParams(2.0**-20, 0, narrow=True))
    x = np.array([[2.0**126] * 64, [2.0**-100] * 64], dtype)
    y = helpers.run_lowering(partial(quant.einsum, "mk,kn->mn"), "cuda", x, weights)
    helpers.assert_same(y, np.array([[127 * 2.0**112] * 2, [127 * 2.0**-114] * 2], dtype))


def test_the_default_precision_is_that_at_the_call(rng):
    (x, _), weights = floats(rng, 3, 8), quant.quantize(np.eye(8), symmetric=True)

    def f(x, weights):
        with jax.default_matmul_precision("high"):
            return quant.einsum("mk,kn->mn", x, weights)

    assert products(f, x, weights) == {("f32", "HIGH")}
    with pytest.raises(ValueError, match=r"einsum: `precision`.*'best'"):
        quant.einsum("mk,kn->mn", x, weights, precision="best")


def test_a_zero_point_does_not_magnify_the_rounding_of_float32(rng):
    """Bare codes near 255 would meet floats that a GPU has rounded, and the zero point not."""
    steps = rng.integers(-2, 1, (256, 64))
    weights = quant.QArray(np.uint8(255 + steps), quant.QParams(1.0, 255, "uint8"))
    x = rng.normal(size=(16, 256)).astype(np.float32)
    f = partial(quant.einsum, "mk,kn->mn", precision="default")
    error = helpers.run_lowering(f, "cuda", x, weights) - np.float64(x) @ steps
    bits = {"cpu": 20, "gpu": 10, "tpu": 7}[helpers.device_for("cuda").platform]
    assert np.linalg.norm(error) < 2.0**-bits * np.linalg.norm(x @ steps)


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
