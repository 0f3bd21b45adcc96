"""`lp_pool`: pooling by a norm."""

from collections.abc import Callable, Sequence
from functools import reduce

import jax.numpy as jnp
from jax import Array, lax

from xops import extend
from xops._windows import geometry, patches
from xops._windows.pooling import reductions
from xops._windows.pooling.maximum import max_pool
from xops.extend import ArrayLike, Window
from xops.extend._precision import float_dtype, widen
from xops.extend._window import axes_of
from xops.typing import Padding, PerAxis


@extend.public("x")
def lp_pool(
    x: ArrayLike,
    p: float,
    window: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "valid",
    *,
    ceil_mode: bool = False,
    channels_first: bool = False,
) -> Array:
    """The p-norm of each window: `sum(abs(x) ** p) ** (1 / p)`.

    Padding is zero. No power overflows or vanishes, since a window is first divided by its largest
    magnitude. A cell that is zero has gradient zero, even if its whole window is.

    Args:
        x: Real array of shape `(*batch, *spatial, channels)`.
        p: A static number of at least 1. Infinity gives `max_pool` of the magnitudes.
        window: A size for each of the 1 to 3 spatial axes.
        strides: The step between windows, for all axes or for each. By default, `window`.
        padding: `"valid"`, `"same"`, an int, or an int or `(before, after)` pair for each axis.
        ceil_mode: Whether to keep a last window that overhangs the padding.
        channels_first: Whether `x` and the result are `(*batch, channels, *spatial)`.

    Returns:
        Floats of shape `(*batch, *windows, channels)`, in the dtype of `x` if that is a float.

    Examples:
        >>> xops.lp_pool(jnp.array([3.0, -4.0, 0.0, 0.0])[:, None], 2, (2,))[:, 0]
        Array([5., 0.], dtype=float32)
    """
    op, x = "lp_pool", jnp.asarray(x)
    extend.check_real(op, "x", x)
    if type(p) not in (int, float) or not p >= 1:
        raise ValueError(f"{op}: `p` must be a number of at least 1, got {p!r}.")
    layout = Window.over(
        op, x.shape, window, strides, padding, ceil_mode=ceil_mode, channels_first=channels_first
    )
    geometry.check_padded(op, layout)
    dtype = float_dtype(x)
    x = widen(x.astype(dtype))
    if p == jnp.inf:
        y = max_pool(
            x * jnp.sign(x), window, strides, padding,
            ceil_mode=ceil_mode, channels_first=channels_first,
        )  # fmt: skip
        return jnp.where(y < 0, 0, y).astype(dtype)  # A window may hold only padding.
    if channels_first:  # Channels then count as a batch axis.
        return _lp_pool(x[..., None], p=float(p), window=layout)[..., 0].astype(dtype)
    return _lp_pool(x, p=float(p), window=layout).astype(dtype)


class _Cells:
    """The cells of every window, to be reduced in one fused loop if they are few."""

    def __init__(self, window: Window):
        self._window, self._few = window, geometry.has_few_taps(axes_of(window))
        self._axes = tuple(range(-len(window.size) - 1, -1))

    def of(self, x: Array) -> list[Array]:
        """An array for each cell, or else the patches."""
        if self._few:
            return [self._window.read(x, tap) for tap in self._window.taps]
        return [patches.unfold_op(x, window=self._window)]

    def beside(self, y: Array) -> Array:
        """A value for each window, ready to broadcast against its cells."""
        return y if self._few else jnp.expand_dims(y, self._axes)

    def sum(self, terms: list[Array]) -> Array:
        """The sum of the terms of each window."""
        return reduce(jnp.add, terms) if self._few else terms[0].sum(self._axes)

    def max(self, terms: list[Array]) -> Array:
        """The largest of the terms of each window."""
        return reduce(jnp.maximum, terms) if self._few else terms[0].max(self._axes)


def _over(divisor: Array) -> Callable[[Array], Array]:
    """Division by magnitudes, even those whose reciprocal is subnormal. Zero counts as one."""
    shrink = jnp.where(divisor > 1, 0.25, 1).astype(divisor.dtype)
    divisor = jnp.where(divisor == 0, 1, divisor * shrink)
    return lambda x: x * shrink / divisor


def _power(x: Array, p: float) -> Array:
    return lax.integer_pow(x, int(p)) if p.is_integer() and p < 2**31 else x**p


@extend.op("lp_pool")
def _lp_pool(x: Array, *, p: float, window: Window) -> Array:
    cells = _Cells(window)
    sizes = [abs(cell) for cell in cells.of(x)]
    if p == 1:
        return cells.sum(sizes)
    largest = cells.max(sizes)
    largest = jnp.where(largest == jnp.inf, 1, largest)
    scaled = _over(cells.beside(largest))
    total = cells.sum([_power(scaled(size), p) for size in sizes])
    return largest * (jnp.sqrt(total) if p == 2 else total ** (1 / p))


@_lp_pool.def_vjp
def _lp_pool_vjp(cotangent: Array, x: Array, *, p: float, window: Window) -> tuple[Array]:
    y, axes = _lp_pool(x, p=p, window=window), axes_of(window)
    if 0 in y.shape or not geometry.has_few_lags(axes):
        within = tuple(range(-len(axes) - 1, -1))
        slopes = _slope(patches.unfold_op(x, window=window), jnp.expand_dims(y, within), p)
        return (patches.fold_op(slopes * jnp.expand_dims(cotangent, within), window=window),)

    # Each cell asks the few windows that hold it.
    y, cotangent = extend.materialize(y), extend.materialize(cotangent)

    def term(lags: Sequence[int]) -> Array:
        norms = reductions.share(y, axes, lags)
        slopes = _slope(jnp.where(norms == 0, 0, x), norms, p)
        return slopes * reductions.share(cotangent, axes, lags)

    return (reduce(lax.add, map(term, geometry.lags(axes))),)


def _slope(cells: Array, norms: Array, p: float) -> Array:
    """The derivative of each norm in one of its cells."""
    if p == 1:
        return jnp.sign(cells)
    ratio = _over(norms)(cells)
    if p == 2:
        return ratio
    return jnp.sign(ratio) * _power(jnp.where(ratio == 0, 1, abs(ratio)), p - 1)
