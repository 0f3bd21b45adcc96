"""Shapes that a file computes, and files with several graphs."""

import numpy as np
import pytest

import quant
from tests.quant.oracles import Op, Tensor, build_tflite, constant, run_tflite
from tests.quant.tflite.editing import edited, joined
from tests.quant.tflite.small_files import WEIGHTS, computed_shapes, streaming, two_signatures


@pytest.mark.parametrize("batch", [1, 5])
def test_folded_shapes_suit_any_batch(batch, rng, tmp_path):
    data, x = computed_shapes(), rng.normal(size=(batch, 3, 2)).astype(np.float32)
    model = quant.tflite.load(data)
    assert "STRIDED_SLICE" not in repr(model) and list(model.weights()) == ["half"]
    np.testing.assert_allclose(model(x), run_tflite(data, [x])[0], atol=1e-6)
    tuned = model.with_weights({"half": 2.0})
    quant.tflite.save(tuned, tmp_path / "tuned.tflite")
    (saved,) = run_tflite((tmp_path / "tuned.tflite").read_bytes(), [x])
    np.testing.assert_allclose(tuned(x), saved, atol=1e-6)


@pytest.mark.parametrize("runtime", ["litert_reference", "litert_xnnpack"])
def test_litert_ignores_axes_of_size_1_that_a_result_claims(runtime, rng):
    x, mean, y = (Tensor(s, np.float32) for s in [(1, 2, 2, 3), (1, 1, 1, 3), (1, 1, 1, 6)])
    joining = Op("CONCATENATION", [mean, mean], [y], axis=1)
    data = build_tflite([Op("MEAN", [x, constant([1, 2])], [mean]), joining])
    image = rng.normal(size=x.shape).astype(np.float32)
    (expected,) = run_tflite(data, [image], runtime)
    actual = quant.tflite.load(data, runtime)(image)
    np.testing.assert_allclose(actual, expected, atol=1e-6, strict=True)
    with pytest.raises(ValueError, match=r"has shape \(1, 3\), but claims \(1, 1, 1, 3\)"):
        quant.tflite.load(data, "tflite_micro")


def test_a_shape_that_would_take_gigabytes_to_fold_is_refused():
    x, y = Tensor((1, 4), np.float32), Tensor((), np.float32)
    huge, shape = Tensor((), np.int32, name="huge"), Tensor((2,), np.int32)
    ops = [
        Op("FILL", [constant([2**30]), constant(2)], [huge]),
        Op("SLICE", [huge, constant([0]), constant([2])], [shape]),
        Op("RESHAPE", [x, shape], [y]),
    ]
    with pytest.raises(ValueError, match=r"'huge' of shape \[1073741824\] .* past its limit"):
        quant.tflite.load(build_tflite(ops))


def test_a_signature_opens_and_saves_beside_the_others(tmp_path):
    data, x = two_signatures(), np.float32([[1, 2, 3, 4]])
    model = quant.tflite.load(data, signature="project")
    np.testing.assert_array_equal(model(x), x @ WEIGHTS.T)
    quant.tflite.save(
        model.with_weights({"weights": -1.0 * WEIGHTS}), path := tmp_path / "m.tflite"
    )

    litert = pytest.importorskip("ai_edge_litert.interpreter")
    before, after = (litert.Interpreter(model_content=d) for d in (data, path.read_bytes()))
    np.testing.assert_array_equal(after.get_signature_runner("project")(x=x)["y"], -x @ WEIGHTS.T)
    image = np.arange(128, dtype=np.int8).reshape(1, 8, 8, 2)
    scores = [i.get_signature_runner("classify")(x=image)["y"] for i in (before, after)]
    np.testing.assert_array_equal(*scores)
    assert quant.tflite.load(path).inputs[0].name == "image"


def test_an_unknown_signature_lists_the_others():
    with pytest.raises(ValueError, match=r"no signature 'encode'\. It has 'classify', 'project'"):
        quant.tflite.load(two_signatures(), signature="encode")


@pytest.mark.parametrize(("index", "cause"), [(0, "no inputs or outputs"), (7, "graph 7")])
def test_a_call_to_the_wrong_graph_is_refused(index, cause):
    def redirect(file):
        file.subgraphs[0].operators[0].builtinOptions.initSubgraphIndex = index

    with pytest.raises(ValueError, match=cause):
        quant.tflite.load(edited(streaming(), redirect))


def test_what_a_called_graph_lacks_is_listed_too():
    x, y, z = (Tensor((1, 4), np.float32) for _ in range(3))
    body = build_tflite([Op("FlexErf", [x], [y])])
    loop = Op("WHILE", [x], [z], condSubgraphIndex=1, bodySubgraphIndex=1)
    with pytest.raises(ValueError, match=r"WHILE; .*FlexErf"):
        quant.tflite.load(joined(build_tflite([loop]), body))
