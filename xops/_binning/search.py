"""Finding where values fall among sorted edges."""

import weakref
from functools import partial
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xops import extend
from xops._binning import order
from xops._compiler import thresholds
from xops._indexing.arguments import check_count
from xops.extend import ArrayLike
from xops.extend._sharding import in_even_shares
from xops.typing import Side

# A JAX array never changes, so it is fetched and checked once: {(id, may_fall): array}.
_ordered: weakref.WeakValueDictionary[tuple[int, bool], Array] = weakref.WeakValueDictionary()


def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Array:
    """The index `i` of the bin that holds each value: `bins[i-1] <= x < bins[i]`.

    For falling bins it is `bins[i-1] > x >= bins[i]`, as in NumPy. NaN counts as larger than
    any number, in `x` and in `bins`. Different dtypes compare by exact value. There is no
    gradient: see `xops_grad.soft_digitize`.

    Args:
        x: Real array of any shape.
        bins: Monotonic edges, of shape `(n,)`. Their order is checked unless they are traced.
        right: Whether a value on an edge belongs to the bin of smaller values, not of larger.

    Returns:
        int32 indices from 0 to `n`, with the shape of `x`.

    Examples:
        >>> xops.digitize([0.2, 1.0, 6.4, np.nan], [0, 1, 2.5])
        Array([1, 2, 3, 3], dtype=int32)
        >>> xops.digitize(16777219, [16777220.0])  # In float32 the two would be equal.
        Array(0, dtype=int32)
    """
    indices = _digitize(x, bins, right)
    check_values("digitize", "bins", bins)
    return indices


def searchsorted(table: ArrayLike, x: ArrayLike, side: Side = "left") -> Array:
    """Where to insert each value to keep its row sorted: `table[..., i-1] < x <= table[..., i]`.

    NaN sorts last, and different dtypes compare by exact value. There is no gradient.

    Args:
        table: Rising rows, of shape `(..., n)`. Their order is checked unless they are traced.
        x: Shape `(..., m)`, a row for each row of `table`. Any shape if `table` is one row.
        side: `"left"` inserts before equal entries, and `"right"` after them.

    Returns:
        int32 indices from 0 to `n`, with the shape of `x`.

    Examples:
        >>> xops.searchsorted([[1, 3, 5], [2, 4, 6]], [[3, 9], [3, 4]], side="right")
        Array([[2, 3],
               [1, 2]], dtype=int32)
    """
    indices = _searchsorted(table, x, side)
    check_values("searchsorted", "table", table, may_fall=False)
    return indices


@extend.public("x", "bins")
def _digitize(x: ArrayLike, bins: ArrayLike, right: bool) -> Array:
    x, bins = operands("digitize", x, "bins", bins)
    extend.check_choice("digitize", "right", right, (False, True))
    if bins.ndim != 1:
        raise ValueError(
            f"digitize: `bins` must have one axis, got shape {bins.shape}. For a row of edges "
            "for each feature, use `discretize`."
        )
    return search(x, bins, ties="below" if right else "above")


@extend.public("table", "x")
def _searchsorted(table: ArrayLike, x: ArrayLike, side: Side) -> Array:
    x, table = operands("searchsorted", x, "table", table)
    extend.check_choice("searchsorted", "side", side, get_args(Side))
    if table.ndim == 0 or (table.ndim > 1 and table.shape[:-1] != x.shape[:-1]):
        raise ValueError(
            "searchsorted: `table` must be one row, or have a row for each row of `x`, got "
            f"shapes {table.shape} and {x.shape}. Give both the same leading axes."
        )
    ties = "below" if side == "left" else "above"
    return search(x, table, ties=ties, along=tuple(range(table.ndim - 1)), may_fall=False)


def operands(op: str, x: ArrayLike, name: str, edges: ArrayLike) -> tuple[Array, Array]:
    """Values and edges as real arrays, each in its own dtype."""
    x, edges = jnp.asarray(x), jnp.asarray(edges)
    extend.check_real(op, "x", x)
    extend.check_real(op, name, edges)
    for length in edges.shape:
        check_count(op, f"the entries along an axis of `{name}`", length)
    return x, edges


def check_values(op: str, name: str, edges: ArrayLike, *, may_fall: bool = True) -> None:
    """Raise if known `edges` are out of order."""
    if (id(edges), may_fall) in _ordered or (values := extend.known(edges)) is None:
        return
    if not (values[..., :-1] <= values[..., 1:]).all():
        _check_order(op, name, values, may_fall)
    if isinstance(edges, Array):
        _ordered[id(edges), may_fall] = edges


def _check_order(op: str, name: str, edges: np.ndarray, may_fall: bool) -> None:
    left, right = edges[..., :-1], edges[..., 1:]
    rises, falls = (left <= right) | (right != right), (left >= right) | (left != left)
    falling = may_fall & ~(edges[..., :1] <= edges[..., -1:]) & (right == right)[..., -1:]
    wrong = ~np.where(falling, falls, rises)
    if wrong.any():
        index = tuple(np.argwhere(wrong)[0].tolist())
        raise ValueError(
            f"{op}: `{name}` must be {'monotonic' if may_fall else 'in rising order'}, got "
            f"{left[index]!s} at {list(index)} and then {right[index]!s}. Sort it."
        )


def _search(
    x: Array,
    edges: Array,
    *,
    ties: str,
    along: tuple[int, ...] = (),
    may_fall: bool = True,
    loop: bool = False,
) -> Array:
    """The bin of each value.

    Args:
        x: The values.
        edges: Monotonic along the last axis.
        ties: A value on an edge joins the values `"above"` or `"below"` it. `"inside"` is
            `"above"` for all but the highest edge.
        along: The axes of `x`, in rising order, that the leading axes of `edges` go with.
        may_fall: Whether to look for falling edges.
        loop: Whether the steps of a search for few values may be a loop.
    """
    if along:
        rest = tuple(axis - 1 for axis in along[1:])
        row = partial(_search, ties=ties, along=rest, may_fall=may_fall, loop=loop)
        return jax.vmap(row, (along[0], 0), along[0])(x, edges)
    (n,) = edges.shape
    if n == 0:
        return jnp.zeros(x.shape, jnp.int32)

    falling = order.key(edges[0]) > order.key(edges[-1]) if may_fall else False

    def is_inclusive(place: Array) -> Array | bool:
        return place < n - 1 if ties == "inside" else ties == "above"

    if n > thresholds.SHORT_TABLE and isinstance(x.size, int) and 8 * x.size < n:
        # Few values read only the edges that they are compared with, and prepare no others.
        def halve(passed: Array, step: Array) -> tuple[Array, None]:
            place = passed + step - 1
            pivots = edges.at[jnp.where(falling, n - 1 - place, place)].get(mode="clip")
            keys, limits, always = order.comparable(x, pivots, is_inclusive(place))
            is_past = keys > limits if always is None else (keys > limits) | always
            return jnp.where(is_past & (place < n), place + 1, passed), None

        steps = jnp.asarray(2 ** np.arange(n.bit_length())[::-1], jnp.int32)
        passed = lax.scan(halve, jnp.zeros(x.shape, jnp.int32), steps, unroll=not loop)[0]
    else:
        rising = jnp.where(falling, edges[::-1], edges)
        keys, limits, always = order.comparable(x, rising, is_inclusive(lax.iota(jnp.int32, n)))
        passed = _count_below(keys, extend.materialize(limits))
        if always is not None:
            passed = jnp.maximum(passed, always.sum(dtype=jnp.int32))
    return jnp.where(falling, n - passed, passed)


def _count_below(keys: Array, limits: Array) -> Array:
    """How many of the sorted limits are below each key, without a branch or a loop.

    Adding up comparisons with fixed limits, which vectorizes, finds the answer in a short
    table, and a sixteenth of a long one. Each halving of that block then takes one gather. Every
    level has a table of its own, so the compiler can see that the index is in range.
    """
    (n,) = limits.shape
    block = 1 if n <= thresholds.SHORT_TABLE else 1 << n.bit_length() - 4
    if block > 1:
        highest = np.array(np.iinfo(limits.dtype).max, limits.dtype)
        limits = jnp.pad(limits, (0, 16 * block - 1 - n), constant_values=highest)
    fixed = extend.materialize(limits[block - 1 :: block])
    index = sum((keys > fixed[i]).astype(jnp.uint32) for i in range(len(fixed)))
    while block > 1:
        pivots = extend.materialize(limits[block // 2 - 1 :: block])
        pivot = pivots.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        index, block = 2 * index + (keys > pivot).astype(jnp.uint32), block // 2
    return jnp.asarray(index, jnp.int32)


def _search_on_cpu(x: Array, edges: Array, **params: Any) -> Array:
    def find(x: Array) -> Array:
        return _search(x, edges, loop=True, **params)

    return find(x) if params.get("along") else in_even_shares(find, x)


search = extend.Op("search", _search)
search.def_lowering("cpu")(_search_on_cpu)
search.def_shape(lambda x, edges, **_: jnp.zeros(x.shape, jnp.int32))
