"""Padding."""

from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._calibration.groups import holding
from quant._ops.core.operands import kept_params
from quant._tensor.arguments import Tree, public
from quant._tensor.formats import integer_format
from quant._tensor.gradient import finish
from quant._tensor.layout import check_shared
from quant._tensor.params import QParams, decode, encode, encode_covered, moderate
from quant._tensor.qarray import QArray
from xops import extend
from xops.extend import ArrayLike

Widths: TypeAlias = int | np.ndarray | Sequence[int] | Sequence[Sequence[int]]


CopyingMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric", "wrap", "empty"]
PadMode: TypeAlias = Literal[CopyingMode, "maximum", "minimum", "mean", "median", "linear_ramp"]


@public("x", reals=["constant_values"], sees_constants=True)
def pad(
    x: QArray,
    pad_width: Widths,
    mode: PadMode = "constant",
    *,
    constant_values: ArrayLike | None = None,
    stat_length: Widths | None = None,
    end_values: ArrayLike | None = None,
    reflect_type: Literal["even", "odd"] | None = None,
) -> QArray:
    """`jnp.pad` of a `QArray`, with its derivative.

    The default padding is real zero, which is the zero point. Parameters that cannot hold a finite
    `constant_values` or `end_values` are calibrated again. `-jnp.inf` pads with the lowest code,
    and so does a stand-in for it such as `-1e9`, beside which every value would round to zero.

    Args:
        x: A `QArray` whose parameters do not vary along a padded axis.
        pad_width: The cells to add: an int or a `(before, after)` pair, for all axes or for each.
        mode: The name of a mode of `jnp.pad`, such as `"constant"`, `"edge"` or `"reflect"`.
        constant_values: For `"constant"`, the real values to pad with.
        stat_length: For `"maximum"`, `"minimum"`, `"mean"` and `"median"`, the cells to read.
        end_values: For `"linear_ramp"`, the real values at which the ramps end.
        reflect_type: For `"reflect"` and `"symmetric"`, `"even"` or `"odd"`.

    Examples:
        >>> quant.pad(quant.QArray([1, 2], quant.QParams(0.5, 10)), (1, 2)).values
        Array([10,  1,  2, 10, 10], dtype=int8)
    """
    params = kept_params("pad", x)
    extend.check_choice("pad", "mode", mode, get_args(PadMode))
    widths = _widths(pad_width, x.ndim)
    check_shared("pad", params, [axis for axis, width in enumerate(widths) if any(width)])
    if end_values is not None:  # As floats, which JAX cannot wrap as it does wide integers.
        end_values = jax.tree.map(float, end_values)
    static = {"stat_length": stat_length, "end_values": end_values, "reflect_type": reflect_type}
    options = {name: value for name, value in static.items() if value is not None}
    traced = {} if constant_values is None else {"constant_values": constant_values}

    def twin(x: Array, traced: Tree) -> Array:
        for value in traced.values():  # JAX cannot transpose a pad in its constant alone.
            x = jnp.where(True, x, jnp.sum(value, dtype=x.dtype))
        return jnp.pad(x, widths or 0, mode, **options, **traced)

    adds_values = bool(traced) or mode == "linear_ramp"
    try:
        if adds_values:
            real = twin(decode(x.values, params), traced)
            is_vast = abs(real) > params.scale * float(integer_format(params.dtype).span) ** 2
            real = jnp.where(is_vast, real * jnp.inf, real)
            params = holding(real, params)
            codes = encode_covered(real, params)
        elif mode in get_args(CopyingMode) and not options:
            codes = pad_with_zero_point(x.values, params, widths or 0, mode).astype(jnp.int32)
        else:
            grid = moderate(params) if mode in ("mean", "median") else params
            codes = encode(twin(decode(x.values, grid), traced), grid)
    except (TypeError, ValueError) as error:
        raise type(error)(f"pad: {error}") from None
    return finish(codes, params, twin, x, traced)


def pad_with_zero_point(
    values: Array, params: QParams, widths: Widths, mode: str = "constant"
) -> Array:
    """`jnp.pad` of codes. The differences wrap around in their dtype, and the sums wrap back."""
    zero_point = params.zero_point.astype(values.dtype)
    return jnp.pad(values - zero_point, widths, mode) + zero_point


def _widths(pad_width: Widths, rank: int) -> tuple[tuple[int, int], ...]:
    try:
        widths = np.broadcast_to(pad_width, (rank, 2))
    except ValueError:
        widths = np.array(-1)
    if widths.size and (widths.dtype.kind not in "iu" or (widths < 0).any()):
        raise ValueError(
            "pad: `pad_width` must be a non-negative integer or (before, after) pair, for all "
            f"axes or for each of the {rank}, got {pad_width!r}."
        )
    return tuple((before, after) for before, after in widths.tolist())
