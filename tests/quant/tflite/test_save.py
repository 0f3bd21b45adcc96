"""Saved files run in LiteRT, and lose nothing."""

import errno
import os
import zipfile

import jax
import numpy as np
import pytest

import quant
from tests.quant.models import public_file, random_inputs, raw, small_network
from tests.quant.oracles import run_tflite
from tests.quant.tflite.editing import edited, schema, unpacked, with_labels


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


def perturbed(model):
    rng = np.random.default_rng(0)
    weights = model.weights().items()
    return model.with_weights({k: w + rng.normal(0, 0.1, w.shape) for k, w in weights})


def assert_runs_in_litert(model, path):
    inputs = random_inputs(model, 5)
    (expected,) = run_tflite(path.read_bytes(), inputs, one_by_one=True)
    np.testing.assert_allclose(raw(model(*inputs)), expected, atol=1e-5)


def described(value):
    """The schema's objects as plain data."""
    if hasattr(value, "Pack"):
        return {name: described(field) for name, field in vars(value).items()}
    return list(map(described, value)) if isinstance(value, list) else np.asarray(value).tolist()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float32])
def test_a_changed_model_runs_the_same_in_litert(dtype, path):
    model = perturbed(quant.tflite.load(small_network(dtype).build()))
    quant.tflite.save(model, path)
    assert_runs_in_litert(model, path)
    assert jax.tree.all(
        jax.tree.map(np.array_equal, *map(jax.tree.leaves, (model, quant.tflite.load(path))))
    )


def test_names_signatures_metadata_and_labels_are_kept(path):
    def annotate(file):
        s = schema()
        file.description = "a model"
        file.buffers.append(s.BufferT(np.frombuffer(b"notes", np.uint8)))
        file.metadata = [s.MetadataT("about", len(file.buffers) - 1)]
        ports = [s.TensorMapT("pixels", 0)], [s.TensorMapT("scores", file.subgraphs[0].outputs[0])]
        file.signatureDefs = [s.SignatureDefT(*ports, "classify")]

    data = with_labels(edited(small_network().build(), annotate), {"labels.txt": "cat\ndog\n"})
    quant.tflite.save(quant.tflite.load(data), path)
    assert described(unpacked(path.read_bytes())) == described(unpacked(data))
    with zipfile.ZipFile(path) as archive:
        assert archive.read("labels.txt") == b"cat\ndog\n"


def test_a_public_model_keeps_its_label_file(path):
    original = public_file("tf2_mobilenet_v2_1.0_224_ptq.tflite")
    quant.tflite.save(quant.tflite.load(original), path)
    with zipfile.ZipFile(original) as before, zipfile.ZipFile(path) as after:
        assert before.namelist() == after.namelist() != []
        assert all(before.read(name) == after.read(name) for name in before.namelist())


def test_tensors_that_shared_a_buffer_can_part(path):
    def share(file):
        graph = file.subgraphs[0]
        first, second = (graph.tensors[op.inputs[2]] for op in graph.operators[:2])
        second.buffer = first.buffer

    model = perturbed(quant.tflite.load(edited(small_network().build(), share)))
    quant.tflite.save(model, path)
    assert_runs_in_litert(model, path)


def test_buffers_are_aligned(path):
    quant.tflite.save(quant.tflite.load(small_network().build()), path)
    data = path.read_bytes()
    start = np.frombuffer(data, np.uint8).ctypes.data
    held = [buffer.data for buffer in unpacked(data).buffers if buffer.data is not None]
    assert {(buffer.ctypes.data - start) % 16 for buffer in held} == {0}


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failure_leaves_the_old_file_whole(path, monkeypatch, step):
    def fail(*_):
        raise OSError("disk full")

    model = quant.tflite.load(small_network().build())
    path.write_bytes(b"old")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(OSError, match="disk full"):
        quant.tflite.save(model, path)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_a_link_and_permissions_survive(path):
    path.write_bytes(small_network().build())
    path.chmod(0o640)
    (link := path.with_name("latest.tflite")).symlink_to(path)
    quant.tflite.save(quant.tflite.load(link), link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


def test_a_read_only_file_is_left_alone(path):
    path.write_bytes(b"old")
    path.chmod(0o444)
    (link := path.with_name("latest.tflite")).symlink_to(path)
    for target in path, link:
        with pytest.raises(PermissionError, match=f"{target.name}' is read-only"):
            quant.tflite.save(quant.tflite.load(small_network().build()), target)
    assert path.read_bytes() == b"old"


def test_only_a_regular_file_is_replaced(path, tmp_path):
    model = quant.tflite.load(small_network().build())
    os.mkfifo(path)
    with pytest.raises(OSError, match=r"model\.tflite' is a pipe"):
        quant.tflite.save(model, path)
    for folder in tmp_path, f"{tmp_path}/new/":
        with pytest.raises(IsADirectoryError, match="names a folder"):
            quant.tflite.save(model, folder)
    assert path.is_fifo() and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("step", ["chmod", "fsync", "replace"])
def test_errors_name_the_target_and_not_the_temporary_file(path, monkeypatch, step):
    def fail(*arguments, **_):
        raise OSError(errno.EACCES, "Permission denied", arguments[0])

    path.write_bytes(b"old")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(PermissionError, match="save: Permission denied") as caught:
        quant.tflite.save(quant.tflite.load(small_network().build()), path)
    assert caught.value.filename == str(path) and "partial" not in str(caught.value)


def test_bad_arguments(path):
    model = quant.tflite.load(small_network().build())
    with pytest.raises(TypeError, match=r"must be a quant\.Model"):
        quant.tflite.save(path, model)
    with pytest.raises(TypeError, match="Save outside jit"):
        jax.jit(lambda model: quant.tflite.save(model, path))(model)
    with pytest.raises(ValueError, match="through `with_weights`"):
        quant.tflite.save(jax.tree.map(lambda leaf: leaf * 0.5, model), path)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        quant.tflite.save(model, path / "inside")
