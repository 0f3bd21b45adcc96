"""Smooth activations that no primitive spells alone: the GELUs, the ELUs and softplus."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from quant._graph import draft, layers
from quant._graph.draft import Value
from quant._graph.passes.affine import affine

erfc = np.vectorize(math.erfc, otypes=[float])


def identify(x: np.ndarray, y: np.ndarray) -> Callable[[Value], Value] | None:
    """How to build the function that takes `x`, a sorted grid, to `y`."""
    overflowed = ~np.isfinite(y) & (abs(x) > 80)  # As log(1 + exp(x)) does.

    def is_like(curve: np.ndarray) -> bool:
        return bool(np.all(np.isclose(y, curve, rtol=1e-5, atol=1e-6) | overflowed))

    if is_like(x * erfc(-x / np.sqrt(2)) / 2):
        return lambda value: draft.apply(layers.Gelu(), x=value)
    if is_like(x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2):
        return lambda value: draft.apply(layers.Gelu(approximate=True), x=value)
    if is_like(np.logaddexp(x, 0)):
        return _softplus
    slope, depth = y[-1] / x[-1], -y[0]
    rate = -np.log1p(np.interp(-1, x, y) / depth)
    if 0 < depth < 1e6 and is_like(np.where(x > 0, slope * x, depth * np.expm1(rate * x))):
        return partial(_elu, slope=slope, depth=depth, rate=rate)
    return None


def _softplus(x: Value) -> Value:
    """`relu(x) - log(sigmoid(abs(x)))`, in which nothing grows faster than `x`."""
    half_to_one = draft.apply(layers.Logistic(), x=draft.apply(layers.Absolute(), x=x))
    bend = draft.apply(layers.Log(), x=half_to_one)
    return draft.apply(layers.Subtract(), a=draft.apply(layers.Relu(), x=x), b=bend)


def _elu(x: Value, slope: float, depth: float, rate: float) -> Value:
    """`slope * x` above zero, and `depth * expm1(rate * x)` below."""
    slope, depth, rate = (float(np.float32(number)) for number in (slope, depth, rate))
    elu = affine(draft.apply(layers.Elu(), x=affine(x, rate)), depth)
    if np.isclose(slope, depth * rate, rtol=1e-5):
        return elu
    rest = affine(draft.apply(layers.Relu(), x=x), slope - depth * rate)
    return draft.apply(layers.Add(), a=elu, b=rest)
