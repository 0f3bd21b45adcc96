"""Calibration, learned parameters, the saved file's interface, and errors."""

import inspect
import re
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import quant
from quant._convert.recognize.rules import arithmetic
from tests import helpers
from tests.quant.convert.checking import assert_faithful, batch, layers, weights

W, V = weights(6, 8), weights(8, 3)


def mlp(x):
    return nn.relu(x @ W + 0.1) @ V


def test_parameters_follow_litert_constraints():
    x = batch(6)
    traced = quant.convert(lambda x: nn.softmax(mlp(x)), [x[:5], x[:0], x[5:]]).trace(x)
    source, hidden, _, probabilities = traced.values()
    assert source.scale == pytest.approx(np.ptp(x) / 255)
    assert (hidden.scale, hidden.zero_point) == (pytest.approx((x @ W + 0.1).max() / 255), -128)
    assert (probabilities.scale, probabilities.zero_point) == (1 / 256, -128)


def test_a_dead_channel_and_a_huge_bias_still_fit(tmp_path):
    matrix, bias = W * np.float32([0, 1e-12, *[1] * 6]), np.float32([0, 3, *[0] * 6])

    def fn(x):
        return x @ matrix + bias

    model = quant.convert(fn, [batch(6)], runtime="litert_xnnpack")
    assert_faithful(model, fn, [batch(6)], tmp_path / "model.tflite", sqnr_db=35)


@pytest.mark.parametrize("method", ["percentile", "mse"])
def test_other_methods_leave_out_an_outlier(method):
    x = np.random.default_rng(0).normal(size=(200_000, 6)).astype(np.float32)
    x[0, 0] = 60
    assert quant.convert(mlp, [x], method=method).inputs[0].params.scale < 0.8 * np.ptp(x) / 255


@pytest.mark.slow
def test_learned_parameters_are_kept(tmp_path):
    given = [quant.QParams(0.03, 5), quant.QParams(0.02, 0, jnp.uint8), quant.QParams(0.05, -9)]
    steps = np.linspace(0.004, 0.012, 8, dtype=np.float32)
    learned = quant.fake_quantize(W, quant.QParams(steps, 0, narrow=True))

    def fn(x):
        matrix = quant.fake_quantize(W.T, quant.QParams(steps[:, None], 0, narrow=True)).T
        x = quant.fake_quantize(nn.relu(quant.fake_quantize(x, given[0]) @ matrix), given[1])
        return quant.fake_quantize(x @ V, given[2])

    x = batch(6)
    model = quant.convert(fn, [x])
    assert layers(model) == "FULLY_CONNECTED+relu FULLY_CONNECTED"
    found = [(q.scale, q.zero_point) for q in model.trace(x).values()]
    assert found == [(given[0].scale, 5), (given[1].scale, -128), (given[2].scale, -9)]
    helpers.assert_same(model.weights()["fully_connected_0/weights"], learned.T)
    assert_faithful(model, fn, [x], tmp_path / "model.tflite")


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.int16])
def test_weights_learned_at_another_width_keep_their_values(dtype):
    params = quant.calibrate(W, axis=1, symmetric=True, dtype=dtype)
    model = quant.convert(lambda x: x @ quant.fake_quantize(W, params), [batch(6)])
    error = (
        model.weights()["fully_connected_0/weights"].T - np.round(W / params.scale) * params.scale
    )
    assert (abs(error) <= abs(W).max(0) / 253).all()


def test_the_file_has_a_signature_and_a_resizable_batch(tmp_path):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    x, y = batch(6), batch(3, seed=2)
    model = quant.convert(lambda x, y: (mlp(x) - y, y), [(x, y)], runtime="litert_xnnpack")
    quant.tflite.save(model, path := str(tmp_path / "model.tflite"))
    interpreter = litert.Interpreter(path)
    for detail in interpreter.get_input_details() + interpreter.get_output_details():
        assert (detail["dtype"], detail["shape_signature"][0]) == (np.int8, -1)
    fed = {
        p.name: np.asarray(quant.quantize(v, p.params).values)
        for p, v in zip(model.inputs, (x, y), strict=True)
    }
    served = interpreter.get_signature_runner("serving_default")(**fed)
    reloaded = quant.tflite.load(path, "litert_xnnpack")
    for outputs in (model(x, y), reloaded(x, y)):
        helpers.assert_same([q.values for q in outputs], [served["output_0"], served["output_1"]])


@pytest.mark.parametrize("size", [1, 16])
def test_a_function_that_hard_codes_its_batch(size, tmp_path):
    x = batch(2, 3)
    model = quant.convert(lambda x: mlp(x.reshape(size, 6)), np.split(x, 16 // size))
    assert_faithful(model, lambda x: mlp(x.reshape(-1, 6)), [x], tmp_path / "model.tflite")


def test_calibration_keeps_no_batch_but_the_first():
    alive = []

    def stream():
        for seed in range(20):
            x = jnp.asarray(batch(6, seed=seed))
            alive.append(weakref.ref(x))
            assert sum(ref() is not None for ref in alive) <= 3
            yield x

    quant.convert(mlp, stream())
    assert len(alive) == 20


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_calibration_equals_one_device(kind):
    x = batch(6)
    split = jax.device_put(x, NamedSharding(helpers.mesh(kind, data=4), PartitionSpec("data")))
    models = [quant.convert(mlp, [data]) for data in (x, split)]
    helpers.assert_near(*[[q.params for q in model.trace(x).values()] for model in models])


def test_a_progress_bar_shows_only_on_a_terminal(capsys, monkeypatch):
    quant.convert(mlp, [batch(6)] * 2)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    quant.convert(mlp, [batch(6)] * 2)
    assert "2/2" in capsys.readouterr().err


REFUSED = [
    (lambda x: jnp.sin(mlp(x)), "`jnp.sin`"),
    (lambda x: jnp.sort(x, 1), "`jnp.sort`"),
    (lambda x: x[1:], "slices the batch axis"),
    (lambda x: jnp.where(x > 1, x, 0), "rounding would change a comparison"),
    (lambda x: jnp.asarray(W)[x.argmax(1)], "computed from floats"),
    (lambda x: jnp.where(np.arange(6) < 3, x, -1e9), "a fill of size 1e\\+09"),
    (lambda x: x.at[:, ::2].set(0), "one block without gaps"),
    (lambda x: x - x.mean(0), "reduces the batch axis"),
    (lambda x: nn.softmax(x, 0), "batch axis"),
    (lambda x: x.T.reshape(x.shape), "mixes the batch"),
    (lambda x: x @ x.T, "multiplies examples by each other"),
    (lambda x: x / (x + 9), "divisor may be negative"),
    (lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), "dropout"),
    (lambda x: x @ (W * np.nan), "NaN or infinity"),
    (lambda x: jnp.pad(x, [(0, 0), (1, 1)], constant_values=1), "with zeros"),
    (lambda x: x.astype(int).astype(float), "makes integers from floats"),
    (lambda x: jax.lax.scan(lambda c, _: (c * 2, None), x, length=999)[0], "256 steps"),
    (lambda x: x @ quant.fake_quantize(W + 1, quant.QParams(0.1, 3)), "symmetric=True"),
    (lambda x: quant.fake_quantize(x, quant.calibrate(x)), "depend on the input"),
    (lambda x: quant.fake_quantize(x, quant.QParams(0.1, 0, jnp.int4)), "these have int4"),
    (lambda x: quant.fake_quantize(x, quant.QParams(0.1, 0, jnp.int16)), "these have int16"),
    (lambda x: quant.einsum("bi,io->bo", x, quant.quantize(W)), "the product of floats"),
]


@pytest.mark.parametrize(("fn", "match"), REFUSED, ids=[match for _, match in REFUSED])
def test_errors_name_the_operation_and_the_line(fn, match):
    jax.make_jaxpr(lambda x: (jnp.sort(x, 1), nn.elu(x)))(batch(6)[:8])  # Fills JAX's caches.
    with pytest.raises(ValueError, match=match) as caught:
        quant.convert(fn, [batch(6)], precision="int8")
    (source, *_), line = inspect.getsourcelines(fn)
    assert f"{__file__}:{line}" in str(caught.value) and source.strip() in str(caught.value)
    assert re.search(match, str(caught.value).replace(source.strip(), ""))


def test_a_misread_graph_is_caught(monkeypatch):
    monkeypatch.setitem(arithmetic._SIGNS, "sub", "+")
    with pytest.raises(ValueError, match="differs from that of `fn`"):
        quant.convert(lambda x: x - 1, [batch(6)])


@pytest.mark.parametrize(
    ("calibration", "error", "match"),
    [
        ([], ValueError, "is empty"),
        ([batch(6)[:0]], ValueError, "is empty"),
        ([batch(6), batch(6) * np.nan], ValueError, "NaN or infinity in batch 1"),
        ([batch(6), batch(7)], ValueError, "differ only in their number"),
        ([(batch(6), batch(6)[:2])], ValueError, "share a first axis"),
        ([batch(6) * 1j], TypeError, "got dtype complex64"),
        ([batch(6), batch(6) > 0], TypeError, "agree in their dtypes"),
        ([np.full((2, 6), 2**40)], ValueError, "must fit int32"),
        (batch(6), ValueError, r"pass \[x\]"),
        (3, TypeError, "iterable of batches"),
    ],
)
def test_bad_calibration_data(calibration, error, match):
    with pytest.raises(error, match=match):
        quant.convert(mlp, calibration)


@pytest.mark.slow
def test_integers_that_meet_weights_are_their_values(rng):
    x = rng.integers(-300, 300, (32, 6))
    assert quant.compare(quant.convert(mlp, [x])(x), mlp(np.float32(x))).sqnr_db > 25


def test_misuse_says_what_to_do():
    x = np.ones((2, 3), np.float32)
    with pytest.raises(TypeError, match="must compute in floats, got a QArray"):
        quant.convert(quant.quantize, [x])
    with pytest.raises(TypeError, match="several inputs is a tuple"):
        quant.convert(lambda a, b: a + b, [[x, x]])
