"""A model as a JAX function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import quant
import xops
import xops_grad
from tests import helpers
from tests.quant.models import Builder, random_inputs, raw, small_network
from tests.quant.oracles import Tensor, constant, run_tflite


@pytest.fixture(scope="module")
def data():
    return small_network().build()


@pytest.fixture(scope="module")
def model(data):
    return quant.tflite.load(data)


@pytest.fixture
def x(rng):
    return rng.normal(size=(4, 8, 8, 2)).astype(np.float32)


def loss(weights, model, x):
    logits = jnp.asarray(model.with_weights(weights)(x))
    return (logits * np.float32([1, -2, 0.5])).sum()


def test_floats_codes_and_qarrays_are_all_inputs(data, model, x):
    q = quant.quantize(x, model.inputs[0].params)
    (expected,) = run_tflite(data, [raw(q)], one_by_one=True)
    for given in (x, q, q.values, x.tolist()):
        y = model(given)
        np.testing.assert_array_equal(y.values, expected, strict=True)
        assert len(jax.tree.leaves(y)) == 3  # The stored form.


def test_is_a_pytree_under_jit_and_vmap(data, model, x):
    expected = raw(model(x))
    np.testing.assert_array_equal(raw(jax.jit(lambda m, x: m(x))(model, x)), expected)
    np.testing.assert_array_equal(
        raw(jax.vmap(model)(x.reshape(2, 2, 8, 8, 2))).reshape(4, 3), expected
    )
    assert jax.tree.structure(model) == jax.tree.structure(quant.tflite.load(data))
    assert model(x[:0]).shape == (0, 3)


@pytest.mark.slow
def test_obeys_the_laws(model, x):
    xops_grad.check_op(lambda x: model(x).dequantize(), x)
    spec = xops.output_spec(lambda x: model(x).values, xops.Spec((None, 8, 8, 2), jnp.float32))
    assert spec == xops.Spec((None, 3), jnp.int8)


def test_a_file_made_for_four_examples_takes_any_number():
    data = small_network(batch=4).build()
    model = quant.tflite.load(data)
    (x,) = random_inputs(model, 8)
    expected = np.concatenate([run_tflite(data, [half])[0] for half in np.split(x, 2)])
    for count in (1, 4, 7):
        np.testing.assert_array_equal(raw(model(x[:count])), expected[:count])


def test_what_fills_up_the_last_run_does_not_reach_the_gradient():
    b = Builder(np.float32)
    logs = b.add("LOG", [b.tensor((2, 1))], b.tensor((2, 1)))
    b.add("MUL", [logs, constant([1.0], name="gain")], b.tensor((2, 1)))
    model, x = quant.tflite.load(b.build()), np.float32([[2], [3], [5]])
    slopes = jax.grad(lambda w: model.with_weights(w)(x).sum())(model.weights())
    np.testing.assert_allclose(slopes["gain"], [np.log(30)], rtol=1e-6)


MIXING = {
    "transpose": lambda b, x: b.add("TRANSPOSE", [x, constant([1, 0])], b.like(x, (2, 2))),
    "mean": lambda b, x: b.add("MEAN", [x, constant([-2])], b.tensor((2,))),
    "argmax": lambda b, x: b.add("ARG_MAX", [x, constant(-2)], Tensor((2,), np.int32)),
    "broadcast": lambda b, x: b.add("ADD", [x, b.values((2, 1, 1))], b.tensor((2, 2, 2))),
    "softmax": lambda b, x: b.add(
        "SOFTMAX",
        [b.add("MEAN", [x, constant([1])], b.tensor((2,)))],
        b.tensor((2,), 1 / 256, -128),
        beta=1.0,
    ),
}


@pytest.mark.parametrize("how", MIXING)
def test_a_file_that_mixes_its_examples_takes_only_its_own_batch(how):
    b = Builder(np.int8)
    MIXING[how](b, b.tensor((2, 2)))
    with pytest.raises(ValueError, match=r"must have shape \(2, 2\), got \(4, 2\)"):
        quant.tflite.load(b.build())(np.zeros((4, 2)))


def test_an_output_without_a_batch_axis_gains_one():
    b = Builder(np.float32)
    b.add("SQUEEZE", [b.tensor((1, 3))], b.tensor((3,)))
    model = quant.tflite.load(b.build())
    assert [model(np.ones((n, 3))).shape for n in (1, 5)] == [(3,), (5, 3)]


@pytest.mark.slow
def test_gradients_are_those_of_the_same_graph_in_float(model, x):
    floats = quant.tflite.load(small_network(np.float32).build())
    floats = floats.with_weights(model.weights())
    actual, expected = (jax.grad(loss, (0, 2))(m.weights(), m, x) for m in (model, floats))
    for got, want in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert quant.compare(got, want).cosine > 0.98
        assert np.linalg.norm(got) == pytest.approx(np.linalg.norm(want), rel=0.05)


def test_float_gradients_match_finite_differences(x):
    floats = quant.tflite.load(small_network(np.float32).build())
    weights, step = floats.weights(), 1e-3
    direction = jax.tree.map(jnp.sign, gradient := jax.grad(loss)(weights, floats, x))
    ahead, behind = (
        loss(jax.tree.map(lambda w, d, h=h: w + h * d, weights, direction), floats, x)
        for h in (step, -step)
    )
    slope = sum(abs(g).sum() for g in gradient.values())
    assert (ahead - behind) / (2 * step) == pytest.approx(float(slope), rel=0.01)


def test_a_large_bias_keeps_its_bits_beside_one_that_changes():
    b = small_network()
    bias = b.ops[-1].inputs[2]
    bias.name, bias.data = "bias", np.int32([2**30 + 77, -(2**24) - 1, 5])
    model = quant.tflite.load(b.build())
    weights = model.weights()
    step = weights["bias"][2] / 5
    for replace in (model.with_weights, jax.jit(model.with_weights)):
        changed = replace(weights | {"bias": weights["bias"].at[2].add(3 * step)})
        np.testing.assert_array_equal(changed._stored["bias"], [2**30 + 77, -(2**24) - 1, 8])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.slow
def test_runs_and_trains_data_parallel(model, x, kind):
    mesh, weights = helpers.mesh(kind, data=4), model.weights()
    expected = raw(model(x)), jax.grad(loss)(weights, model, x)
    with jax.set_mesh(mesh):
        split = jax.device_put(x, NamedSharding(mesh, PartitionSpec("data")))
        forward = jax.jit(lambda x: model(x).values).lower(split).compile()
        assert helpers.collectives(forward) == []
        helpers.assert_same(forward(split), expected[0])
        backward = jax.jit(jax.grad(loss)).lower(weights, model, split).compile()
        assert all("all-reduce" in line for line in helpers.collectives(backward))
        helpers.assert_near(backward(weights, model, split), expected[1])


def test_inference_holds_no_float_twin(model, x):
    module = helpers.exported(lambda x: model(x).dequantize(), "cuda", x).mlir_module()
    assert "stablehlo.convolution" not in module
    assert all("xi32>" in line for line in module.splitlines() if "stablehlo.dot_general" in line)


@pytest.mark.slow
def test_report_shows_where_error_enters(x):
    b = small_network()
    b.ops[1].outputs[0].scale = 1e-3  # The depthwise layer now clips.
    report = quant.tflite.load(b.build()).report(x)
    first, second, *_ = report.values()
    assert first.sqnr_db > 20 and first.clipped == 0
    assert second.sqnr_db < 10 and second.clipped > 0.25
    assert str(report).splitlines()[2].startswith("DEPTHWISE_CONV_2D")
    assert report._repr_html_().count("<tr>") == len(report) + 1 == 7


@pytest.mark.slow
def test_report_plots_itself(model, x):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    report = model.report(x)
    (line,) = report.plot(figure.subplots()).lines
    np.testing.assert_array_equal(line.get_ydata(), [c.sqnr_db for c in report.values()])


def test_prints_as_a_table_of_layers(model):
    heading, _, first, second, *rest = str(model).splitlines()
    assert heading == "Model: 6 layers, 167 weights, litert_reference"
    assert first.split()[:2] == ["input", "image"] and "int8[1, 8, 8, 2]" in first
    assert second.startswith("CONV_2D + relu") and second.endswith("76") and len(rest) == 5
    assert "<td" in model._repr_html_()


def test_bad_inputs_name_what_the_model_expects(model, x):
    with pytest.raises(ValueError, match=r"'image' must have shape \(batch, 8, 8, 2\), got \(8,"):
        model(x[0])
    for dtype in (np.uint8, np.int32, np.int64, bool):
        with pytest.raises(TypeError, match="floats or a QArray, or int8 codes"):
            model(x.astype(dtype))
    with pytest.raises(TypeError, match=r"expected 1 inputs \('image' int8\[1, 8, 8, 2\]\), got 2"):
        model(x, x)
    with pytest.raises(ValueError, match="one runtime"):
        model(quant.quantize(x, runtime="onnxruntime"))


def test_bad_weights_are_refused(model):
    name, weight = next(iter(model.weights().items()))
    for weights, error, match in [
        ({"nothing": weight}, ValueError, "no weight 'nothing'"),
        ({name: weight[:1]}, ValueError, "must have shape"),
        ({name: weight.astype(jnp.int8)}, TypeError, "must hold real floats"),
        ({name: weight * np.nan}, ValueError, "must be finite"),
        ([weight], TypeError, "must map tensor names"),
    ]:
        with pytest.raises(error, match=match):
            model.with_weights(weights)
