"""Saying what cannot be converted, and where."""

from quant._jaxpr import lines


class Unsupported(Exception):
    """Says why the operation at hand has no int8 layer."""


def refusal(operation: str, line: str, reason: str) -> ValueError:
    """The error that users see, which quotes their line."""
    place = f" at {line}" if line else ""
    message = f"convert: cannot convert `{operation}`{place}: {reason}.\n    {lines.source(line)}"
    return ValueError(message.rstrip())
