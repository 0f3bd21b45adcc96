"""Functions that the format has no int8 layer of their own for, and the advice of refusals."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.scipy import special

import quant
import xops
import xops_grad
from tests.quant.convert.checking import assert_faithful, batch, layers, weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::quant.AccuracyWarning")]

X, STEPS = batch(6, 4) * 1.5, np.arange(4, dtype=np.float32)


def soft_shrink(x):
    return jnp.where(x > 0.5, x - 0.5, jnp.where(x < -0.5, x + 0.5, 0))


def spread(x, groups, strides, padding):
    kernel, numbers = weights(3, 4 // groups, 4), ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x, kernel, [strides], [padding], [2], None, numbers, groups)


# Each is a function of (batch, 6, 4) arrays. TFLite Micro has all their layers in int8.
EVERYWHERE = [
    soft_shrink,
    lambda x: jnp.sign(x) * jnp.maximum(abs(x) - 0.5, 0),
    lambda x: jnp.where(abs(x) < 1, x * x / 2, abs(x) - 0.5),
    lambda x: jnp.clip(x, -100, 100),
    lambda x: jnp.clip(50 * x, -100, 60),
    lambda x: jnp.clip(x, -STEPS, STEPS + 1),
    lambda x: jnp.maximum(jnp.tanh(x), 2 * x[:, ::-1]),
    lambda x: jnp.minimum(x, x.mean(1, keepdims=True)),
    lambda x: x.reshape(-1, 2, 3, 2, 2).max((1, 2, 4)) + x.min((1, 2))[:, None],
    lambda x: x.argmin(-1),
    lax.erfc,
    special.ndtr,
    nn.gelu,
    lambda x: nn.gelu(x, approximate=False),
    lambda x: jnp.exp(3 * x) / (1 + jnp.exp(3 * x)),
    lambda x: jnp.log(nn.softmax(x)),
    lambda x: nn.softmax(x, where=STEPS < 3),
    lambda x: 1 / (nn.elu(x) + 1.5) + (jnp.tanh(x) - 2) ** -2,
    lambda x: jnp.tanh(x) ** 5,
    lambda x: lax.cumsum(x, 1, reverse=True),
    lambda x: jnp.where(STEPS < 2, x, nn.sigmoid(x)),
    lambda x: x.at[:, 1:3, :2].set(-x[:, :2, 2:]).at[:, 0].add(STEPS).at[..., 3].multiply(2),
    lambda x: lax.dynamic_update_slice_in_dim(x, x[:, :2], 5, 1),
    lambda x: spread(x, 2, 1, (2, 0)),
    lambda x: spread(x, 4, 3, (-1, 2)),
]
WITH_EXP_LOG_OR_SQRT = [
    lambda x: jnp.sinh(x / 2) + jnp.cosh(x / 3),
    jnp.arcsinh,
    lambda x: jnp.arctanh(0.9 * jnp.tanh(x)),
    lambda x: jnp.arccosh(abs(x) + 1),
    lambda x: abs(x) ** 1.5 + 2**x,
    lambda x: (abs(x) + 1) ** -1.5,
    lambda x: nn.logsumexp(x, 1),
    lambda x: jnp.log(nn.sigmoid(3 * x)),
    nn.squareplus,
    lambda x: jnp.hypot(x, x[:, :1]) + special.logit(0.5 + jnp.tanh(x) / 3),
]
IN_FLOATS = [
    lambda x: jnp.sin(x) + jnp.cos(2 * x) + jnp.tan(x / 8),
    lambda x: jnp.floor(x) + 2 * jnp.ceil(x),
    lambda x: jnp.round(x) + 2 * lax.round(x),
    lambda x: jnp.cbrt(x) + abs(x) ** 0.3,
    lambda x: (abs(x) + 1) ** x[:, :1],
    lambda x: x / (x[:, ::-1] - 9) + 1 / (x + 9),
    lambda x: jnp.arctan(x) + jnp.arcsin(x / 8) + jnp.arccos(x / 9),
]


def of_each(cases):
    """One function with an input and an output for each case, which compiles faster than many."""
    return jax.jit(lambda *xs: [f(x) for f, x in zip(cases, xs, strict=True)]), (X,) * len(cases)


@pytest.mark.parametrize(
    ("cases", "runtime", "precision", "least_db"),
    [
        (EVERYWHERE, "tflite_micro", "int8", 28),
        (WITH_EXP_LOG_OR_SQRT, "litert_reference", "int8", 28),
        (IN_FLOATS + EVERYWHERE[6:10], "litert_xnnpack", "int16", 35),
    ],
    ids=["micro", "reference", "int16"],
)
def test_spellings(cases, runtime, precision, least_db, tmp_path):
    if runtime == "tflite_micro":
        pytest.importorskip("tflite_micro")
    fn, inputs = of_each(cases)
    model = quant.convert(fn, [inputs], runtime=runtime, precision=precision)
    assert_faithful(model, fn, inputs, tmp_path / "model.tflite", least_db, precision != "int8")


def test_the_roundings_and_angles_of_xops(tmp_path):
    names = "floor", "ceil", "trunc", "round", "deg2rad", "rad2deg"
    cases = [*(getattr(xops, name) for name in names), jax.vmap(xops_grad.round)]
    fn, inputs = of_each(cases)
    model = quant.convert(fn, [inputs], precision="float32")
    ties = np.arange(-24, 24, dtype=np.float32).reshape(2, 6, 4) / 4
    for name, got in zip([*names, "round"], model(*[ties] * len(cases)), strict=True):
        np.testing.assert_allclose(got, getattr(np, name)(ties), rtol=1e-6, err_msg=name)
    model = quant.convert(fn, [inputs], min_sqnr_db=30)
    assert_faithful(model, fn, inputs, tmp_path / "model.tflite", 30, True)


def test_spellings_hold_beyond_the_calibration_data():
    cases = [*EVERYWHERE[:6], lax.erfc, special.ndtr, nn.gelu, nn.sparse_plus]
    fn, inputs = of_each(cases)
    model = quant.convert(fn, [inputs], runtime="tflite_micro", precision="float32")
    wide = (np.sinh(np.linspace(-6, 6, 480, dtype=np.float32)).reshape(-1, 6, 4),) * len(cases)
    for got, want in zip(model(*wide), fn(*wide), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-4)


def test_a_guard_against_zero_is_kept():
    def fn(x):
        return jnp.log(nn.sigmoid(x) + 1e-8), jnp.log(nn.softplus(x) + 1e-6)

    model = quant.convert(fn, [X], precision="float32")
    for got, guard in zip(model(np.full_like(X, -50)), [1e-8, 1e-6], strict=True):
        np.testing.assert_allclose(got, np.log(guard), rtol=1e-5)


@pytest.mark.parametrize("is_read_again", [False, True])
def test_a_root_of_terms_that_cancel_runs_in_int16(is_read_again, tmp_path):
    def distance(x):
        y = x[:, ::-1]
        square = x * x + y * y - 2 * x * y + 1e-4
        return jnp.sqrt(square) + square if is_read_again else jnp.sqrt(square)

    x = 3 * batch(64)
    model = quant.convert(distance, [x], precision="int16")
    assert_faithful(model, distance, [x], tmp_path / "model.tflite", 50)


def test_a_narrow_notch_is_not_taken_for_the_identity():
    with pytest.raises(ValueError, match=r"< 0.01` at .*would change a comparison"):
        quant.convert(lambda x: jnp.where(abs(3 * x - 61) < 0.01, 0, x), [X])


def test_a_function_is_not_cut_into_pieces_for_an_activation_within_it():
    model = quant.convert(lambda x: x + jnp.where(x > 0, x, 0), [X])
    assert layers(model) == "RELU ADD"


def test_a_soft_shrink_and_a_wide_clip(tmp_path):
    def fn(x):
        return jnp.clip(soft_shrink(x), -100, 100)

    assert_faithful(quant.convert(fn, [X]), fn, [X], tmp_path / "model.tflite", 32)


def test_a_function_of_ones_own_may_have_the_name_of_one_of_jax():
    @jax.jit
    def logit(x):
        return nn.relu(x)

    assert layers(quant.convert(logit, [X])) == "RELU"


def waves(x):
    y = jnp.sin(x)
    return y / (x + 9)


def test_layers_of_floats_are_refused_with_the_rest():
    with pytest.raises(ValueError, match="3 operations") as caught:
        quant.convert(lambda x: jnp.sort(waves(x)), [X], precision="int8")
    assert re.search(
        r"(?s)`jnp.sin` at.*`y / .*` at .*its divisor.*`jnp.sort` at", str(caught.value)
    )
    with pytest.raises(ValueError, match=f"`output_0` at {re.escape(__file__)}"):
        quant.convert(waves, [X], precision=lambda _, kind: "float32" if kind == "SIN" else "int8")


def test_the_advice_on_precision_works(tmp_path):
    with pytest.raises(ValueError, match='pass precision="auto", or') as caught:
        quant.convert(waves, [X], precision="int8")
    kinds = re.findall(r'gives "float32" for the type "(\w+)"', str(caught.value))
    model = quant.convert(
        waves, [X], precision=lambda _, kind: "float32" if kind in kinds else "int8"
    )
    assert layers(model) == "SIN QUANTIZE ADD DEQUANTIZE DIV"
    assert_faithful(model, waves, [X], tmp_path / "model.tflite", 40, has_floats=True)


def test_min_sqnr_db_raises_what_has_no_int8_kernel(tmp_path):
    model = quant.convert(waves, [X], min_sqnr_db=20)
    assert_faithful(model, waves, [X], tmp_path / "model.tflite", 20, has_floats=True)


def test_micro_refuses_what_it_has_no_kernel_for():
    def fn(x):
        return nn.gelu(jnp.exp(x)), abs(x) ** 0.3

    with pytest.raises(ValueError, match=r"(?s)2 operations.*EXP only in float32.*needs POW"):
        quant.convert(fn, [X], runtime="tflite_micro", precision="int8")
    with pytest.raises(
        ValueError, match=r"\*\* 0.3` at.*POW, for which tflite_micro has no kernel"
    ):
        quant.convert(fn, [X], runtime="tflite_micro", precision="float32")


def test_masks_choose_between_activations(tmp_path):
    """As the steps of a masked Keras RNN do."""

    def fn(x, mask, other):
        def step(h, inputs):
            x, shown = inputs
            return jnp.where(shown.all(-1, keepdims=True), jnp.tanh(x + h), h), None

        shown = (mask | other).T[..., None]
        return lax.scan(step, jnp.ones_like(x[:, 0]), (x.swapaxes(0, 1), shown))[0]

    inputs = X[:, :3], X[:, :3, 0] > 0, X[:, 3:, 0] > 1
    assert_faithful(quant.convert(fn, [inputs]), fn, inputs, tmp_path / "model.tflite", 30)


def test_attention_does_not_compute_the_maximum_that_softmax_takes_off():
    x = X.reshape(-1, 6, 2, 2)
    model = quant.convert(lambda x: nn.dot_product_attention(x, x, x), [x], precision="float32")
    assert "SUB" not in layers(model)
