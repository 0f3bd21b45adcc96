"""Products of a float input with hybrid weights: symmetric int8 codes that give a float result.

A kernel quantizes each row of its input as it runs, sums in int32, and scales the sums back. The
rows follow the runtimes to the last bit, since a code that differs changes every later layer's
ranges. The derivative is that of the float product with the dequantized weights.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import xops_grad
from quant._arithmetic import pairs
from quant._arithmetic.pairs import multiply_add
from quant._numerics import AnyArray, at_rank, moderating_power
from quant._ops.core.operands import shared_params
from quant._ops.core.rules import StandIn
from quant._ops.linear.accumulator import IntegerProduct
from quant._ops.linear.transposed_conv import Phases
from quant._products.float_conv import float_conv
from quant._products.float_matmul import float_matmul
from quant._products.integer_conv import convolve
from quant._products.integer_matmul import multiply
from quant._tensor.qarray import QArray
from xops import extend
from xops.extend import Window, exact_divide, exact_multiply

_VECTOR = 8
"""How many values LiteRT rounds at once."""


Rescale: TypeAlias = Callable[[Array, Array, AnyArray, Array | None], Array]
"""Gives real values from float sums, the scales of the input and the weights, and a bias."""


class Rows(NamedTuple):
    """int8 `codes`, with a float32 `scale` and an int32 `zero_point` for each row (last axis)."""

    codes: Array
    scale: Array
    zero_point: AnyArray


class Kernel(NamedTuple):
    """How a runtime's kernel quantizes its input, and in which order it scales the sums."""

    quantize: Callable[[Array], Rows]
    rescale: Rescale


def hybrid_matmul(
    x: Array,
    weights: QArray,
    bias: Array | None = None,
    *,
    asymmetric: bool,
    delegated: bool = False,
) -> Array:
    """`x @ weights + bias`, with each row of `x` quantized on its own.

    Args:
        x: Shape `(..., m, k)`.
        weights: Shape `(..., k, n)`, with one scale or one for each column.
        bias: Floats that broadcast to the result.
        asymmetric: Whether LiteRT's own kernel gives the rows zero points.
        delegated: Whether XNNPACK takes the layer, if that is the runtime.
    """
    builtin = _ASYMMETRIC if asymmetric else _SYMMETRIC
    kernel = (delegated and _kernels(weights).delegate) or builtin
    rank = max(x.ndim, weights.ndim)
    scale = shared_params("hybrid_matmul", "weights", weights, [weights.ndim - 2]).scale

    def exact(x: Array, codes: Array, bias: Array | None) -> Array:
        rows = kernel.quantize(jnp.asarray(at_rank(x, rank)))
        no_zero_point = np.zeros((1,) * rank, np.int32)
        total = multiply(rows.codes, rows.zero_point, at_rank(codes, rank), no_zero_point)
        return kernel.rescale(total.astype(jnp.float32), rows.scale, at_rank(scale, rank), bias)

    return _straight_through(exact, float_matmul, x, weights, bias)


def blockwise_dense(x: Array, weights: QArray, bias: Array | None, *, delegated: bool) -> Array:
    """`x @ weights.T + bias` for two matrices, with a scale for each block of a row of `weights`.

    The rows of `x` always get zero points. The runtimes add the blocks up in float32, in an order
    that depends on the processor, so the last bits differ.
    """
    kernel, scale = (delegated and _kernels(weights).delegate) or _ASYMMETRIC, weights._params.scale
    if kernel is _XNNPACK:  # It holds the scales in bfloat16.
        scale = scale.astype(jnp.bfloat16).astype(np.float32)

    def product(x: Array, real: Array) -> Array:
        return float_matmul(x, real.T)

    def exact(x: Array, codes: Array, bias: Array | None) -> Array:
        rows, blocks = kernel.quantize(x), codes.reshape(*scale.shape, -1).astype(jnp.float32)
        steps = (rows.codes.astype(jnp.int32) - rows.zero_point).astype(jnp.float32)
        sums = product(steps, (blocks * scale[..., None]).reshape(codes.shape))
        return _plus(sums * rows.scale, bias)

    return _straight_through(exact, product, x, weights, bias)


def hybrid_conv(
    x: Array, weights: QArray, bias: Array | None, window: Window, *, delegated: bool
) -> Array:
    """Convolve images with weights of shape `(*window, in // groups, out)`, and add a bias."""
    kernels, grouped = _kernels(weights), x.shape[-1] != weights.shape[-2]
    if delegated and kernels.delegate:
        if not grouped and {*window.shape, *window.strides} == {1}:
            # XNNPACK runs this as a dense layer, so each pixel gets a range of its own.
            matrix = weights.reshape(weights.shape[-2:])
            return hybrid_matmul(x, matrix, bias, asymmetric=True, delegated=True)
        return _convolve(kernels.delegate, x, weights, bias, window)
    if grouped:  # Only the reference kernel has groups.
        return _convolve(_REFERENCE.conv, x, weights, bias, window)
    scales_differ = np.ptp(_channel_scales(weights)) > 0
    return _convolve(kernels.conv if scales_differ else _SYMMETRIC, x, weights, bias, window)


def hybrid_depthwise_conv(x: Array, weights: QArray, bias: Array | None, window: Window) -> Array:
    """`hybrid_conv` as a depthwise layer has it, with weights of shape `(*window, 1, out)`."""
    return _convolve(_kernels(weights).depthwise, x, weights, bias, window)


def hybrid_transposed_conv(
    x: Array, weights: QArray, bias: Array | None, forward: Window, *, delegated: bool
) -> Array:
    """The transpose of `hybrid_conv` over the windows `forward`.

    LiteRT's own kernel scales each product and adds them up in float32, so its last bits differ.
    """
    kernel, phases = (delegated and _kernels(weights).delegate) or _ASYMMETRIC, Phases(forward)
    return _by_image(kernel, phases.of_codes, phases.of_floats, x, weights, bias)


def _convolve(
    kernel: Kernel, x: Array, weights: QArray, bias: Array | None, window: Window
) -> Array:
    of_codes = partial(convolve, shape=weights.shape, window=window)
    of_floats = partial(float_conv, shape=weights.shape, window=window)
    return _by_image(kernel, of_codes, of_floats, x, weights, bias)


def _by_image(
    kernel: Kernel,
    of_codes: IntegerProduct,
    of_floats: Callable[[Array, Array], Array],
    x: Array,
    weights: QArray,
    bias: Array | None,
) -> Array:
    """Some convolution, with each image quantized on its own."""
    scale = at_rank(_channel_scales(weights), x.ndim)

    def for_each_image(leaf: AnyArray) -> AnyArray:
        return leaf.reshape(-1, *(1,) * (x.ndim - 1))

    def exact(x: Array, codes: Array, bias: Array | None) -> Array:
        rows = kernel.quantize(x.reshape(len(x), prod(x.shape[1:])))
        images, zero_point = rows.codes.reshape(x.shape), for_each_image(rows.zero_point)
        total = of_codes(images, zero_point, codes, np.zeros(1, np.int32))
        image_scale = jnp.asarray(for_each_image(rows.scale))
        return kernel.rescale(total.astype(jnp.float32), image_scale, scale, bias)

    return _straight_through(exact, of_floats, x, weights, bias)


def _channel_scales(weights: QArray) -> AnyArray:
    """The scales of a convolution's weights, as a vector."""
    scale = shared_params("hybrid_conv", "weights", weights, range(weights.ndim - 1)).scale
    return scale.ravel()


def _straight_through(
    exact: Callable[[Array, Array, Array | None], Array],
    product: Callable[[Array, Array], Array],
    x: Array,
    weights: QArray,
    bias: Array | None,
) -> Array:
    """`exact` of the weights' codes, with the derivative of `product(x, weights) + bias`."""

    def twin(x: Array, _: Array, bias: Array | None) -> Array:
        return _plus(product(x, weights.dequantize()), bias)

    return xops_grad.surrogate(exact, twin)(x, weights.values, bias)


def _plus(sums: Array, bias: Array | None) -> Array:
    return sums if bias is None else sums + at_rank(bias, sums.ndim)


def symmetric_rows(x: Array) -> Rows:
    """LiteRT's `SymmetricQuantizeFloats`: the largest magnitude becomes 127."""
    largest = abs(x).max(-1, keepdims=True)
    largest = jnp.where(largest == 0, 127, largest)
    steps = _round_as_litert(exact_multiply(x, exact_divide(127, largest)))
    codes = jnp.clip(steps, -127, 127).astype(jnp.int8)
    return Rows(codes, exact_divide(largest, 127), np.zeros((1,) * x.ndim, np.int32))


def asymmetric_rows(x: Array) -> Rows:
    """LiteRT's `AsymmetricQuantizeFloats`: the range, widened to hold zero, fills int8."""
    low, high = _range(x)
    scale, zero_point = exact_divide(high - low, 255), _zero_point(low, high)
    steps = _round_as_litert(exact_multiply(x, exact_divide(1, scale)))
    return _shifted(steps, scale, zero_point)


def xnnpack_rows(x: Array) -> Rows:
    """XNNPACK's `qd8`: like `asymmetric_rows`, but all in float32 and with ties to even."""
    low, high = _range(x)
    factor = exact_divide(255, high - low)
    low, high = exact_multiply(low, factor), exact_multiply(high, factor)
    leans_up = pairs.rounded(low - 128) + pairs.rounded(high + 127) > 0
    zero_point = jnp.rint(jnp.clip(jnp.where(leans_up, -128 - low, 127 - high), -128, 127))
    steps = jnp.rint(exact_multiply(x, factor))
    return _shifted(steps, exact_divide(1, factor), zero_point)


def _range(x: Array) -> tuple[Array, Array]:
    """The ends of each row's range, which holds zero. Any range will do for a row of zeros."""
    low, high = x.min(-1, keepdims=True, initial=0), x.max(-1, keepdims=True, initial=0)
    return low, jnp.where(low == high, 255, high)


def _shifted(steps: Array, scale: Array, zero_point: Array) -> Rows:
    codes = jnp.clip(steps + zero_point, -128, 127).astype(jnp.int8)
    return Rows(codes, scale, zero_point.astype(jnp.int32))


def _round_as_litert(x: Array) -> Array:
    """Round with ties away from zero. Whole vectors add a half, and so round 0.49999997 up."""
    count = x.shape[-1]
    half = jnp.float32(0.5)
    if rest := count % _VECTOR:
        under_half = np.nextafter(np.float32(0.5), np.float32(0))
        half = at_rank(jnp.where(jnp.arange(count) < count - rest, half, under_half), x.ndim)
    return jnp.trunc(x + jnp.where(x < 0, -half, half))


@extend.op("dynamic_zero_point")
def _zero_point(low: Array, high: Array) -> Array:
    """What `_zero_point_in_float64` gives, without float64.

    The nearer end of the range lies `255 * end / width` steps from zero. Exact products show on
    which side of a half that falls, and float64's own rounding matters only at a tie.
    """
    power = moderating_power(high - low)
    low, high = exact_multiply(low, power), exact_multiply(high, power)
    width = high - low
    from_low = high + low > width / 255
    end = jnp.where(from_low, -low, high)
    halves = 2 * jnp.floor(255 * (end / width)) + 1
    tie = jnp.where(from_low, halves / 2 - 128, 127 - halves / 2)

    found, at_tie = pairs.exact_product(end, np.float32(510)), pairs.exact_product(width, halves)
    excess = jnp.where(found.high == at_tie.high, found.low - at_tie.low, found.high - at_tie.high)
    excess = jnp.where(excess == 0, _error_at_tie(width, halves, tie), excess)
    return lax.round(tie + jnp.sign(jnp.where(from_low, excess, -excess)) / 2)


def _error_at_tie(width: Array, halves: Array, tie: Array) -> Array:
    """A number with the sign of the error that float64 leaves in `halves / 2` steps, or zero."""
    # The mantissa of `width / 255` is `dividend * 2**32 / 255`, less `rest / 255` once rounded.
    mantissa = width.view(jnp.int32) & 0x7FFFFF | 0x800000
    dividend = jnp.where(mantissa < 255 << 16, mantissa << 5, mantissa << 4)
    rest = (dividend + 127) % 255 - 127
    # The steps must be off by over half their last bit, and the zero point must keep that bit.
    exponent = jnp.where(halves > 128, 6, 5)
    moves = (halves.astype(jnp.int32) * abs(rest)) << (20 - exponent) > dividend
    return jnp.where(moves & (abs(tie) < 2 << exponent), rest, 0).astype(jnp.float32)


@_zero_point.def_lowering("cpu")
def _zero_point_in_float64(low: Array, high: Array) -> Array:
    """The code of zero, counted from the nearer end of the range."""
    with jax.enable_x64(True):
        width = (high - low).astype(jnp.float64)
        # XLA would multiply by the reciprocal of a constant, and merge the two divisions.
        scale = lax.optimization_barrier(width / jnp.where(width == width, 255, width))
        below, above = -low.astype(jnp.float64) / scale, high.astype(jnp.float64) / scale
        zero_point = jnp.where(128 + below < 127 + above, below - 128, 127 - above)
        return lax.round(zero_point).astype(jnp.float32)


_zero_point.def_shape(jnp.add)


def _scales_first(sums: Array, x_scale: Array, scale: AnyArray, bias: Array | None) -> Array:
    return _plus(exact_multiply(sums, exact_multiply(x_scale, scale)), bias)


def _weights_first(sums: Array, x_scale: Array, scale: AnyArray, bias: Array | None) -> Array:
    return _plus(exact_multiply(exact_multiply(sums, scale), x_scale), bias)


def _by_4_channels(sums: Array, x_scale: Array, scale: AnyArray, bias: Array | None) -> Array:
    """Whole vectors of channels go as in `_weights_first`, and the last few the other way round."""
    count = sums.shape[-1]
    in_vector = at_rank(np.arange(count) < count - count % 4, sums.ndim)
    first, second = jnp.where(in_vector, scale, x_scale), jnp.where(in_vector, x_scale, scale)
    return _weights_first(sums, second, first, bias)


def _input_first(sums: Array, x_scale: Array, scale: AnyArray, bias: Array | None) -> Array:
    """The second product is fused with the bias."""
    scaled = exact_multiply(sums, x_scale)
    return exact_multiply(scaled, scale) if bias is None else multiply_add(scaled, scale, bias)


class _Kernels(NamedTuple):
    """The kernels that differ between runtimes.

    Attributes:
        delegate: For any layer that is delegated, if the runtime has a delegate.
        conv: For any other convolution whose channels differ in scale.
        depthwise: For a depthwise convolution.
    """

    delegate: Kernel | None
    conv: Kernel
    depthwise: Kernel


def _kernels(weights: QArray) -> _Kernels:
    entry = _KERNELS[weights._params.runtime]
    return entry.rule if isinstance(entry, StandIn) else entry


_SYMMETRIC = Kernel(symmetric_rows, _scales_first)
_ASYMMETRIC = Kernel(asymmetric_rows, _scales_first)
_WEIGHTS_FIRST = Kernel(asymmetric_rows, _weights_first)
_IN_VECTORS = Kernel(asymmetric_rows, _by_4_channels)
_XNNPACK = Kernel(xnnpack_rows, _input_first)
_REFERENCE = _Kernels(delegate=None, conv=_WEIGHTS_FIRST, depthwise=_ASYMMETRIC)

_KERNELS: dict[str, _Kernels | StandIn[_Kernels]] = {
    "litert_reference": _REFERENCE,
    "litert_xnnpack": _Kernels(delegate=_XNNPACK, conv=_ASYMMETRIC, depthwise=_IN_VECTORS),
    "tflite_micro": StandIn(_REFERENCE, "It refuses hybrid weights."),
    "onnxruntime": StandIn(_REFERENCE, "It reads no file that has such layers."),
}
