"""The options of a custom op, which are a FlexBuffers map."""

import importlib
import struct
from collections.abc import Collection
from typing import Any

_MOST_BYTES, _MOST_ENTRIES = 2**16, 256

# The reader checks nothing, so damage surfaces as any of these.
_DAMAGE = (ArithmeticError, AssertionError, LookupError, TypeError, ValueError, struct.error)


def read_numbers(raw: bytes, names: Collection[str]) -> dict[str, float]:
    """Those of the named entries that a map has. A `ValueError` says what is damaged.

    Nothing else is followed, so vectors and maps inside this one cost no time.
    """
    if len(raw) > _MOST_BYTES:
        raise ValueError(f"its options must take at most {_MOST_BYTES} bytes, got {len(raw)}")
    try:
        entries = _entries(raw)
        found = {name: _number(entries[name]) for name in names if name in entries}
    except _DAMAGE:
        raise ValueError(
            f"its options must be a FlexBuffers map with at most {_MOST_ENTRIES} keys, in order"
        ) from None
    if others := [name for name, value in found.items() if value is None]:
        raise ValueError(f"its option {others[0]} must be a number")
    return {name: value for name, value in found.items() if value is not None}


def _entries(raw: bytes) -> dict[str, Any]:
    """A reference to each value that is not null."""
    table = importlib.import_module("flatbuffers.flexbuffers").GetRoot(raw).AsMap
    if len(table) > _MOST_ENTRIES:
        raise ValueError("too many keys")
    keys = [bytes(table.Keys[i].AsKeyBytes) for i in range(len(table))]
    if keys != sorted(set(keys)):
        raise ValueError("a runtime's search would miss some keys")
    return {key.decode("latin-1"): table[i] for i, key in enumerate(keys) if not table[i].IsNull}


def _number(reference: Any) -> float | None:
    return reference.Value if reference.IsNumeric or reference.IsBool else None
