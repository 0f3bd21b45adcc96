"""Resizing, and where each runtime samples an axis when it does so."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import xops
from quant._arithmetic import wide
from quant._arithmetic.gemmlowp import rounding_shift
from quant._calibration.groups import holding
from quant._numerics import moderating_power, saturate
from quant._ops.core.operands import check_positions, kept_params, spatial_axes
from quant._ops.core.rules import RuleTable, StandIn, eight_bit, int8_only, sixteen_bit
from quant._tensor.arguments import public
from quant._tensor.gradient import finish
from quant._tensor.layout import check_shared
from quant._tensor.params import decode, encode, encode_covered, moderate, with_leaves
from quant._tensor.qarray import QArray
from xops import extend
from xops.extend import exact_multiply
from xops.typing import Coordinates, Interpolation

_HALF = np.float32(0.5)

_LONGEST_SUM = 1024
"""A scatter adds its terms one after another, which stays accurate for this many."""


Image = TypeVar("Image", Array, QArray)


@public("x", sees_constants=True)
def resize(
    x: QArray,
    size: Sequence[int] | None = None,
    *,
    scale: Sequence[float] | None = None,
    method: Interpolation = "linear",
    coordinates: Coordinates | None = None,
    antialias: bool = False,
    channels_first: bool = False,
) -> QArray:
    """`xops.resize` of a `QArray`, with its derivative. Parameters are kept.

    Nearest, and linear along one or two axes, use the runtime's kernel. Runtimes have none for
    the rest, which is resized in float32 and quantized again: cubic, antialiased, linear along
    three axes, and a `scale` that does not give a whole number of cells. Parameters that would
    clip the overshoot of a cubic are calibrated again.

    LiteRT's int8 reference kernel and its int16 one round the stride to 1/1024 of a cell, so
    samples drift from the true positions by up to a cell in every 2048 outputs.

    Args:
        x: A `QArray` of shape `(*batch, *spatial, channels)`, whose parameters do not vary in
            space.
        size: The result's size along each of the 1 to 3 spatial axes.
        scale: In place of `size`, a factor for each spatial axis.
        method: `"nearest"`, `"linear"` or `"cubic"`.
        coordinates: `"half_pixel"`, `"align_corners"` or `"asymmetric"`, as in `xops.resize`.
        antialias: Whether to use Pillow's filters, which widen when shrinking. Not for nearest.
        channels_first: Whether `x` and the result are `(*batch, channels, *spatial)`.

    Examples:
        >>> quant.resize(quant.QArray([[0], [10]], quant.QParams(0.5, 0)), (4,)).values[:, 0]
        Array([ 0,  3,  8, 10], dtype=int8)
    """
    params = kept_params("resize", x)
    twin = partial(
        xops.resize,
        size=size,
        scale=scale,
        method=method,
        coordinates=coordinates,
        antialias=antialias,
        channels_first=channels_first,
    )
    shape = jax.eval_shape(twin, x.values).shape
    dims = spatial_axes(x.ndim, len(size or scale or ()), channels_first)
    check_shared("resize", params, dims)
    check_positions("resize", [max(x.shape[dim], shape[dim]) for dim in dims])
    coordinates = coordinates or ("asymmetric" if method == "nearest" else "half_pixel")
    flags = coordinates == "align_corners", coordinates == "half_pixel"
    axes = tuple(Axis(dim, x.shape[dim], shape[dim], *flags) for dim in dims)

    whole = scale is None or all(a.size * s == a.output for a, s in zip(axes, scale, strict=True))
    if whole and method == "nearest":
        return _nearest("resize", x, axes)
    if whole and method == "linear" and len(axes) <= 2 and not antialias:
        codes = _bilinear(x.values, grid=axes, rule=_BILINEAR_RULES.find("resize", params))
    elif method == "cubic":  # It overshoots at an edge, which may lie at the end of the range.
        real = twin(decode(x.values, moderate(params)))
        held = holding(real, moderate(params))
        codes, step = encode_covered(real, held), held.scale / moderating_power(params.scale)
        params = with_leaves(params, saturate(jnp.asarray(step)), held.zero_point)
    else:
        codes = encode(twin(decode(x.values, moderate(params))), moderate(params))
    return finish(codes, params, twin, x)


def resize_bilinear(
    x: QArray, size: Sequence[int], align_corners: bool, half_pixel_centers: bool
) -> QArray:
    """LiteRT's RESIZE_BILINEAR."""
    if align_corners and half_pixel_centers:
        raise ValueError(
            "resize_bilinear: `align_corners` and `half_pixel_centers` exclude each other, got "
            "both. LiteRT refuses that too."
        )
    other: Coordinates = "half_pixel" if half_pixel_centers else "asymmetric"
    return resize(x, size, coordinates="align_corners" if align_corners else other)


@public("x", sees_constants=True)
def resize_nearest(
    x: Image, size: Sequence[int], align_corners: bool, half_pixel_centers: bool
) -> Image:
    """LiteRT's RESIZE_NEAREST_NEIGHBOR, of a `QArray` or of a plain array."""
    dims = spatial_axes(x.ndim, len(size), False)
    flags = bool(align_corners), bool(half_pixel_centers)
    axes = tuple(Axis(dim, x.shape[dim], n, *flags) for dim, n in zip(dims, size, strict=True))
    if not isinstance(x, QArray):
        return _sample(x, grid=axes, rule=Axis.nearest_by_multiplying)
    check_shared("resize_nearest", kept_params("resize_nearest", x), dims)
    return _nearest("resize_nearest", x, axes)


class Taps(NamedTuple):
    """For each output, the cells on either side and the weight of the second."""

    low: np.ndarray
    high: np.ndarray
    weight: np.ndarray


@dataclass(frozen=True)
class Axis:
    """The axis `dim`, resized from `size` cells to `output`, with LiteRT's two options.

    Each method gives, on the host, the cells that one runtime's kernel samples.
    """

    dim: int
    size: int
    output: int
    align_corners: bool
    half_pixel: bool

    @property
    def _stride(self) -> tuple[int, int]:
        """The distance between samples, as a numerator and a denominator."""
        aligned = self.align_corners and self.output > 1
        return self.size - aligned, self.output - aligned

    def _multiplied(self, offset: float | np.float32) -> np.ndarray:
        stride = np.divide(*self._stride, dtype=np.float32)
        return (np.arange(self.output, dtype=np.float32) + offset) * stride

    def _divided(self) -> np.ndarray:
        """ONNX Runtime's positions."""
        index, offset = np.arange(self.output, dtype=np.float32), _HALF * self.half_pixel
        if self.align_corners:
            return index * np.float32(self.size - 1) / np.float32(max(self.output - 1, 1))
        return (index + offset) / np.divide(self.output, self.size, dtype=np.float32) - offset

    def _cells(self, positions: np.ndarray) -> np.ndarray:
        return np.clip(positions, 0, self.size - 1).astype(np.int32)

    def nearest_by_multiplying(self) -> np.ndarray:
        positions = self._multiplied(_HALF * self.half_pixel).astype(np.float64)
        return self._cells(positions + 0.5 * self.align_corners)

    def nearest_by_sixteen_bit_stride(self) -> np.ndarray:
        if self.align_corners or self.half_pixel:
            return self.nearest_by_multiplying()
        return self._cells(np.arange(self.output) * ((self.size << 16) // self.output + 1) >> 16)

    def nearest_by_dividing(self) -> np.ndarray:
        positions = self._divided().astype(np.float64)
        return self._cells(positions + 0.5 * (self.align_corners or self.half_pixel))

    def float32_weights(self) -> Taps:
        """Outside the image a weight leaves `[0, 1]`, and both taps are the edge cell."""
        offset = _HALF * self.half_pixel
        positions = self._multiplied(offset) - offset
        low = self._cells(np.floor(positions))
        return Taps(low, self._cells(np.ceil(positions)), positions - low.astype(np.float32))

    def ten_bit_stride(self) -> Taps:
        """A rounded stride, so positions drift. LiteRT may read past the edge; this does not."""
        cells, samples = self._stride
        stride = (1024 * cells + samples // 2) // samples
        positions = np.arange(self.output) * stride + (stride // 2 - 512) * self.half_pixel
        return self._fixed(np.clip(positions, 0, 1024 * (self.size - 1)), 10)

    def ten_bit_weights(self) -> Taps:
        return self._fixed(np.clip(self._divided(), 0, self.size - 1) * 1024, 10)

    def eleven_bit_weights(self) -> Taps:
        positions = self._multiplied(0)
        if self.half_pixel:
            positions += _HALF * np.divide(*self._stride, dtype=np.float32) - _HALF
        return self._fixed(np.rint(np.clip(positions, 0, self.size - 1) * 2048), 11)

    def _fixed(self, positions: np.ndarray, bits: int) -> Taps:
        low, weight = np.divmod(positions.astype(np.int64), 2**bits)
        return Taps(self._cells(low), self._cells(low + 1), weight.astype(np.int32))


Axes: TypeAlias = tuple[Axis, ...]
NearestRule: TypeAlias = Callable[[Axis], np.ndarray]
"""Gives the cell that each output along an axis copies."""

BilinearRule: TypeAlias = Callable[[Array, Axes], Array]
"""Gives the int32 codes of the result from those of the input."""


def _nearest(op: str, x: QArray, axes: Axes) -> QArray:
    # The twin must pick the very cells that the runtime does, or gradients would go astray.
    sample = partial(_sample, grid=axes, rule=_NEAREST_RULES.find(op, x.params))
    return finish(sample(x.values).astype(jnp.int32), x.params, sample, x)


_NEAREST_RULES: RuleTable[NearestRule] = RuleTable(
    litert_reference=eight_bit(Axis.nearest_by_multiplying),
    litert_xnnpack=eight_bit(Axis.nearest_by_sixteen_bit_stride),
    tflite_micro=int8_only(Axis.nearest_by_multiplying),
    onnxruntime=eight_bit(Axis.nearest_by_dividing),
    int16=sixteen_bit(
        Axis.nearest_by_multiplying, onnxruntime=StandIn(Axis.nearest_by_multiplying)
    ),
)


@extend.op("sample_nearest")
def _sample(x: Array, *, grid: Axes, rule: NearestRule) -> Array:
    for axis in grid:
        x = _take(x, rule(axis), axis)
    return x


@_sample.def_transpose(0)
def _sample_transpose(cotangent: Array, _: object, **params: object) -> Array:
    return _unsample(cotangent, **params)


@extend.op("sample_nearest_transpose")
def _unsample(y: Array, *, grid: Axes, rule: NearestRule) -> Array:
    for axis in grid:
        cells = rule(axis)
        while np.bincount(cells).max(initial=0) > _LONGEST_SUM:
            # First add up each block of neighbours that go to one cell.
            starts = np.diff(cells, prepend=-1) != 0
            starts[::_LONGEST_SUM] = True
            y = _add_into(y, np.cumsum(starts, dtype=np.int32) - 1, int(starts.sum()), axis.dim)
            cells = cells[starts]
        y = _add_into(y, cells, axis.size, axis.dim)
    return y


def _add_into(y: Array, cells: np.ndarray, size: int, dim: int) -> Array:
    """Add each slice of `y` along `dim` to its cell, of `size` cells."""
    x = jnp.zeros((*y.shape[:dim], size, *y.shape[dim + 1 :]), y.dtype)
    return x.at[(slice(None),) * dim + (cells,)].add(y)


_unsample.def_transpose(0)(lambda cotangent, _, **params: _sample(cotangent, **params))


@extend.op("quantized_bilinear")
def _bilinear(values: Array, *, grid: Axes, rule: BilinearRule) -> Array:
    return rule(values, grid)


def _in_fixed_point(values: Array, axes: Axes, taps: Callable[[Axis], Taps], bits: int) -> Array:
    """The exact weighted sum, with the fractional bits of two axes even if there is one."""
    x = values.astype(jnp.int32) << bits * (2 - len(axes))
    for axis in axes:
        low, high, weight = taps(axis)
        weight = _along(weight, axis, x.ndim)
        x = _take(x, low, axis) * (2**bits - weight) + _take(x, high, axis) * weight
    return x


def _in_float32(values: Array, axes: Axes) -> Array:
    """Weigh each corner by one axis and then the other, and add the corners up in order."""
    corners = [values.astype(jnp.float32)]
    for axis in axes:
        low, high, weight = axis.float32_weights()
        corners = [
            exact_multiply(_take(corner, cells, axis), _along(share, axis, values.ndim))
            for cells, share in ((low, 1 - weight), (high, weight))
            for corner in corners
        ]
    return (sum(corners[1:], corners[0]) + 0.5).astype(jnp.int32)


def _ten_bit_stride(values: Array, axes: Axes) -> Array:
    return rounding_shift(_in_fixed_point(values, axes, Axis.ten_bit_stride, 10), 20)


def _wide_ten_bit_stride(values: Array, axes: Axes) -> Array:
    """`_ten_bit_stride` for int16, a byte at a time, since its sums have 36 bits."""
    high, low = (
        _in_fixed_point(x, axes, Axis.ten_bit_stride, 10) for x in wide.split_bytes(values)
    )
    upper = high + (low >> 8)
    # The last bit stands for those that were dropped, so that only a true tie looks like one.
    return rounding_shift(upper | (low & 0xFF != 0).astype(jnp.int32), 12)


def _ten_bit_weights(values: Array, axes: Axes) -> Array:
    return lax.div(_in_fixed_point(values, axes, Axis.ten_bit_weights, 10), jnp.int32(2**20))


def _eleven_bit_weights(values: Array, axes: Axes) -> Array:
    return (_in_fixed_point(values, axes, Axis.eleven_bit_weights, 11) + 2**21) >> 22


_BILINEAR_RULES: RuleTable[BilinearRule] = RuleTable(
    litert_reference={"int8": _ten_bit_stride, "uint8": _in_float32},
    litert_xnnpack=eight_bit(_eleven_bit_weights),
    tflite_micro={
        "int8": _ten_bit_stride,
        "uint8": StandIn(_in_float32),
    },
    onnxruntime=eight_bit(_ten_bit_weights),
    int16=sixteen_bit(
        _wide_ten_bit_stride,
        tflite_micro=StandIn(_wide_ten_bit_stride),
        onnxruntime=StandIn(_wide_ten_bit_stride),
    ),
)


def _take(x: Array, cells: np.ndarray, axis: Axis) -> Array:
    index = (slice(None),) * axis.dim + (cells,)
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _along(vector: np.ndarray, axis: Axis, ndim: int) -> np.ndarray:
    return vector.reshape(-1, *[1] * (ndim - 1 - axis.dim))
