"""Average pooling."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops import extend
from xops._windows import folding, geometry
from xops._windows.folding import Fold
from xops._windows.geometry import Axes
from xops.extend import ArrayLike

# Whether to add one to the floored quotient `q`, given the remainder `r` of a division by `n`.
_ROUNDS_UP: dict[str, Callable[[Array, Array, Any], Any]] = {
    "half_away": lambda q, r, n: (2 * r > n) | (2 * r == n) & (q >= 0),
    "half_even": lambda q, r, n: (2 * r > n) | (2 * r == n) & (q & 1 == 1),
    "half_up": lambda q, r, n: 2 * r >= n,
    "floor": lambda q, r, n: False,
    "trunc": lambda q, r, n: (r > 0) & (q < 0),
}


@extend.public("x")
def avg_pool(
    x: ArrayLike,
    window: Any,
    strides: Any = None,
    padding: Any = "valid",
    *,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    rounding: str = "half_away",
    channels_first: bool = False,
) -> Array:
    """The mean of each window: its sum, divided once by the number of its cells.

    Integers keep their dtype and never overflow. A window that holds only padding gives 0.
    Each cell of a window gets an equal share of its cotangent.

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
    extend.check_choice("avg_pool", "rounding", rounding, _ROUNDS_UP)
    layout = extend.Window.over(
        "avg_pool", x.shape, window, strides, padding, dilation,
        ceil_mode=ceil_mode, channels_first=channels_first,
    )  # fmt: skip
    spatial = geometry.sliding(layout, channels_first)
    return _average("avg_pool", x, spatial, bool(count_include_pad), rounding)


@extend.public("x")
def adaptive_avg_pool(x: ArrayLike, size: Any, *, channels_first: bool = False) -> Array:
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
    spatial = geometry.adaptive("adaptive_avg_pool", x, size, channels_first)
    return _average("adaptive_avg_pool", x, spatial, False, "half_away")


def _average(op: str, x: Array, spatial: Axes, include_pad: bool, rounding: str) -> Array:
    extend.check_real(op, "x", x)
    if x.dtype == jnp.bool_:
        x = x.astype(jnp.float32)
    if any(axis.size == 0 for axis in spatial):
        return jnp.zeros(geometry.output_shape(x, spatial), x.dtype)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        return _avg_pool(x, spatial=spatial, include_pad=include_pad)
    if all(isinstance(axis.size, int) for axis in spatial) and _digit_bits(spatial) < 1:
        raise ValueError(
            f"{op}: a window of integers must hold at most 2**29 cells, got "
            f"{geometry.cells(spatial)}. Convert `x` to a float dtype."
        )
    return _integer_avg_pool(x, spatial=spatial, include_pad=include_pad, rounding=rounding)


def _counts(spatial: Axes, include_pad: bool, ndim: int, dtype: Any) -> Any:
    """The divisor of each window: a NumPy scalar if they are all alike."""

    def factor(axis: geometry.Axis) -> Any:
        counts = np.maximum(axis.counts(include_pad), 1).astype(dtype)
        return counts[0] if np.ptp(counts) == 0 else geometry.along(axis.dim, counts, ndim)

    return prod(map(factor, spatial[1:]), start=factor(spatial[0]))


def _float_mean(fold: Fold, x: Array, *, spatial: Axes, include_pad: bool) -> Array:
    wide = geometry.widen(x)
    if all(axis.output == 1 for axis in spatial):
        fold = folding.by_reduction  # Every platform has a tuned kernel for a global sum.
    total = fold(wide, spatial, np.zeros((), wide.dtype), lax.add)
    return _divide(total, spatial, include_pad).astype(x.dtype)


def _float_mean_transpose(fold: Fold, y: Array, *, spatial: Axes, include_pad: bool) -> Array:
    shares = _divide(geometry.widen(y), spatial, include_pad)
    return folding.spread(shares, spatial, fold).astype(y.dtype)


def _divide(y: Array, spatial: Axes, include_pad: bool) -> Array:
    counts = _counts(spatial, include_pad, y.ndim, y.dtype)
    if counts.ndim == 0 and int(counts).bit_count() == 1:
        return y * (1 / counts)
    # XLA would multiply by the reciprocal of a constant, and 41 ones would not average to one.
    # `extend.exact_divide` prevents that too, but at the cost of a second pass.
    return y / jnp.where(y == y, counts, 1)


def _digit_bits(spatial: Axes) -> int:
    """The widest digit for which int32 holds twice the sum of a window."""
    return 30 - (geometry.cells(spatial) - 1).bit_length()


def _integer_mean(
    fold: Fold, x: Array, *, spatial: Axes, include_pad: bool, rounding: str
) -> Array:
    """Long division in int32: sum each digit of `x` on its own, from the signed top one down."""
    bits, counts = _digit_bits(spatial), _counts(spatial, include_pad, x.ndim, np.int32)
    top, *lower = reversed(range(0, jnp.iinfo(x.dtype).bits, bits))

    def total(digit: Array) -> Array:
        return fold(digit, spatial, np.int32(0), lax.add)

    quotient, rest = jnp.divmod(total((x >> top).astype(jnp.int32)), counts)
    quotient = quotient.astype(x.dtype)
    for shift in lower:
        digit = (x >> shift).astype(jnp.int32) & (2**bits - 1)
        more, rest = jnp.divmod((rest << bits) + total(digit), counts)
        quotient = (quotient << bits) + more.astype(x.dtype)
    return jnp.where(_ROUNDS_UP[rounding](quotient, rest, counts), quotient + 1, quotient)


def _pooling(name: str, formula: Callable[..., Array], shape: Callable[..., Any]) -> extend.Op:
    """An op that computes `formula` with the best fold that each platform has."""
    pooling = extend.Op(name, partial(formula, folding.by_reduction))
    pooling.def_lowering("cpu")(partial(formula, folding.by_slices))
    pooling.def_shape(lambda x, *, spatial, **_: jnp.zeros(shape(x, spatial), x.dtype))
    return pooling


_avg_pool = _pooling("avg_pool", _float_mean, geometry.output_shape)
_avg_pool_transpose = _pooling("avg_pool_transpose", _float_mean_transpose, geometry.input_shape)
_integer_avg_pool = _pooling("integer_avg_pool", _integer_mean, geometry.output_shape)

_avg_pool.def_transpose(0)(lambda y, _, **params: _avg_pool_transpose(y, **params))
_avg_pool_transpose.def_transpose(0)(lambda x, _, **params: _avg_pool(x, **params))
