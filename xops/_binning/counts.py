"""Counting the values in each bin."""

from typing import get_args

import jax
import jax.numpy as jnp
from jax import Array, lax

from xops import extend
from xops._binning import order
from xops._binning.search import check_values, operands, search
from xops._compiler import thresholds
from xops._indexing import arguments
from xops._indexing.arguments import check_count
from xops._indexing.scatter import scatter_nd
from xops.extend import ArrayLike
from xops.extend._host import x64_is_on
from xops.typing import Encoding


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
        that is a narrower integer. Float totals do not drift, however many weights they add.

    Raises:
        ValueError: If the arguments are known, and an integer total does not fit in its 32 bits.

    Examples:
        >>> xops.histogram([0, 1, 1, 2, 7], [0, 1, 2])
        Array([1, 3], dtype=int32)
    """
    counts = _histogram(x, bins, weights)
    check_values("histogram", "bins", bins)
    if weights is not None:
        x64 = x64_is_on()

        def rerun(weights: ArrayLike, _: ArrayLike) -> Array:
            with jax.enable_x64(x64):  # The values must round as they did, to keep their bins.
                rounded = jnp.asarray(x), jnp.asarray(bins)
            return _histogram(*rounded, weights)

        arguments.check_totals("histogram", "weights", counts, rerun, weights, places=[x, bins])
    return counts


def discretize(x: ArrayLike, bins: ArrayLike, *, output: Encoding = "int") -> Array:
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
    check_values("discretize", "bins", bins)
    return encoded


@extend.public("x", "bins", "weights")
def _histogram(x: ArrayLike, bins: ArrayLike, weights: ArrayLike | None) -> Array:
    x, bins = operands("histogram", x, "bins", bins)
    if bins.ndim != 1:
        raise ValueError(
            f"histogram: `bins` must have one axis, got shape {bins.shape}. Pass the edges, such "
            "as `jnp.linspace(low, high, num_bins + 1)`."
        )
    check_count("histogram", "the bins, with the two outside the edges,", bins.size + 1)
    check_count("histogram", "the values in `x`", x.size)
    if weights is None:
        return _count(x, bins)
    weights = jnp.asarray(weights)
    extend.check_real("histogram", "weights", weights)
    if weights.shape != x.shape:
        raise ValueError(
            f"histogram: `weights` must have the shape of `x`, got {weights.shape} and {x.shape}."
        )
    if not jnp.issubdtype(weights.dtype, jnp.floating):
        weights = order.at_least_32_bits(weights)
    return _totals(x, bins, weights)


def _totals(x: Array, bins: Array, weights: Array) -> Array:
    return _tally(search(x, bins, ties="inside"), weights, size=bins.size + 1, rows=0)[1:-1]


def _count(x: Array, bins: Array) -> Array:
    """The counts, which one CPU takes a chunk at a time, so that its memory does not grow."""

    def at_once(x: Array) -> Array:
        return _totals(x, bins, jnp.ones_like(x, jnp.int32))

    def in_chunks(x: Array) -> Array:
        flat, (chunks, rest) = x.ravel(), divmod(x.size, size)

        def add(i: Array, counts: Array) -> Array:
            return counts + at_once(lax.dynamic_slice_in_dim(flat, rest + i * size, size))

        return lax.fori_loop(0, chunks, add, at_once(flat[:rest]))

    size = thresholds.HISTOGRAM_CHUNK
    if (
        not extend.mesh_of(x).empty
        or not isinstance(x.size * bins.size, int)
        or x.size <= 2 * size
        or bins.size > size // 8
    ):
        return at_once(x)
    return lax.platform_dependent(x, cpu=in_chunks, default=at_once)


@extend.public("x", "bins")
def _discretize(x: ArrayLike, bins: ArrayLike, output: Encoding) -> Array:
    x, bins = operands("discretize", x, "bins", bins)
    extend.check_choice("discretize", "output", output, get_args(Encoding))
    if bins.ndim != 1 and (bins.ndim != 2 or bins.shape[:1] != x.shape[-1:]):
        raise ValueError(
            "discretize: `bins` must be one row of edges, or a row for each feature in the last "
            f"axis of `x`, got shapes {bins.shape} and {x.shape}."
        )
    indices = search(x, bins, ties="above", along=(x.ndim - 1,) if bins.ndim == 2 else ())
    if output == "int":
        return indices

    indices, size = jnp.atleast_1d(indices), bins.shape[-1] + 1
    check_count("discretize", "the bins of an encoding", size)
    if output == "one_hot":
        if indices.ndim > 1 and indices.shape[-1] == 1:
            indices = indices.squeeze(-1)
        return jax.nn.one_hot(indices, size, dtype=jnp.float32)
    if indices.ndim > 2:
        indices = jnp.moveaxis(indices, 1, -1)
    for length in indices.shape:
        check_count("discretize", "the values along an axis of `x`", length)
    counts = _tally(indices, jnp.ones_like(indices), size=size, rows=indices.ndim - 1)
    return (counts if output == "count" else counts > 0).astype(jnp.float32)


def _tally(indices: Array, weights: Array, *, size: int, rows: int) -> Array:
    """The total weight at each index below `size`, over all but the first `rows` axes."""
    shape = (*indices.shape[:rows], size)
    return scatter_nd(indices[..., None], weights, shape, batch_dims=rows, wrap_negative=False)
