"""Counting the values in each bin."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from xops import extend
from xops._binning import order
from xops._binning.checks import check_values
from xops._binning.search import operands, search
from xops.extend import ArrayLike


def histogram(x: ArrayLike, bins: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """The number, or the total weight, of the values between each edge and the next.

    As in NumPy, a bin holds its lower edge, the highest bin holds its upper edge too, and
    values outside the edges, NaN among them, are left out. Falling edges give the same counts
    in reverse. Each weight gets the cotangent of its bin, and `x` and `bins` get none: see
    `xops_grad.soft_histogram`.

    Args:
        x: Real array of any shape.
        bins: Monotonic edges, of shape `(n,)`. Their order is checked unless they are traced.
        weights: Real array with the shape of `x`.

    Returns:
        Shape `(n - 1,)`. Counts are int32. Totals have the dtype of `weights`, or int32 if
        that is a narrower integer.

    Examples:
        >>> xops.histogram([0, 1, 1, 2, 7], [0, 1, 2])
        Array([1, 3], dtype=int32)
    """
    counts = _histogram(x, bins, weights)
    check_values("histogram", x, "bins", bins)
    return counts


def discretize(x: ArrayLike, bins: ArrayLike, *, output: str = "int") -> Array:
    """`digitize(x, bins)`, encoded as Keras's `Discretization` layer encodes it.

    | `output` | Holds | Shape, for `x` of shape `(batch, m)` |
    |---|---|---|
    | `"int"` | the index of each value's bin | `(batch, m)` |
    | `"one_hot"` | 1 at that index | `(batch, m, n + 1)`, or `(batch, n + 1)` if `m` is 1 |
    | `"multi_hot"` | 1 for each bin that a row has a value in | `(batch, n + 1)` |
    | `"count"` | how many values a row has in each bin | `(batch, n + 1)` |

    Indices are int32 and encodings float32. An encoding takes a scalar as a row of one value.
    If `x` has more than two axes, a row runs along axis 1. The gradient is zero.

    Args:
        x: Real array.
        bins: Monotonic edges, of shape `(n,)`, or `(m, n)` for a row of edges for each index
            of the last axis of `x`.
        output: One of the four above.

    Examples:
        >>> xops.discretize([[0.5, 15.0], [1.5, 5.0]], [[0, 1], [10, 20]])
        Array([[1, 1],
               [2, 0]], dtype=int32)
        >>> xops.discretize([0.1, 0.2, 2.8], [0, 1, 2], output="count")
        Array([0., 2., 0., 1.], dtype=float32)
    """
    encoded = _discretize(x, bins, output)
    check_values("discretize", x, "bins", bins)
    return encoded


@extend.public("x", "bins", "weights")
def _histogram(x: ArrayLike, bins: ArrayLike, weights: ArrayLike | None) -> Array:
    x, bins = operands("histogram", x, "bins", bins)
    if bins.ndim != 1:
        raise ValueError(
            f"histogram: `bins` must have one axis, got shape {bins.shape}. Pass the edges, such "
            "as `jnp.linspace(low, high, num_bins + 1)`."
        )
    weights = jnp.ones_like(x, jnp.int32) if weights is None else jnp.asarray(weights)
    extend.check_real("histogram", "weights", weights)
    if weights.shape != x.shape:
        raise ValueError(
            f"histogram: `weights` must have the shape of `x`, got {weights.shape} and {x.shape}."
        )
    if not jnp.issubdtype(weights.dtype, jnp.floating):
        weights = order.widen(weights)
    return _tally(search(x, bins, ties="inside"), weights, size=bins.size + 1, rows=0)[1:-1]


@extend.public("x", "bins")
def _discretize(x: ArrayLike, bins: ArrayLike, output: str) -> Array:
    x, bins = operands("discretize", x, "bins", bins)
    extend.check_choice("discretize", "output", output, ("int", "one_hot", "multi_hot", "count"))
    if bins.ndim != 1 and (bins.ndim != 2 or bins.shape[:1] != x.shape[-1:]):
        raise ValueError(
            "discretize: `bins` must be one row of edges, or a row for each feature in the last "
            f"axis of `x`, got shapes {bins.shape} and {x.shape}."
        )
    indices = search(x, bins, ties="above", along=(x.ndim - 1,) if bins.ndim == 2 else ())
    if output == "int":
        return indices

    indices, size = jnp.atleast_1d(indices), bins.shape[-1] + 1
    if output == "one_hot":
        if indices.ndim > 1 and indices.shape[-1] == 1:
            indices = indices.squeeze(-1)
        return jax.nn.one_hot(indices, size, dtype=jnp.float32)
    if indices.ndim > 2:
        indices = jnp.moveaxis(indices, 1, -1)
    counts = _tally(indices, jnp.ones_like(indices), size=size, rows=indices.ndim - 1)
    return (counts if output == "count" else counts > 0).astype(jnp.float32)


def _each_row(f: Any, rows: int) -> Any:
    for _ in range(rows):
        f = jax.vmap(f)
    return f


def _add_up(size: int, indices: Array, weights: Array) -> Array:
    totals = jnp.zeros(size, weights.dtype).at[indices]
    return totals.add(weights, mode="promise_in_bounds", wrap_negative_indices=False)


@extend.op("tally")
def _tally(indices: Array, weights: Array, *, size: int, rows: int) -> Array:
    """The total weight at each index below `size`, over all but the first `rows` axes."""
    totals = _each_row(partial(_add_up, size), rows)(indices, order.widen(weights))
    return totals.astype(weights.dtype)


@_tally.def_lowering("cpu")
def _tally_in_float64(indices: Array, weights: Array, *, size: int, rows: int) -> Array:
    # The CPU adds one weight at a time, and a float32 total soon outgrows its terms.
    with jax.enable_x64(True):
        is_float = jnp.issubdtype(weights.dtype, jnp.floating)
        wide = weights.astype(jnp.float64) if is_float else weights
        return _each_row(partial(_add_up, size), rows)(indices, wide).astype(weights.dtype)


@_tally.def_transpose(1)
def _tally_transpose(cotangent: Array, indices: Array, _: Any, *, size: int, rows: int) -> Array:
    return _each_row(lambda totals, indices: totals[indices], rows)(cotangent, indices)


@_tally.def_sharding
def _tally_sharding(indices: Any, _: Any, *, size: int, rows: int) -> PartitionSpec:
    return PartitionSpec(*indices.sharding.spec[:rows], None)
