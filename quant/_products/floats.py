"""A CPU's product of floats with a quantized operand, whose codes are read as they are needed.

Each function takes `x` of shape `(*batch, groups, *rows, terms)` and `codes` of shape
`(*batch, groups, columns, terms)`, and gives `(*batch, *rows, columns)` in at least float32.
"""

from math import ceil, prod

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._compiler import thresholds
from quant._products import streaming
from quant._products.float_matmul import sum_in_blocks
from quant._products.matrices import Codes, wide


def multiply_floats_on_cpu(x: Array, codes: Codes, *, terms_last: bool, on_mesh: bool) -> Array:
    """A CPU's product would store all the real values first, which takes longer than it does.

    `terms_last` says whether the summed axis is the last in memory.
    """
    x, size = x.astype(wide(x.dtype)), codes.values.size
    if not isinstance(size * x.size, int) or size <= thresholds.SMALL_MATRIX or on_mesh:
        return _contract(x, _as_stored(codes, terms_last).real(), terms_last)
    if streaming.suits(x, codes, terms_last):
        return streaming.multiply(x, codes, lambda part: part.real().astype(x.dtype), terms_last)
    return _by_columns(x, _as_stored(codes, terms_last), terms_last)


def _as_stored(codes: Codes, terms_last: bool) -> Codes:
    """The codes in memory's order, which ends in `(columns, groups, terms)` or in `(groups, terms,
    columns)`. A loop would otherwise start with a copy."""
    return Codes(*(leaf.swapaxes(-2, -3 if terms_last else -1) for leaf in codes))


def _by_columns(x: Array, stored: Codes, terms_last: bool) -> Array:
    """A loop over some columns at a time, of which the last may overlap those before."""
    axis = -3 if terms_last else -1
    columns = stored.values.shape[axis]
    width = ceil(columns / max(ceil(4 * stored.values.size / thresholds.COLUMN_BYTES), 4))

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
        part = _contract(x, codes.real(), terms_last)
        return lax.dynamic_update_slice_in_dim(result, part, first, -1)

    rank = stored.values.ndim - 3
    result = jnp.zeros((*x.shape[:rank], *x.shape[rank + 1 : -1], columns), x.dtype)
    return lax.fori_loop(np.int32(0), np.int32(ceil(columns / width)), step, result)


def _contract(x: Array, weights: Array, terms_last: bool) -> Array:
    """The product with real weights that are laid out `_as_stored`."""
    rank = weights.ndim - 3
    summed = rank + terms_last
    shape = weights.shape
    weights = weights.reshape(
        *shape[:summed], prod(shape[summed : summed + 2]), *shape[summed + 2 :]
    )
    x = jnp.moveaxis(x, rank, -2)
    x = x.reshape(*x.shape[:-2], weights.shape[summed])
    return sum_in_blocks(x, weights.astype(x.dtype), summed, rank)
