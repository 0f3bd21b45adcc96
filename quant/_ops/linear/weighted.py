"""The dense layer and the convolutions of a model, which XNNPACK may leave to other kernels.

A layer that is not `delegated`, such as one with computed weights, runs on LiteRT's optimized
kernels. That makes no difference to other runtimes, nor to int16, which XNNPACK never takes.
"""

from math import prod

import numpy as np
from jax import Array

from quant._arithmetic import multiplier
from quant._arithmetic.wide_rescaling import rounded_twice_up
from quant._ops.linear import fallbacks
from quant._ops.linear.accumulator import ByBias, check_length
from quant._ops.linear.bias import Bias, split_bias
from quant._ops.linear.conv import conv, conv_by_rule, depthwise_conv
from quant._ops.linear.matmul import dense_rule, matmul, matmul_by_rule
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray
from xops.extend import Window

_OPTIMIZED = ByBias.always(rounded_twice_up)
_BY_8_CHANNELS = ByBias.always(fallbacks.by_8_channels)


def dense_layer(
    a: QArray,
    b: QArray,
    bias: Array | Bias | None,
    activation: str | None,
    out: QParams,
    delegated: bool,
) -> QArray:
    """`matmul`, which may also widen 8-bit codes to int16. XNNPACK leaves that too."""
    widens = out.dtype.itemsize > a.params.dtype.itemsize
    falls_back = _is_xnnpacks(a) and (widens or not delegated)
    if not falls_back and not widens:
        return matmul(a, b, bias, activation=activation, out=out)
    check_length("matmul", a.shape[-1], a, b)
    rule = _OPTIMIZED if falls_back else dense_rule(a, b, None)
    return matmul_by_rule(rule, a, b, split_bias("matmul", bias), activation, out)


def conv_layer(
    x: QArray,
    kernel: QArray,
    bias: Array | Bias | None,
    window: Window,
    activation: str | None,
    out: QParams,
    delegated: bool,
) -> QArray:
    """`conv`, with as many groups as the shapes imply."""
    *_, inputs, outputs = kernel.shape
    groups = x.shape[-1] // inputs
    if delegated or not _is_xnnpacks(x):
        return conv(
            x,
            kernel,
            bias,
            window.strides,
            window.padding,
            dilation=window.dilation,
            groups=groups,
            activation=activation,
            out=out,
        )
    check_length("conv", prod(kernel.shape[:-1]), x, kernel)
    rule = _OPTIMIZED if groups == 1 else multiplier  # Only the reference kernel has groups.
    parts = split_bias("conv", bias)
    return conv_by_rule("conv", rule, x, kernel, (outputs,), parts, window, activation, out)


def depthwise_conv_layer(
    x: QArray,
    kernel: QArray,
    bias: Array | Bias | None,
    window: Window,
    activation: str | None,
    out: QParams,
    delegated: bool,
) -> QArray:
    """`depthwise_conv`."""
    if delegated or not _is_xnnpacks(x):
        layout = window.strides, window.padding
        return depthwise_conv(
            x, kernel, bias, *layout, dilation=window.dilation, activation=activation, out=out
        )
    op, channels = "depthwise_conv", kernel.shape[-2:]
    check_length(op, prod(window.shape), x, kernel)
    parts = split_bias(op, bias)
    rule = _BY_8_CHANNELS if x.params.dtype == np.int8 else multiplier
    return conv_by_rule(op, rule, x, kernel, channels, parts, window, activation, out)


def _is_xnnpacks(x: QArray) -> bool:
    return x.params.runtime == "litert_xnnpack" and x.params.dtype != np.int16
