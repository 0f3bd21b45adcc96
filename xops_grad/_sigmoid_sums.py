"""Sums of sigmoids over all pairs of a value and an edge, with no array of those pairs.

Two ops, one summing over the edges and one over the values, are each other's transpose. Every
derivative of either is made of the same two ops, applied to a derivative of the sigmoid.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from xops import extend

Orders = tuple[int, int]  # How often the sigmoid is differentiated in the gap and in the slope.

_UNROLL = 32  # The sigmoids that a loop adds in one pass over the values.
_BLOCK = 1024  # The most terms that a loop adds in a row: in float32 they drift by under 1e-4.


def _sigmoid(gap: Array, slope: Array, orders: Orders) -> Array:
    """A derivative of `sigmoid(gap * slope)`."""
    in_gap, in_slope = orders
    if in_gap:
        lower = partial(_sigmoid, slope=slope, orders=(in_gap - 1, in_slope))
        return jax.jvp(lower, (gap,), (jnp.ones_like(gap),))[1]
    if in_slope:
        lower = partial(_sigmoid, gap, orders=(0, in_slope - 1))
        return jax.jvp(lower, (slope,), (jnp.ones_like(slope),))[1]
    return lax.logistic(gap * slope)


def _fused(f: Callable[..., Array], *columns: Array) -> Array:
    """`f` for each edge. Accelerators fuse this into the sum that follows, or that `f` holds."""
    return jax.vmap(f)(*columns)


def _unshared(
    body: Callable[..., Array], x: Array, edges: Array, slope: Array, *weights: Array, **params: Any
) -> Array:
    """`body` behind a barrier, since XLA stores the sigmoids if it sees two sums share them.

    It also merges barriers that are equal, so the slope goes through beside the `orders` and the
    first of the `weights`.
    """
    marks = [w[(slice(1),) * w.ndim].ravel().astype(slope.dtype) for w in weights]
    marked = jnp.concatenate([jnp.array([slope, *params.get("orders", ())], slope.dtype), *marks])
    return body(x, edges, lax.optimization_barrier(marked)[0], *weights, **params)


def _in_turn(f: Callable[..., Array], *columns: Array) -> Array:
    """`f` for each edge in a loop, since the CPU would store all that a sum is about to add."""
    return lax.map(lambda row: f(*row), columns)


def _over_edges(x: Array, edges: Array, slope: Array, weights: Array, *, orders: Orders) -> Array:
    """`out[i] = sum(weights[j] * sigmoid((x[i] - edges[j]) * slope) for j in range(n))`."""
    return _fused(lambda edge, w: w * _sigmoid(x - edge, slope, orders), edges, weights).sum(0)


def _over_edges_in_turn(
    x: Array, edges: Array, slope: Array, weights: Array, *, orders: Orders
) -> Array:
    """`_over_edges` as a loop. A long one adds up the sums of blocks, so as not to drift."""
    padding = extend.even_length(x.size) - x.size
    if padding != 0 and not extend.may_be_split(x):
        flat = jnp.pad(x.ravel(), (0, padding))
        sums = _over_edges_in_turn(extend.materialize(flat), edges, slope, weights, orders=orders)
        return extend.materialize(sums)[: x.size].reshape(x.shape)

    def total(edges: Array, weights: Array) -> Array:
        if edges.ndim == 0:
            return weights * _sigmoid(x - edges, slope, orders)

        def add(so_far: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
            return so_far + total(*block), None

        unroll = _UNROLL if edges.ndim == 1 else 1
        return lax.scan(add, jnp.zeros_like(x), (edges, weights), unroll=unroll)[0]

    while isinstance(edges.shape[0], int) and len(edges) > _BLOCK:
        edges, weights = _in_blocks(edges, mode="edge"), _in_blocks(weights, mode="constant")
    return total(edges, weights)


def _in_blocks(x: Array, mode: str) -> Array:
    """Split the first axis into even blocks of at most `_BLOCK`, padding its end by `mode`."""
    blocks = math.ceil(len(x) / _BLOCK)
    size = math.ceil(len(x) / blocks)
    padding = [(0, blocks * size - len(x))] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding, mode).reshape(blocks, size, *x.shape[1:])


def _over_values(
    each: Any, x: Array, edges: Array, slope: Array, weights: Array, *, orders: Orders
) -> Array:
    """`out[j] = sum(weights * sigmoid((x - edges[j]) * slope))`."""
    return each(lambda edge: (weights * _sigmoid(x - edge, slope, orders)).sum(), edges)


def _between_edges(each: Any, x: Array, edges: Array, slope: Array) -> Array:
    """Each sigmoid less the next, summed over the values."""

    def count(start: Array, stop: Array) -> Array:
        # As a product, the difference keeps its digits however close the two sigmoids are.
        inside = lax.logistic((x - start) * slope) * lax.logistic((stop - x) * slope)
        return inside.sum() * -jnp.expm1((start - stop) * slope)

    return each(count, edges[:-1], edges[1:])


def _sum_over_values(name: str, body: Callable[..., Array]) -> extend.Op:
    op = extend.Op(name, partial(_unshared, partial(body, _fused)))
    op.def_lowering("cpu")(partial(body, _in_turn))
    op.def_sharding(lambda *_, **__: PartitionSpec())
    return op


over_values = _sum_over_values("sigmoids_over_values", _over_values)
between_edges = _sum_over_values("sigmoids_between_edges", _between_edges)


def _jvp(op: extend.Op, operands: Sequence[Array], tangents: Any, *, orders: Orders) -> Any:
    (x, edges, slope, weights), (dx, dedges, dslope, dweights) = operands, tangents
    in_gap, in_slope = (orders[0] + 1, orders[1]), (orders[0], orders[1] + 1)
    total = partial(op, x, edges, slope)
    summed, kept = (dx, dedges) if op is over_values else (dedges, dx)
    sign = -1 if op is over_values else 1  # The gap grows with the value and shrinks with the edge.

    terms = []
    if kept is not None:
        terms.append(kept * (sign * total(weights, orders=in_gap)))
    if summed is not None:
        terms.append(total(summed * (-sign * weights), orders=in_gap))
    if dslope is not None:
        terms.append(dslope * total(weights, orders=in_slope))
    if dweights is not None:
        terms.append(total(dweights, orders=orders))
    return total(weights, orders=orders), sum(terms[1:], terms[0])


def _transpose(partner: extend.Op, cotangent: Array, *operands: Any, orders: Orders) -> Array:
    return partner(*operands[:3], cotangent, orders=orders)


@between_edges.def_jvp
def _between_edges_jvp(operands: Sequence[Array], tangents: Any) -> Any:
    operands_, tangents_ = (*operands, jnp.ones_like(operands[0])), (*tangents, None)
    past = _jvp(over_values, operands_, tangents_, orders=(0, 0))[1]
    return between_edges(*operands), past[:-1] - past[1:]


def _sum_over_edges(name: str) -> extend.Op:
    op = extend.Op(name, partial(_unshared, _over_edges))
    op.def_lowering("cpu")(_over_edges_in_turn)
    op.def_jvp(partial(_jvp, op))
    op.def_transpose(3)(partial(_transpose, over_values))
    return op


over_edges = _sum_over_edges("sigmoids_over_edges")
_over_own_edges = _sum_over_edges("sigmoids_over_own_edges")
over_values.def_jvp(partial(_jvp, over_values))
over_values.def_transpose(3)(partial(_transpose, over_edges))


@over_edges.def_batch
def _over_edges_batch(operands: Sequence[Array], mapped: Sequence[bool], *, orders: Orders) -> Any:
    # A batch that shares its edges is only more values. Mapped as such, it would first find the
    # gradient of the edges for each of them.
    if not any(mapped[1:]):
        return over_edges(*operands, orders=orders)
    axes = [0 if is_mapped else None for is_mapped in mapped]
    return jax.vmap(partial(_over_own_edges, orders=orders), axes)(*operands)
