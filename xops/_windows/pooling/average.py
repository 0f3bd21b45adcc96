"""Average pooling."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import TypeAlias, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from xops import extend
from xops._compiler import thresholds, tricks
from xops._windows import geometry, overflow
from xops._windows.geometry import Axes, PoolWindow
from xops._windows.overflow import Guard
from xops._windows.pooling import reductions
from xops._windows.pooling.reductions import Reduction
from xops.extend import ArrayLike
from xops.extend._precision import may_overflow, widen
from xops.typing import MeanRounding, Padding, PerAxis

Counts: TypeAlias = Array | np.number

# Whether to add one to the floored quotient `q`, given the remainder `r` of a division by `n`.
_ROUNDS_UP: dict[MeanRounding, Callable[[Array, Array, Counts], Array | bool]] = {
    "half_away": lambda q, r, n: (2 * r > n) | (2 * r == n) & (q >= 0),
    "half_even": lambda q, r, n: (2 * r > n) | (2 * r == n) & (q & 1 == 1),
    "half_up": lambda q, r, n: 2 * r >= n,
    "floor": lambda q, r, n: False,
    "trunc": lambda q, r, n: (r > 0) & (q < 0),
}


@extend.public("x")
def avg_pool(
    x: ArrayLike,
    window: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "valid",
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    rounding: MeanRounding = "half_away",
    channels_first: bool = False,
) -> Array:
    """The mean of each window: its sum, divided once by the number of its cells.

    Integers keep their dtype, and the mean of finite cells is finite. A window that holds only
    padding gives 0. Each cell of a window gets an equal share of its cotangent.

    Args:
        x: Real array of shape `(*batch, *spatial, channels)`. Bools are averaged as floats.
        window: A size for each of the 1 to 3 spatial axes.
        strides: The step between windows, for all axes or for each. By default, `window`.
        padding: `"valid"`, `"same"`, an int, or an int or `(before, after)` pair for each axis.
        dilation: The step between the cells of a window, for all axes or for each.
        ceil_mode: Whether to keep a last window that overhangs the padding, as PyTorch does.
        count_include_pad: Whether padding counts as cells of zero. An overhang never does.
        rounding: For integers: `"half_away"`, `"half_even"`, `"half_up"`, `"floor"` or `"trunc"`.
        channels_first: Whether `x` and the result are `(*batch, channels, *spatial)`.

    Returns:
        Array of shape `(*batch, *windows, channels)`.

    Examples:
        >>> xops.avg_pool(jnp.arange(1.0, 6.0)[:, None], (2,), ceil_mode=True)[:, 0]
        Array([1.5, 3.5, 5. ], dtype=float32)
        >>> xops.avg_pool(np.int8([[100], [101]]), (2,))
        Array([[101]], dtype=int8)
    """
    x = jnp.asarray(x)
    extend.check_choice("avg_pool", "rounding", rounding, get_args(MeanRounding))
    layout = extend.Window.over(
        "avg_pool", x.shape, window, strides, padding, dilation,
        ceil_mode=ceil_mode, channels_first=channels_first,
    )  # fmt: skip
    return _average("avg_pool", x, layout, bool(channels_first), bool(count_include_pad), rounding)


@extend.public("x")
def adaptive_avg_pool(x: ArrayLike, size: Sequence[int], *, channels_first: bool = False) -> Array:
    """Average down or up to `size`, as PyTorch does.

    From `n` cells to `m`, output `i` is the mean of `x[floor(i * n / m) : ceil((i + 1) * n / m)]`.
    Dtypes and gradients are those of `avg_pool`; integer ties round away from zero.

    Args:
        x: Real array of shape `(*batch, *spatial, channels)`.
        size: The result's size along each of the 1 to 3 spatial axes. All ones pools globally.
        channels_first: Whether `x` and the result are `(*batch, channels, *spatial)`.

    Returns:
        Array of shape `(*batch, *size, channels)`.

    Examples:
        >>> xops.adaptive_avg_pool(jnp.arange(1.0, 6.0)[:, None], (3,))[:, 0]
        Array([1.5, 3. , 4.5], dtype=float32)
    """
    x = jnp.asarray(x)
    window = geometry.adaptive_window("adaptive_avg_pool", x, size, channels_first)
    return _average("adaptive_avg_pool", x, window, bool(channels_first), False, "half_away")


def _average(
    op: str,
    x: Array,
    window: PoolWindow,
    channels_first: bool,
    include_pad: bool,
    rounding: MeanRounding,
) -> Array:
    extend.check_real(op, "x", x)
    spatial = geometry.pool_axes(window, channels_first)
    if x.dtype == jnp.bool_:
        x = x.astype(jnp.float32)
    if any(axis.size == 0 for axis in spatial):
        return jnp.zeros(geometry.output_shape(x, spatial), x.dtype)
    sized = all(isinstance(axis.size, int) for axis in spatial)
    if jnp.issubdtype(x.dtype, jnp.integer) and sized and _digit_bits(spatial) < 1:
        raise ValueError(
            f"{op}: a window of integers must hold at most 2**29 cells, got "
            f"{geometry.cells(spatial)}. Convert `x` to a float dtype."
        )
    return _pool(
        x,
        window=window,
        channels_first=channels_first,
        count_include_pad=include_pad,
        rounding=rounding,
    )


def _counts(spatial: Axes, include_pad: bool, ndim: int, dtype: DTypeLike) -> Counts:
    """The divisor of each window: a NumPy scalar if they are all alike."""

    def factor(axis: geometry.Axis) -> Counts:
        counts = np.maximum(axis.counts(include_pad), 1).astype(dtype)
        return counts[0] if np.ptp(counts) == 0 else geometry.along(axis.dim, counts, ndim)

    return prod(map(factor, spatial[1:]), start=factor(spatial[0]))


def _mean(
    reduction: Reduction,
    guard: Guard,
    x: Array,
    *,
    window: PoolWindow,
    channels_first: bool,
    count_include_pad: bool,
    rounding: MeanRounding,
) -> Array:
    spatial = geometry.pool_axes(window, channels_first)
    if jnp.issubdtype(x.dtype, jnp.integer):
        return _integer_mean(reduction, x, spatial, count_include_pad, rounding)
    return _float_mean(reduction, guard, x, spatial, count_include_pad)


def _mean_transpose(
    spread: Callable[[Array, Axes], Array],
    guard: Guard,
    y: Array,
    *,
    window: PoolWindow,
    channels_first: bool,
    count_include_pad: bool,
    **_: object,
) -> Array:
    spatial = geometry.pool_axes(window, channels_first)
    shares = _divide(widen(y), spatial, count_include_pad)
    terms = prod(map(_windows_of_a_cell, spatial))
    smallest = prod(int(axis.counts(count_include_pad).min()) for axis in spatial)
    if terms <= 2 or terms < smallest or not may_overflow(y.dtype, terms):
        return spread(shares, spatial).astype(y.dtype)
    return guard(lambda shares: spread(shares, spatial), shares, terms).astype(y.dtype)


def _windows_of_a_cell(axis: geometry.Axis) -> int:
    """The most windows that hold one cell."""
    return axis.transposed().width if isinstance(axis, geometry.AdaptiveAxis) else len(axis.lags)


def _float_mean(
    reduction: Reduction, guard: Guard, x: Array, spatial: Axes, include_pad: bool
) -> Array:
    is_global = all(axis.output == 1 for axis in spatial)
    if (
        reduction is reductions.by_slices
        and is_global
        and not reductions.fills_vectors(spatial, x.shape[-1])
    ):
        reduction = reductions.by_reduction  # Even a CPU has a tuned kernel for a global sum.

    def mean(x: Array) -> Array:
        return _divide(reduction(x, spatial, np.zeros((), x.dtype), lax.add), spatial, include_pad)

    cells = geometry.cells(spatial)
    if not may_overflow(x.dtype, cells):
        return mean(widen(x)).astype(x.dtype)
    if cells <= thresholds.FEW_TERMS:
        guard = overflow.sum_twice
    return guard(mean, widen(x), cells).astype(x.dtype)


def _divide(y: Array, spatial: Axes, include_pad: bool) -> Array:
    counts = _counts(spatial, include_pad, y.ndim, y.dtype)
    if counts.ndim == 0 and int(counts).bit_count() == 1:
        return y * (1 / counts)
    # With a reciprocal, 41 ones would not average to one.
    return lax.platform_dependent(
        y,
        cpu=lambda y: tricks.divide_in_place(y, counts),
        default=lambda y: extend.exact_divide(y, counts),
    )


def _digit_bits(spatial: Axes) -> int:
    """The widest digit for which int32 holds twice the sum of a window."""
    return 30 - (geometry.cells(spatial) - 1).bit_length()


def _integer_mean(
    reduction: Reduction, x: Array, spatial: Axes, include_pad: bool, rounding: MeanRounding
) -> Array:
    """Long division in int32: sum each digit of `x` on its own, from the signed top one down."""
    bits, counts = _digit_bits(spatial), _counts(spatial, include_pad, x.ndim, np.int32)
    top, *lower = reversed(range(0, jnp.iinfo(x.dtype).bits, bits))

    def total(digit: Array) -> Array:
        return reduction(digit, spatial, np.int32(0), lax.add)

    quotient, rest = jnp.divmod(total((x >> top).astype(jnp.int32)), counts)
    quotient = quotient.astype(x.dtype)
    for shift in lower:
        digit = (x >> shift).astype(jnp.int32) & (2**bits - 1)
        more, rest = jnp.divmod((rest << bits) + total(digit), counts)
        quotient = (quotient << bits) + more.astype(x.dtype)
    return jnp.where(_ROUNDS_UP[rounding](quotient, rest, counts), quotient + 1, quotient)


def _pooling(name: str) -> extend.Op:
    pooling = extend.Op(name, partial(_mean, reductions.at_once, overflow.sum_twice))
    pooling.def_lowering("cpu")(partial(_mean, reductions.by_slices, overflow.sum_again_if_needed))
    pooling.def_shape(partial(geometry.zeros_after_pool, geometry.output_shape))
    return pooling


def _transpose_by(reduction: Reduction, guard: Guard) -> Callable[..., Array]:
    return partial(_mean_transpose, partial(reductions.spread, reduction=reduction), guard)


def _pool(x: Array, *, window: PoolWindow, **params: object) -> Array:
    pool = _avg_pool if isinstance(window, extend.Window) else _adaptive_avg_pool
    return pool(x, window=window, **params)


_avg_pool = _pooling("avg_pool")
_adaptive_avg_pool = _pooling("adaptive_avg_pool")

_avg_pool_transpose = extend.Op(
    "avg_pool_transpose", _transpose_by(reductions.at_once, overflow.sum_twice)
)
_avg_pool_transpose.def_lowering("cpu")(
    _transpose_by(reductions.by_slices, overflow.sum_again_if_needed)
)
_avg_pool_transpose.def_lowering("tpu")(
    partial(_mean_transpose, reductions.spread_at_once, overflow.sum_twice)
)
_avg_pool_transpose.def_shape(partial(geometry.zeros_after_pool, geometry.input_shape))

_avg_pool.def_transpose(0)(lambda y, _, **params: _avg_pool_transpose(y, **params))
_adaptive_avg_pool.def_transpose(0)(lambda y, _, **params: _avg_pool_transpose(y, **params))
_avg_pool_transpose.def_transpose(0)(lambda x, _, **params: _pool(x, **params))
