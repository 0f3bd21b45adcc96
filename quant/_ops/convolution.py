"""Quantized convolutions."""

from functools import partial
from math import prod

import numpy as np

from quant._arithmetic import multiplier, ratio32
from quant._arithmetic.host import AnyArray, at_rank, namespace
from quant._arithmetic.wide_rescaling import by_short_multiplier, rounded_twice, rounded_twice_up
from quant._ops import operands
from quant._ops.accumulator import (
    Accumulator,
    ByBias,
    Rule,
    check_length,
    find_rule,
    rescale,
    sum_products,
    takes_int64,
)
from quant._ops.bias import Bias, split_bias
from quant._ops.float_conv import float_conv
from quant._ops.integer_conv import convolve
from quant._ops.operands import Padding, PerAxis
from quant._ops.rules import RuleTable, eight_bit, int8_only, sixteen_bit
from quant._tensor.dispatch import public
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray
from xops.extend import ArrayLike, Window


def conv(
    x: QArray,
    kernel: QArray,
    bias: ArrayLike | None = None,
    strides: PerAxis = 1,
    padding: Padding = "valid",
    *,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: str | None = None,
    out: QParams | None = None,
) -> QArray:
    """`activation(x * kernel + bias)` for the cross-correlation `*`, summed exactly.

    Padding is real zero. Overflow, int16, the bias and the derivative are as in `matmul`.

    Args:
        x: Shape `(*batch, *spatial, in)`, with 1 to 3 spatial axes. Its parameters may vary
            along the batch axes.
        kernel: Shape `(*window, in // groups, out)`. Its parameters may vary along `out`.
        bias: Floats, or integer codes at the scale `x.scale * kernel.scale`.
        strides: The distance between windows, for all axes or for each.
        padding: `"valid"`, `"same"`, an int, or an int or pair for each axis.
        dilation: The distance between the cells of a window.
        groups: How many blocks of input channels each feed their own block of outputs.
        activation: `"relu"`, `"relu6"`, `"relu_n1_to_1"` or `None`.
        out: The result's parameters, or `None` to calibrate on it, in the dtype of `x`.

    Examples:
        >>> params = quant.QParams(0.5, -3)
        >>> x = quant.quantize([[1.0], [2.0], [4.0]], params)
        >>> kernel = quant.quantize([[[-1.0]], [[1.0]]], params)
        >>> quant.conv(x, kernel, padding="same", out=params).dequantize()[:, 0]
        Array([ 1.,  2., -4.], dtype=float32)
    """
    operands.check_types("conv", out, x=x, kernel=kernel)
    check_length("conv", prod(kernel.shape[:-1]), x, kernel)
    parts = split_bias("conv", bias, takes_int64(x))
    return _conv(x, kernel, *parts, out, activation, strides, padding, dilation, groups)


def depthwise_conv(
    x: QArray,
    kernel: QArray,
    bias: ArrayLike | None = None,
    strides: PerAxis = 1,
    padding: Padding = "valid",
    *,
    dilation: PerAxis = 1,
    activation: str | None = None,
    out: QParams | None = None,
) -> QArray:
    """`conv` with a group for each channel.

    The kernel is `(*window, channels, multiplier)`, and its parameters may vary along the last
    two axes. Output channel `c * multiplier + m` comes from input channel `c`.

    Examples:
        >>> params = quant.QParams(0.5, 0)
        >>> x = quant.quantize([[1.0, 10.0], [2.0, 20.0]], params)
        >>> kernel = quant.quantize(jnp.ones((2, 2, 1)), params)
        >>> quant.depthwise_conv(x, kernel, out=params).dequantize()
        Array([[ 3., 30.]], dtype=float32)
    """
    operands.check_types("depthwise_conv", out, x=x, kernel=kernel)
    check_length("depthwise_conv", prod(kernel.shape[:-2]), x, kernel)
    parts = split_bias("depthwise_conv", bias, takes_int64(x))
    return _depthwise_conv(x, kernel, *parts, out, activation, strides, padding, dilation)


@public("x", "kernel", "codes", "real", "high", "out", sees_constants=True)
def _conv(
    x: QArray,
    kernel: QArray,
    codes: AnyArray | None,
    real: AnyArray | None,
    high: AnyArray | None,
    out: QParams | None,
    activation: str | None,
    strides: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
) -> QArray:
    window = _window("conv", x, kernel, strides, padding, dilation)
    if isinstance(groups, bool) or not isinstance(groups, int | np.integer) or groups < 1:
        raise ValueError(f"conv: `groups` must be a positive integer, got {groups!r}.")
    if x.shape[-1] != kernel.shape[-2] * groups or kernel.shape[-1] % groups:
        raise ValueError(
            "conv: `kernel` must have shape (*window, in // groups, out), with `out` a multiple "
            f"of `groups`, got kernel.shape={kernel.shape}, x.shape={x.shape} and groups={groups}."
        )
    rules, bias = _RULES if groups == 1 else _GROUPED_RULES, Bias(codes, real, high)
    rule = find_rule("conv", rules, x, kernel, out)
    return conv_by_rule("conv", rule, x, kernel, kernel.shape[-1:], bias, window, activation, out)


@public("x", "kernel", "codes", "real", "high", "out", sees_constants=True)
def _depthwise_conv(
    x: QArray,
    kernel: QArray,
    codes: AnyArray | None,
    real: AnyArray | None,
    high: AnyArray | None,
    out: QParams | None,
    activation: str | None,
    strides: PerAxis,
    padding: Padding,
    dilation: PerAxis,
) -> QArray:
    op = "depthwise_conv"
    window = _window(op, x, kernel, strides, padding, dilation)
    if x.shape[-1] != kernel.shape[-2]:
        raise ValueError(
            f"{op}: `kernel` must have shape (*window, channels, multiplier), got "
            f"kernel.shape={kernel.shape} and x.shape={x.shape}."
        )
    bias = Bias(codes, real, high)
    rule = find_rule(op, _DEPTHWISE_RULES, x, kernel, out)
    return conv_by_rule(op, rule, x, kernel, kernel.shape[-2:], bias, window, activation, out)


def conv_by_rule(
    op: str,
    rule: Rule,
    x: QArray,
    kernel: QArray,
    channels: tuple[int, ...],
    bias: Bias,
    window: Window,
    activation: str | None,
    out: QParams | None,
) -> QArray:
    """Convolve with a kernel whose last axes, of shape `channels`, make the output channels."""
    if kernel._params.dtype == np.int16:
        raise TypeError(f"{op}: `kernel` must have 8-bit codes, got int16. Quantize it to int8.")
    summed = kernel.shape[: -len(channels)]
    px = operands.shared_params(op, "x", x, range(x.ndim - len(window.shape) - 1, x.ndim))
    pk = operands.shared_params(op, "kernel", kernel, range(len(summed)))

    def vector(leaf: AnyArray) -> AnyArray:
        """A parameter of the kernel, for all output channels or for each."""
        leaf = leaf.squeeze(tuple(range(len(summed))))
        if leaf.size != 1:
            leaf = namespace(leaf).broadcast_to(leaf, channels)
        return leaf.ravel()

    shape = (*window.shape, prod(summed[len(window.shape) :]), prod(channels))
    product = partial(convolve, shape=shape, window=window)
    total = sum_products(product, x.values, px.zero_point, kernel.values, vector(pk.zero_point))
    sums = Accumulator(
        total, prod(summed), lambda leaf: leaf, lambda leaf: at_rank(vector(leaf), x.ndim)
    )
    twin = partial(float_conv, shape=shape, window=window)
    return rescale(op, rule, twin, x, kernel, sums, bias, activation, out)


def _window(
    op: str, x: QArray, kernel: QArray, strides: PerAxis, padding: Padding, dilation: PerAxis
) -> Window:
    if not 3 <= kernel.ndim <= 5:
        raise ValueError(
            f"{op}: `kernel` must have 1 to 3 window axes and 2 channel axes, got "
            f"kernel.shape={kernel.shape}."
        )
    strides = 1 if strides is None else strides
    window = Window.over(op, x.shape, kernel.shape[:-2], strides, padding, dilation)
    operands.check_window(op, window)
    return window


def _rules(int16: ByBias, optimized: ByBias) -> RuleTable[Rule]:
    """How each runtime rescales. XNNPACK leaves int16 to LiteRT's `optimized` kernels."""
    return RuleTable(
        litert_reference=eight_bit(multiplier),
        litert_xnnpack=eight_bit(ratio32),
        tflite_micro=int8_only(multiplier),
        onnxruntime=eight_bit(ratio32),
        int16=sixteen_bit(int16, litert_xnnpack=optimized),
    )


_REFERENCE = ByBias(int32=rounded_twice, int64=by_short_multiplier, absent=by_short_multiplier)
_RULES = _rules(_REFERENCE, _REFERENCE._replace(int32=rounded_twice_up))
_GROUPED_RULES = _rules(_REFERENCE, _REFERENCE)

# No depthwise kernel takes an int32 bias with int16 codes, so it counts as an int64 one.
_DEPTHWISE = ByBias.always(by_short_multiplier)
_DEPTHWISE_RULES = _rules(_DEPTHWISE, _DEPTHWISE)
