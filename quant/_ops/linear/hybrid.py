"""Products of a float input with hybrid weights: symmetric int8 codes that give a float result.

A kernel quantizes its input as it runs, sums in int32, and scales the sums back. The derivative
is that of the float product with the dequantized weights.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

import xops_grad
from quant._arithmetic.pairs import multiply_add
from quant._numerics import AnyArray, at_rank
from quant._ops.core.operands import shared_params
from quant._ops.core.rules import StandIn
from quant._ops.linear import dynamic_range
from quant._ops.linear.accumulator import IntegerProduct
from quant._ops.linear.phases import Phases
from quant._products.float_conv import float_conv
from quant._products.float_matmul import float_matmul
from quant._products.integer_conv import convolve
from quant._products.integer_matmul import multiply
from quant._tensor.qarray import QArray
from xops.extend import Window, exact_multiply

Rescale: TypeAlias = Callable[[Array, Array, AnyArray, Array | None], Array]
"""Gives real values from float sums, the scales of the input and the weights, and a bias."""


class Kernel(NamedTuple):
    """How a runtime's kernel quantizes its input, and in which order it scales the sums."""

    quantize: Callable[[Array], dynamic_range.Rows]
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


_SYMMETRIC = Kernel(dynamic_range.symmetric, _scales_first)
_ASYMMETRIC = Kernel(dynamic_range.asymmetric, _scales_first)
_WEIGHTS_FIRST = Kernel(dynamic_range.asymmetric, _weights_first)
_IN_VECTORS = Kernel(dynamic_range.asymmetric, _by_4_channels)
_XNNPACK = Kernel(dynamic_range.as_xnnpack, _input_first)
_REFERENCE = _Kernels(delegate=None, conv=_WEIGHTS_FIRST, depthwise=_ASYMMETRIC)

_KERNELS: dict[str, _Kernels | StandIn[_Kernels]] = {
    "litert_reference": _REFERENCE,
    "litert_xnnpack": _Kernels(delegate=_XNNPACK, conv=_ASYMMETRIC, depthwise=_IN_VECTORS),
    "tflite_micro": StandIn(_REFERENCE, "It refuses hybrid weights."),
    "onnxruntime": StandIn(_REFERENCE, "It reads no file that has such layers."),
}
