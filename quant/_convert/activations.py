"""Recognizing activations by what they compute, however they are spelled.

A run of elementwise primitives on one array and some scalars is a function of one number. It is
evaluated on a grid and compared with each activation.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from quant._convert.draft import Step, Unsupported, affine, compact
from quant._convert.tracing import Node
from quant._convert.views import View

Views = Callable[[Node], View]

_LONGEST = 12
_FARTHEST = 8
_GRID = np.concatenate([np.linspace(0, 8, 161), np.geomspace(1e-6, 1e30, 181)])


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.logical_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "convert_element_type": lambda x: np.asarray(x, np.float64),
    "div": np.divide,
    "exp": np.exp,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "logistic": _sigmoid,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "neg": np.negative,
    "or": np.logical_or,
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
    "sub": np.subtract,
    "tanh": np.tanh,
}
_CURVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "LOGISTIC": _sigmoid,
    "TANH": np.tanh,
    "HARD_SWISH": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}


def _activation(node: Node, view: Views) -> View | None:
    for source, run in reversed(list(_runs(node))):
        scalars = [abs(_scalar(x)) for step in run for x in step.inputs if x.is_constant]
        grid = np.concatenate([_GRID, np.outer(scalars, [0.999, 1, 1.001]).ravel()])
        grid = np.unique(np.concatenate([-grid, grid]).clip(-1e30, 1e30))
        with np.errstate(all="ignore"):
            build = _identify(grid, _evaluate(run, source, grid))
        if build is not None:
            x = view(source)
            return x.of(build(x.step))
    return None


def _runs(node: Node) -> Iterator[tuple[Node, list[Node]]]:
    """Each earlier node of which alone `node` is an elementwise function, nearest first."""
    run: list[Node] = []
    frontier = {node}
    while len(run) < _LONGEST:
        latest = max(frontier, key=lambda n: n.order)
        if not _is_elementwise(latest, node.shape):
            return
        run.append(latest)
        frontier = frontier - {latest} | {x for x in latest.inputs if not x.is_constant}
        source, *others = frontier
        if not others and source.dtype != bool and source.shape == node.shape:
            yield source, run[::-1]


def _is_elementwise(node: Node, shape: tuple[int, ...]) -> bool:
    if node.op == "convert_element_type":  # As in `x * (x > 0)`.
        return node.inputs[0].dtype == bool and node.shape == shape
    scalars = (compact(np.asarray(x.value)).size == 1 for x in node.inputs if x.is_constant)
    return node.op in _PRIMITIVES and node.shape == shape and all(scalars)


def _scalar(node: Node) -> float:
    return float(np.asarray(node.value).flat[0])


def _evaluate(run: Sequence[Node], source: Node, grid: np.ndarray) -> np.ndarray:
    values = {source: grid}
    for node in run:
        operands = [_scalar(x) if x.is_constant else values[x] for x in node.inputs]
        values[node] = _PRIMITIVES[node.op](*operands)
    return np.asarray(values[run[-1]], np.float64)


def _identify(x: np.ndarray, y: np.ndarray) -> Callable[[Step], Step] | None:
    """How to build the function that takes `x`, a sorted grid, to `y`."""

    def layer(kind: str, **options: Any) -> Callable[[Step], Step]:
        return lambda step: Step(kind, [step], step.shape, options)

    low, high = (np.inf * end if abs(y[i]) > 1e29 else y[i] for i, end in ((0, -1), (-1, 1)))
    if low < high and np.allclose(y, np.clip(x, low, high), rtol=1e-6, atol=0):
        return lambda step: _clip(step, low, high)
    alpha = y[0] / x[0]
    if 0 < alpha < 1 and np.allclose(y, np.where(x > 0, x, alpha * x), rtol=1e-6, atol=0):
        return layer("LEAKY_RELU", alpha=float(np.float32(alpha)))
    for kind, curve in _CURVES.items():
        # Far out, a spelling such as exp(x) / (1 + exp(x)) overflows.
        if np.all(np.isclose(y, curve(x), rtol=1e-4, atol=1e-7) | np.isnan(y) & (abs(x) > 80)):
            return layer(kind)
    return None


def _clip(x: Step, low: float, high: float) -> Step:
    """Any clip is a relu or a relu6 between two affine steps, which mostly fold away."""
    if np.isinf(low) and np.isinf(high):
        return x
    kind = "RELU6" if np.isfinite(high - low) else "RELU"
    origin, scale = (high, -1.0) if np.isinf(low) else (low, 1.0)
    if abs(origin) > _FARTHEST:
        raise Unsupported(f"a clip at {origin:g} would spend the codes on the way there. Drop it")
    scale = 6 / (high - low) if kind == "RELU6" else scale
    clipped = Step(kind, [affine(x, scale, -origin * scale)], x.shape)
    return affine(clipped, 1 / scale, origin)


RULES = [(_PRIMITIVES.keys() - {"convert_element_type"}, _activation)]
