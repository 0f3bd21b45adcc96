"""Clips, as relus."""

import numpy as np

from quant._graph import draft, layers
from quant._graph.draft import Value
from quant._graph.passes.affine import affine

# A relu's codes start at its bound. From a farther one, they might all be spent on the way.
_FARTHEST_ORIGIN = 8


def clip(x: Value, low: float, high: float) -> Value:
    """A relu or a relu6 between two affine layers, which mostly fold away."""
    if np.isfinite(high) and abs(low) <= _FARTHEST_ORIGIN:
        scale = 6 / (high - low)
        return affine(draft.apply(layers.Relu6(), x=affine(x, scale, -low * scale)), 1 / scale, low)
    x = at_least(x, low) if np.isfinite(low) else x
    return at_most(x, high) if np.isfinite(high) else x


def at_least(x: Value, bound: float | np.ndarray) -> Value:
    """The greater of `x` and a constant."""
    return _limited(x, bound, 1)


def at_most(x: Value, bound: float | np.ndarray) -> Value:
    """The lesser of `x` and a constant."""
    return _limited(x, bound, -1)


def _limited(x: Value, bound: float | np.ndarray, sign: int) -> Value:
    if np.max(np.abs(bound)) <= _FARTHEST_ORIGIN:
        return affine(draft.apply(layers.Relu(), x=affine(x, sign, -sign * bound)), sign, bound)
    # What lies beyond the bound is taken off, so that the result keeps the range of `x`.
    excess = draft.apply(layers.Relu(), x=affine(x, -sign, sign * bound))
    return draft.apply(layers.Add() if sign > 0 else layers.Subtract(), a=x, b=excess)
