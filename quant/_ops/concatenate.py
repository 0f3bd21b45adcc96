"""Concatenating and stacking."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array

from quant._arithmetic.rescaling import nearest_away
from quant._arrays.lossless import join, same_params
from quant._ops.core.operands import axis_index
from quant._ops.core.results import fit_output
from quant._ops.core.rules import RuleTable, StandIn, eight_bit
from quant._ops.core.tables import CodeRule, look_up
from quant._ops.quantize import requantize
from quant._tensor.arguments import public
from quant._tensor.gradient import finish
from quant._tensor.layout import check_shared
from quant._tensor.params import RUNTIMES, QParams, check_params, common_runtime, decode, encode
from quant._tensor.qarray import QArray, check_quantized
from xops.extend import exact_divide, exact_multiply, static_value

Rule: TypeAlias = Callable[[QArray, QParams], QArray]
"""Rescales one array to the parameters of the result, which have its dtype."""


def concatenate(
    arrays: Sequence[QArray], axis: int | None = 0, *, out: QParams | None = None
) -> QArray:
    """`jnp.concatenate` of `QArray`s, with its derivative. Without `out` it loses nothing.

    Every array then keeps its own parameters, and the codes take the widest of their dtypes.

    Args:
        arrays: `QArray`s whose shapes differ only along `axis`.
        axis: The axis to join, or `None` to flatten each array first.
        out: Parameters to rescale every array to, which may clip it. That follows the runtime's
            concatenation kernel where it rescales, and `quant.requantize` where it does not.

    Examples:
        >>> a = quant.quantize([1.0], quant.QParams(0.5, 0))
        >>> b = quant.quantize([2.0, 100.0], quant.QParams(1.0, 0))
        >>> quant.concatenate([a, b]).dequantize()
        Array([  1.,   2., 100.], dtype=float32)
        >>> quant.concatenate([a, b], out=a.params).dequantize()
        Array([ 1. ,  2. , 63.5], dtype=float32)
    """
    _check_arrays("concatenate", arrays)
    if axis is None:
        arrays, axis = [x.reshape(-1) for x in arrays], 0
    axis = axis_index("concatenate", static_value("concatenate", "axis", axis), arrays[0].ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in arrays}) > 1:
        raise ValueError(
            f"concatenate: the shapes must differ only along axis {axis}, got "
            f"{[x.shape for x in arrays]}."
        )
    if out is None:
        return join(arrays, axis)
    check_params("concatenate", "out", out)
    return _concatenate(list(arrays), out, axis, tuple(same_params(x._params, out) for x in arrays))


def stack(arrays: Sequence[QArray], axis: int = 0) -> QArray:
    """`jnp.stack` of `QArray`s, with its derivative. Every array keeps its own parameters.

    Args:
        arrays: `QArray`s of one shape. The codes take the widest of their dtypes.
        axis: The place of the new axis.

    Examples:
        >>> quant.stack([quant.quantize([0.0, 255.0]), quant.quantize([0.0, 510.0])]).params
        QParams(scale=[[1.0], [2.0]], zero_point=[[-128], [-128]], dtype=int8)
    """
    _check_arrays("stack", arrays)
    axis = axis_index("stack", static_value("stack", "axis", axis), arrays[0].ndim + 1)
    if len({x.shape for x in arrays}) > 1:
        raise ValueError(f"stack: the arrays must have one shape, got {[x.shape for x in arrays]}.")
    return join([x[(slice(None),) * axis + (None,)] for x in arrays], axis)


def _check_arrays(op: str, arrays: Sequence[QArray]) -> None:
    if not isinstance(arrays, list | tuple):
        raise TypeError(f"{op}: `arrays` must be a list of QArrays, got {type(arrays).__name__}.")
    if not arrays:
        raise ValueError(f"{op}: `arrays` must hold at least one QArray, got none.")
    for i, x in enumerate(arrays):
        check_quantized(op, f"arrays[{i}]", x)
    common_runtime(op, *(x._params for x in arrays))


@public("arrays", "out", sees_constants=True)
def _concatenate(arrays: list[QArray], out: QParams, axis: int, same: tuple[bool, ...]) -> QArray:
    """LiteRT's CONCATENATION: rescale each array to `out`, and join them."""
    out = fit_output("concatenate", arrays[0].params, out, arrays[0].shape)
    check_shared("concatenate", out, [axis], "out")
    parts = []
    for x, unchanged in zip(arrays, same, strict=True):
        fit_output("concatenate", x.params, out, x.shape)
        parts.append(x if unchanged else _rescale(x, out))
    codes = jnp.concatenate([part.values for part in parts], axis).astype(jnp.int32)
    return finish(codes, out, partial(jnp.concatenate, axis=axis), parts)


def _rescale(x: QArray, out: QParams) -> QArray:
    """`x` under the parameters `out`. No concatenation kernel changes the dtype."""
    rule, _ = (_RULES.find("concatenate", params) for params in (x.params, out))
    return rule(x, out) if x.params.dtype == out.dtype else requantize(x, out)


def _by_table(rule: CodeRule, x: QArray, out: QParams) -> QArray:
    return finish(look_up(rule, x, out), out, jnp.asarray, x)


def _affine(codes: Array, params: QParams, out: QParams) -> Array:
    slope = exact_multiply(params.scale, exact_divide(1.0, out.scale))
    shifted = exact_multiply(codes, slope) - exact_multiply(params.zero_point, slope)
    return nearest_away(shifted) + out.zero_point


def _float32(codes: Array, params: QParams, out: QParams) -> Array:
    return encode(decode(codes, params), out)


_QUANTIZE_FIRST: StandIn[Rule] = StandIn(
    requantize, "The int8 and int16 kernels cannot rescale: run QUANTIZE before them."
)
_litert_uint8 = partial(_by_table, _affine)

_RULES: RuleTable[Rule] = RuleTable(
    litert_reference={"int8": _QUANTIZE_FIRST, "uint8": _litert_uint8},
    litert_xnnpack={"int8": _QUANTIZE_FIRST, "uint8": _litert_uint8},
    tflite_micro={
        "int8": _QUANTIZE_FIRST,
        "uint8": StandIn(_litert_uint8),
    },
    onnxruntime=eight_bit(partial(_by_table, _float32)),
    int16=dict.fromkeys(RUNTIMES, _QUANTIZE_FIRST),
)
