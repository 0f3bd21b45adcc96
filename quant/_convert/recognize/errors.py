"""Saying what cannot be converted, and where."""

from collections.abc import Iterable

from quant._jaxpr import lines


class Unsupported(Exception):
    """Says why the operation at hand has no int8 layer."""


def refusal(operation: str, line: str, reason: str) -> ValueError:
    """The error that users see, which quotes their line."""
    return refusals([(operation, line, reason)])


def refusals(missing: Iterable[tuple[str, str, str]]) -> ValueError:
    """One error for several operations, each with its line and its reason."""
    entries = [_entry(*refused) for refused in dict.fromkeys(missing)]
    if len(entries) == 1:
        return ValueError(f"convert: cannot convert {entries[0]}")
    listed = "".join(f"\n  {entry}" for entry in entries)
    return ValueError(f"convert: cannot convert {len(entries)} operations:{listed}")


def _entry(operation: str, line: str, reason: str) -> str:
    place = f" at {line}" if line else ""
    return f"`{operation}`{place}: {reason}.\n    {lines.source(line)}".rstrip()
