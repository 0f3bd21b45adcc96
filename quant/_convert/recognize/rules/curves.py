"""Smooth activations that no primitive spells alone: the GELUs, the ELUs, softplus and erf."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from quant._graph import draft, layers
from quant._graph.draft import Operation, Value
from quant._graph.passes.affine import affine
from quant._graph.rewriter import ReadOnce, rule

erfc = np.vectorize(math.erfc, otypes=[float])

# `erf(x)` is within 8e-5 of `tanh(x * p(min(x**2, 6)))`, for the `p` with these coefficients.
_ERF = 1.12857351, 0.10310903, -0.00143026


def sigmoid(x: np.ndarray) -> np.ndarray:
    """The logistic function."""
    return 1 / (1 + np.exp(-x))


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
    if is_like(erfc(-x / np.sqrt(2)) / 2):
        return _normal_cdf
    steepness = -np.log(1 / np.interp(0.05, x, y) - 1) / 0.05
    # Such as exp(3 * x) / (1 + exp(3 * x)), in which the product is written twice.
    if abs(steepness) > 1e-3 and np.all(
        np.isclose(y, sigmoid(steepness * x), rtol=1e-5, atol=1e-6)
        | (np.isnan(y) & (abs(steepness * x) > 80))
    ):
        return lambda value: draft.apply(layers.Logistic(), x=affine(value, steepness))
    slope, depth = y[-1] / x[-1], -y[0]
    rate = -np.log1p(np.interp(-1, x, y) / depth)
    if 0 < depth < 1e6 and is_like(np.where(x > 0, slope * x, depth * np.expm1(rate * x))):
        return partial(_elu, slope=slope, depth=depth, rate=rate)
    return None


def erf(x: Value) -> Value:
    """The error function, for which the format has no layer."""
    return draft.apply(layers.Tanh(), x=_odd_polynomial(x, 1, _ERF))


@rule(layers.Gelu)
def without_gelu(operation: Operation[layers.Gelu], _: ReadOnce) -> Value:
    """A GELU as `x` times a sigmoid, for a runtime that has no kernel for it."""
    x = operation.x
    if operation.layer.approximate:
        slope = 2 * np.sqrt(2 / np.pi)
        logits = _odd_polynomial(x, 1 / 3, (slope, slope * 0.044715 * 3))
        return draft.apply(layers.Multiply(), a=x, b=draft.apply(layers.Logistic(), x=logits))
    return draft.apply(layers.Multiply(), a=x, b=_normal_cdf(x))


def _normal_cdf(x: Value) -> Value:
    logits = _odd_polynomial(x, 1 / 2, [np.sqrt(2) * c for c in _ERF])
    return draft.apply(layers.Logistic(), x=logits)


def _odd_polynomial(x: Value, scale: float, coefficients: Sequence[float]) -> Value:
    """`x * p(min(scale * x**2, 6))`. Without the 6, the tails would take all the codes."""
    square = draft.apply(layers.Relu6(), x=draft.apply(layers.Multiply(), a=x, b=affine(x, scale)))
    *lower, second, highest = coefficients
    factor = affine(square, highest, second)
    for coefficient in reversed(lower):
        factor = affine(draft.apply(layers.Multiply(), a=factor, b=square), 1, coefficient)
    return draft.apply(layers.Multiply(), a=x, b=factor)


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
