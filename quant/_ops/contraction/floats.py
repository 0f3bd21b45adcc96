"""The product of floats with a quantized operand, whose codes are read as they are needed.

Each function takes `x` of shape `(*batch, groups, *rows, terms)` and `codes` of shape
`(*batch, groups, columns, terms)`, and gives `(*batch, *rows, columns)` in at least float32.
"""

from functools import reduce
from math import ceil, prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._compiler import thresholds
from quant._ops.contraction.matrices import Codes
from xops.extend import materialize


def multiply_floats(x: Array, codes: Codes, **_: bool) -> Array:
    """One product, inside whose kernel an accelerator converts the codes."""
    halves = x.dtype in (jnp.bfloat16, jnp.float16) and codes.values.dtype != np.int16
    if not halves or codes.scale.shape[-3] != 1:
        return _contract(_widen(x), _real(codes).astype(_widen(x).dtype))
    # Half precision holds the difference of two 8-bit codes exactly.
    steps = codes.values.astype(x.dtype) - codes.zero_point.astype(x.dtype)
    rows = range(codes.values.ndim - 3, x.ndim - 2)
    return _contract(x, steps) * jnp.expand_dims(codes.scale[..., 0, :, 0], tuple(rows))


def multiply_floats_on_cpu(x: Array, codes: Codes, *, terms_last: bool, on_mesh: bool) -> Array:
    """A CPU's product would store all the real values first, which takes longer than it does.

    `terms_last` says whether the summed axis is the last in memory.
    """
    x, (groups, columns, terms) = _widen(x), codes.values.shape[-3:]
    size, rows = codes.values.size, prod(x.shape[codes.values.ndim - 2 : -1])
    if not isinstance(size * rows, int) or size <= thresholds.SMALL_MATRIX or on_mesh:
        return _contract(x, _real(codes).astype(x.dtype))
    if codes.values.ndim == 3 and 0 < rows <= thresholds.FUSED_ROWS:
        flat = x.reshape(groups, rows, terms).swapaxes(0, 1)
        shape = (*x.shape[1:-1], columns)
        if not terms_last and _divisor(terms, 8) >= 4:
            return _down_columns(flat, codes).reshape(shape)
        if terms_last and _divisor(terms, 32) >= 8:
            return _along_rows(flat, codes).reshape(shape)
    return _by_columns(x, codes)


def _by_columns(x: Array, codes: Codes) -> Array:
    """A loop over some columns at a time, of which the last may overlap those before."""
    columns, size = codes.values.shape[-2], codes.values.size
    width = ceil(columns / max(ceil(4 * size / thresholds.COLUMN_BYTES), 4))

    def step(i: Array, result: Array) -> Array:
        first = jnp.minimum(i * width, columns - width)

        def some(leaf: Array) -> Array:
            return leaf if leaf.shape[-2] == 1 else lax.dynamic_slice_in_dim(leaf, first, width, -2)

        part = _contract(x, _real(jax.tree.map(some, codes)).astype(x.dtype))
        return lax.dynamic_update_slice_in_dim(result, part, first, -1)

    rank = codes.values.ndim - 3
    result = jnp.zeros((*x.shape[:rank], *x.shape[rank + 1 : -1], columns), x.dtype)
    return lax.fori_loop(np.int32(0), np.int32(ceil(columns / width)), step, result)


def _down_columns(x: Array, codes: Codes) -> Array:
    """For `x` of shape `(rows, groups, terms)`: one loop that adds a few terms, then a sum."""
    groups, columns, terms = codes.values.shape
    unroll = _divisor(terms, 8)
    x = x.reshape(len(x), groups, terms // unroll, unroll, 1)
    values, *params = (leaf.swapaxes(1, 2) for leaf in codes)
    planes, results = _planes(values), []
    for i, plane in enumerate(planes):
        plane = plane.reshape(groups, terms // unroll, unroll, -1)
        own = [leaf[..., i :: len(planes)] if leaf.shape[-1] > 1 else leaf for leaf in params]
        own = [materialize(leaf) for leaf in own]
        products = [x[:, :, :, j] * _real(Codes(plane[:, :, j], *own))[None] for j in range(unroll)]
        results.append(materialize(reduce(lax.add, products)).sum((1, 2)))
    return jnp.stack(results, -1).reshape(len(x), columns)


def _along_rows(x: Array, codes: Codes) -> Array:
    """For `x` of shape `(rows, groups, terms)`: one loop that adds a few vectors, then a sum."""
    groups, columns, terms = codes.values.shape
    lanes = _divisor(terms, 32)
    vectors = groups * terms // lanes
    unroll = _divisor(vectors, 16)

    def by_vector(leaf: Array) -> Array:
        leaf = leaf.swapaxes(0, 1)
        if leaf.shape[1] == 1:
            return jnp.broadcast_to(leaf[..., None], (len(leaf), 1, unroll, 1))
        return materialize(jnp.repeat(leaf, terms // lanes, 1)).reshape(len(leaf), -1, unroll, 1)

    scale, zero_point = by_vector(codes.scale), by_vector(codes.zero_point)
    planes, products = _planes(codes.values.swapaxes(0, 1).reshape(columns, -1, unroll, lanes)), []
    for i, plane in enumerate(planes):
        own = materialize(x.reshape(len(x), 1, -1, unroll, lanes)[..., i :: len(planes)])
        for j in range(unroll):
            part = Codes(plane[:, :, j], scale[:, :, j], zero_point[:, :, j])
            products.append(own[:, :, :, j] * _real(part)[None])
    return materialize(reduce(lax.add, products)).sum((2, 3))


def _planes(values: Array) -> list[Array]:
    """The codes, or the even and the odd int4 ones: a CPU reads those faster from whole bytes."""
    if values.dtype != jnp.int4 or values.shape[-1] % 2:
        return [values]
    pairs = values.reshape(*values.shape[:-1], -1, 2)
    packed = lax.bitcast_convert_type(pairs, jnp.int8).astype(jnp.int32)
    return [packed << 28 >> 28, packed >> 4]


def _divisor(size: int, most: int) -> int:
    """The largest divisor of `size` up to `most`."""
    return max(n for n in range(1, most + 1) if size % n == 0)


def _real(codes: Codes) -> Array:
    steps = codes.values.astype(jnp.float32) - codes.zero_point.astype(jnp.float32)
    return steps * codes.scale


def _widen(x: Array) -> Array:
    return x if x.dtype == np.float64 else x.astype(jnp.float32)


def _contract(x: Array, weights: Array) -> Array:
    rank = weights.ndim - 3
    x, weights = jnp.moveaxis(x, rank, -2), jnp.moveaxis(weights, rank, -2)
    x, weights = (y.reshape(*y.shape[:-2], prod(y.shape[-2:])) for y in (x, weights))
    batch = tuple(range(rank))
    axes = ((x.ndim - 1,), (weights.ndim - 1,)), (batch, batch)
    return lax.dot_general(x, weights, axes, lax.Precision.HIGHEST, _widen(x).dtype)
