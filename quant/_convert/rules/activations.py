"""Recognizing activations by what they compute, however they are spelled.

A run of elementwise primitives on one array and some scalars is a function of one number. It is
evaluated on a grid and compared with each activation.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from quant._convert.errors import Unsupported
from quant._convert.rules import curves
from quant._convert.rules.registry import Priority, ViewOf, recognizes
from quant._convert.tracing import Traced
from quant._convert.views import View
from quant._graph import draft, layers
from quant._graph.draft import Value
from quant._graph.passes.affine import affine, compact
from quant._graph.tensor import Shape

_LONGEST_RUN = 12
_FARTHEST_CLIP = 8
_GRID = np.concatenate([np.linspace(0, 8, 161), np.geomspace(1e-6, 1e30, 181)])


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


_PRIMITIVES: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.logical_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "convert_element_type": lambda x: np.asarray(x, np.float64),
    "div": np.divide,
    "erf": lambda x: 1 - curves.erfc(x),
    "erfc": curves.erfc,
    "exp": np.exp,
    "expm1": np.expm1,
    "ge": np.greater_equal,
    "gt": np.greater,
    "integer_pow": np.power,
    "le": np.less_equal,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": _sigmoid,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "or": np.logical_or,
    "pow": np.power,
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
    "sub": np.subtract,
    "tanh": np.tanh,
}
_CURVES: dict[layers.Layer, Callable[[np.ndarray], np.ndarray]] = {
    layers.Logistic(): _sigmoid,
    layers.Tanh(): np.tanh,
    layers.HardSwish(): lambda x: x * np.clip(x + 3, 0, 6) / 6,
}


@recognizes(*(_PRIMITIVES.keys() - {"convert_element_type"}), priority=Priority.CURVE)
def _activation(array: Traced, view_of: ViewOf) -> View | None:
    for source, run in reversed(list(_runs(array))):
        grid = _grid(run)
        with np.errstate(all="ignore"):
            values = _evaluate(run, source, grid)
            build = _identify(grid, values)
            if build is None and any(map(_suggests_a_curve, run)):
                build = curves.identify(grid, values)
        if build is not None:
            x = view_of(source)
            return x.of(build(x.value))
    return None


def _runs(array: Traced) -> Iterator[tuple[Traced, list[Traced]]]:
    """Each earlier array of which alone this is an elementwise function, nearest first.

    With each comes the run of arrays between the two, in running order.
    """
    run: list[Traced] = []
    frontier = {array}
    while len(run) < _LONGEST_RUN:
        latest = max(frontier, key=lambda x: x.order)
        if not _is_elementwise(latest, array.shape):
            return
        run.append(latest)
        frontier = frontier - {latest} | {x for x in latest.operands if not x.is_constant}
        source, *others = frontier
        if not others and source.dtype.kind not in "iub" and source.shape == array.shape:
            yield source, run[::-1]


def _is_elementwise(array: Traced, shape: Shape) -> bool:
    if array.shape != shape or array.primitive not in _PRIMITIVES or array.dtype.kind in "iu":
        return False
    if array.primitive == "convert_element_type":  # As in `x * (x > 0)`.
        return array.operands[0].dtype == bool
    return all(compact(np.asarray(x.value)).size == 1 for x in array.operands if x.is_constant)


def _suggests_a_curve(array: Traced) -> bool:
    """Without such a primitive, a curve is a few products and sums, and converts as written."""
    return array.primitive in ("erf", "erfc", "exp", "expm1", "pow") or array.params.get("y") == 3


def _scalar(constant: Traced) -> float:
    return float(np.asarray(constant.value).flat[0])


def _grid(run: Sequence[Traced]) -> np.ndarray:
    """Sorted numbers of all sizes, with some on each side of every scalar that a run uses."""
    scalars = [abs(_scalar(x)) for array in run for x in array.operands if x.is_constant]
    sizes = np.concatenate([_GRID, np.outer(scalars, [0.999, 1, 1.001]).ravel()])
    return np.unique(np.concatenate([-sizes, sizes]).clip(-1e30, 1e30))


def _evaluate(run: Sequence[Traced], source: Traced, grid: np.ndarray) -> np.ndarray:
    values = {source: grid}
    for array in run:
        operands = [_scalar(x) if x.is_constant else values[x] for x in array.operands]
        if array.primitive == "integer_pow":
            operands.append(array.params["y"])
        values[array] = _PRIMITIVES[array.primitive](*operands)
    return np.asarray(values[run[-1]], np.float64)


def _identify(x: np.ndarray, y: np.ndarray) -> Callable[[Value], Value] | None:
    """How to build the function that takes `x`, a sorted grid, to `y`."""

    def one_layer(layer: layers.Layer) -> Callable[[Value], Value]:
        return lambda value: draft.apply(layer, x=value)

    low = -np.inf if abs(y[0]) > 1e29 else y[0]
    high = np.inf if abs(y[-1]) > 1e29 else y[-1]
    if low < high and np.allclose(y, np.clip(x, low, high), rtol=1e-6, atol=0):
        return lambda value: _clip(value, low, high)
    alpha = y[0] / x[0]
    if 0 < alpha < 1 and np.allclose(y, np.where(x > 0, x, alpha * x), rtol=1e-6, atol=0):
        return one_layer(layers.LeakyRelu(float(np.float32(alpha))))
    # Far out, a spelling such as exp(x) / (1 + exp(x)) overflows.
    overflowed = np.isnan(y) & (abs(x) > 80)
    for layer, curve in _CURVES.items():
        if np.all(np.isclose(y, curve(x), rtol=1e-4, atol=1e-7) | overflowed):
            return one_layer(layer)
    return None


def _clip(x: Value, low: float, high: float) -> Value:
    """Any clip is a relu or a relu6 between two affine layers, which mostly fold away."""
    relu: layers.Layer
    if np.isinf(low) and np.isinf(high):
        return x
    if np.isinf(low):
        relu, origin, scale = layers.Relu(), high, -1.0
    elif np.isinf(high):
        relu, origin, scale = layers.Relu(), low, 1.0
    else:
        relu, origin, scale = layers.Relu6(), low, 6 / (high - low)
    if abs(origin) > _FARTHEST_CLIP:
        raise Unsupported(f"a clip at {origin:g} would spend the codes on the way there. Drop it")
    clipped = draft.apply(relu, x=affine(x, scale, -origin * scale))
    return affine(clipped, 1 / scale, origin)
