"""The graph holds layers that no format has yet, and is made legal when it is written."""

import ast
import pickle
from dataclasses import dataclass, fields
from inspect import get_annotations
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
from quant._graph import layers
from quant._graph.graph import Graph, Node
from quant._graph.layers.base import relabel
from quant._graph.tensor import Tensor
from quant._litert.target import LITERT
from quant._model.model import new_model
from quant.tflite._operators import NAMES, OPERATORS
from tests.helpers import assert_same
from tests.quant.models import random_inputs, raw
from tests.quant.oracles import run_tflite
from xops.extend import Window


def model_of(shape, steps, **constants):
    """A model of one input, "x". Every tensor has one scale, and all that none reads is output."""

    def tensor(name, shape):
        if name in constants and constants[name].dtype == np.int32:  # A bias.
            return Tensor(name, shape, np.dtype(np.int32), (0.25,), (0,), batched=False)
        return Tensor(name, shape, np.dtype(np.int8), (0.5,), (0 if name in constants else 3,))

    shapes = {"x": shape} | {name: value.shape for name, value in constants.items()}
    nodes = tuple(Node(*step) for step in steps)
    for node in nodes:
        operands = {role: shapes[name] for role, name in node.operands.items()}
        shapes.update(zip(node.results, node.layer.result_shapes(operands), strict=True))
    read = {name for node in nodes for name in node.operands.values()}
    outputs = tuple(name for name in shapes if name not in read)
    tensors = {name: tensor(name, shape) for name, shape in shapes.items()}
    graph = Graph(tensors, nodes, ("x",), outputs, "litert_reference")
    return new_model(graph, constants)


@dataclass(frozen=True)
class Cut(layers.Layer):
    """The first columns of `data` and the rest. `like` says how many, and comes first."""

    label = "CUT"
    multiple_results = True

    def shape(self, like, data):
        return [(data[0], like[0]), (data[0], data[1] - like[0])]

    def in_float(self, like, data):
        return [data[:, : len(like)], data[:, len(like) :]]

    def in_integers(self, like, data, *, out):
        return list(map(relabel, self.in_float(like, data), out))


def test_a_layer_may_have_several_results_and_its_data_anywhere(monkeypatch):
    monkeypatch.setitem(layers.LAYERS, "CUT", Cut)
    steps = [
        (Cut(), {"like": "two", "data": "x"}, ("head", "tail")),
        (layers.Relu(), {"x": "tail"}, ("y",)),
    ]
    model = pickle.loads(pickle.dumps(model_of((1, 5), steps, two=np.zeros(2, np.int8))))
    x = np.arange(-7, 8, dtype=np.float32).reshape(3, 5)
    head, y = model(x)
    assert_same([head.dequantize(), y.dequantize()], [x[:, :2], np.maximum(x[:, 2:], 0)])
    assert list(model.trace(x)) == ["x", *model.report(x)] == ["x", "head", "tail", "y"]
    assert all(name in str(model) for name in ("CUT", "head", "tail"))

    gradient = jax.grad(lambda x: 2 * jnp.sum(model(x)[0]) + jnp.sum(model(x)[1]))(x)
    assert_same(gradient, np.float32([[2, 2, 0, 0, 0], [2, 2, 0, 1, 1], [2, 2, 1, 1, 1]]))


def test_every_layer_has_a_tflite_operator():
    assert set(layers.LAYERS.values()) == set(NAMES)


def test_litert_says_which_kinds_every_layer_takes():
    for layer in layers.LAYERS.values():
        roles = OPERATORS[NAMES[layer]].inputs or ["part_0"]
        assert not LITERT.accepts(layer, dict.fromkeys(roles, "float16"), ["float16"]), layer


def test_a_layer_that_adds_options_is_a_dataclass():
    for layer in layers.LAYERS.values():
        hints = {
            name: hint for base in layer.__mro__ for name, hint in get_annotations(base).items()
        }
        options = {name for name, hint in hints.items() if "ClassVar" not in str(hint)}
        assert options == {option.name for option in fields(layer)}, layer


def test_the_graph_holds_no_runtime_s_limits():
    """Its code names no runtime and no narrow dtype, and no layer says what it is taken by."""
    runtimes = ("litert", "xnnpack", "micro", "onnx")
    narrow = {"int4", "int8", "uint8", "int16", "float16"}
    folder = Path(quant.__file__).parent / "_graph"
    for path in folder.rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        code = [node for node in ast.walk(tree) if node not in docstrings]
        words = {getattr(n, field, None) for n in code for field in ("id", "attr", "name", "value")}
        words = {word.lower() for word in words if isinstance(word, str)}
        assert not [word for word in words if any(name in word for name in runtimes)], path
        if path.parent.name == "layers":
            strings = {node.value for node in code if isinstance(node, ast.Constant)}
            assert narrow.isdisjoint(strings), path
    for layer in layers.LAYERS.values():
        assert {"accepts", "kinds", "delegated", "fallback"}.isdisjoint(dir(layer)), layer


def window(*arguments):
    return Window.over("test", (1, 8, 8, 2), *arguments)


def test_saving_spells_what_litert_lacks_in_what_it_has(tmp_path, rng):
    many = layers.Concatenate.operands(["x"] * 12)
    steps = [
        (
            layers.DepthwiseConv(window((3, 3), 2, 1)),
            {"x": "x", "weights": "w", "bias": "b"},
            ("a",),
        ),
        (layers.MaxPool(window((3, 3), 2, 1)), {"x": "x"}, ("maxima",)),
        (layers.AveragePool(window((3, 3), 2, 1)), {"x": "x"}, ("skipping",)),
        (layers.AveragePool(window((3, 3), 1, 1), count_include_pad=True), {"x": "x"}, ("all",)),
        (layers.Concatenate(1), many, ("joined",)),
        (layers.Reshape((-1, 4, 2, 4, 2, 2)), {"x": "x"}, ("blocks",)),
        (layers.Transpose((0, 1, 3, 2, 4, 5)), {"x": "blocks"}, ("tiles",)),
    ]
    weights = rng.integers(-1, 2, (1, 3, 3, 2), np.int8)
    model = model_of((1, 8, 8, 2), steps, w=weights, b=np.int32([5, -9]))
    quant.tflite.save(model, path := tmp_path / "model.tflite")

    inputs = random_inputs(model, 1)
    for runtime in "litert_reference", "tflite_micro":
        assert_same(list(map(raw, model(*inputs))), run_tflite(path.read_bytes(), inputs, runtime))
    assert quant.tflite.load(path).outputs == model.outputs


def test_saving_names_a_layer_that_litert_cannot_spell(tmp_path):
    pytest.importorskip("ai_edge_litert")
    model = model_of((1, 8, 8, 2), [(layers.MaxPool(window((3, 3), 1, 2)), {"x": "x"}, ("y",))])
    with pytest.raises(ValueError, match="save: cannot write MAX_POOL_2D: LiteRT cannot pad"):
        quant.tflite.save(model, tmp_path / "model.tflite")
