"""Average and maximum pooling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, get_args, overload

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import xops
from quant._arithmetic.rescaling import nearest_even
from quant._ops.core.operands import check_window, kept_params, spatial_axes
from quant._ops.core.rules import RuleTable, StandIn, eight_bit, int8_only, sixteen_bit
from quant._ops.pad import pad_with_zero_point
from quant._ops.reductions import mean_codes, ordered_sum, sum_codes
from quant._tensor.arguments import public
from quant._tensor.gradient import finish
from quant._tensor.layout import check_shared
from quant._tensor.params import QParams, decode, map_leaves, moderate
from quant._tensor.qarray import QArray
from xops.extend import Window, check_choice, exact_divide
from xops.typing import MeanRounding, Padding, PerAxis


@public("x", sees_constants=True)
def avg_pool(
    x: QArray,
    window: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "valid",
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    rounding: MeanRounding | None = None,
    channels_first: bool = False,
) -> QArray:
    """`xops.avg_pool` of a `QArray`, with its derivative. Parameters are kept.

    LiteRT and TFLite Micro average the codes themselves, so a tie goes away from code 0 and not
    from real zero. ONNX Runtime averages in float32. Padding that counts is real zero.

    Args:
        x: A `QArray` of shape `(*batch, *spatial, channels)`, whose parameters do not vary in
            space.
        window: A size for each of the 1 to 3 spatial axes.
        strides: The step between windows, for all axes or for each. By default, `window`.
        padding: `"valid"`, `"same"`, an int, or an int or `(before, after)` pair for each axis.
        dilation: The step between the cells of a window, for all axes or for each.
        ceil_mode: Whether to keep a last window that overhangs the padding.
        count_include_pad: Whether padding counts as cells of zero. An overhang never does.
        rounding: `None` for the runtime's arithmetic, or how to round the mean of the codes:
            `"half_away"`, `"half_even"`, `"half_up"`, `"floor"` or `"trunc"`.
        channels_first: Whether `x` and the result are `(*batch, channels, *spatial)`.

    Examples:
        >>> x = quant.QArray([[1], [2], [-1], [-2]], quant.QParams(0.5, 10))
        >>> quant.avg_pool(x, (2,)).values[:, 0]
        Array([ 2, -2], dtype=int8)
    """
    params, layout = _lay_out(
        "avg_pool", x, window, strides, padding, dilation, ceil_mode, channels_first
    )
    check_choice("avg_pool", "rounding", rounding, (None, *get_args(MeanRounding)))
    twin = partial(
        xops.avg_pool,
        window=layout.shape,
        strides=layout.strides,
        padding=layout.padding,
        dilation=layout.dilation,
        count_include_pad=count_include_pad,
        ceil_mode=ceil_mode,
        channels_first=channels_first,
    )
    rule = _AVERAGE_RULES.find("avg_pool", params)
    if rounding is not None or 0 in layout.size:
        rule = partial(_integer, rounding=rounding or "half_away")

    def average(values: Array, params: QParams) -> Array:
        return rule(values, params, layout, bool(count_include_pad))

    if channels_first:
        axis = -1 - len(layout.shape)
        move = partial(jnp.moveaxis, source=axis, destination=-1)
        codes = jnp.moveaxis(average(move(x.values), map_leaves(move, params)), -1, axis)
    else:
        codes = average(x.values, params)
    return finish(codes, params, twin, x)


@overload
def max_pool(
    x: QArray,
    window: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "valid",
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: Literal[False] = False,
    channels_first: bool = False,
) -> QArray: ...
@overload
def max_pool(
    x: QArray,
    window: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "valid",
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: Literal[True],
    channels_first: bool = False,
) -> tuple[QArray, Array]: ...
@overload
def max_pool(
    x: QArray,
    window: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "valid",
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool,
    channels_first: bool = False,
) -> QArray | tuple[QArray, Array]: ...
@public("x", sees_constants=True)
def max_pool(
    x: QArray,
    window: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "valid",
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    channels_first: bool = False,
) -> QArray | tuple[QArray, Array]:
    """`xops.max_pool` of a `QArray`, with its derivative. Parameters are kept.

    Every runtime gives the same codes. Among equal codes the first gets the whole gradient.

    Args:
        x: A `QArray` of shape `(*batch, *spatial, channels)`, whose parameters do not vary in
            space.
        window: A size for each of the 1 to 3 spatial axes.
        strides: The step between windows, for all axes or for each. By default, `window`.
        padding: `"valid"`, `"same"`, an int, or an int or `(before, after)` pair for each axis.
        dilation: The step between the cells of a window, for all axes or for each.
        ceil_mode: Whether to keep a last window that overhangs the padding.
        return_indices: Whether to return the winners' positions too.
        channels_first: Whether `x` and the result are `(*batch, channels, *spatial)`.

    Returns:
        A `QArray`, and with `return_indices` the int32 indices too.

    Examples:
        >>> x = quant.QArray([[1], [2], [-1], [-2]], quant.QParams(0.5, 10))
        >>> quant.max_pool(x, (2,)).values[:, 0]
        Array([ 2, -1], dtype=int8)
    """
    params, _ = _lay_out(
        "max_pool", x, window, strides, padding, dilation, ceil_mode, channels_first
    )
    pool = partial(
        xops.max_pool,
        window=window,
        strides=strides,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
        channels_first=channels_first,
    )
    if not return_indices:
        return finish(pool(x.values).astype(jnp.int32), params, pool, x)
    values, indices = pool(x.values, return_indices=True)
    return finish(values.astype(jnp.int32), params, pool, x), indices


def _lay_out(
    op: str,
    x: QArray,
    window: Sequence[int],
    strides: PerAxis | None,
    padding: Padding,
    dilation: PerAxis,
    ceil_mode: bool,
    channels_first: bool,
) -> tuple[QParams, Window]:
    """Check a pool's arguments, and return the parameters that it keeps and where it looks."""
    params = kept_params(op, x)
    options = {"ceil_mode": ceil_mode, "channels_first": channels_first}
    layout = Window.over(op, x.shape, window, strides, padding, dilation, **options)
    check_window(op, layout)
    check_shared(op, params, spatial_axes(x.ndim, len(layout.shape), channels_first))
    return params, layout


def _padding_with_overhang(layout: Window) -> list[tuple[int, int]]:
    """The window's padding, and whatever its last position overhangs that by."""
    sides = zip(layout.padding, layout.reach, strict=True)
    return [(before, max(after, reach)) for (before, after), (_, reach) in sides]


def _integer(
    values: Array,
    params: QParams,
    layout: Window,
    include_pad: bool,
    rounding: MeanRounding = "half_away",
) -> Array:
    """Divide the sum of the codes by their number."""
    padding = _padding_with_overhang(layout) if 0 not in layout.size else list(layout.padding)
    if include_pad and 0 not in layout.size:
        batch = [(0, 0)] * (values.ndim - len(padding) - 1)
        values = pad_with_zero_point(values, params, [*batch, *layout.padding, (0, 0)])
        padding = [(0, a[1] - b[1]) for a, b in zip(padding, layout.padding, strict=True)]
    codes = xops.avg_pool(
        values, layout.shape, layout.strides, padding, dilation=layout.dilation, rounding=rounding
    ).astype(jnp.int32)
    filled = layout.counts(include_pad)[..., None] > 0
    return codes if filled.all() else jnp.where(filled, codes, params.zero_point)


def _float32(values: Array, params: QParams, layout: Window, include_pad: bool) -> Array:
    """Average real values, and add the zero point before rounding. A whole image is a mean."""
    if layout.shape == layout.size and not np.any(_padding_with_overhang(layout)):
        axes = tuple(spatial_axes(values.ndim, len(layout.shape), False))
        return mean_codes("avg_pool", *sum_codes("avg_pool", values, axes, True), params, params)
    params = moderate(lax.stop_gradient(params))
    counts = np.maximum(layout.counts(include_pad)[..., None], 1).astype(np.float32)
    mean = exact_divide(ordered_sum(decode(values, params), window=layout), counts)
    return nearest_even(exact_divide(mean, params.scale) + params.zero_point.astype(jnp.float32))


_AVERAGE_RULES: RuleTable[Callable[[Array, QParams, Window, bool], Array]] = RuleTable(
    litert_reference=eight_bit(_integer),
    litert_xnnpack=eight_bit(_integer),
    tflite_micro=int8_only(_integer),
    onnxruntime=eight_bit(_float32),
    int16=sixteen_bit(_integer, onnxruntime=StandIn(_integer)),
)
