"""Products of a row or two on a CPU, which take as long as reading the codes does.

XLA stores whatever it hands to a product or a plain sum. So one elementwise loop reads the codes,
weighs them and adds up a few, and only those partial sums are stored.
"""

from collections.abc import Callable
from functools import reduce
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from quant._compiler import thresholds
from quant._products.matrices import Codes
from xops.extend import materialize

Decode: TypeAlias = Callable[[Codes], Array]
"""Gives what some codes stand for, in the dtype of the row."""

_LANES = 32
"""The most elements of a row of codes that a loop takes side by side."""


def _most_terms(x: Array, terms_last: bool) -> int:
    """How many terms a loop adds up at most. Each float term takes more registers."""
    down_columns, along_rows = (8, 16) if jnp.issubdtype(x.dtype, jnp.floating) else (16, 24)
    return along_rows if terms_last else down_columns


def suits(x: Array, codes: Codes, terms_last: bool) -> bool:
    """Whether `multiply` takes these operands, and is the fastest way."""
    groups, _, terms = codes.values.shape[-3:]
    if codes.values.ndim != 3 or not isinstance(x.size * codes.values.size, int):
        return False
    divides = _divisor(terms, _LANES) >= 8 if terms_last else _divisor(terms, 8) >= 4
    few_rows = x.size <= thresholds.FUSED_ROWS * groups * terms
    return divides and few_rows and codes.values.size > thresholds.SMALL_MATRIX


def multiply(x: Array, codes: Codes, decode: Decode, terms_last: bool) -> Array:
    """`(*rows, columns)`, from `(groups, *rows, terms)` and `(groups, columns, terms)`."""
    groups, columns, terms = codes.values.shape
    rows = materialize(x.reshape(groups, -1, terms).swapaxes(0, 1))
    kernel = _along_rows if terms_last else _down_columns
    return kernel(rows, codes, decode).reshape(*x.shape[1:-1], columns)


def _down_columns(x: Array, codes: Codes, decode: Decode) -> Array:
    groups, columns, terms = codes.values.shape
    unroll = _divisor(terms, _most_terms(x, terms_last=False))
    x = x.reshape(len(x), groups, -1, unroll, 1)
    values = codes.values.swapaxes(1, 2).reshape(groups, -1, unroll, columns)
    params = [materialize(leaf.swapaxes(1, 2)) for leaf in codes[1:]]
    products = [
        x[:, :, :, i] * decode(Codes(values[:, :, i], *params))[None] for i in range(unroll)
    ]
    return materialize(reduce(lax.add, products)).sum((1, 2), x.dtype)


def _along_rows(x: Array, codes: Codes, decode: Decode) -> Array:
    groups, columns, terms = codes.values.shape
    lanes = _divisor(terms, _LANES)
    unroll = _divisor(groups * terms // lanes, _most_terms(x, terms_last=True))

    def by_vector(leaf: Array) -> Array:
        leaf = leaf.swapaxes(0, 1)
        if leaf.shape[1] == 1:
            return jnp.broadcast_to(materialize(leaf)[..., None], (len(leaf), 1, unroll, 1))
        return materialize(jnp.repeat(leaf, terms // lanes, 1)).reshape(len(leaf), -1, unroll, 1)

    x = x.reshape(len(x), 1, -1, unroll, lanes)
    values = codes.values.swapaxes(0, 1).reshape(columns, -1, unroll, lanes)
    laid_out = values, by_vector(codes.scale), by_vector(codes.zero_point)
    parts = [Codes(*(leaf[:, :, i] for leaf in laid_out)) for i in range(unroll)]
    products = [x[:, :, :, i] * decode(part)[None] for i, part in enumerate(parts)]
    return materialize(reduce(lax.add, products)).sum((2, 3), x.dtype)


def _divisor(size: int, most: int) -> int:
    """The largest divisor of `size` up to `most`."""
    return max(n for n in range(1, most + 1) if size % n == 0)
