"""What the layers compute, as adapters from LiteRT's layouts and options to the library's ops.

Operands carry a leading axis of runs (see `execution`), so axis `i` of a tensor is axis `i + 1`
here, and weights are `weights[0]`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import xops
from quant import _ops
from quant._model.graph import Shape
from quant._model.shapes import positive_axes
from quant._ops import concatenation_layer
from quant._ops.quantization import quantize
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray, assemble


def _constant(weights: QArray) -> QArray:
    """`weights[0]`, with parameters that stay on the host, where multipliers are worked out."""
    return weights.reshape(weights.shape[1:])


def _add_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + bias.ravel()


def conv(
    x: Array, weights: Array, bias: Any = None, *, strides: Any, padding: str, dilation: Any
) -> Array:
    y = lax.conv_general_dilated(
        x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]),
        weights[0].transpose(1, 2, 3, 0),
        strides,
        padding.upper(),
        rhs_dilation=dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // weights.shape[-1],
        precision=lax.Precision.HIGHEST,
    )
    return _add_bias(y, bias).reshape(*x.shape[:2], *y.shape[1:])


def integer_conv(x: QArray, weights: QArray, bias: Any = None, **options: Any) -> QArray:
    groups = x.shape[-1] // weights.shape[-1]
    return _ops.conv(x, _constant(weights).transpose(1, 2, 3, 0), bias, groups=groups, **options)


def _depthwise_kernel(x: Any, weights: Any) -> Any:
    return weights.reshape(*weights.shape[2:4], x.shape[-1], -1)


def depthwise(
    x: Array, weights: Array, bias: Any = None, *, depth_multiplier: int, **options: Any
) -> Array:
    return _add_bias(xops.depthwise_conv(x, _depthwise_kernel(x, weights), **options), bias)


def integer_depthwise(
    x: QArray, weights: QArray, bias: Any = None, *, depth_multiplier: int, **options: Any
) -> QArray:
    return _ops.depthwise_conv(x, _depthwise_kernel(x, weights), bias, **options)


def _rows(x: Any, weights: Any, keep_num_dims: bool) -> Any:
    width = weights.shape[-1]
    return x if keep_num_dims else x.reshape(x.shape[0], prod(x.shape[1:]) // width, width)


def dense(x: Array, weights: Array, bias: Any = None, *, keep_num_dims: bool) -> Array:
    rows = _rows(x, weights, keep_num_dims)
    return _add_bias(jnp.matmul(rows, weights[0].T, precision=lax.Precision.HIGHEST), bias)


def integer_dense(
    x: QArray, weights: QArray, bias: Any = None, *, keep_num_dims: bool, **options: Any
) -> QArray:
    return _ops.matmul(
        _rows(x, weights, keep_num_dims), _constant(weights).transpose(), bias, **options
    )


def broadcasting(f: Callable[..., Any]) -> Callable[..., Any]:
    """A binary op that aligns the tensors' axes, past the axis of runs."""

    def apply(a: Any, b: Any, **options: Any) -> Any:
        rank = max(a.ndim, b.ndim)
        lifted = [x.reshape(x.shape[0], *[1] * (rank - x.ndim), *x.shape[1:]) for x in (a, b)]
        return f(*lifted, **options)

    return apply


def activated(f: Callable[..., QArray]) -> Callable[..., QArray]:
    """An integer op that has no fused activation of its own."""
    return lambda *xs, activation, **options: _ops.clamp(f(*xs, **options), activation)


def _axes(axes: Any, x: Any) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in positive_axes(axes, x.ndim - 1))


def mean(x: Any, *, axes: Any, keep_dims: bool, **out: Any) -> Any:
    f: Any = _ops.mean if out else jnp.mean
    return f(x, _axes(axes, x), keepdims=keep_dims, **out)


def softmax(x: Array, *, beta: float) -> Array:
    return jax.nn.softmax(beta * x)


def arg_max(x: Any, *, axis: Any) -> Array:
    return lax.argmax(x.values if isinstance(x, QArray) else x, _axes(axis, x)[0], jnp.int32)


def reshaping(rule: Callable[..., Shape]) -> Callable[..., Any]:
    return lambda x, **options: x.reshape(x.shape[0], *rule(x.shape[1:], **options))


def transpose(x: Any, *, permutation: Sequence[int]) -> Any:
    return x.transpose(0, *(axis % len(permutation) + 1 for axis in permutation))


def pad(x: Any, *, widths: Any) -> Any:
    f: Any = _ops.pad if isinstance(x, QArray) else jnp.pad
    return f(x, ((0, 0), *widths))


def concatenate(*xs: Any, axis: int, out: QParams | None = None) -> Any:
    runs = next((x.shape[0] for x in xs if x.shape[0] != 1), 1)
    parts, (position,) = [_for_each_run(x, runs) for x in xs], _axes(axis, xs[0])
    if out is None:
        return jnp.concatenate(parts, position)
    return concatenation_layer(parts, position, out)


def _for_each_run(x: Any, runs: int) -> Any:
    repeat = partial(jnp.broadcast_to, shape=(runs, *x.shape[1:]))
    if isinstance(x, QArray):
        return assemble(repeat(x.values), x._params, jax.tree.map(repeat, x._carrier))
    return repeat(x)


def resize_bilinear(x: Array, *, size: Any, align_corners: bool, half_pixel_centers: bool) -> Array:
    unaligned = "half_pixel" if half_pixel_centers else "asymmetric"
    return xops.resize(x, size, coordinates="align_corners" if align_corners else unaligned)


def integer_quantize(x: Any, *, out: QParams) -> QArray:
    return _ops.requantize(x, out) if isinstance(x, QArray) else quantize(x, out)
