"""Binning with a sigmoid in place of the step at each edge."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import xops
from xops import extend
from xops.extend import ArrayLike
from xops_grad import _sigmoid_sums
from xops_grad._surrogate import surrogate


def soft_digitize(
    x: ArrayLike, bins: ArrayLike, *, temperature: ArrayLike, hard: bool = False
) -> Array:
    """A smooth `xops.digitize`: `sum(sigmoid((x - edge) / temperature) for edge in bins)`.

    For falling bins the sigmoids fall. It is differentiable in `x`, `bins` and `temperature`.
    As in `digitize`, NaN is past every edge; it gets no gradient. Time grows with the number of
    values times the number of edges, and memory with their sum.

    Args:
        x: Real array of any shape.
        bins: Monotonic edges, of shape `(n,)`. Their order is checked unless they are traced.
        temperature: The width of a step, in the units of `x`. A positive scalar; one that is
            traced and negative gives NaN.
        hard: Whether to return exactly `xops.digitize(x, bins)`, with the smooth derivative.

    Returns:
        Floats from 0 to `n`, with the shape of `x`.

    Examples:
        >>> xops_grad.soft_digitize([-9.0, 0.0, 0.5, 9.0], [0.0, 1.0], temperature=0.01)
        Array([0. , 0.5, 1. , 2. ], dtype=float32)
        >>> step = lambda bins: xops_grad.soft_digitize(0.0, bins, temperature=1, hard=True)
        >>> jax.value_and_grad(step)(jnp.array([0.0]))
        (Array(1., dtype=float32), Array([-0.25], dtype=float32))
    """
    indices = _soft_digitize(x, bins, temperature, hard)
    _check_values("soft_digitize", bins, temperature)
    return indices


def soft_histogram(x: ArrayLike, bins: ArrayLike, *, temperature: ArrayLike) -> Array:
    """A smooth `xops.histogram`: each value is spread over the bins as a logistic distribution.

    With `s(edge) = sigmoid((x - edge) / temperature)`, bin `j` holds
    `sum(s(bins[j]) - s(bins[j + 1]))`. What falls outside the edges is left out, NaN too, and
    falling edges give the same counts in reverse. It is differentiable in `x`, `bins` and
    `temperature`, at the cost that `soft_digitize` has.

    Args:
        x: Real array of any shape.
        bins: Monotonic edges, of shape `(n,)`. Their order is checked unless they are traced.
        temperature: The scale of the spread, in the units of `x`. A positive scalar; one that is
            traced and negative gives NaN.

    Returns:
        Floats of shape `(n - 1,)`.

    Examples:
        >>> xops_grad.soft_histogram([0.5, 1.0, 7.0], [0.0, 1.0, 2.0], temperature=0.01)
        Array([1.5, 0.5], dtype=float32)
    """
    counts = _soft_histogram(x, bins, temperature)
    _check_values("soft_histogram", bins, temperature)
    return counts


@extend.public("x", "bins", "temperature")
def _soft_digitize(x: ArrayLike, bins: ArrayLike, temperature: ArrayLike, hard: bool) -> Array:
    (values, edges, slope), dtype = _operands("soft_digitize", x, bins, temperature)
    extend.check_choice("soft_digitize", "hard", hard, (False, True))
    soft = _sigmoid_sums.over_edges(values, edges, slope, jnp.ones_like(edges), orders=(0, 0))
    if not hard:
        return soft.astype(dtype)
    exact = 2 ** (jnp.finfo(dtype).nmant + 1)
    if isinstance(edges.size, int) and edges.size > exact:
        raise TypeError(
            f"soft_digitize: `hard=True` needs a dtype that holds every index, got {dtype}, exact "
            f"up to {exact}, for {edges.size} edges. Convert `bins` to a wider dtype."
        )
    return surrogate(lambda: xops.digitize(x, bins).astype(dtype), lambda: soft)()


@extend.public("x", "bins", "temperature")
def _soft_histogram(x: ArrayLike, bins: ArrayLike, temperature: ArrayLike) -> Array:
    operands, dtype = _operands("soft_histogram", x, bins, temperature)
    return _sigmoid_sums.between_edges(*operands).astype(dtype)


def _operands(op: str, *arguments: ArrayLike) -> tuple[tuple[Array, Array, Array], Any]:
    """Values and edges scaled to be finite, the slope in those units, and the result's dtype."""
    x, bins, temperature = map(jnp.asarray, arguments)
    for name, array in [("x", x), ("bins", bins), ("temperature", temperature)]:
        extend.check_real(op, name, array)
    if bins.ndim != 1:
        raise ValueError(
            f"{op}: `bins` must have one axis, got shape {bins.shape}. For several rows of edges, "
            "use `jax.vmap`."
        )
    if temperature.ndim != 0:
        raise ValueError(f"{op}: `temperature` must be a scalar, got shape {temperature.shape}.")
    if (sharding := jax.typeof(bins).sharding).spec[0] is not None:
        bins = jax.sharding.reshard(bins, sharding.update(spec=jax.P()))
    dtype = jnp.result_type(x, bins, float)
    wide = dtype if dtype.itemsize >= 4 else jnp.float32
    x, bins = _finite_quarter(x.astype(wide)), _finite_quarter(bins.astype(wide))
    slope = jnp.minimum(4 / temperature.astype(wide), jnp.finfo(wide).max)
    slope = jnp.where(temperature < 0, jnp.nan, slope)
    falling = (bins[:1] > bins[-1:]).any()
    return (x, bins, jnp.where(falling, -slope, slope)), dtype


def _finite_quarter(x: Array) -> Array:
    """`x / 4`, which leaves room for the infinities and, past them, NaN, so no gap overflows."""
    largest = jnp.finfo(x.dtype).max
    infinity = jnp.where(x > 0, 0.375 * largest, -0.375 * largest)
    return jnp.where(x == x, jnp.where(jnp.isinf(x), infinity, x / 4), 0.5 * largest)


def _check_values(op: str, bins: ArrayLike, temperature: ArrayLike) -> None:
    if (width := extend.known(temperature)) is not None and not width > 0:
        raise ValueError(f"{op}: `temperature` must be positive, got {width}.")
    if (edges := extend.known(bins)) is not None:
        edges = edges.astype(np.float64)
        rising = np.sort(edges)
        if not any(np.array_equal(edges, e, equal_nan=True) for e in (rising, rising[::-1])):
            raise ValueError(f"{op}: `bins` must be monotonic, got {edges}. Sort it.")
