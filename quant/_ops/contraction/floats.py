"""The product of floats with a quantized operand, whose codes are read as they are needed.

Each function takes `x` of shape `(*batch, groups, *rows, terms)` and `codes` of shape
`(*batch, groups, columns, terms)`, and gives `(*batch, *rows, columns)` in at least float32.
"""

from math import ceil, prod

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._compiler import thresholds
from quant._ops.contraction import streaming
from quant._ops.contraction.matrices import Codes


def multiply_floats(x: Array, codes: Codes, *, terms_last: bool, on_mesh: bool) -> Array:
    """On an accelerator, whose products convert codes as they read them, but do no more to them."""
    groups, terms = codes.values.shape[-3], codes.values.shape[-1]
    rows = prod(x.shape[codes.values.ndim - 2 : -1])
    few_sums = groups == 1 or (isinstance(rows * terms, int) and 4 * rows <= terms)
    if few_sums:
        if rows == 1 and groups > 1:  # XLA would store the floats for a batch of lone rows.
            return _scaled_afterwards(lax.optimization_barrier(jnp.stack([x, x], -2)), codes)[
                ..., 0, :
            ]
        return _scaled_afterwards(x, codes)
    stored, size = _as_stored(codes, terms_last), codes.values.size
    if not isinstance(size, int) or 4 * size <= thresholds.GPU_BAND_BYTES or on_mesh:
        return _contract(_widen(x), _real(stored), terms_last)
    return _by_columns(_widen(x), stored, terms_last, thresholds.GPU_BAND_BYTES)


def _scaled_afterwards(x: Array, codes: Codes) -> Array:
    """The product with the bare codes for each group, to which the parameters then apply."""
    holds_codes = x.dtype in (jnp.bfloat16, jnp.float16) and codes.values.dtype != np.int16
    x, wide, rank = x if holds_codes else _widen(x), _widen(x), codes.values.ndim - 2
    leading, rows = tuple(range(rank)), tuple(range(rank, x.ndim - 1))
    axes = ((x.ndim - 1,), (rank + 1,)), (leading, leading)
    sums = lax.dot_general(x, codes.values.astype(x.dtype), axes, lax.Precision.HIGHEST, wide.dtype)
    scale, zero_point = (jnp.expand_dims(p[..., 0], rows).astype(wide.dtype) for p in codes[1:])
    offsets = jnp.where(zero_point == 0, 0, zero_point * wide.sum(-1, keepdims=True))
    return ((sums - offsets) * scale).sum(rank - 1)


def multiply_floats_on_cpu(x: Array, codes: Codes, *, terms_last: bool, on_mesh: bool) -> Array:
    """A CPU's product would store all the real values first, which takes longer than it does.

    `terms_last` says whether the summed axis is the last in memory.
    """
    x, size = _widen(x), codes.values.size
    if not isinstance(size * x.size, int) or size <= thresholds.SMALL_MATRIX or on_mesh:
        return _contract(x, _real(_as_stored(codes, terms_last)), terms_last)
    if streaming.suits(x, codes, terms_last):
        return streaming.multiply(x, codes, lambda part: _real(part).astype(x.dtype), terms_last)
    return _by_columns(x, _as_stored(codes, terms_last), terms_last, thresholds.COLUMN_BYTES)


def _as_stored(codes: Codes, terms_last: bool) -> Codes:
    """The codes in memory's order, which ends in `(columns, groups, terms)` or in `(groups, terms,
    columns)`. A loop would otherwise start with a copy."""
    return Codes(*(leaf.swapaxes(-2, -3 if terms_last else -1) for leaf in codes))


def _by_columns(x: Array, stored: Codes, terms_last: bool, most_bytes: int) -> Array:
    """A loop over some columns at a time, of which the last may overlap those before."""
    axis = -3 if terms_last else -1
    columns = stored.values.shape[axis]
    width = ceil(columns / max(ceil(4 * stored.values.size / most_bytes), 4))

    # With an axis for a lone group, XLA could give the loop another layout, at the cost of a copy.
    shape = stored.values.shape
    flat = stored.values.reshape(*shape[:-2], -1) if terms_last else stored.values

    def step(i: Array, result: Array) -> Array:
        first = jnp.minimum(i * width, columns - width)

        def some(leaf: Array, axis: int) -> Array:
            shared = leaf.shape[axis] == 1
            return leaf if shared else lax.dynamic_slice_in_dim(leaf, first, width, axis)

        values = (
            some(flat, -2).reshape(*shape[:-3], -1, *shape[-2:]) if terms_last else some(flat, -1)
        )
        codes = Codes(values, some(stored.scale, axis), some(stored.zero_point, axis))
        part = _contract(x, _real(codes), terms_last)
        return lax.dynamic_update_slice_in_dim(result, part, first, -1)

    rank = stored.values.ndim - 3
    result = jnp.zeros((*x.shape[:rank], *x.shape[rank + 1 : -1], columns), x.dtype)
    return lax.fori_loop(np.int32(0), np.int32(ceil(columns / width)), step, result)


def _real(codes: Codes) -> Array:
    steps = codes.values.astype(jnp.float32) - codes.zero_point.astype(jnp.float32)
    return steps * codes.scale


def _widen(x: Array) -> Array:
    return x if x.dtype == np.float64 else x.astype(jnp.float32)


def _contract(x: Array, weights: Array, terms_last: bool) -> Array:
    """The product with real weights that are laid out `_as_stored`."""
    rank = weights.ndim - 3
    summed = rank + terms_last
    shape = weights.shape
    weights = weights.reshape(
        *shape[:summed], prod(shape[summed : summed + 2]), *shape[summed + 2 :]
    )
    x = jnp.moveaxis(x, rank, -2)
    x, batch = x.reshape(*x.shape[:-2], weights.shape[summed]), tuple(range(rank))
    axes = ((x.ndim - 1,), (summed,)), (batch, batch)
    return lax.dot_general(x, weights.astype(x.dtype), axes, lax.Precision.HIGHEST, _widen(x).dtype)
