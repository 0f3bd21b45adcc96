"""The integer types that codes can have. Whatever depends on a code's width reads it here."""

from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike


class CodeType(NamedTuple):
    """Codes of so many `bits`, counting up from `lowest`."""

    bits: int
    lowest: int

    @property
    def levels(self) -> int:
        """How many codes there are."""
        return 1 << self.bits

    @property
    def span(self) -> int:
        """The most steps between two codes."""
        return self.levels - 1

    @property
    def middle(self) -> int:
        """The zero point of symmetric codes."""
        return self.lowest + self.levels // 2

    @property
    def highest(self) -> int:
        """The highest code."""
        return self.lowest + self.span

    @property
    def cutoff(self) -> int:
        """A number of steps that leads well outside the codes from any zero point."""
        return 4 * self.levels


CODE_TYPES = {
    "int4": CodeType(bits=4, lowest=-8),
    "int8": CodeType(bits=8, lowest=-128),
    "uint8": CodeType(bits=8, lowest=0),
    "int16": CodeType(bits=16, lowest=-32768),
}

_BY_DTYPE = {np.dtype(name): code_type for name, code_type in CODE_TYPES.items()}


def code_type(dtype: np.dtype) -> CodeType:
    """The width and range of codes of this dtype."""
    return _BY_DTYPE[dtype]


def code_dtype(op: str, dtype: DTypeLike) -> np.dtype:
    """`dtype` as a NumPy dtype, or a `TypeError` unless it is one of `CODE_TYPES`."""
    try:
        if (found := np.dtype(dtype)) in _BY_DTYPE:
            return found
        name = str(found)
    except TypeError:
        name = repr(dtype)
    raise TypeError(f"{op}: `dtype` must be int4, int8, uint8 or int16, got {name}.")
