"""Refusing sums and products of known integers that a 32-bit result would wrap."""

from collections.abc import Callable

import numpy as np
from jax import Array

from xops.extend import ArrayLike
from xops.extend._host import check_result, is_known, magnitude


def check_totals(
    op: str,
    name: str,
    result: Array,
    rerun: Callable[[np.ndarray, np.ndarray], Array],
    terms: ArrayLike,
    *,
    places: list[ArrayLike],
    count: int = 1,
    reduce: str = "add",
    start: ArrayLike = 1,
) -> None:
    """Raise a `ValueError` if `result` has wrapped a sum or a product of known `terms`.

    Args:
        op: The op's name.
        name: Its name for `terms`.
        result: What it returned.
        rerun: The op, as a function of `terms` and `start`.
        terms: The integers that it combined.
        places: The arguments that say which terms meet. If one is traced, nothing is checked.
        count: How many times a scalar `terms` is used.
        reduce: `"add"` or `"mul"`.
        start: The table that the terms were combined into. The default bounds either identity.
    """
    if not is_known(places):
        return

    def bound(terms: np.ndarray, table: np.ndarray) -> float:
        repeats = count if terms.ndim == 0 else 1
        if reduce == "add":
            loose = magnitude(table) + repeats * terms.size * magnitude(terms)
            if loose < 2**31:  # The usual case, which takes no copy of the terms.
                return loose
            return magnitude(table) + repeats * np.abs(terms, dtype=np.float64).sum()
        bits = repeats * np.log2(np.abs(terms[terms != 0].astype(np.float64))).sum()
        return magnitude(table) * 2.0 ** min(bits + 1, 64)  # One more bit covers the rounding.

    def compute(terms: np.ndarray, table: np.ndarray) -> Array:
        # A product can pass 64 bits too. As a float it is exact until it is far out of range.
        wide = np.int64 if reduce == "add" else np.float64
        return rerun(terms.astype(wide), table.astype(wide))

    subject = f"the {'sums' if reduce == 'add' else 'products'} of `{name}`"
    check_result(op, subject, result, [terms, start], bound=bound, compute=compute)
