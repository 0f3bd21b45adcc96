"""`precision="auto"`, kernels that are too coarse, and how a conversion grows with depth."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

import quant
from quant._convert.accuracy.layerwise import KernelRunner
from quant._model.execution import in_float
from quant._model.weights import decode, from_leaf
from tests.quant.convert.checking import assert_faithful, batch, layers, weights
from tests.quant.convert.test_precision import (
    IMAGES,
    X,
    convolutional,
    dtypes,
    mlp,
    offset_in_the_middle,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::quant.AccuracyWarning")]

A = weights(8, 4)


def convert_with_one_warning(fn, inputs, **options):
    with pytest.warns(quant.AccuracyWarning) as caught:
        model = quant.convert(fn, [inputs], **options)
    (warning,) = caught
    assert warning.filename == __file__
    return model, str(warning.message)


def raised(model, x):
    """The dtypes of the results that are not int8, without the copies."""
    found = dtypes(model, x).items()
    return {name: dtype for name, dtype in found if dtype != "int8" and "/" not in name}


def reals(y):
    return np.asarray(y.dequantize() if isinstance(y, quant.QArray) else y)


@pytest.mark.parametrize(("fn", "x"), [(mlp, X), (convolutional, IMAGES)])
def test_a_healthy_net_gives_the_file_of_int8(fn, x, tmp_path):
    pytest.importorskip("ai_edge_litert")
    quant.tflite.save(quant.convert(fn, [x]), tmp_path / "auto")
    quant.tflite.save(quant.convert(fn, [x], precision="int8"), tmp_path / "int8")
    assert (tmp_path / "auto").read_bytes() == (tmp_path / "int8").read_bytes()


@pytest.mark.parametrize("runtime", ["litert_reference", "litert_xnnpack", "tflite_micro"])
def test_just_the_layers_that_need_it_are_raised(runtime, tmp_path):
    if runtime == "tflite_micro":
        pytest.importorskip("tflite_micro")
    seen = np.concatenate([batch(8, seed=seed) for seed in range(10, 26)])
    model, message = convert_with_one_warning(offset_in_the_middle, seen, runtime=runtime)
    names = ["abs_0", "add_0", "fully_connected_1"]
    assert raised(model, X) == dict.fromkeys(names, "int16")
    assert all(f"`{name}`" in message for name in names)
    assert_faithful(model, offset_in_the_middle, [X], tmp_path / "model.tflite", 20)


@pytest.mark.parametrize(
    ("runtime", "f", "label"),
    [("litert_reference", jnp.sin, "SIN"), ("tflite_micro", jnp.exp, "EXP")],
)
def test_a_layer_without_an_int8_kernel_gets_floats(runtime, f, label, tmp_path):
    if runtime == "tflite_micro":
        pytest.importorskip("tflite_micro")

    def fn(x):
        return f(x @ A) @ A.T

    model, message = convert_with_one_warning(fn, X, runtime=runtime)
    assert raised(model, X) == {f"{label.lower()}_0": "float32"}
    assert f"{runtime} has {label} only in float32" in message
    assert_faithful(model, fn, [X], tmp_path / "model.tflite", 28, has_floats=True)


def test_a_divisor_is_not_rounded_to_zero():
    def fn(x):
        return x[:, :4] / x[:, 4:]

    model, _ = convert_with_one_warning(fn, X)
    near = X.copy()
    near[:, 4:] = -0.001
    np.testing.assert_allclose(reals(model(near)), fn(near), rtol=1e-3, atol=20)


def test_each_part_of_an_output_is_saved():
    model, _ = convert_with_one_warning(lambda x: x @ (A * np.float32([640, 640, 1, 1])), X)
    assert quant.compare(reals(model(X))[:, 2:], X @ A[:, 2:]).sqnr_db > 20


def test_the_last_of_many_joined_parts_is_found():
    def fn(x):
        return jnp.concatenate([*(500 * jnp.tanh(x + i) for i in range(11)), jnp.tanh(-x)], 1)

    model, _ = convert_with_one_warning(fn, X)
    np.testing.assert_allclose(reals(model(X))[:, -8:], np.tanh(-X), atol=0.05)


def test_an_index_is_chosen_from_values_that_are_told_apart():
    model, _ = convert_with_one_warning(lambda x: jnp.argmax(x @ A + 300, 1), X)
    unseen = np.concatenate([batch(8, seed=seed) for seed in range(2, 10)])
    assert np.mean(model(unseen) == (unseen @ A).argmax(1)) > 0.95


def test_a_slow_state_keeps_moving():
    def cell(x, state):
        return 0.998 * state + 0.002 * x

    x = 2 + batch(4) / 4
    states = np.float32(np.random.default_rng(0).uniform(0, 2.5, x.shape))
    model, message = convert_with_one_warning(cell, (x, states), feedback={1: 0})
    assert "state" in message
    assert model.inputs[1][2:] == model.outputs[0][2:]

    def step(state, _):
        y = model(x, state)
        return y.dequantize() if isinstance(y, quant.QArray) else y, None

    last, _ = jax.lax.scan(step, 0 * x, length=1000)
    np.testing.assert_allclose(last, x * (1 - 0.998**1000), rtol=0.05)


def test_io_keeps_the_ends():
    model, message = convert_with_one_warning(lambda x: jnp.sin(x @ A), X, io="uint8")
    assert [port.dtype for port in model.inputs + model.outputs] == [np.uint8] * 2
    assert "ends" not in message


def test_an_output_that_io_ruins_spoils_neither_the_others_nor_the_weights():
    def fn(x):
        return x @ (A * np.float32([640, 640, 1, 1])), offset_in_the_middle(x)

    model, message = convert_with_one_warning(fn, X, io="int8")
    assert "`output_0[..., [2, 3]]` has an SQNR" in message.splitlines()[-3]
    assert quant.compare(model(X)[1], fn(X)[1]).sqnr_db > 20
    assert "float32" not in dtypes(model, X).values()


def test_rounding_that_was_asked_for_is_no_reason_to_raise():
    def fn(x):
        return quant.fake_quantize(x, quant.QParams(2.0, 0)) @ A

    assert not raised(quant.convert(fn, [X]), X)


def test_a_function_says_which_layers_may_rise():
    def precision(name, kind):
        return "int8" if name == "output_0" else "auto"

    def fn(x):
        return jnp.sin(offset_in_the_middle(x)) @ A.T

    model, _ = convert_with_one_warning(fn, X, precision=precision)
    assert {"abs_0", "sin_0"} < raised(model, X).keys() and model.outputs[0].dtype == np.int8
    assert quant.compare(model(X), fn(X)).sqnr_db > 20
    with pytest.raises(ValueError, match="has SIN only in float32"):
        quant.convert(fn, [X], precision=lambda name, kind: "int8" if kind == "SIN" else "auto")


def test_the_warning_is_short_for_many_layers():
    def fn(x):
        for _ in range(40):
            x = jnp.sin(x)
        return x

    _, message = convert_with_one_warning(fn, X)
    assert "and 36 more (40 SIN)" in message and len(message) < 400


def spread(low, high, space=np.linspace):
    """Many values in one column, of which the sample of 32 misses the least."""
    return np.float32(np.roll(space(low, high, 1000), 1)[:, None])


COARSE = {
    "log": (jnp.log, spread(0.001, 1), 0.01),
    "log with a floor": (lambda x: jnp.log(x + 1e-6), spread(0, 1), 0.01),
    "exp": (jnp.exp, spread(-2000, 1), 0.01),
    "rsqrt": (jax.lax.rsqrt, spread(1e-5, 1, np.geomspace), 0.5),
    "sigmoid": (nn.sigmoid, spread(-16, -10), 1e-7),
    "tanh": (jnp.tanh, spread(-1e-4, 1e-4), 1e-6),
}


@pytest.mark.parametrize(("f", "x", "error"), COARSE.values(), ids=COARSE)
def test_an_int16_kernel_that_is_too_coarse_is_not_used(f, x, error):
    model = quant.convert(f, [x], precision="int16")
    np.testing.assert_allclose(reals(model(x)), f(x), atol=error)


@pytest.mark.parametrize("f", [jnp.log, jnp.exp, jnp.sqrt, jnp.tanh, nn.sigmoid, nn.gelu])
def test_an_int16_kernel_that_is_fine_enough_is_used(f):
    x = spread(0.25, 4)
    assert set(dtypes(quant.convert(f, [x], precision="int16"), x).values()) == {"int16"}


@pytest.mark.parametrize("f", [jnp.log, jax.lax.rsqrt])
def test_int8_is_not_used_within_a_step_of_a_pole(f):
    x = spread(0.001, 1)
    model, _ = convert_with_one_warning(f, x)
    np.testing.assert_allclose(reals(model(x)), f(x), atol=0.01)


def test_the_verdict_is_that_of_the_kernels(monkeypatch):
    monkeypatch.setattr("quant._convert.precision.kernels._CURVED", ())
    with pytest.warns(quant.AccuracyWarning, match="kernel for `output_0` is too coarse"):
        quant.convert(jnp.log, [spread(1e-4, 1, np.geomspace)], precision="int16")


@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_layer_by_layer_gives_the_bits_of_the_model(precision):
    model = quant.convert(convolutional, [IMAGES], precision=precision)
    graph = model._graph
    stored = {
        name: from_leaf(graph.tensors[name], np.asarray(leaf))
        for name, leaf in model._stored.items()
    }
    (runs,) = KernelRunner(graph, stored).results([IMAGES], graph.outputs).values()
    np.testing.assert_array_equal(runs[:, 0], reals(model(IMAGES)))


def residual_net(depth):
    def fn(x):
        for i in range(depth):
            x = nn.relu(x @ weights(8, 8, seed=i)) + 0.5 * x
        return x

    return fn


def test_compiled_code_grows_in_proportion_to_depth():
    """Without care, XLA computes the whole chain of sums again for each layer that reads it."""

    def lines_of_calibration_and_call(depth):
        model = quant.convert(residual_net(depth), [X], precision="int8")
        assert layers(model).count("FULLY_CONNECTED") == depth
        graph, constants = model._graph, decode(model._graph, model._stored, {})
        programs = model, lambda x: in_float(graph, constants, [x], graph.outputs)
        return np.array([jax.jit(f).lower(X).compile().as_text().count("\n") for f in programs])

    shallow, deep = map(lines_of_calibration_and_call, (8, 24))
    assert (deep < 3.6 * shallow).all()


def test_layers_of_one_shape_share_their_programs(caplog):
    quant.convert(residual_net(3), [X])
    with jax.log_compiles():
        quant.convert(residual_net(20), [X])
    compiled = [record for record in caplog.messages if record.startswith("Compiling")]
    assert len(compiled) == 1  # That of calibration.
