"""What the first release stored opens whole. `write.py`, beside the files, made them."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
from tests.helpers import assert_near, assert_same
from tests.quant.models import raw
from tests.quant.oracles import run_tflite

FOLDER = Path(__file__).parents[1] / "data/format_1"


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.fixture(scope="module")
def expected():
    with np.load(FOLDER / "expected.npz") as arrays:
        return dict(arrays)


def assert_traces_as_released(model, name, expected):
    tensors = {k.partition(":")[2]: v for k, v in expected.items() if k.startswith(f"{name}:")}
    actual = model.trace(*[tensors[port.name] for port in model.inputs])
    assert list(actual) == list(tensors)
    assert_near([raw(value) for value in actual.values()], list(tensors.values()))


@pytest.mark.parametrize(
    "name", ["converted", "uint8", "float32", pytest.param("every_layer", marks=pytest.mark.slow)]
)
def test_a_pickled_model_computes_and_prints_the_same(name, expected):
    model = unpickled(f"model_{name}")
    assert f"{model}\n" == (FOLDER / f"model_{name}.txt").read_text(encoding="utf-8")
    assert_traces_as_released(model, name, expected)


def test_the_oldest_pickle_protocol_opens_too():
    old, new = unpickled("model_protocol_0"), unpickled("model_converted")
    assert jax.tree.structure(old) == jax.tree.structure(new)
    assert_same(old, new)


def test_stacks_blanks_and_flattened_models_open():
    model = unpickled("model_converted")
    stacked, blank, (leaves, structure) = unpickled("model_trees")
    assert_same(jax.tree.map(lambda leaf: leaf[2], stacked), model)
    assert jax.tree.structure(blank) == jax.tree.structure(jax.tree.map(lambda _: None, model))
    assert_same(jax.tree.unflatten(structure, leaves).in_format(2), model)


def test_format_2_keeps_its_record_of_scales():
    """Checkpoints hold this, and restore only while the same model gives the same one."""
    *_, record = jax.tree.leaves(unpickled("model_every_layer"))
    assert np.asarray(record).tobytes() == (FOLDER.parent / "format_2/record.bin").read_bytes()


def test_a_pickle_of_format_2_opens():
    model = pickle.loads((FOLDER.parent / "format_2/model.pickle").read_bytes())
    assert jax.tree.structure(model) == jax.tree.structure(unpickled("model_every_layer"))
    assert_same(model, unpickled("model_every_layer"))


def test_a_pickled_model_saves_the_same_file(tmp_path):
    pytest.importorskip("ai_edge_litert")
    quant.tflite.save(unpickled("model_converted"), tmp_path / "model.tflite")
    new, old = (tmp_path / "model.tflite").read_bytes(), (FOLDER / "converted.tflite").read_bytes()
    # But for one byte: that release gave FULLY_CONNECTED version 5, where LiteRT's converter has 4.
    assert [(a, b) for a, b in zip(new, old, strict=True) if a != b] == [(4, 5)]
    quant.tflite.save(unpickled("model_uint8"), tmp_path / "model.tflite")
    assert b"cat\ndog\n" in (tmp_path / "model.tflite").read_bytes()


def test_a_saved_file_loads_and_gives_litert_s_bits(expected):
    pytest.importorskip("ai_edge_litert")
    model = quant.tflite.load(FOLDER / "converted.tflite")
    assert_traces_as_released(model, "converted", expected)
    x = expected["converted:input_0"]
    assert_same(
        list(map(raw, model(x))), run_tflite((FOLDER / "converted.tflite").read_bytes(), [x])
    )


def assert_are_the_released_tensors(tensors, expected):
    params = quant.QParams([0.5, 0.25], [128, 130], jnp.uint8, narrow=True, runtime="onnxruntime")
    assert tensors["params"] == params
    assert tensors["array"].params.runtime == "onnxruntime"
    assert_same(tensors["array"].dequantize(), np.float32([[-63.5, -0.5], [36, 31.25]]))
    assert tensors["minmax"].params() == quant.QParams(2.0, 0, narrow=True)
    assert tensors["minmax"].update([508.0]).params().scale == 4
    assert_same(tensors["percentile"].params().scale, expected["percentile:scale"])


def test_pickled_tensors_observers_and_reports_open(expected):
    tensors = unpickled("tensors")
    assert_are_the_released_tensors(tensors, expected)
    fresh = tensors["fresh"].update([0.0, 255.0]).params()
    assert fresh == quant.QParams(1.0, 0, jnp.uint8, runtime="tflite_micro")
    assert_same(jax.tree.leaves(tensors["zeros"]), [np.float32([0, 0]), np.int32([0, 0])])
    assert tensors["ports"] == unpickled("model_converted").inputs
    assert "FULLY_CONNECTED" in str(tensors["report"])


@pytest.mark.frameworks
def test_an_orbax_checkpoint_of_tensors_restores_unchanged(expected):
    ocp = pytest.importorskip("orbax.checkpoint")
    params = quant.QParams([1.0, 1.0], 0, jnp.uint8, narrow=True, runtime="onnxruntime")
    by_channel = quant.Observer(axis=1, method="percentile", percentile=90)
    template = {
        "params": params,
        "array": quant.QArray(np.zeros((2, 2), np.uint8), params),
        "minmax": quant.Observer(symmetric=True),
        "percentile": by_channel.update(np.zeros((0, 1))),
    }
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(FOLDER / "orbax_tensors", template)
    assert_are_the_released_tensors(restored, expected)


@pytest.mark.frameworks
def test_an_orbax_checkpoint_of_a_model_restores_through_the_migration(expected):
    ocp = pytest.importorskip("orbax.checkpoint")
    template = unpickled("model_converted")
    with ocp.StandardCheckpointer() as checkpointer:
        with pytest.raises(ValueError, match="scales"):
            checkpointer.restore(FOLDER / "orbax_model", {"model": template, "step": 0})
        state = {"model": template.in_format(1), "step": 0}
        state = checkpointer.restore(FOLDER / "orbax_model", state)
    model = state["model"].in_format(2)
    assert state["step"] == 7 and jax.tree.structure(model) == jax.tree.structure(template)
    assert_same(raw(model(expected["images"])[0]), expected["tuned"])


@pytest.mark.frameworks
def test_an_equinox_checkpoint_of_a_model_restores_through_the_migration(expected):
    eqx = pytest.importorskip("equinox")
    template = unpickled("model_converted").in_format(1)
    model = eqx.tree_deserialise_leaves(FOLDER / "model.eqx", template).in_format(2)
    assert_same(raw(model(expected["images"])[0]), expected["tuned"])
