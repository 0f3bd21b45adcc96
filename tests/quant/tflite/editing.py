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


def joined(first, *others):
    """A file with the graphs of all these files, in order."""

    def append(file):
        for other in map(unpacked, others):
            (graph,) = other.subgraphs
            for tensor in graph.tensors:
                tensor.buffer += len(file.buffers)
            for operator in graph.operators:
                operator.opcodeIndex += len(file.operatorCodes)
            file.subgraphs.append(graph)
            file.buffers += other.buffers
            file.operatorCodes += other.operatorCodes

    return edited(first, append)


def named(file, name):
    """The tensor of this name, in whichever graph."""
    return next(t for graph in file.subgraphs for t in graph.tensors if t.name == name.encode())


def with_labels(data, files):
    stream = io.BytesIO(data)
    with zipfile.ZipFile(stream, "a") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return stream.getvalue()
