"""The formats of codes. Whatever depends on the kind of a code asks its `Format`.

A new kind of code is a subclass of `Format`, listed in `_FORMATS`. The runtimes' ops know only
the `INTEGER_FORMATS`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

import xops
from quant._numerics import HUGE, TINY, AnyArray
from xops import extend
from xops.typing import RoundMode

_Bytes = TypeVar("_Bytes", Array, np.ndarray)


@dataclass(frozen=True)
class Format(ABC):
    """A kind of code: how real values become codes and back, and how codes lie in bytes.

    Attributes:
        dtype: The dtype of an array of codes.
        bits: The width of a packed code.
        lowest: The lowest code.
        highest: The highest code.
        middle: The zero point of symmetric codes.
    """

    dtype: np.dtype
    bits: int
    lowest: int
    highest: int
    middle: int

    @property
    def levels(self) -> int:
        """How many codes there are."""
        return 1 << self.bits

    def nbytes(self, count: int) -> int:
        """How many bytes hold `count` packed codes."""
        return (count * self.bits + 7) // 8

    @property
    @abstractmethod
    def unpacked_dtype(self) -> np.dtype:
        """The narrowest dtype of whole bytes that holds a code."""

    @abstractmethod
    def encode(self, x: Array, scale: AnyArray, zero_point: AnyArray, runtime: str) -> Array:
        """The codes of `x`, not yet clamped, in a dtype that is wide enough for that."""

    @abstractmethod
    def decode(
        self, codes: Array, scale: AnyArray, zero_point: AnyArray, dtype: DTypeLike
    ) -> Array:
        """The real values of codes, computed in float32 and saturated to the float `dtype`."""

    @abstractmethod
    def cover(
        self, low: Array, high: Array, symmetric: bool, runtime: str
    ) -> tuple[Array, Array | int]:
        """The scale and zero point under which the codes span `[low, high]`, which holds zero."""

    @abstractmethod
    def bad_zero_point(self, zero_point: AnyArray) -> AnyArray:
        """Where these codes cannot have `zero_point`."""

    @abstractmethod
    def widen(self, codes: Array, zero_point: AnyArray, to: "Format") -> tuple[Array, AnyArray]:
        """Codes and a zero point that stand for the same values in a format at least as wide."""

    @abstractmethod
    def pack(self, codes: np.ndarray) -> np.ndarray:
        """The bytes of a vector of codes. Of two that share a byte, the first has its low half."""

    @abstractmethod
    def unpack(self, packed: np.ndarray) -> np.ndarray:
        """The inverse of `pack`. A last byte that was half full gives one code more."""

    @abstractmethod
    def unzip(self, codes: Array) -> tuple[Array, Array]:
        """The even and the odd four-bit codes of the last axis, in `unpacked_dtype`."""


class Quantizer(NamedTuple):
    """How a runtime quantizes a float to an integer code of any width.

    Attributes:
        tie: Where a tie goes, as a mode of `xops.round`.
        reciprocal: Whether it multiplies by `1 / scale` instead of dividing.
    """

    tie: RoundMode
    reciprocal: bool


QUANTIZERS = {
    "litert_reference": Quantizer(tie="half_away", reciprocal=False),
    "litert_xnnpack": Quantizer(tie="half_even", reciprocal=True),
    "tflite_micro": Quantizer(tie="half_away", reciprocal=False),
    "onnxruntime": Quantizer(tie="half_even", reciprocal=False),
}


class IntegerFormat(Format):
    """Evenly spaced codes, which stand for `(code - zero_point) * scale`."""

    @property
    def span(self) -> int:
        """The most steps between two codes."""
        return self.highest - self.lowest

    @property
    def cutoff(self) -> int:
        """A number of steps that leads well outside the codes from any zero point."""
        return 4 * self.levels

    @property
    def unpacked_dtype(self) -> np.dtype:
        return np.dtype(np.int8) if self.bits < 8 else self.dtype

    def count_steps(self, x: Array, scale: AnyArray, runtime: str) -> Array:
        """`round(x / scale)` in int32, and at most `cutoff` in magnitude. NaN gives 0."""
        quantizer = QUANTIZERS[runtime]
        x, scale = lax.stop_gradient((x.astype(jnp.float32), scale))
        if quantizer.reciprocal:
            # Without `shrink`, `1 / scale` could be subnormal.
            shrink = jnp.where(scale > 2.0**126, np.float32(0.25), 1)
            ratio = extend.exact_multiply(x, extend.exact_divide(1.0, scale * shrink)) * shrink
        else:
            ratio = extend.exact_divide(x, scale)
        ratio = jnp.where(ratio == ratio, jnp.clip(ratio, -self.cutoff, self.cutoff), 0)
        return xops.round(ratio, mode=quantizer.tie).astype(jnp.int32)

    def encode(self, x: Array, scale: AnyArray, zero_point: AnyArray, runtime: str) -> Array:
        return self.count_steps(x, scale, runtime) + zero_point

    def decode(
        self, codes: Array, scale: AnyArray, zero_point: AnyArray, dtype: DTypeLike
    ) -> Array:
        steps = codes.astype(jnp.int32) - zero_point
        real = extend.exact_multiply(steps.astype(jnp.float32), scale)
        # The code nearest to a finite value can lie half a step beyond the largest float.
        largest = min(float(jnp.finfo(dtype).max), float(HUGE))
        # XLA drops the clip if the scale is a constant too small to need it.
        may_overflow = scale > largest / self.cutoff
        return jnp.where(may_overflow, jnp.clip(real, -largest, largest), real).astype(dtype)

    def cover(
        self, low: Array, high: Array, symmetric: bool, runtime: str
    ) -> tuple[Array, Array | int]:
        steps = float(self.span // 2 if symmetric else self.span)
        scale = extend.exact_divide(high - low, steps)
        if not symmetric:  # The width of the range may overflow.
            halved = extend.exact_divide(high / 2 - low / 2, steps / 2)
            scale = jnp.where(scale < np.inf, scale, halved)
        scale = jnp.where(high > low, jnp.maximum(scale, TINY), 1)
        if symmetric:
            return scale, self.middle
        return scale, self.lowest - self.count_steps(low, scale, runtime)

    def bad_zero_point(self, zero_point: AnyArray) -> AnyArray:
        return (zero_point < self.lowest) | (zero_point > self.highest)

    def widen(self, codes: Array, zero_point: AnyArray, to: Format) -> tuple[Array, AnyArray]:
        shift = to.middle - self.middle
        return (codes.astype(jnp.int32) + shift).astype(to.dtype), zero_point + shift

    def pack(self, codes: np.ndarray) -> np.ndarray:
        if self.bits >= 8:
            return np.frombuffer(codes.tobytes(), np.uint8)
        halves = np.pad(codes.astype(np.int8), (0, len(codes) % 2)).view(np.uint8) & 15
        return halves[::2] | halves[1::2] << 4

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        if self.bits >= 8:
            return packed.view(self.dtype)
        return np.stack(_halves(packed.view(np.int8)), axis=1).ravel().astype(self.dtype)

    def unzip(self, codes: Array) -> tuple[Array, Array]:
        pairs = codes.reshape(*codes.shape[:-1], -1, 2)
        return _halves(extend.materialize(lax.bitcast_convert_type(pairs, jnp.int8)))


def _halves(packed: _Bytes) -> tuple[_Bytes, _Bytes]:
    """The low and the high four bits of int8 bytes, each with its sign."""
    return packed << 4 >> 4, packed >> 4


INTEGER_FORMATS = {
    "int4": IntegerFormat(np.dtype(jnp.int4), bits=4, lowest=-8, highest=7, middle=0),
    "int8": IntegerFormat(np.dtype(np.int8), bits=8, lowest=-128, highest=127, middle=0),
    "uint8": IntegerFormat(np.dtype(np.uint8), bits=8, lowest=0, highest=255, middle=128),
    "int16": IntegerFormat(np.dtype(np.int16), bits=16, lowest=-32768, highest=32767, middle=0),
}

_FORMATS: dict[np.dtype, Format] = {each.dtype: each for each in INTEGER_FORMATS.values()}


def format_of(dtype: np.dtype) -> Format:
    """The format of codes of this dtype."""
    return _FORMATS[dtype]


def integer_format(dtype: np.dtype) -> IntegerFormat:
    """`format_of`, for arithmetic that works only on integer codes."""
    return INTEGER_FORMATS[dtype.name]


def code_dtype(op: str, dtype: DTypeLike) -> np.dtype:
    """`dtype` as a NumPy dtype, or a `TypeError` unless it is that of a format."""
    try:
        if (found := np.dtype(dtype)) in _FORMATS:
            return found
        name = str(found)
    except TypeError:
        name = repr(dtype)
    *others, last = map(str, _FORMATS)
    raise TypeError(f"{op}: `dtype` must be {', '.join(others)} or {last}, got {name}.")
