"""The bytes of a `.tflite` file: a flatbuffer, and perhaps a zip archive of labels after it.

The generated code trusts its input, so everything that bounds its work is checked here.
"""

import copy
import io
import struct
import zipfile
from typing import Any

import numpy as np

from quant.tflite._schema import Table, schema

_IDENTIFIER = b"TFL3"
_MEMBER = b"PK\x03\x04"  # How each file in a zip archive starts.
_MOST_ARCHIVED_BYTES = 2**28
_LOOKALIKES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model. Run `git lfs pull`",
    _MEMBER: "is a zip archive, not a TFLite file. Extract the model from it",
    b"\x1f\x8b": "is compressed with gzip, not a TFLite file. Decompress it",
    b"\x89HDF": "is an HDF5 file, not a TFLite file. Convert it to TFLite",
    b"<": "is HTML or XML, not a TFLite file. Download the raw file",
}


def unpack(data: bytes) -> Table:
    """The file as the schema's objects, with all buffers inline."""
    if data[4:8] != _IDENTIFIER:
        found = (why for start, why in _LOOKALIKES.items() if data.lstrip().startswith(start))
        reason = next(found, "is not a TFLite file: bytes 4 to 7 are not the identifier 'TFL3'")
        raise ValueError(reason if data else "is empty")
    try:
        root = schema().Model.GetRootAs(_Metered(data))
        _check_tables(data, root)
        model = schema().ModelT.InitFromObj(root)
        for buffer in model.buffers or []:
            if buffer.offset > 1:  # Stored after the flatbuffer, which cannot pass 2 GB.
                buffer.data = np.frombuffer(data, np.uint8, buffer.size, buffer.offset)
            buffer.offset = buffer.size = 0
    except (struct.error, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"is truncated or corrupt ({len(data)} bytes; {error})") from None
    _check_archive(data, model)
    if model.version != 3:
        raise ValueError(f"is corrupt or too new: its schema version is {model.version}, not 3")
    return model


def pack(model: Table, source: bytes | None) -> bytes:
    """The file for the schema's objects, with any files that were appended to `source`."""
    import flatbuffers

    builder = flatbuffers.Builder(1024)
    model.buffers = [_Aligned(buffer.data) for buffer in model.buffers]
    builder.Finish(model.Pack(builder), file_identifier=_IDENTIFIER)
    file = io.BytesIO(builder.Output())
    if source is not None and (archive := _archive(source)):
        _append(archive, file)
    return file.getvalue()


class _Metered(bytes):
    """Bytes whose strings must lie inside them, and cannot add up to many times their size."""

    copied = 0

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            self.copied += key.stop - key.start
            if key.stop >= len(self) or self.copied > 16 * len(self):
                raise ValueError("a string runs past the end")
        return super().__getitem__(key)


class _Aligned:
    """A buffer that starts on a multiple of 16 bytes, as kernels that read it in place need."""

    def __init__(self, data: np.ndarray | None):
        self._data = data

    def Pack(self, builder: Any) -> Any:
        if self._data is None or not self._data.size:
            return schema().BufferT().Pack(builder)
        builder.Prep(16, self._data.size)
        return schema().BufferT(self._data).Pack(builder)


def _check_tables(data: bytes, root: Table) -> None:
    """Check each vector of tables before its length drives a loop."""
    # The slots are the fields' positions in the schema: operator codes, subgraphs, buffers,
    # metadata, signatures and external buffers; tensors and operators; inputs and outputs.
    tables = {slot: _tables(data, root._tab.Pos, slot) for slot in (1, 2, 4, 6, 7, 8, 9)}
    nested = [(table, slot) for table in tables[2] for slot in (0, 3)]
    nested += [(table, slot) for table in tables[7] for slot in (0, 1)]
    seen: set[int] = set()
    for parent, slot in nested:
        for table in _tables(data, parent, slot):
            if table in seen:
                raise ValueError("two entries share one table")
            seen.add(table)
            if slot == 0 and parent in tables[2]:
                _tables(data, table, 9)  # A tensor's variants.


def _tables(data: bytes, parent: int, slot: int) -> list[int]:
    """Where the tables of one vector field start."""
    layout = _layout(data, parent)
    if slot + 2 >= len(layout) or not layout[slot + 2]:
        return []
    field = parent + layout[slot + 2]
    vector = field + struct.unpack_from("<I", data, field)[0]
    (count,) = struct.unpack_from("<I", data, vector)
    if vector + 4 + 4 * count > len(data):
        raise ValueError(f"a list claims {count} entries")
    offsets = np.frombuffer(data, "<u4", count, vector + 4).astype(np.int64)
    starts = vector + 4 + 4 * np.arange(count) + offsets
    if count and (starts.min() < vector + 4 + 4 * count or starts.max() + 4 > len(data)):
        raise ValueError("a list points outside the file")
    for start in starts.tolist():
        _layout(data, start)
    return starts.tolist()


def _layout(data: bytes, table: int) -> tuple[int, ...]:
    """A table's vtable: its own size, the table's size, then where each field lies."""
    vtable = table - struct.unpack_from("<i", data, table)[0]
    if vtable < 0:
        raise ValueError("a table points outside the file")
    (size,) = struct.unpack_from("<H", data, vtable)
    if not 4 <= size <= 256 or table % 4:
        raise ValueError("a table is malformed")
    layout = struct.unpack_from(f"<{size // 2}H", data, vtable)
    if table + layout[1] > len(data):
        raise ValueError("a table runs past the end")
    return layout


def _archive(data: bytes) -> zipfile.ZipFile | None:
    try:
        return zipfile.ZipFile(io.BytesIO(data))
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return None


def _append(archive: zipfile.ZipFile, file: io.BytesIO) -> None:
    """Write the members of an archive after what `file` holds, with offsets from its start."""
    with zipfile.ZipFile(file, "a") as appended:
        appended.comment = archive.comment
        for member in archive.infolist():
            appended.writestr(copy.copy(member), archive.read(member))


def _check_archive(data: bytes, model: Table) -> None:
    """Refuse an appended archive that saving could not copy whole."""
    damaged = "is truncated or corrupt: the archive of label files at its end is damaged"
    archive = _archive(data)
    members = archive.infolist() if archive else []
    if (size := sum(member.file_size for member in members)) > _MOST_ARCHIVED_BYTES:
        raise ValueError(
            f"has an archive of label files that claims {size:,} bytes, and the limit is "
            f"{_MOST_ARCHIVED_BYTES:,}"
        )
    try:
        if archive:
            _append(archive, io.BytesIO())
    except Exception as error:  # Each decompressor has an error type of its own.
        raise ValueError(f"{damaged} ({error})") from None

    # A member that starts in the file, and that the archive does not list, would be lost.
    unlisted = data.count(_MEMBER)
    for member in members:
        header = 30 + len(member.filename) + len(member.extra)
        end = member.header_offset + header + member.compress_size
        unlisted -= data.count(_MEMBER, member.header_offset, end)
    if unlisted > 0:
        buffers = [buffer.data for buffer in model.buffers or [] if buffer.data is not None]
        if unlisted > sum(buffer.tobytes().count(_MEMBER) for buffer in buffers):
            raise ValueError(damaged)
