"""The product of two quantized operands: exact sums of integers, scaled afterwards."""

from collections.abc import Sequence
from itertools import product
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._compiler import thresholds
from quant._numerics import AnyArray
from quant._products import streaming
from quant._products.integer_matmul import multiply
from quant._products.matrices import Codes
from quant._tensor.formats import format_of


def multiply_codes(a: Codes, b: Codes, offsets: Sequence[bool], **_: bool) -> Array:
    """The float32 product, of shape `(*batch, *rows, columns)`.

    Args:
        a: Of shape `(*batch, groups, *rows, terms)`, with at least one axis of rows.
        b: Of shape `(*batch, groups, columns, terms)`.
        offsets: Whether each side may have a zero point other than 0.
    """
    axis = b.values.ndim - 3
    if a.values.shape[axis] != 1:
        return _scaled_totals(a, b, offsets).sum(axis)
    # With an axis for the one group, XLA would copy a transposed operand.
    a, b = jax.tree.map(lambda x: x.squeeze(axis), (a, b))
    return _scaled_totals(a, b, offsets)


def multiply_codes_on_cpu(
    a: Codes, b: Codes, offsets: Sequence[bool], *, terms_last: bool, on_mesh: bool
) -> Array:
    """`multiply_codes`, in which a lone row of bytes reads the other codes as they lie."""
    are_bytes = all(format_of(x.values.dtype).bits <= 8 for x in (a, b))
    one_row = a.values.size == a.values.shape[-1]
    if on_mesh or not (are_bytes and one_row and streaming.suits(a.values, b, terms_last)):
        return _group_by_group(a, b, offsets)
    total = streaming.multiply(_steps(a), b, _steps, terms_last)
    return scaled(
        total.astype(jnp.float32), a.scale.reshape(()), b.scale.ravel()[(None,) * (total.ndim - 1)]
    )


def _group_by_group(a: Codes, b: Codes, offsets: Sequence[bool]) -> Array:
    """`multiply_codes`, in a loop over the groups if their sums would take much memory."""
    axis = b.values.ndim - 3
    groups, size = a.values.shape[axis], prod(a.values.shape[:-1]) * b.values.shape[-2]
    if groups == 1 or not isinstance(size, int) or 4 * size <= thresholds.GROUP_BYTES:
        return multiply_codes(a, b, offsets)

    def add_group(i: Array, total: Array) -> Array:
        def group(x: Array) -> Array:
            return x if x.shape[axis] == 1 else lax.dynamic_slice_in_dim(x, i, 1, axis)

        part = _scaled_totals(jax.tree.map(group, a), jax.tree.map(group, b), offsets)
        return total + part.squeeze(axis)

    shape = (*a.values.shape[:axis], *a.values.shape[axis + 1 : -1], b.values.shape[-2])
    return lax.fori_loop(np.int32(0), np.int32(groups), add_group, jnp.zeros(shape, jnp.float32))


def _steps(codes: Codes) -> Array:
    return codes.values.astype(jnp.int32) - codes.zero_point


def scaled(total: Array, a: AnyArray, b: AnyArray) -> Array:
    """`total` times two scales, in the order in which no step under- or overflows too soon."""
    return total * jnp.minimum(a, b) * jnp.maximum(a, b)


def _scaled_totals(a: Codes, b: Codes, offsets: Sequence[bool]) -> Array:
    """The product within each group."""
    spare = tuple(range(b.values.ndim - 2, a.values.ndim - 2))
    b = Codes(*(jnp.expand_dims(x.swapaxes(-1, -2), spare) for x in b))
    totals = [
        (a_shift + b_shift, multiply(*a_byte, *b_byte))
        for (a_shift, *a_byte), (b_shift, *b_byte) in product(
            _bytes(a, offsets[0]), _bytes(b, offsets[1])
        )
    ]
    total = totals[0][1].astype(jnp.float32) if len(totals) == 1 else _join(totals)
    return scaled(total, a.scale, b.scale)


def _bytes(codes: Codes, offset: bool) -> list[tuple[int, Array, AnyArray]]:
    """The codes as one or two bytes, each with its shift and its own zero point."""
    values = codes.values
    zero_point = codes.zero_point if offset else np.zeros([1] * values.ndim, np.int32)
    if format_of(values.dtype).bits > 8:
        return [
            (8, (values >> 8).astype(jnp.int8), zero_point >> 8),
            (0, values.astype(jnp.uint8), zero_point & 255),
        ]
    return [(0, values.astype(format_of(values.dtype).unpacked_dtype), zero_point)]


def _join(totals: Sequence[tuple[int, Array]]) -> Array:
    """The sum of shifted int32 totals, rounded once. They may cancel, so it takes two words."""
    low = sum((total & (1 << 24 - shift) - 1) << shift for shift, total in totals)
    high = sum(total >> 24 - shift for shift, total in totals) + (low >> 24)
    return jnp.float32(high) * 2.0**24 + jnp.float32(low & (1 << 24) - 1)
