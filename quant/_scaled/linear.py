"""Matrix products and convolutions: a sum of products, a bias and one rescaling."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import xops
import xops_grad
from quant import _fixed_point as fixed
from quant._scaled import operands
from quant._scaled.bias import Bias, add_bias, complete_bias, split_bias
from quant._scaled.convolution import convolve
from quant._scaled.output import produce
from quant._scaled.products import multiply
from quant._tensor.params import QParams, map_leaves
from quant._tensor.qarray import QArray
from xops import extend
from xops.extend import ArrayLike, Window


def matmul(
    a: QArray,
    b: QArray,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    out: QParams | None = None,
) -> QArray:
    """`activation(a @ b + bias)`, summed in int32 and rescaled as the runtime's dense layer is.

    Batch axes broadcast and vectors work as in `jnp.matmul`. Parameters may vary along any axis
    but the summed one. A sum long enough to overflow raises: past 33,025 terms, or more where
    known zero points bound the products. The derivative is the float op's, and zero where the
    result was clipped.

    Args:
        a: Shape `(..., m, k)` or `(k,)`.
        b: Shape `(..., k, n)` or `(k,)`.
        bias: Real values as floats, or int32 codes at the scale `a.scale * b.scale`. It
            broadcasts to the result. The codes, and their sum with the products, saturate.
        activation: `"relu"`, `"relu6"`, `"relu_n1_to_1"` or `None`.
        out: The result's parameters, or `None` to calibrate on it, in the dtype of `a`.

    Examples:
        >>> a = quant.quantize([[1.0, 2.0]], quant.QParams(0.5, 3))
        >>> b = quant.quantize([[1.0, -1.0], [0.5, 0.25]], quant.QParams(0.25, 0))
        >>> out = quant.QParams(0.25, 0)
        >>> quant.matmul(a, b, [0.5, 0.0], activation="relu", out=out).dequantize()
        Array([[2.5, 0. ]], dtype=float32)
    """
    operands.check_types("matmul", out, a=a, b=b)
    _check_length("matmul", prod(a.shape[-1:]), a, b)
    return _matmul(a, b, *split_bias("matmul", bias), out, activation)


def conv(
    x: QArray,
    kernel: QArray,
    bias: ArrayLike | None = None,
    strides: int | Sequence[int] = 1,
    padding: Any = "valid",
    *,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    activation: str | None = None,
    out: QParams | None = None,
) -> QArray:
    """`activation(x * kernel + bias)` for the cross-correlation `*`, summed in int32.

    Padding is real zero. Overflow, the bias and the derivative are as in `matmul`.

    Args:
        x: Shape `(*batch, *spatial, in)`, with 1 to 3 spatial axes. Its parameters may vary
            along the batch axes.
        kernel: Shape `(*window, in // groups, out)`. Its parameters may vary along `out`.
        bias: Floats, or int32 codes at the scale `x.scale * kernel.scale`.
        strides: The step between windows, for all axes or for each.
        padding: `"valid"`, `"same"`, an int, or an int or pair for each axis.
        dilation: The step between the cells of a window.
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
    _check_length("conv", prod(kernel.shape[:-1]), x, kernel)
    layout = strides, padding, dilation, groups
    return _conv(x, kernel, *split_bias("conv", bias), out, activation, *layout)


def depthwise_conv(
    x: QArray,
    kernel: QArray,
    bias: ArrayLike | None = None,
    strides: int | Sequence[int] = 1,
    padding: Any = "valid",
    *,
    dilation: int | Sequence[int] = 1,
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
    _check_length("depthwise_conv", prod(kernel.shape[:-2]), x, kernel)
    layout = strides, padding, dilation
    return _depthwise_conv(x, kernel, *split_bias("depthwise_conv", bias), out, activation, *layout)


@operands.public("a", "b", "codes", "real", "out")
def _matmul(a: QArray, b: QArray, codes: Any, real: Any, out: Any, activation: Any) -> QArray:
    rule = operands.rules("matmul", out, a, b).matmul
    _check_matrices(a.shape, b.shape)
    pa = _constant_along("matmul", "a", a, [a.ndim - 1])
    pb = _constant_along("matmul", "b", b, [max(b.ndim - 2, 0)])
    rank = max(a.ndim, b.ndim, 2)

    def lift(x: Any, column: bool = False) -> Any:
        x = x[:, None] if column else x
        return x[(None,) * (rank - x.ndim)]

    def drop(x: Any) -> Any:
        return x.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))

    pa, pb = map_leaves(lift, pa), map_leaves(partial(lift, column=b.ndim == 1), pb)
    weights = lift(operands.on_host(b.values), b.ndim == 1)
    total = drop(multiply(lift(a.values), pa.zero_point, weights, pb.zero_point))
    twin = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    sums = total, a.shape[-1], drop(pa.scale), drop(pb.scale)
    return _rescale("matmul", rule, twin, a, b, sums, Bias(codes, real), activation, out)


@operands.public("x", "kernel", "codes", "real", "out")
def _conv(
    x: QArray,
    kernel: QArray,
    codes: Any,
    real: Any,
    out: Any,
    activation: Any,
    strides: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
) -> QArray:
    window = _window("conv", x, kernel, strides, padding, dilation)
    if isinstance(groups, bool) or not isinstance(groups, int | np.integer) or groups < 1:
        raise ValueError(f"conv: `groups` must be a positive integer, got {groups!r}.")
    if x.shape[-1] != kernel.shape[-2] * groups or kernel.shape[-1] % groups:
        raise ValueError(
            "conv: `kernel` must have shape (*window, in // groups, out), with `out` a multiple "
            f"of `groups`, got kernel.shape={kernel.shape}, x.shape={x.shape} and groups={groups}."
        )
    channels = kernel.shape[-1:]
    return _convolve("conv", x, kernel, channels, Bias(codes, real), window, activation, out)


@operands.public("x", "kernel", "codes", "real", "out")
def _depthwise_conv(
    x: QArray,
    kernel: QArray,
    codes: Any,
    real: Any,
    out: Any,
    activation: Any,
    strides: Any,
    padding: Any,
    dilation: Any,
) -> QArray:
    op = "depthwise_conv"
    window = _window(op, x, kernel, strides, padding, dilation)
    if x.shape[-1] != kernel.shape[-2]:
        raise ValueError(
            f"{op}: `kernel` must have shape (*window, channels, multiplier), got "
            f"kernel.shape={kernel.shape} and x.shape={x.shape}."
        )
    return _convolve(op, x, kernel, kernel.shape[-2:], Bias(codes, real), window, activation, out)


def _convolve(
    op: str,
    x: QArray,
    kernel: QArray,
    channels: tuple[int, ...],
    bias: Bias,
    window: Window,
    activation: Any,
    out: Any,
) -> QArray:
    """Convolve with a kernel whose last axes, of shape `channels`, make the output channels."""
    rule = operands.rules(op, out, x, kernel).conv
    summed = kernel.shape[: -len(channels)]
    px = _constant_along(op, "x", x, range(x.ndim - len(window.shape) - 1, x.ndim))
    pk = _constant_along(op, "kernel", kernel, range(len(summed)))

    def vector(leaf: Any) -> Any:
        whole = (1,) * len(summed) + channels
        return (
            leaf if leaf.size == 1 else operands.namespace(leaf).broadcast_to(leaf, whole)
        ).ravel()

    pk = map_leaves(vector, pk)
    shape = (*window.shape, prod(summed[len(window.shape) :]), prod(channels))
    weights = operands.on_host(kernel.values).reshape(shape)
    total = convolve(x.values, px.zero_point, weights, pk.zero_point, window)
    sums = total, prod(summed), px.scale, pk.scale
    twin = partial(_float_conv, shape=shape, window=window)
    return _rescale(op, rule, twin, x, kernel, sums, bias, activation, out)


def _float_conv(x: Array, kernel: Array, *, shape: tuple[int, ...], window: Window) -> Array:
    rank, batch = len(window.shape), x.shape[: -len(window.shape) - 1]
    if 0 in (*shape, *window.output):
        return jnp.zeros((*batch, *window.output, shape[-1]), x.dtype)
    groups = x.shape[-1] // shape[-2]
    if shape[-2] == 1 and groups > 1:
        kernel = kernel.reshape(*window.shape, groups, -1)
        return xops.depthwise_conv(
            x, kernel, window.strides, window.padding, dilation=window.dilation
        )
    spatial = "DHW"[-rank:]
    y = lax.conv_general_dilated(
        x.reshape(prod(batch), *x.shape[len(batch) :]),
        kernel.reshape(shape),
        window.strides,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=groups,
        precision=lax.Precision.HIGHEST,
    )
    return y.reshape(*batch, *y.shape[1:])


def _rescale(
    op: str,
    rule: str,
    product: Callable[[Array, Array], Array],
    a: QArray,
    b: QArray,
    sums: tuple[Array, int, Any, Any],
    bias: Bias,
    activation: Any,
    out: Any,
) -> QArray:
    total, terms, a_scale, b_scale = sums
    bias = complete_bias(op, bias, total.shape, a_scale, b_scale, a.params.runtime)
    if bias.codes is not None:
        total = add_bias(total, bias.codes, terms)

    def encode(out: QParams) -> Array:
        return fixed.rescale(total, fixed.RULES[rule](a_scale, b_scale, out.scale)) + out.zero_point

    def twin(a: Array, b: Array, real: Any, total: Array, a_scale: Any, b_scale: Any) -> Array:
        # The value comes from the accumulator, so training runs no float product forward.
        value = extend.exact_multiply(total.astype(jnp.float32), a_scale * b_scale)
        shift = 0 if real is None else real.astype(jnp.float32)
        return xops_grad.surrogate(
            lambda: lax.stop_gradient(value), lambda: product(a, b) + shift
        )()

    inputs = a, b, bias.real, total, a_scale, b_scale
    return produce(op, encode, twin, inputs, total.shape, activation, out)


def _check_length(op: str, terms: Any, a: QArray, b: QArray) -> None:
    if not isinstance(terms, int) or terms * 255**2 < 2**31:
        return

    def farthest(q: QArray) -> int:
        zero_point, info = operands.parameters(op, q).zero_point, np.iinfo(q.values.dtype)
        if not isinstance(zero_point, np.ndarray) or not zero_point.size:
            return 255
        return int(max(zero_point.max() - info.min, info.max - zero_point.min()))

    if terms * (largest := farthest(a) * farthest(b)) >= 2**31:
        raise ValueError(
            f"{op}: the sum of products must not be able to overflow int32, got {terms} terms of "
            f"up to {largest} each. Split it into sums of at most {(2**31 - 1) // largest} terms."
        )


def _check_matrices(a: tuple[int, ...], b: tuple[int, ...]) -> None:
    if not a or not b or a[-1] != b[max(len(b) - 2, 0)]:
        raise ValueError(
            f"matmul: `a` and `b` must have shapes (..., m, k) and (..., k, n), or (k,), got {a} "
            f"and {b}."
        )
    if any(m != n and 1 not in (m, n) for m, n in zip(a[-3::-1], b[-3::-1], strict=False)):
        raise ValueError(f"matmul: the batch axes must broadcast together, got shapes {a} and {b}.")


def _window(
    op: str, x: QArray, kernel: QArray, strides: Any, padding: Any, dilation: Any
) -> Window:
    if not 3 <= kernel.ndim <= 5:
        raise ValueError(
            f"{op}: `kernel` must have 1 to 3 window axes and 2 channel axes, got "
            f"kernel.shape={kernel.shape}."
        )
    strides = 1 if strides is None else strides
    return Window.over(op, x.shape, kernel.shape[:-2], strides, padding, dilation)


def _constant_along(op: str, name: str, q: QArray, axes: Sequence[int]) -> QParams:
    params = operands.parameters(op, q)
    if varying := [axis for axis in axes if params.scale.shape[axis] != 1]:
        raise ValueError(
            f"{op}: the parameters of `{name}` must not vary along axis {varying[0]}, got shape "
            f"{params.scale.shape} for values of shape {q.shape}. An integer sum has one scale: "
            "quantize per tensor, or weights per output channel."
        )
    return params
