"""`precision` and `min_sqnr_db`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import quant
import xops
from tests.quant.convert.checking import assert_faithful, batch, layers, weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::quant.AccuracyWarning")]

X, IMAGES = batch(8), batch(6, 6, 4)


def mlp(x):
    return jnp.tanh(nn.relu(x @ weights(8, 16) + 0.1) @ weights(16, 8)) @ weights(8, 4)


def convolutional(x):
    numbers = "NHWC", "HWIO", "NHWC"
    x = nn.relu(
        lax.conv_general_dilated(x, weights(3, 3, 4, 8), (1, 1), "SAME", None, None, numbers)
    )
    x = xops.max_pool(xops.depthwise_conv(x, weights(3, 3, 8, 1)) + 0.2, (2, 2))
    return nn.softmax(x.mean((1, 2)) @ weights(8, 5) + weights(5))


def dtypes(model, x):
    traced = jax.eval_shape(model.trace, x)
    return {name: getattr(y, "values", y).dtype.name for name, y in traced.items()}


def sqnr_db(model, fn, x):
    return float(quant.compare(model(x), fn(x)).sqnr_db)


@pytest.mark.parametrize(
    ("precision", "runtime", "activations", "least_db", "weight_bytes"),
    [
        ("int16", "litert_reference", "int16", 45, 400 + 21 * 8),
        ("int16", "litert_xnnpack", "int16", 45, 400 + 21 * 8),
        ("int16", "tflite_micro", "int16", 45, 400 + 21 * 8),
        ("dynamic", "litert_reference", "float32", 42, 400 + 21 * 4),
        ("dynamic", "litert_xnnpack", "float32", 42, 400 + 21 * 4),
        ("float32", "litert_reference", "float32", 110, (400 + 21) * 4),
    ],
)
def test_each_precision(precision, runtime, activations, least_db, weight_bytes, tmp_path):
    if runtime == "tflite_micro":
        pytest.importorskip("tflite_micro")
    model = quant.convert(convolutional, [IMAGES], precision=precision, runtime=runtime)
    assert set(dtypes(model, IMAGES).values()) == {activations}
    assert model.footprint().weight_bytes == weight_bytes
    path = tmp_path / "model.tflite"
    assert_faithful(model, convolutional, [IMAGES], path, least_db, activations == "float32")
    assert layers(quant.tflite.load(path, runtime)) == layers(model)


def test_a_function_chooses_by_name_and_type(tmp_path):
    asked = []

    def precision(name, kind):
        asked.append((name, kind))
        return {"fully_connected_1": "int16", "tanh_0": "float32"}.get(name, "int8")

    model = quant.convert(mlp, [X], precision=precision)
    dense = "FULLY_CONNECTED"
    assert asked == [
        ("fully_connected_0", dense),
        ("fully_connected_1", dense),
        ("tanh_0", "TANH"),
        ("output_0", dense),
    ]
    assert dtypes(model, X) == {
        "input_0": "int8",
        "fully_connected_0": "int8",
        "fully_connected_0/int16": "int16",
        "fully_connected_1": "int16",
        "fully_connected_1/float32": "float32",
        "tanh_0": "float32",
        "tanh_0/int8": "int8",
        "output_0": "int8",
    }
    assert_faithful(model, mlp, [X], tmp_path / "model.tflite", 32, has_floats=True)

    loss = jax.jit(jax.grad(lambda w: model.with_weights(w)(X).dequantize().sum()))
    assert all(gradient.any() for gradient in loss(model.weights()).values())
    again = model.recalibrate([2 * X])
    assert dtypes(again, X) == dtypes(model, X) and sqnr_db(again, mlp, 2 * X) > 30


@pytest.mark.parametrize("precision", ["int16", "float32"])
def test_what_went_through_fake_quantize_is_still_rounded(precision):
    params = quant.QParams(0.5, 120)  # It clips at 3.5.

    def fn(x):
        return 2 * quant.fake_quantize(abs(4 * x), params)

    x = np.arange(-8, 8, dtype=np.float32).reshape(4, 4) / 4 + 0.03
    model = quant.convert(fn, [x], precision=precision, io="float32")
    np.testing.assert_allclose(model(x), fn(x), atol=1e-3)


@pytest.mark.parametrize("precision", ["int16", "dynamic"])
def test_pixels_ids_and_masks_keep_their_dtypes(precision, tmp_path):
    def fn(pixels, ids):
        logits = (pixels / 255.0) @ weights(8, 4) + jnp.asarray(weights(10, 4))[ids].mean(1)
        return nn.softmax(jnp.where(ids > 0, 3 * logits, -1e9)), nn.elu(logits), logits.argmax(1)

    rng = np.random.default_rng(0)
    inputs = rng.integers(0, 256, (16, 8), np.uint8), rng.integers(0, 10, (16, 4), np.int32)
    model = quant.convert(fn, [inputs], precision=precision)
    assert [port.dtype.name for port in model.inputs] == ["uint8", "int32"]
    assert_faithful(model, fn, inputs, tmp_path / "model.tflite", 38, has_floats=True)


def offset_in_the_middle(x):
    """Only the tensor that holds the offset needs more bits, so its writer and its reader do."""
    hidden = nn.relu(x @ weights(8, 16)) @ weights(16, 8)
    return nn.relu(jnp.tanh(abs(hidden + 200) - 200) @ weights(8, 16)) @ weights(16, 4)


def test_min_sqnr_db_raises_just_the_layers_that_need_it(tmp_path):
    with pytest.warns(quant.AccuracyWarning, match="min_sqnr_db"):
        quant.convert(offset_in_the_middle, [X], precision="int8")
    model = quant.convert(offset_in_the_middle, [X], min_sqnr_db=25)
    wide = [name for name, dtype in dtypes(model, X).items() if dtype != "int8" and "/" not in name]
    assert sorted(wide) == ["abs_0", "add_0", "fully_connected_1"]
    assert_faithful(model, offset_in_the_middle, [X], tmp_path / "model.tflite", 25)


def test_min_sqnr_db_goes_from_nothing_to_floats():
    assert set(dtypes(quant.convert(mlp, [X], min_sqnr_db=20), X).values()) == {"int8"}
    assert sqnr_db(quant.convert(mlp, [X], min_sqnr_db=80), mlp, X) >= 80
    with pytest.warns(quant.AccuracyWarning, match="No precision reaches .* leave `io` out"):
        quant.convert(mlp, [X], min_sqnr_db=80, io="int8")


def test_min_sqnr_db_saves_a_ruined_part():
    def head(x):
        return jnp.concatenate([640 * nn.sigmoid(x), nn.sigmoid(-x)], 1)

    scores = quant.convert(head, [X], min_sqnr_db=20)(X).dequantize()[:, 8:]
    np.testing.assert_allclose(scores, nn.sigmoid(-X), atol=0.05)


def test_outliers_that_ruin_dynamic_rows_are_noticed_and_can_be_raised():
    sizes = np.float32([3000, *[1] * 7])

    def fn(x):
        return x @ (weights(8, 4) * (sizes == 1)[:, None])

    with pytest.warns(quant.AccuracyWarning, match="`input_0` is rounded to 8 bits as it is read"):
        quant.convert(fn, [X * sizes], precision="dynamic")
    model = quant.convert(fn, [X * sizes], precision="dynamic", min_sqnr_db=20)
    assert sqnr_db(model, fn, X * sizes) > 100


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"precision": "int4"}, "`precision`"),
        ({"precision": lambda name, kind: None}, "got None for 'fully_connected_0'"),
        ({"precision": "dynamic", "runtime": "tflite_micro"}, "tflite_micro has no kernels"),
        ({"min_sqnr_db": np.nan}, "must be a finite number"),
        ({"min_sqnr_db": "30"}, "must be a finite number"),
    ],
)
def test_bad_arguments(options, match):
    with pytest.raises(ValueError, match=match):
        quant.convert(mlp, [X], **options)


def test_an_int16_norm_keeps_its_quiet_rows(rng):
    x = np.float32(rng.normal(size=(16, 32)) * np.geomspace(1, 40, 16)[:, None])
    model = quant.convert(jax.nn.standardize, [x], precision="int16")
    assert quant.compare(model(x[:4]), jax.nn.standardize(x[:4])).sqnr_db > 25


def test_a_float_model_of_rgb_images_runs_and_converts_again(rng):
    kernel, x = (
        np.float32(rng.normal(size=(3, 3, 3, 20))),
        np.float32(rng.normal(size=(4, 6, 6, 3))),
    )

    def fn(x):
        return jax.lax.conv_general_dilated(
            x, kernel, (2, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
        )

    floats = quant.convert(fn, [x], precision="float32")
    np.testing.assert_allclose(floats(x), fn(x), atol=1e-5)
    again, direct = quant.convert(floats, [x]), quant.convert(fn, [x])
    np.testing.assert_array_equal(again(x).values, direct(x).values)
