"""STABLEHLO_COMPOSITE against LiteRT."""

import pickle

import jax
import numpy as np
import pytest

import quant
from tests.quant.models import Builder, random_inputs, raw
from tests.quant.oracles import (
    Decomposition,
    Op,
    Tensor,
    build_tflite,
    composite,
    constant,
    run_tflite,
)
from tests.quant.tflite.editing import edited, schema, unpacked

RUNTIMES = ("litert_reference", "litert_xnnpack")


def floats(*shape):
    return Tensor(shape or (1, 4), np.float32)


def like(*tensors):
    return [Tensor(x.shape, x.dtype, x.scale, x.zero_point) for x in tensors]


def call(graph, *inputs, **options):
    return composite(graph, inputs, like(*graph.outputs), **options)


def nested(dtype, bias=True):
    """A dense layer that is called three times: twice through another composite, then directly."""
    b = Builder(dtype)
    x = b.tensor((1, 8), zero_point=3)
    b.weighted("FULLY_CONNECTED", x, (8, 8), (1, 8), bias)
    b.ops[0].inputs[1].name, b.ops[0].outputs = "kernel", like(x)
    layer = Decomposition(b.ops, [x], b.ops[0].outputs)
    first = call(layer, *like(x))
    second = call(layer, *first.outputs)
    twice = Decomposition([first, second], first.inputs, [*second.outputs, *first.outputs])
    outer = call(twice, *like(x))
    return build_tflite([outer, call(layer, outer.outputs[0])])


def assert_runs_as_file(model, data):
    inputs = random_inputs(model, 3)
    results = model(*inputs)
    results = results if isinstance(results, tuple) else [results]
    expected = run_tflite(data, inputs, model.runtime, one_by_one=True)
    for got, want in zip(results, expected, strict=True):
        np.testing.assert_allclose(raw(got), want, atol=1e-5, strict=True)


def saved(model, tmp_path):
    quant.tflite.save(model, tmp_path / "model.tflite")
    return (tmp_path / "model.tflite").read_bytes()


@pytest.mark.parametrize(
    ("dtype", "runtime"), [(np.float32, RUNTIMES[0]), *((np.int8, name) for name in RUNTIMES)]
)
def test_nested_and_shared_decompositions_run_and_are_saved(dtype, runtime, tmp_path):
    data = nested(dtype)
    model = pickle.loads(pickle.dumps(quant.tflite.load(data, runtime)))
    assert_runs_as_file(model, data)
    assert len(model.weights()) == 2

    tuned = model.with_weights({name: -w for name, w in model.weights().items()})
    data = saved(tuned, tmp_path)
    assert_runs_as_file(tuned, data)
    assert [len(graph.operators) for graph in unpacked(data).subgraphs] == [2, 2, 1]


def test_a_shared_weight_gets_the_gradient_of_every_call(rng):
    model = quant.tflite.load(nested(np.float32, bias=False))
    x, kernel = np.float32(rng.normal(size=(2, 8))), model.weights()["kernel"]

    def loss(kernel):
        outputs = jax.vmap(model.with_weights({"kernel": kernel}))(x[:, None])
        return sum(y.sum() for y in outputs)

    expected = jax.grad(lambda w: (x @ w.T + x @ w.T @ w.T @ w.T).sum())(kernel)
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(kernel), expected, atol=1e-4)


@pytest.mark.slow
def test_each_call_is_saved_with_the_scales_that_recalibration_finds(rng, tmp_path):
    model = quant.tflite.load(nested(np.int8, bias=False))
    larger = {"kernel": 3 * model.weights()["kernel"]}
    model = model.recalibrate([np.float32(rng.normal(size=(32, 8)))], larger)
    assert model.outputs[1].params.scale > 2 * model.outputs[0].params.scale
    assert_runs_as_file(model, saved(model, tmp_path))


def test_saving_one_signature_leaves_another_that_shares_its_decompositions(rng, tmp_path):
    def add_signature(file):
        file.subgraphs.append(file.subgraphs[0])
        file.signatureDefs = [schema().SignatureDefT([], [], "other", 3)]

    data = edited(nested(np.float32), add_signature)
    other = quant.tflite.load(data, signature="other")
    tuned = other.with_weights({"kernel": -other.weights()["kernel"]})
    changed, x = saved(tuned, tmp_path), np.float32(rng.normal(size=(1, 8)))
    np.testing.assert_array_equal(run_tflite(changed, [x]), run_tflite(data, [x]))
    np.testing.assert_array_equal(quant.tflite.load(changed, signature="other")(x), tuned(x))


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("hybrid", [False, True])
def test_constants_that_are_passed_in_round_as_computed_ones_and_train(hybrid, runtime, tmp_path):
    b = Builder(np.int8)
    b.weighted("FULLY_CONNECTED", b.tensor((1, 64)), (256, 64), (1, 256), bias=not hybrid)
    (layer,) = b.ops
    if hybrid:
        layer.inputs, layer.outputs = [floats(1, 64), layer.inputs[1]], [floats(1, 256)]
    given, layer.inputs = layer.inputs, like(*layer.inputs)
    data = build_tflite([call(Decomposition([layer], layer.inputs, layer.outputs), *given)])
    model = quant.tflite.load(data, runtime)
    assert_runs_as_file(model, data)
    tuned = model.with_weights({name: -w for name, w in model.weights().items()})
    assert len(model.weights()) == len(given) - 1
    assert_runs_as_file(tuned, saved(tuned, tmp_path))


def test_codes_cross_into_and_out_of_a_decomposition_as_they_are():
    x, y = Tensor((1, 32), np.int8, 0.02, 9), Tensor((1, 32), np.int8, 1 / 128, 0)
    ports = ([Tensor((1, 32), np.int8, 0.1, -5)] for _ in range(2))
    data = build_tflite([composite(Decomposition([Op("TANH", [x], [y])], [x], [y]), *ports)])
    model = quant.tflite.load(data)
    assert_runs_as_file(model, data)
    assert model.outputs[0].params == quant.QParams(0.1, -5)


def test_a_result_may_be_an_input_and_a_decomposition_takes_other_shapes():
    x, inner, y = floats(), floats(), floats()
    graph = Decomposition([Op("NEG", [x], [inner]), Op("EXP", [inner], [y])], [x], [y, x])
    wider = composite(graph, [floats(1, 2, 3)], [floats(1, 2, 3), floats(1, 2, 3)])
    data = build_tflite([wider])
    assert_runs_as_file(quant.tflite.load(data), data)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_attention_matches_xnnpack_s_own_kernel_and_its_scale_does_not_train(runtime):
    ops, inputs = [], [floats(1, 3, 2, 4) for _ in "qkv"] + [floats(1, 1, 3, 3)]

    def add(name, *operands, **options):
        ops.append(Op(name, operands, [Tensor((), np.float32)], **options))
        return ops[-1].outputs[0]

    q, k, v = (add("TRANSPOSE", x, constant([0, 2, 1, 3])) for x in inputs[:3])
    logits = add("BATCH_MATMUL", add("MUL", q, constant([0.25])), k, adjY=True)
    heads = add("BATCH_MATMUL", add("SOFTMAX", add("ADD", logits, inputs[3]), beta=1.0), v)
    graph = Decomposition(ops, inputs, [add("TRANSPOSE", heads, constant([0, 2, 1, 3]))])
    label = "odml.scaled_dot_product_attention"
    data = build_tflite([composite(graph, like(*inputs), like(inputs[0]), label, scale=0.25)])
    model = quant.tflite.load(data, runtime)
    assert_runs_as_file(model, data)
    assert model.weights() == {}


@pytest.mark.parametrize("label", ["odml.rms_norm", "odml.scaled_dot_product_attention"])
def test_xnnpack_replaces_attention_and_not_rms_norm(label):
    inputs, y = [floats(1, 2, 2, 2) for _ in range(2 if "norm" in label else 4)], floats(1, 2, 2, 2)
    graph = Decomposition([Op("NEG", inputs[:1], [y])], inputs, [y])
    data = build_tflite([call(graph, *like(*inputs), label=label, scale=0.5, epsilon=1e-6)])
    (result,) = run_tflite(data, [np.ones(x.shape, np.float32) for x in inputs], "litert_xnnpack")
    assert np.all(result == -1) == ("norm" in label)


def options(file, graph):
    return file.subgraphs[graph].operators[0].builtinOptions2


@pytest.mark.parametrize(
    ("target", "field", "value", "cause"),
    [
        (lambda f: options(f, 1), "decompositionSubgraphIndex", 1, "'test.block' refers to itself"),
        (lambda f: options(f, 1), "decompositionSubgraphIndex", 0, "refers to itself"),
        (lambda f: options(f, 0), "decompositionSubgraphIndex", 9, "refers to graph 9"),
        (lambda f: f.subgraphs[0].operators[0], "builtinOptions2", None, "needs a decomposition"),
        (lambda f: f.subgraphs[2], "inputs", [0, 1], "differ in the number or the types"),
        (lambda f: f.subgraphs[2].tensors[0], "type", 2, "differ in the number or the types"),
        (lambda f: f.subgraphs[2].operators[0], "inputs", [0, 9], "refers to tensor 9"),
        (lambda f: f.operatorCodes[1], "builtinCode", 119, "not supported: WHILE"),
    ],
)
def test_bad_composites_are_refused(target, field, value, cause):
    with pytest.raises(ValueError, match=cause):
        quant.tflite.load(edited(nested(np.float32), lambda f: setattr(target(f), field, value)))


@pytest.mark.parametrize(("depth", "calls"), [(40, 1), pytest.param(30, 2, marks=pytest.mark.slow)])
def test_composites_that_would_grow_without_bound_are_refused(depth, calls):
    ops = [Op("NEG", [floats()], [floats()])]
    for _ in range(depth):
        graph = Decomposition(ops, ops[0].inputs, ops[-1].outputs)
        ops = [call(graph, floats())]
        ops += [call(graph, *ops[0].outputs)] * (calls - 1)
    with pytest.raises(ValueError, match="nested more than 32 deep, or that repeat more than"):
        quant.tflite.load(build_tflite(ops))
