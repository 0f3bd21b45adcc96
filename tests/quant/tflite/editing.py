"""Looking into and changing `.tflite` files, without `quant`."""

import io
import zipfile

import pytest


def schema():
    return pytest.importorskip("ai_edge_litert.schema_py_generated")


def unpacked(data):
    return schema().ModelT.InitFromPackedBuf(data, 0)


def edited(data, change):
    """The file after `change` has had its way with the schema's objects."""
    file, builder = unpacked(data), pytest.importorskip("flatbuffers").Builder()
    change(file)
    builder.Finish(file.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def with_labels(data, files):
    stream = io.BytesIO(data)
    with zipfile.ZipFile(stream, "a") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return stream.getvalue()
