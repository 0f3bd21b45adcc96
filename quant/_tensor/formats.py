"""The formats of codes. Whatever depends on the kind of a code asks its `Format`.

A code stands for some number of steps, which a scale then multiplies. Integers count them from a
zero point, small floats are them, and the codes of a codebook pick them from a table. The runtimes'
ops know only the `INTEGER_FORMATS`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from quant._compiler import tricks
from quant._numerics import HUGE, TINY, AnyArray, nearest_float
from xops import extend

COMPRESSED_TENSORS = "compressed_tensors"
"""In place of a runtime: add the zero point first, and then round a tie to even."""

_CACHED_BYTES = 2**16
"""Unpacking so many at a time keeps its passes in the cache."""


@dataclass(frozen=True)
class Format(ABC):
    """A kind of code: how real values become codes and back.

    Attributes:
        dtype: The dtype of an array of codes.
        bits: The width of a packed code.
        lowest: The lowest code.
        highest: The highest code.
        middle: The zero point of symmetric codes. Only integers can have another.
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

    def pack(self, codes: np.ndarray) -> np.ndarray:
        """The bytes of a vector of codes. Of two that share a byte, the first has its low half."""
        raw = np.ascontiguousarray(codes).view(np.uint8)
        if self.bits >= 8:
            return raw
        pairs = np.pad(raw, (0, len(raw) % 2)).view("<u2")
        pairs &= 0x0F0F
        pairs |= pairs >> 4
        return pairs.astype(np.uint8)

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        """The inverse of `pack`. A last byte that was half full gives one code more."""
        if self.bits >= 8:
            return packed.view(self.dtype)
        pairs = np.empty(len(packed), "<u2")
        for start in range(0, len(packed), _CACHED_BYTES):
            piece = pairs[start : start + _CACHED_BYTES]
            piece[:] = packed[start : start + _CACHED_BYTES]
            piece |= piece << 4
            piece &= 0x0F0F
        return pairs.view(self.dtype)

    @property
    def unpacked_dtype(self) -> np.dtype:
        """The narrowest dtype of whole bytes that holds a code."""
        return np.dtype(np.int8) if self.bits < 8 else self.dtype

    @property
    @abstractmethod
    def reach(self) -> int:
        """The most steps that a symmetric code stands for."""

    @property
    def mean_gap(self) -> float:
        """The steps between two neighbouring codes, on average."""
        return 2 * self.reach / (self.levels - 1)

    @property
    def cutoff(self) -> int:
        """A number of steps that leads well outside the codes from any zero point."""
        return 4 * self.reach

    @abstractmethod
    def encode(self, x: Array, scale: AnyArray, zero_point: AnyArray, runtime: str) -> Array:
        """The codes of `x`, not yet clamped, in int32 or float32. NaN gives the code of zero."""

    @abstractmethod
    def steps(self, codes: Array, zero_point: AnyArray) -> Array:
        """The float32 number of steps that each code stands for."""

    @abstractmethod
    def gaps(self, codes: Array) -> AnyArray:
        """The steps from each code to the further of its neighbours."""

    def as_bits(self, codes: Array) -> Array:
        """The codes' bits as integers. A CPU converts small floats even to move them."""
        return codes

    def steps_of_bits(self, bits: Array, zero_point: AnyArray, half: int | None) -> Array:
        """`steps` in the way that is fastest on a CPU.

        Args:
            bits: The codes `as_bits`, or int8 bytes that hold two codes each.
            zero_point: That of the codes.
            half: 0 for the low codes of such bytes, 1 for the high ones, and otherwise `None`.
        """
        if half is not None:
            bits = bits.astype(jnp.int32) << 28 - 4 * half >> 28
        return self.steps(bits, zero_point)

    def code_for(self, steps: int) -> int:
        """The code that stands for -1, 0 or 1 steps under a zero point of 0."""
        return steps

    def decode(
        self, codes: Array, scale: AnyArray, zero_point: AnyArray, dtype: DTypeLike
    ) -> Array:
        """The real values of codes, computed in float32 and saturated to the float `dtype`."""
        real = extend.exact_multiply(self.steps(codes, zero_point), scale)
        # The code nearest to a finite value can lie half a step beyond the largest float.
        largest = min(float(jnp.finfo(dtype).max), float(HUGE))
        # XLA drops the clip if the scale is a constant too small to need it.
        may_overflow = scale > largest / self.cutoff
        return jnp.where(may_overflow, jnp.clip(real, -largest, largest), real).astype(dtype)

    def cover(
        self, low: Array, high: Array, symmetric: bool, runtime: str
    ) -> tuple[Array, Array | int]:
        """The scale and zero point under which the codes span `[low, high]`, which holds zero.

        A `symmetric` range is one of magnitudes.
        """
        scale = extend.exact_divide(high - low, float(self.reach))
        return jnp.where(high > low, jnp.maximum(scale, TINY), 1), self.middle

    def bad_zero_point(self, zero_point: AnyArray) -> AnyArray:
        """Where these codes cannot have `zero_point`."""
        return zero_point != 0

    def _ratio(self, x: Array, scale: AnyArray) -> Array:
        """`x / scale`, at most `cutoff` in magnitude and with no derivative. NaN gives 0."""
        x, scale = lax.stop_gradient((x.astype(jnp.float32), scale))
        return self._bounded(extend.exact_divide(x, scale))

    def _bounded(self, ratio: Array) -> Array:
        # Each choice is one instruction of a CPU, where a `clip` takes several to keep a NaN.
        ratio = jnp.where(ratio == ratio, ratio, 0)
        ratio = jnp.where(ratio < self.cutoff, ratio, self.cutoff)
        return jnp.where(ratio > -self.cutoff, ratio, -self.cutoff)


class Quantizer(NamedTuple):
    """How a runtime quantizes a float to an integer code of any width.

    Attributes:
        tie: Where a tie goes, as a mode of `xops.round`.
        reciprocal: Whether it multiplies by `1 / scale` instead of dividing.
    """

    tie: Literal["half_away", "half_even"]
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
    def reach(self) -> int:
        return self.span // 2

    @property
    def mean_gap(self) -> float:
        return 1

    @property
    def cutoff(self) -> int:
        return 4 * self.levels

    def count_steps(self, x: Array, scale: AnyArray, runtime: str) -> Array:
        """`round(x / scale)` in int32, and at most `cutoff` in magnitude. NaN gives 0."""
        quantizer = QUANTIZERS[runtime]
        if quantizer.reciprocal:
            x, scale = lax.stop_gradient((x.astype(jnp.float32), scale))
            # Without `shrink`, `1 / scale` could be subnormal.
            shrink = jnp.where(scale > 2.0**126, np.float32(0.25), 1)
            inverse = extend.exact_divide(1.0, scale * shrink)
            ratio = self._bounded(extend.exact_multiply(x, inverse) * shrink)
        else:
            ratio = self._ratio(x, scale)
        return tricks.round_by_adding(ratio, ties_away=quantizer.tie == "half_away")

    def encode(self, x: Array, scale: AnyArray, zero_point: AnyArray, runtime: str) -> Array:
        if runtime == COMPRESSED_TENSORS:
            shifted = self._ratio(x, scale) + zero_point.astype(np.float32)
            return jnp.rint(shifted).astype(jnp.int32)
        return self.count_steps(x, scale, runtime) + zero_point

    def steps(self, codes: Array, zero_point: AnyArray) -> Array:
        return (codes.astype(jnp.int32) - zero_point).astype(jnp.float32)

    def gaps(self, codes: Array) -> AnyArray:
        return np.ones((), np.float32)

    def cover(
        self, low: Array, high: Array, symmetric: bool, runtime: str
    ) -> tuple[Array, Array | int]:
        if symmetric:
            return super().cover(low, high, symmetric, runtime)
        scale = extend.exact_divide(high - low, float(self.span))
        halved = extend.exact_divide(high / 2 - low / 2, self.span / 2)  # The width may overflow.
        scale = jnp.where(scale < np.inf, scale, halved)
        scale = jnp.where(high > low, jnp.maximum(scale, TINY), 1)
        if runtime == COMPRESSED_TENSORS:
            return scale, self.encode(-low, scale, np.asarray(self.lowest), runtime)
        return scale, self.lowest - self.count_steps(low, scale, runtime)

    def bad_zero_point(self, zero_point: AnyArray) -> AnyArray:
        return (zero_point < self.lowest) | (zero_point > self.highest)

    def widen(self, codes: Array, zero_point: AnyArray, to: Format) -> tuple[Array, AnyArray]:
        """Codes and a zero point that stand for the same values in integers at least as wide."""
        shift = to.middle - self.middle
        return (codes.astype(jnp.int32) + shift).astype(to.dtype), zero_point + shift


class FloatFormat(Format):
    """Small floats, which stand for `code * scale`. A tie goes to even."""

    @property
    def reach(self) -> int:
        return self.highest

    def encode(self, x: Array, scale: AnyArray, zero_point: AnyArray, runtime: str) -> Array:
        return nearest_float(self._ratio(x, scale), self.dtype)

    def steps(self, codes: Array, zero_point: AnyArray) -> Array:
        return codes.astype(jnp.float32)

    def as_bits(self, codes: Array) -> Array:
        return lax.bitcast_convert_type(codes, jnp.int4 if self.bits == 4 else jnp.int8)

    def steps_of_bits(self, bits: Array, zero_point: AnyArray, half: int | None) -> Array:
        """The bits go to their places in a float16, which a CPU widens in one instruction."""
        info, wide = jnp.finfo(self.dtype), jnp.finfo(np.float16)
        at_top = bits.astype(jnp.int16) << 16 - self.bits - 4 * (half or 0)
        moved = at_top >> wide.nexp - info.nexp  # The sign fills the exponent's spare bits.
        if self.dtype == jnp.float4_e2m1fn:
            moved &= ~0x71FF
        elif self.dtype == jnp.float8_e4m3fn:
            moved ^= (moved + 0x80) & 0x4000  # Only NaN carries, and so sets that bit.
        widened = lax.bitcast_convert_type(moved, np.float16).astype(jnp.float32)
        if info.minexp == wide.minexp:
            return widened
        # XLA would multiply the scale by a constant first, which could overflow.
        (unit,) = tricks.hidden_constants(jnp.float32(2.0 ** (info.minexp - wide.minexp)))
        return widened * unit

    def gaps(self, codes: Array) -> AnyArray:
        info = jnp.finfo(self.dtype)
        size = jnp.maximum(abs(codes.astype(jnp.float32)), float(info.smallest_normal))
        return jnp.ldexp(np.float32(info.eps), jnp.frexp(size)[1] - 1)


@dataclass(frozen=True)
class CodebookFormat(Format):
    """Codes that stand for `table[code - lowest] * scale`. A tie goes to the lower.

    Attributes:
        table: Rising values from -1 to 1, with 0 among them.
    """

    table: tuple[float, ...]

    @property
    def reach(self) -> int:
        return 1

    def encode(self, x: Array, scale: AnyArray, zero_point: AnyArray, runtime: str) -> Array:
        table = self._extended_table()
        halfway = (table[:-1] + table[1:]) / 2
        edges = halfway.astype(np.float32)
        edges = np.where(edges > halfway, np.nextafter(edges, np.float32(-np.inf)), edges)
        ratio = self._ratio(x, scale)
        first, *others = ((ratio > edge).astype(jnp.int32) for edge in edges)
        return sum(others, first) + (self.lowest - 1)

    def steps(self, codes: Array, zero_point: AnyArray) -> Array:
        return self._look_up(np.array(self.table), codes)

    def steps_of_bits(self, bits: Array, zero_point: AnyArray, half: int | None) -> Array:
        table = jnp.asarray(np.roll(np.array(self.table, np.float32), self.lowest))
        index = bits.astype(jnp.int32) >> 4 * (half or 0) & (self.levels - 1)
        return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def gaps(self, codes: Array) -> AnyArray:
        widths = np.diff(self._extended_table())
        return self._look_up(np.maximum(widths[:-1], widths[1:]), codes)

    def code_for(self, steps: int) -> int:
        return self.lowest + self.table.index(steps)

    def _extended_table(self) -> np.ndarray:
        """The table with one more value at each end, nearer to which a value counts as clipped."""
        table = np.array(self.table, np.float32).astype(np.float64)
        return np.pad(table, 1, "reflect", reflect_type="odd")

    def _look_up(self, table: np.ndarray, codes: Array) -> Array:
        """A choice for each bit, which unlike a gather fuses and needs no rule on a mesh."""
        index, choices = codes.astype(jnp.int32) - self.lowest, list(table.astype(np.float32))
        for bit in range(self.bits):
            pairs = zip(choices[::2], choices[1::2], strict=True)
            choices = [jnp.where(index >> bit & 1 == 1, odd, even) for even, odd in pairs]
        return choices[0]


NF4 = cast(np.dtype, "nf4")
"""The name that stands where NF4's dtype would. Its codes are held in int4."""

# The quantiles of a normal distribution that QLoRA defines (Dettmers et al., 2023), in float32.
_NF4_TABLE = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)

INTEGER_FORMATS = {
    "int4": IntegerFormat(np.dtype(jnp.int4), bits=4, lowest=-8, highest=7, middle=0),
    "int8": IntegerFormat(np.dtype(np.int8), bits=8, lowest=-128, highest=127, middle=0),
    "uint8": IntegerFormat(np.dtype(np.uint8), bits=8, lowest=0, highest=255, middle=128),
    "int16": IntegerFormat(np.dtype(np.int16), bits=16, lowest=-32768, highest=32767, middle=0),
}

_FLOAT_FORMATS = [
    FloatFormat(np.dtype(dtype), bits, lowest=-highest, highest=highest, middle=0)
    for dtype, bits, highest in [
        (jnp.float4_e2m1fn, 4, 6),
        (jnp.float8_e4m3fn, 8, 448),
        (jnp.float8_e5m2, 8, 57344),
    ]
]

_FORMATS: dict[np.dtype, Format] = {
    **{each.dtype: each for each in (*INTEGER_FORMATS.values(), *_FLOAT_FORMATS)},
    NF4: CodebookFormat(np.dtype(jnp.int4), 4, lowest=-8, highest=7, middle=0, table=_NF4_TABLE),
}


def format_of(dtype: np.dtype) -> Format:
    """The format that the `dtype` of some `QParams` names."""
    return _FORMATS[dtype]


def is_integer(dtype: np.dtype) -> bool:
    """Whether the `dtype` of some `QParams` names evenly spaced codes."""
    return isinstance(_FORMATS[dtype], IntegerFormat)


def is_float8(dtype: np.dtype) -> bool:
    """Whether the `dtype` of some `QParams` names floats of one byte."""
    return isinstance(_FORMATS[dtype], FloatFormat) and _FORMATS[dtype].bits == 8


def integer_format(dtype: np.dtype) -> IntegerFormat:
    """`format_of`, for arithmetic that works only on integer codes."""
    return INTEGER_FORMATS[dtype.name]


def code_dtype(op: str, dtype: DTypeLike) -> np.dtype:
    """`dtype` as a NumPy dtype or as `NF4`, or a `TypeError` unless it is that of a format."""
    if isinstance(dtype, str) and dtype == NF4:
        return NF4
    try:
        if (found := np.dtype(dtype)) in _FORMATS:
            return found
        name = str(found)
    except TypeError:
        name = repr(dtype)
    *others, last = map(str, _FORMATS)
    raise TypeError(f"{op}: `dtype` must be {', '.join(others)} or {last!r}, got {name}.")
