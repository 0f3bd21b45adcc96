"""What the primitives that make an array show about its values, whatever the inputs are."""

from collections.abc import Callable
from functools import cache
from math import inf, prod
from typing import NamedTuple

import numpy as np

from quant._convert.recognize.rules import curves, runs
from quant._convert.trace.primitives import Traced

_DEEPEST_PROOF = 16
_MOVING = (
    *("broadcast_in_dim", "concatenate", "reshape", "rev", "slice", "split", "squeeze", "stack"),
    *("transpose", "unstack", "reduce_max", "reduce_min"),
)
_RISING: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": lambda x: np.log(np.maximum(x, 0)),
    "log1p": lambda x: np.log1p(np.maximum(x, -1)),
    "logistic": curves.sigmoid,
    "sqrt": lambda x: np.sqrt(np.maximum(x, 0)),
    "tanh": np.tanh,
}


class Bounds(NamedTuple):
    """No value is below `low` or above `high`."""

    low: float = -inf
    high: float = inf


def of(array: Traced) -> Bounds:
    """The bounds that the last few primitives give."""

    @cache
    def within(array: Traced, depth: int) -> Bounds:
        if array.is_constant:
            return _hull(np.asarray(array.value, np.float64))
        if array.dtype == bool:
            return Bounds(0, 1)
        if array.dtype == np.uint8:
            return Bounds(0, 255)
        if not depth:
            return Bounds()
        return _of_result(array, [within(x, depth - 1) for x in array.operands])

    with np.errstate(all="ignore"):
        return within(array, _DEEPEST_PROOF)


def _of_result(array: Traced, operands: list[Bounds]) -> Bounds:
    name, ends = array.primitive, np.array(operands)
    if name in _MOVING or (name == "convert_element_type" and array.dtype.kind == "f"):
        return _hull(ends)
    if name in _RISING:
        return _hull(_RISING[name](ends))
    if name in ("add", "max", "min"):
        return _hull(runs.PRIMITIVES[name](*ends))
    if name in ("neg", "sub"):
        return _hull((ends[0] if name == "sub" else 0) - ends[-1, ::-1])
    if name in ("abs", "rsqrt", "square", "sum_of_squares") or _is_even_power(array):
        return Bounds(0, inf)
    if name == "select_n":
        run = next(runs.ending_in(array, _DEEPEST_PROOF), None)  # As ELU is.
        values = ends[1:] if run is None else run.at(run.grid())
        low, high = _hull(values)
        return Bounds(low if low > -1e6 else -inf, high if high < 1e6 else inf)
    if name == "div" and operands[1].low >= 0:
        return _product(ends[0], 1 / abs(ends[1]))
    if name == "mul":
        return _product(*ends)
    if name == "reduce_sum":
        return _hull(ends * prod(array.operands[0].shape[i] for i in array.params["axes"]))
    if name in ("dot_general", "pow", "reduce_window_sum"):
        return Bounds(0, inf) if (ends[:1] if name == "pow" else ends).min() >= 0 else Bounds()
    return Bounds()


def _is_even_power(array: Traced) -> bool:
    if array.primitive == "integer_pow":
        return array.params["y"] % 2 == 0
    return array.primitive == "mul" and len(set(array.operands)) == 1


def _product(a: np.ndarray, b: np.ndarray) -> Bounds:
    corners = np.outer(a, b)
    return _hull(np.where(np.isnan(corners), 0, corners))  # Zero times no bound is zero.


def _hull(values: np.ndarray) -> Bounds:
    if not values.size or np.isnan(values).any():
        return Bounds()
    return Bounds(float(values.min()), float(values.max()))
