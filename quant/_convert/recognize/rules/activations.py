"""Recognizing activations by what they compute, however they are spelled.

A run of elementwise primitives is evaluated on a grid and compared with each activation.
"""

from collections.abc import Callable

import numpy as np

from quant._convert.recognize.rules import clips, curves, runs
from quant._convert.recognize.rules.registry import Priority, ViewOf, recognizes
from quant._convert.recognize.views import View
from quant._convert.trace.primitives import Traced
from quant._graph import draft, layers
from quant._graph.draft import Value

_LONGEST_RUN = 12
_LARGEST_GUARD = 1e-5
_CURVES: dict[layers.Layer, Callable[[np.ndarray], np.ndarray]] = {
    layers.Logistic(): curves.sigmoid,
    layers.Tanh(): np.tanh,
    layers.HardSwish(): lambda x: x * np.clip(x + 3, 0, 6) / 6,
}


@recognizes(*(runs.PRIMITIVES.keys() - {"convert_element_type"}), priority=Priority.CURVE)
def _activation(array: Traced, view_of: ViewOf) -> View | None:
    for run in reversed(list(runs.ending_in(array, _LONGEST_RUN))):
        grid = run.grid()
        values = run.at(grid)
        with np.errstate(all="ignore"):
            build = _straight(grid, values)
            # A guard, as in `log(sigmoid(x) + 1e-8)`, is too small to show anywhere but in a tail.
            if not any(0 < abs(end) < _LARGEST_GUARD for end in values[[0, -1]]):
                build = build or _curved(grid, values)
                if build is None and any(map(_suggests_a_curve, run.arrays)):
                    build = curves.identify(grid, values)
        if build is not None:
            x = view_of(run.source)
            return x.of(build(x.value))
    return None


def _suggests_a_curve(array: Traced) -> bool:
    """Without such a primitive, a curve is a few products and sums, and converts as written."""
    return array.primitive in ("erf", "erfc", "exp", "expm1", "pow") or array.params.get("y") == 3


def _one_layer(layer: layers.Layer) -> Callable[[Value], Value]:
    return lambda value: draft.apply(layer, x=value)


def _straight(x: np.ndarray, y: np.ndarray) -> Callable[[Value], Value] | None:
    """How to build a function of straight pieces that takes `x`, a sorted grid, to `y`."""
    low = -np.inf if abs(y[0]) > 1e29 else y[0]
    high = np.inf if abs(y[-1]) > 1e29 else y[-1]
    if low < high and np.allclose(y, np.clip(x, low, high), rtol=1e-6, atol=0):
        return lambda value: clips.clip(value, low, high)
    alpha = y[0] / x[0]
    if 0 < alpha < 1 and np.allclose(y, np.where(x > 0, x, alpha * x), rtol=1e-6, atol=0):
        return _one_layer(layers.LeakyRelu(float(np.float32(alpha))))
    if np.array_equal(y, abs(x)):
        return _one_layer(layers.Absolute())
    return None


def _curved(x: np.ndarray, y: np.ndarray) -> Callable[[Value], Value] | None:
    """The same for a curve that has a layer."""
    # Far out, a spelling such as exp(x) / (1 + exp(x)) overflows.
    overflowed = np.isnan(y) & (abs(x) > 80)
    for layer, curve in _CURVES.items():
        if np.all(np.isclose(y, curve(x), rtol=1e-4, atol=1e-7) | overflowed):
            return _one_layer(layer)
    return None
