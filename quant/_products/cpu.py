"""A product with a quantized operand on a CPU, whose codes are read as they are needed.

A kernel takes a left side of shape `(*batch, groups, *rows, terms)` and codes of shape
`(*batch, groups, columns, terms)`, and gives `(*batch, *rows, columns)` in at least float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, starmap
from math import ceil, prod
from operator import itemgetter
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._compiler import thresholds, tricks
from quant._products.bands import divides, in_bands, sum_of_bands
from quant._products.float_matmul import sum_in_blocks
from quant._products.lowering import (
    Operand,
    Plan,
    as_matrices,
    free_shape,
    group_by_group,
    scaled,
    with_one_side_real,
    zeros_for,
)
from quant._products.matrices import Codes, arrange, shared_runs
from quant._tensor.formats import format_of, is_integer
from quant._tensor.params import QParams, map_leaves, with_block
from quant._tensor.qarray import QArray, assemble
from xops.extend import accumulator, in_turn, materialize

Decode: TypeAlias = Callable[[Codes], Array]
"""Gives what some codes stand for, in the dtype of the row."""

Factors: TypeAlias = Sequence[tuple[Array, Decode]]
"""Left sides, each with its own reading of the same codes. Their products are added up."""

_Product: TypeAlias = Callable[[Array, QArray], Array]

_LANES = 32
"""The most elements of a row of codes that a loop takes side by side."""


def multiply_on_cpu(a: Operand, b: QArray, plan: Plan) -> Array:
    """A `Multiply` for a CPU."""
    if isinstance(a, QArray) and not all(is_integer(q._params.dtype) for q in (a, b)):
        return with_one_side_real(multiply_on_cpu, a, b, plan)
    codes = format_of(b._params.dtype)

    def product(values: Array) -> Array:
        return _multiply_bits(a, assemble(codes.as_bits(values), b._params, None), plan)

    if _is_large(a, b, plan) and codes.bits >= 8:
        # XLA would take a scan's slice as it reads the codes, one by one, or as it transposes them.
        return in_turn(product, b.values)
    return product(b.values)


def _is_large(a: Operand, b: QArray, plan: Plan) -> bool:
    """Whether `b` has many codes, and all sizes are those of one device and known."""
    is_known = isinstance(a.size * b.size, int) and not plan.on_mesh
    return is_known and b.size > thresholds.SMALL_MATRIX


def _multiply_bits(a: Operand, b: QArray, plan: Plan) -> Array:
    """The product with codes `as_bits`. Floats meet the two halves of packed bytes in turn."""
    (a_axes, b_axes), last = plan.axes, b.ndim - 1

    def multiply(a: Operand, part: QArray, half: int | None = None, others: Factors = ()) -> Array:
        is_fused = _suits_few_rows(a, part, plan)

        def multiply_floats(x: Array, codes: Codes, **hints: bool) -> Array:
            factors: Factors = [(x, partial(_real, half)), *others]
            return _multiply_floats_on_cpu(factors, codes, is_fused, **hints)

        multiply_codes = partial(_multiply_codes_on_cpu, is_fused=is_fused)
        product = partial(as_matrices, multiply_codes, multiply_floats, plan=plan)
        if isinstance(a, QArray) or is_fused or not _needs_parts(a, b, plan):
            return product(a, part)
        most = min(thresholds.COLUMN_BYTES // 4, ceil(b.size / 4))
        return _in_parts(product, a, part, plan, ceil((1 + len(others)) * part.size / most))

    if isinstance(a, QArray) or plan.on_mesh or last in b_axes.batch or not _is_in_pairs(b):
        return multiply(a, b)
    low, high = _halves(b, a)
    if last not in b_axes.summed:
        columns = jnp.stack([multiply(a, low, 0), multiply(a, high, 1)], -1)
        return columns.reshape(*columns.shape[:-2], b.shape[-1])
    before = (slice(None),) * a_axes.summed[b_axes.summed.index(last)]
    even, odd = (a[(*before, slice(i, None, 2))] for i in range(2))
    if b._params.scale.shape[-1] == b.shape[-1]:  # The two codes of a byte have different scales.
        return multiply(even, low, 0) + multiply(odd, high, 1)
    odd = arrange(odd, a_axes, shared_runs(odd, high, a_axes.summed, b_axes.summed))
    return multiply(even, low, 0, [(odd, partial(_real, 1))])


def _suits_few_rows(a: Operand, b: QArray, plan: Plan) -> bool:
    """Whether `_multiply_few_rows` takes these operands, and is the fastest way."""
    a_axes, b_axes = plan.axes
    if b_axes.batch or not _is_large(a, b, plan):
        return False
    rows = prod(free_shape(a, a_axes))
    terms = prod(shared_runs(a, b, a_axes.summed, b_axes.summed))
    if b.ndim - 1 in b_axes.summed:
        return rows <= thresholds.FUSED_ROWS and _divisor(terms, _LANES) >= 8
    return rows == 1 and _divisor(terms, 8) >= 4


def _needs_parts(a: Operand, b: QArray, plan: Plan) -> bool:
    """Whether the real values of `b` would be many, and more than the result has."""
    has_columns = bool(plan.axes[1].free(b.ndim))
    return has_columns and _is_large(a, b, plan) and zeros_for(a, b, plan).size < b.size


def _in_parts(product: _Product, a: Array, b: QArray, plan: Plan, count: int) -> Array:
    """`product(a, b)`, in about `count` bands of `b`, so that few real weights exist at a time."""
    a_axes, b_axes = plan.axes
    free = b_axes.free(b.ndim)
    terms_last = b.ndim - 1 in b_axes.summed
    axis = max(free, key=lambda axis: b.shape[axis])
    is_tall = 0 in b_axes.summed and not terms_last and len(b) >= b.shape[axis]
    if is_tall and divides(b, 0, count):
        # Bands of so few columns would be short runs of memory.
        return sum_of_bands(product, a, a_axes.summed[b_axes.summed.index(0)], b, 0, count)
    width = ceil(b.shape[axis] / count)
    if width > thresholds.DOT_COLUMNS:
        width += -width % thresholds.DOT_COLUMNS
    result_axis = a.ndim - len(a_axes.summed) + free.index(axis)
    return in_bands(lambda band, _: product(a, band), b, axis, result_axis, width=width)


def _is_in_pairs(q: QArray) -> bool:
    """Whether `q` has many four-bit codes, in pairs along the last axis that share their block."""
    length = (q._params.block or (1,))[-1]
    is_large = isinstance(q.size, int) and q.size > thresholds.SMALL_MATRIX
    is_packed = format_of(q._params.dtype).bits == 4
    return is_packed and is_large and q.shape[-1] % 2 == 0 and (length == 1 or length % 2 == 0)


def _halves(q: QArray, other: Array) -> list[QArray]:
    """The bytes of `q`, with the parameters of the even codes and with those of the odd ones.

    A CPU reads bytes far faster than it reads four-bit codes. They wait for the `other` operand, so
    that those of every layer can use the same memory.
    """
    pairs = q.values.reshape(*q.shape[:-1], -1, 2)
    packed = materialize(tricks.made_after(other, lax.bitcast_convert_type(pairs, jnp.int8)))
    *others, length = q._params.block or (1,)

    def params(first: int) -> QParams:
        if length > 1:
            return with_block(q._params, (*others, length // 2))
        return map_leaves(lambda x: x[..., first::2] if x.shape[-1] > 1 else x, q._params)

    return [assemble(packed, params(first), None) for first in range(2)]


def _real(half: int | None, codes: Codes) -> Array:
    """The float32 values of codes that are held as bits, or in the low or high `half` of bytes."""
    return codes.format.steps_of_bits(codes.values, codes.zero_point, half) * codes.scale


def _multiply_floats_on_cpu(
    factors: Factors, codes: Codes, is_fused: bool, *, terms_last: bool, on_mesh: bool
) -> Array:
    """The product with floats. A few rows store no real weights, which would take longer than it.

    `terms_last` says whether the summed axis is the last in memory.
    """
    factors = [(x.astype(accumulator(x.dtype)), decode) for x, decode in factors]
    if is_fused:
        return _multiply_few_rows(factors, codes, terms_last)
    stored = codes.map(lambda leaf: leaf.swapaxes(-2, -3 if terms_last else -1))  # As in memory.
    if not on_mesh:
        stored = replace(stored, scale=_kept(stored.scale))
    return reduce(lax.add, (_contract(x, stored, decode, terms_last) for x, decode in factors))


def _contract(x: Array, stored: Codes, decode: Decode, terms_last: bool) -> Array:
    """A dot with the real weights, which end in `(columns, groups, terms)` if `terms_last`, and
    otherwise in `(groups, terms, columns)`."""
    weights = decode(stored)
    rank = weights.ndim - 3
    summed = rank + terms_last
    weights = lax.collapse(weights, summed, summed + 2)
    x = lax.collapse(jnp.moveaxis(x, rank, -2), x.ndim - 2)
    return sum_in_blocks(x, weights.astype(x.dtype), summed, rank)


def _multiply_codes_on_cpu(
    a: Codes, b: Codes, offsets: Sequence[bool], *, is_fused: bool, terms_last: bool, **_: bool
) -> Array:
    """`multiply_codes`, in which a lone row of bytes reads the other codes as they lie."""
    are_bytes = all(format_of(x.values.dtype).bits <= 8 for x in (a, b))
    one_row = a.values.size == a.values.shape[-1]
    if not (is_fused and are_bytes and one_row):
        return group_by_group(a, b, offsets)
    total = _multiply_few_rows([(_steps(a), _steps)], b, terms_last)
    return scaled(
        total.astype(jnp.float32), a.scale.reshape(()), b.scale.ravel()[(None,) * (total.ndim - 1)]
    )


def _steps(codes: Codes) -> Array:
    return codes.values.astype(jnp.int32) - codes.zero_point


def _multiply_few_rows(factors: Factors, codes: Codes, terms_last: bool) -> Array:
    """The product with a row or two and no batch axes, which takes as long as reading the codes.

    XLA stores whatever it hands to a product or a plain sum. So one elementwise loop reads the
    codes, weighs them and adds up a few, and only those partial sums are stored.
    """
    (groups, columns, terms), (first, _) = codes.values.shape, factors[0]
    laid_out = (_along_rows if terms_last else _down_columns)(codes, _most_terms(first, terms_last))
    parts = [laid_out.map(itemgetter(np.s_[:, :, i])) for i in range(laid_out.values.shape[2])]
    shape = (1, *laid_out.values.shape[1:]) if terms_last else (*laid_out.values.shape[:3], 1)

    def products(x: Array, decode: Decode) -> list[Array]:
        rows = materialize(x.reshape(groups, -1, terms).swapaxes(0, 1)).reshape(-1, *shape)
        return [rows[:, :, :, i] * decode(p).astype(x.dtype)[None] for i, p in enumerate(parts)]

    sums = materialize(reduce(lax.add, chain.from_iterable(starmap(products, factors))))
    if terms_last or not jnp.issubdtype(first.dtype, jnp.floating):
        total = sums.sum((2, 3) if terms_last else (1, 2), first.dtype)
    else:  # A plain sum of a few very long rows can take ten times as long.
        sums = sums.reshape(-1, columns)
        total = sum_in_blocks(jnp.ones(len(sums), sums.dtype), sums, 0, 0)
    return total.reshape(*first.shape[1:-1], columns)


def _down_columns(codes: Codes, most: int) -> Codes:
    """The codes as `(groups, sums, terms, columns)`, with at `most` so many terms to a sum."""
    groups, columns, terms = codes.values.shape
    unroll = _divisor(terms, most)

    def by_term(leaf: Array) -> Array:
        return jnp.repeat(_kept(leaf.swapaxes(1, 2))[:, :, None], unroll, 2)

    values = codes.values.swapaxes(1, 2).reshape(groups, -1, unroll, columns)
    return Codes(values, by_term(codes.scale), by_term(codes.zero_point), codes.format)


def _along_rows(codes: Codes, most: int) -> Codes:
    """The codes as `(columns, sums, terms, lanes)`, with at `most` so many terms to a sum."""
    groups, columns, terms = codes.values.shape
    lanes = _divisor(terms, _LANES)
    unroll = _divisor(groups * terms // lanes, most)

    def by_vector(leaf: Array) -> Array:
        leaf = leaf.swapaxes(0, 1)
        if leaf.shape[1] == 1:
            return jnp.broadcast_to(_kept(leaf)[..., None], (len(leaf), 1, unroll, 1))
        return _kept(jnp.repeat(leaf, terms // lanes, 1)).reshape(len(leaf), -1, unroll, 1)

    values = codes.values.swapaxes(0, 1).reshape(columns, -1, unroll, lanes)
    return Codes(values, by_vector(codes.scale), by_vector(codes.zero_point), codes.format)


def _kept(leaf: Array) -> Array:
    """Parameters that are computed once. A lone one is left in sight, since it may be a zero."""
    return leaf if leaf.size == 1 else materialize(leaf.ravel()).reshape(leaf.shape)


def _most_terms(x: Array, terms_last: bool) -> int:
    """How many codes a loop adds up at most. Each float term takes more registers."""
    down_columns, along_rows = (8, 12) if jnp.issubdtype(x.dtype, jnp.floating) else (16, 24)
    return along_rows if terms_last else down_columns


def _divisor(size: int, most: int) -> int:
    """The largest divisor of `size` up to `most`."""
    return max(n for n in range(1, most + 1) if size % n == 0)
