"""Concatenation."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from quant._arithmetic import nearest_away
from quant._arithmetic.host import AnyArray
from quant._ops.lookup import CodeRule, look_up
from quant._ops.operands import axis_index, frozen, kept_params
from quant._ops.requantization import requantize
from quant._ops.results import fit_output
from quant._ops.rules import RuleTable, StandIn, eight_bit
from quant._runtimes import RUNTIMES
from quant._tensor import blocks
from quant._tensor.dispatch import public, static_value
from quant._tensor.encoding import decode, encode
from quant._tensor.gradient import finish
from quant._tensor.params import QParams, check_shared, common_runtime
from quant._tensor.qarray import QArray, assemble, check_quantized, without_blocks
from xops import extend
from xops.extend import exact_divide, exact_multiply

Rule: TypeAlias = Callable[[QArray, QParams], QArray]
"""Rescales one array to the parameters of the result, which have its dtype."""


def concatenate(arrays: Sequence[QArray], axis: int | None = 0) -> QArray:
    """`jnp.concatenate` of `QArray`s, with its derivative and the parameters of the first.

    The others are rescaled to those if theirs differ, which may clip them. That follows the
    runtime's concatenation kernel where it rescales, and `quant.requantize` where it does not.
    If the parameters of the first vary along `axis`, though, every array keeps its own. They
    cannot vary along a single row, so fill a cache with `at[...].set` rather than growing it.

    Args:
        arrays: `QArray`s whose shapes differ only along `axis`.
        axis: The axis to join, or `None` to flatten each array first.

    Examples:
        >>> a = quant.quantize([1.0], quant.QParams(0.5, 0))
        >>> b = quant.quantize([2.0, 100.0], quant.QParams(1.0, 0))
        >>> quant.concatenate([a, b]).dequantize()
        Array([ 1. ,  2. , 63.5], dtype=float32)
    """
    if not isinstance(arrays, list | tuple):
        raise TypeError(
            f"concatenate: `arrays` must be a list of QArrays, got {type(arrays).__name__}."
        )
    if not arrays:
        raise ValueError("concatenate: `arrays` must hold at least one QArray, got none.")
    for i, x in enumerate(arrays):
        check_quantized("concatenate", f"arrays[{i}]", x)
    if axis is None:
        arrays, axis = [x.reshape(-1) for x in arrays], 0
    axis = axis_index("concatenate", static_value("concatenate", "axis", axis), arrays[0].ndim)
    if _keep_their_own(arrays, axis):
        return join(arrays, axis)
    return concatenation_layer(arrays, axis, None)


def _keep_their_own(arrays: Sequence[QArray], axis: int) -> bool:
    """Whether the parameters of the first vary along `axis`, or those of any that has blocks."""
    telling = [arrays[0], *(x for x in arrays if x._params.block is not None)]
    return any(x.ndim > axis and x._params.scale.shape[axis] != 1 for x in telling)


def join(arrays: Sequence[QArray], axis: int) -> QArray:
    """Concatenate along an axis that counts from the front, keeping every code and parameter."""
    _check_shapes(arrays, axis)
    runtime = common_runtime("concatenate", *(x._params for x in arrays))
    if len(dtypes := sorted({x._params.dtype.name for x in arrays})) > 1:
        raise TypeError(
            f"concatenate: arrays that keep their parameters must have one dtype, got "
            f"{' and '.join(dtypes)}. Quantize them alike."
        )
    if not _blocks_line_up(arrays, axis):
        arrays = [without_blocks("concatenate", x) for x in arrays]
    block = arrays[0]._params.block
    grids = [blocks.grid(x.shape, block) for x in arrays]
    varies = [any(x._params.scale.shape[i] != 1 for x in arrays) for i in range(arrays[0].ndim)]

    def join_leaves(*leaves: AnyArray) -> Array:
        shapes = [[n if varies[i] or i == axis else 1 for i, n in enumerate(g)] for g in grids]
        return jnp.concatenate(list(map(jnp.broadcast_to, leaves, shapes)), axis)

    own = [x._params if x._carrier is not None else frozen(x._params) for x in arrays]
    leaves = join_leaves(*(p.scale for p in own)), join_leaves(*(p.zero_point for p in own))
    static = arrays[0]._params.dtype, all(p.narrow for p in own), runtime, block
    carrier = None
    if any(x._carrier is not None for x in arrays):
        carrier = jnp.concatenate(jax.tree.leaves([x.attach()._carrier for x in arrays]), axis)
    values = jnp.concatenate([x.values for x in arrays], axis)
    return assemble(values, QParams.tree_unflatten(static, leaves), carrier)


def _blocks_line_up(arrays: Sequence[QArray], axis: int) -> bool:
    """Whether all have one block, and joining them leaves no short run in the middle."""
    block = arrays[0]._params.block
    if any(x._params.block != block for x in arrays):
        return False
    return block is None or all(x.shape[axis] % block[axis] == 0 for x in arrays[:-1])


def _check_shapes(arrays: Sequence[QArray], axis: int) -> None:
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in arrays}) > 1:
        raise ValueError(
            f"concatenate: the shapes must differ only along axis {axis}, got "
            f"{[x.shape for x in arrays]}."
        )


def concatenation_layer(arrays: Sequence[QArray], axis: int, out: QParams | None) -> QArray:
    """LiteRT's CONCATENATION: rescale each array to `out` or like the first, and join them."""
    target = arrays[0]._params if out is None else out
    return _concatenate(list(arrays), out, axis, tuple(_same(x._params, target) for x in arrays))


def _same(a: QParams, b: QParams) -> bool:
    """Whether two sets of parameters are known to be equal."""

    def equal(x: AnyArray, y: AnyArray) -> bool:
        if x is y:
            return True
        first, second = extend.known(x), extend.known(y)
        if first is None or second is None:
            return False
        comparable = first.shape == second.shape or first.size == second.size == 1
        return comparable and bool((first == second).all())

    alike = a.dtype == b.dtype and a.block == b.block
    return alike and equal(a.scale, b.scale) and equal(a.zero_point, b.zero_point)


@public("arrays", "out", sees_constants=True)
def _concatenate(
    arrays: list[QArray], out: QParams | None, axis: int, same: tuple[bool, ...]
) -> QArray:
    axis = axis_index("concatenate", axis, arrays[0].ndim)
    _check_shapes(arrays, axis)
    first = kept_params("concatenate", arrays[0])
    out = fit_output("concatenate", first, first if out is None else out, arrays[0].shape)
    check_shared("concatenate", out, [axis], "arrays[0]")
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
        "uint8": StandIn(_litert_uint8, "TFLite Micro has no uint8 kernel: use the reference's."),
    },
    onnxruntime=eight_bit(partial(_by_table, _float32)),
    int16=dict.fromkeys(RUNTIMES, _QUANTIZE_FIRST),
)
