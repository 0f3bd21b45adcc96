"""Files that cannot be loaded say why."""

import io
import re
import struct
import sys
import tracemalloc
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

import quant
from quant.tflite._read.support import SUPPORTED
from tests.quant.models import Builder, every_layer, random_inputs, raw, small_network
from tests.quant.oracles import Tensor, constant, run_tflite
from tests.quant.tflite.editing import edited, with_labels


@pytest.fixture(scope="module")
def data():
    return small_network().build()


def test_the_manual_lists_exactly_the_supported_operators():
    page = (Path(__file__).parents[3] / "docs/files.md").read_text(encoding="utf-8")
    section = page.split("## Layers")[1].split("\n## ")[0]
    rows = "".join(line for line in section.splitlines() if line.startswith("|"))
    assert sorted(re.findall(r"`(\w+)`", rows)) == sorted(SUPPORTED)


def test_everything_missing_is_listed_at_once():
    b = small_network()
    real, wide = Tensor((1, 4), np.float32), Tensor((1, 4), np.float64)
    b.add("UNIQUE", [real], Tensor((1, 4), np.float32))
    b.add("WHILE", [real], Tensor((1, 4), np.float32))
    b.add("CUSTOM", [real], Tensor((1, 4), np.float32))
    b.add("RELU", [wide], Tensor((1, 4), np.float64))
    b.add("ADD", [real, real], Tensor((1, 4), np.float32), fusedActivationFunction="TANH")
    b.add("PAD", [real, Tensor((2, 2), np.int32)], Tensor((1, 4), np.float32))
    b.add("TANH", [constant([1])], Tensor((1,), np.int32))

    def name_the_custom_op(file):
        for code in file.operatorCodes:
            code.customCode = "Detect"

    with pytest.raises(ValueError, match="not supported") as caught:
        quant.tflite.load(edited(b.build(), name_the_custom_op))
    expected = ["UNIQUE", "WHILE", "custom op 'Detect'", "float64 tensors"]
    expected += ["ADD with activation TANH", "PAD with a computed widths", "TANH from int32"]
    assert [what for what in expected if what not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "is HTML"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (bytes(range(64)), "not a TFLite file"),
        (b"\xff\xff\xff\x7fTFL3" + bytes(64), "truncated or corrupt"),
    ],
)
def test_other_files_are_named(content, cause, tmp_path):
    pytest.importorskip("ai_edge_litert")
    (path := tmp_path / "model.tflite").write_bytes(content)
    with pytest.raises(ValueError, match=f"load: '.*model.tflite' .*{cause}"):
        quant.tflite.load(path)


def test_every_truncation_is_refused(data):
    labelled = with_labels(data, {"labels.txt": "cat\ndog\n"})
    cuts = [data[:n] for n in [*range(8, len(data), 13), len(data) - 1]] + [labelled[:-30]]
    for cut in cuts:
        with pytest.raises(ValueError, match="truncated or corrupt"):
            quant.tflite.load(cut)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_damaged_label_archive_fails_at_load_or_loses_nothing(data, compression, tmp_path):
    files = {"labels.txt": b"cat\ndog\n" * 3, "nested.zip": with_labels(b"", {"a": "b"})}
    stream = io.BytesIO(data)
    with zipfile.ZipFile(stream, "a", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    whole, refused = stream.getvalue(), 0
    quant.tflite.load(whole)
    for at in range(len(data), len(whole), 2):
        try:
            model = quant.tflite.load(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        except ValueError as error:
            assert "archive of label files" in str(error)
            refused += 1
            continue
        quant.tflite.save(model, tmp_path / "model.tflite")
        with zipfile.ZipFile(tmp_path / "model.tflite") as archive:
            assert {name: archive.read(name) for name in archive.namelist()} == files, at
    assert refused > 50


def test_an_archive_that_claims_to_be_huge_is_not_read(data):
    labelled = bytearray(with_labels(data, {"labels.txt": "cat"}))
    struct.pack_into("<I", labelled, labelled.index(b"PK\x01\x02") + 24, 2**31)
    with pytest.raises(ValueError, match="claims 2,147,483,648 bytes, and the limit is"):
        quant.tflite.load(labelled)


def tensor(file, index):
    return file.subgraphs[0].tensors[index]


def operator(file, index):
    return file.subgraphs[0].operators[index]


@pytest.mark.parametrize(
    ("target", "field", "value", "cause"),
    [
        (lambda f: f, "version", 9, "schema version is 9"),
        (lambda f: f, "subgraphs", [], "no graph"),
        (lambda f: tensor(f, 0), "shape", [1, 2**30, 2**30, 2], "absurd shape"),
        (lambda f: tensor(f, 0), "shape", [1, -8, 8, 2], "absurd shape"),
        (lambda f: tensor(f, 1), "shape", [2**20, 3, 3, 2**10], "but has 72 bytes"),
        (lambda f: tensor(f, 1), "buffer", 999, "refers to buffer 999"),
        (lambda f: tensor(f, 3), "shape", [1, 8, 8, 5], "but claims"),
        (lambda f: tensor(f, 0).quantization, "scale", [0.0], "not positive and finite"),
        (lambda f: tensor(f, 0).quantization, "zeroPoint", [300], "zero point outside int8"),
        (lambda f: tensor(f, 1).quantization, "quantizedDimension", 1, "do not fit its shape"),
        (lambda f: operator(f, 0), "inputs", [0], "wrong number of inputs"),
        (lambda f: operator(f, 0), "inputs", [3, 1, 2], "read before anything writes it"),
        (lambda f: operator(f, 0), "opcodeIndex", 99, "operator code 99"),
        (lambda f: operator(f, 0).builtinOptions, "strideH", 0, "layer 0, CONV_2D.*strides"),
        (lambda f: operator(f, 3).builtinOptions, "filterWidth", 2**30, "absurd window"),
    ],
)
def test_a_corrupt_field_is_named(data, target, field, value, cause):
    with pytest.raises(ValueError, match=cause):
        quant.tflite.load(edited(data, lambda file: setattr(target(file), field, value)))


def test_absurd_numbers_anywhere_allocate_nothing(data):
    tracemalloc.start()
    try:
        refused = 0
        for at in range(0, len(data) - 4, 12):
            try:
                quant.tflite.load(data[:at] + struct.pack("<I", 2**31 - 4) + data[at + 4 :])
            except ValueError:
                refused += 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert refused > 50 and peak < 20e6


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
@pytest.mark.slow
def test_a_mutated_file_is_refused_or_works(rng, dtype):
    loaded = []
    for original, trials in [(small_network(dtype).build(), 600), (every_layer(dtype).build(), 60)]:
        for _ in range(trials):
            mutant = np.frombuffer(original, np.uint8).copy()
            mutant[rng.integers(len(mutant), size=2)] = rng.choice([0, 1, 2, 3, 9, 127, 255], 2)
            try:
                loaded.append(quant.tflite.load(mutant.tobytes()))
            except ValueError as error:
                assert str(error).startswith("load: the data ")
    assert 50 < len(loaded) < 600
    for model in loaded[:40]:
        specs = [jax.ShapeDtypeStruct(port.shape, port.dtype) for port in model.inputs]
        assert jax.eval_shape(model, *specs).shape == model.outputs[0].shape


def test_empty_and_repeated_names_stay_apart(data):
    def rename(file):
        for i, entry in enumerate(file.subgraphs[0].tensors):
            entry.name = "same" * (i % 2)

    model, original = quant.tflite.load(edited(data, rename)), quant.tflite.load(data)
    (x,) = random_inputs(model, 1)
    assert len(model.weights()) == 6
    np.testing.assert_array_equal(model(x).values, original(x).values)


def test_buffers_may_follow_the_flatbuffer(data):
    held = []

    def move_out(file):
        buffer = file.buffers[tensor(file, 1).buffer]
        held.append(buffer.data.tobytes())
        buffer.data, buffer.offset, buffer.size = None, 2**14, len(held[0])

    moved = edited(data, move_out).ljust(2**14, b"\0") + held[0]
    for got, want in zip(
        *(jax.tree.leaves(quant.tflite.load(d)) for d in (moved, data)), strict=True
    ):
        np.testing.assert_array_equal(got, want)


def test_per_channel_activations_are_refused():
    b = Builder(np.int8)
    b.add("RELU", [Tensor((1, 2), np.int8, [0.1, 0.2], axis=1)], b.tensor((1, 2)))
    with pytest.raises(ValueError, match="per-channel scales"):
        quant.tflite.load(b.build())


def test_without_the_extra_the_error_names_the_install_command(data, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.schema_py_generated", None)
    with pytest.raises(ImportError, match="pip install ai-edge-litert"):
        quant.tflite.load(data)


def test_bad_arguments(data):
    with pytest.raises(ValueError, match="`runtime` must be one of"):
        quant.tflite.load(data, "litert")
    with pytest.raises(TypeError, match="a path or bytes"):
        quant.tflite.load(3)


def test_a_channel_of_zeros_may_have_scale_zero():
    """As older converters wrote it."""
    b = small_network()
    _, weights, bias = b.ops[0].inputs
    weights.data[1] = bias.data[1] = weights.scale[1] = bias.scale[1] = 0
    model = quant.tflite.load(b.build())
    inputs = random_inputs(model, 1)
    for version in (model, model.with_weights(model.weights())):
        np.testing.assert_array_equal(raw(version(*inputs)), run_tflite(b.build(), inputs)[0])


def test_a_reshape_to_a_scalar_has_an_empty_constant():
    b = Builder(np.int8)
    x = b.tensor((1, 1))
    b.add("RESHAPE", [x, constant(np.zeros(0, np.int32))], b.like(x, ()))
    y = quant.tflite.load(b.build())(np.int8([[7]]))
    np.testing.assert_array_equal(raw(y), np.int8(7), strict=True)


def test_a_mean_over_no_axes_has_an_empty_constant():
    b = Builder(np.int8)
    b.add("MEAN", [b.tensor((1, 5)), constant(np.zeros(0, np.int32))], b.tensor((1, 5)))
    model = quant.tflite.load(b.build())
    inputs = random_inputs(model, 1)
    np.testing.assert_array_equal(raw(model(*inputs)), run_tflite(b.build(), inputs)[0])
