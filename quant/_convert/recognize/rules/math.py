"""Rules for mathematical functions of each element: `exp`, `log`, roots, powers, trigonometry.

Powers and quotients have safer layers for operands that are never negative, as `bounds_of` shows.
"""

from collections.abc import Callable
from functools import cache, reduce
from math import inf, prod
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._convert.recognize.rules import Priority, ViewOf, recognizes
from quant._convert.recognize.rules.activations import erf
from quant._convert.recognize.rules.piecewise import NUMPY_FUNCTIONS, runs_ending_in, sigmoid
from quant._convert.recognize.views import View, is_scalar, scalar
from quant._convert.trace.traced import Traced
from quant._convert.trace.tracing import spell
from quant._graph import draft, layers
from quant._graph.draft import Value
from quant._graph.passes.affine import affine

_LAYERS = {
    "abs": layers.Absolute(),
    "ceil": layers.Ceil(),
    "cos": layers.Cos(),
    "exp": layers.Exp(),
    "floor": layers.Floor(),
    "log": layers.Log(),
    "rsqrt": layers.Rsqrt(),
    "sign": layers.Sign(),
    "sin": layers.Sin(),
    "sqrt": layers.Sqrt(),
}
_HIGHEST_POWER = 8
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
    "logistic": sigmoid,
    "sqrt": lambda x: np.sqrt(np.maximum(x, 0)),
    "tanh": np.tanh,
}


@recognizes(*_LAYERS, "erf", "expm1", "log1p", "exp2", "log2")
def _function(array: Traced, view_of: ViewOf) -> View | None:
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return None
    x = view_of(array.operands[0])
    return x.of(_apply(array.primitive, x.value))


@recognizes("round")
def _round(array: Traced, view_of: ViewOf) -> View | None:
    if array.params["rounding_method"] != lax.RoundingMethod.TO_NEAREST_EVEN:
        return None
    x = view_of(array.operands[0])
    return x.of(draft.apply(layers.Round(), x=x.value))


@recognizes("xops_round", priority=Priority.SPELLING)
def _xops_round(array: Traced, _: ViewOf) -> Traced | None:
    is_plain = array.params == {"decimals": 0, "mode": "half_even"}
    if not is_plain or not jnp.issubdtype(array.dtype, jnp.floating):
        return None
    return spell(array, jnp.round, *array.operands)


def _apply(name: str, x: Value) -> Value:
    if name == "erf":
        return erf(x)
    if name == "expm1":
        return affine(_apply("exp", x), 1, -1)
    if name == "log1p":
        return _apply("log", affine(x, 1, 1))
    if name == "log2":
        return affine(_apply("log", x), 1 / np.log(2))
    if name == "exp2":
        return _apply("exp", affine(x, np.log(2)))
    return draft.apply(_LAYERS[name], x=x)


@recognizes("square", "integer_pow", "pow")
def _power(array: Traced, view_of: ViewOf) -> View | Traced | None:
    base, *given = array.operands
    if given and not is_scalar(given[0]):
        return None
    exponent = scalar(given[0]) if given else array.params.get("y", 2)
    if not jnp.issubdtype(array.dtype, jnp.floating) or base.shape != array.shape:
        return None
    if exponent == 2 and base.primitive == "sqrt":  # As in the power spectrum, `abs(z) ** 2`.
        return base.operands[0]
    if exponent == -1:
        return reciprocal(base, view_of)
    x = view_of(base)
    if exponent in (0.5, -0.5):
        return x.of(_apply("sqrt" if exponent > 0 else "rsqrt", x.value))
    if 2 * exponent % 1 or not 0 < abs(exponent) <= _HIGHEST_POWER:
        return x.of(draft.apply(layers.Power(), a=x.value, b=_filled(x.value, exponent)))
    if exponent > 0:
        power = _whole_power(x.value, int(exponent))
        return x.of(_times(power, _apply("sqrt", x.value)) if exponent % 1 else power)
    if exponent % 1:
        return x.of(_whole_power(_apply("rsqrt", x.value), int(-2 * exponent)))
    if exponent % 2 == 0:
        x = x.of(_apply("abs", x.value)) if bounds_of(base).low < 0 else x
        return x.of(_whole_power(_apply("rsqrt", x.value), int(-2 * exponent)))
    return x.of(_whole_power(reciprocal(base, view_of).value, int(-exponent)))


def _whole_power(x: Value, count: int) -> Value:
    return reduce(_times, [x] * count)


def _times(a: Value, b: Value) -> Value:
    return draft.apply(layers.Multiply(), a=a, b=b)


def _filled(like: Value, number: float) -> Value:
    return draft.constant(np.full((1,) * len(like.shape), number, np.float64))


def reciprocal(divisor: Traced, view_of: ViewOf) -> View:
    """`1 / divisor`, by RSQRT if it cannot be negative, since a code of zero makes DIV fail."""
    if divisor.primitive == "sqrt":
        x = view_of(divisor.operands[0])
        return x.of(_apply("rsqrt", x.value))
    x = view_of(divisor)
    if bounds_of(divisor).low < 0:
        return x.of(draft.apply(layers.Divide(), a=_filled(x.value, 1), b=x.value))
    return x.of(_whole_power(_apply("rsqrt", x.value), 2))


def _asinh(x: Array) -> Array:
    """`asinh`, with a term for each sign, since `x + sqrt(x**2 + 1)` cancels below zero."""
    above, below = jnp.maximum(x, 0), jnp.maximum(-x, 0)
    return jnp.log(above + jnp.sqrt(above**2 + 1)) - jnp.log(below + jnp.sqrt(below**2 + 1))


_FORMULAS: dict[str, Callable[..., Array]] = {
    "acosh": lambda x: jnp.log(x + jnp.sqrt(x**2 - 1)),
    "asinh": _asinh,
    "atanh": lambda x: (jnp.log1p(x) - jnp.log1p(-x)) / 2,
    "cosh": lambda x: (jnp.exp(x) + jnp.exp(-x)) / 2,
    "sinh": lambda x: (jnp.exp(x) - jnp.exp(-x)) / 2,
    "erfc": lambda x: 1 - lax.erf(x),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "acos": lambda x: jnp.arctan2(jnp.sqrt(1 - x**2), x),
    "asin": lambda x: jnp.arctan2(x, jnp.sqrt(1 - x**2)),
    "atan": lambda x: jnp.arctan2(x, 1),
    "cbrt": lambda x: jnp.sign(x) * abs(x) ** (1 / 3),
    "round": lambda x: jnp.sign(x) * jnp.floor(abs(x) + 0.5),
    "tan": lambda x: jnp.sin(x) / jnp.cos(x),
    "xops_ceil": jnp.ceil,
    "xops_deg2rad": jnp.deg2rad,
    "xops_floor": jnp.floor,
    "xops_rad2deg": jnp.rad2deg,
    "xops_trunc": lambda x: jnp.sign(x) * jnp.floor(abs(x)),
}


@recognizes(*_FORMULAS, priority=Priority.SPELLING)
def _by_formula(array: Traced, _: ViewOf) -> Traced | None:
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return None
    return spell(array, _FORMULAS[array.primitive], *array.operands)


class Bounds(NamedTuple):
    """No value is below `low` or above `high`."""

    low: float = -inf
    high: float = inf


def bounds_of(array: Traced) -> Bounds:
    """Bounds that hold for any input, as far as the last few primitives show."""

    @cache
    def within(array: Traced, depth: int) -> Bounds:
        if array.is_constant:
            return _range_of(np.asarray(array.value, np.float64))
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
        return _range_of(ends)
    if name in _RISING:
        return _range_of(_RISING[name](ends))
    if name in ("add", "max", "min"):
        return _range_of(NUMPY_FUNCTIONS[name](*ends))
    if name in ("neg", "sub"):
        return _range_of((ends[0] if name == "sub" else 0) - ends[-1, ::-1])
    if name in ("abs", "rsqrt", "square", "sum_of_squares") or _is_even_power(array):
        return Bounds(0, inf)
    if name == "select_n":
        run = next(runs_ending_in(array, _DEEPEST_PROOF), None)  # As ELU is.
        values = ends[1:] if run is None else run.at(run.grid())
        low, high = _range_of(values)
        return Bounds(low if low > -1e6 else -inf, high if high < 1e6 else inf)
    if name == "div" and operands[1].low >= 0:
        return _product_bounds(ends[0], 1 / abs(ends[1]))
    if name == "mul":
        return _product_bounds(*ends)
    if name == "reduce_sum":
        return _range_of(ends * prod(array.operands[0].shape[i] for i in array.params["axes"]))
    if name in ("dot_general", "pow", "reduce_window_sum"):
        return Bounds(0, inf) if (ends[:1] if name == "pow" else ends).min() >= 0 else Bounds()
    return Bounds()


def _is_even_power(array: Traced) -> bool:
    if array.primitive == "integer_pow":
        return array.params["y"] % 2 == 0
    return array.primitive == "mul" and len(set(array.operands)) == 1


def _product_bounds(a: np.ndarray, b: np.ndarray) -> Bounds:
    corners = np.outer(a, b)
    return _range_of(np.where(np.isnan(corners), 0, corners))  # Zero times no bound is zero.


def _range_of(values: np.ndarray) -> Bounds:
    if not values.size or np.isnan(values).any():
        return Bounds()
    return Bounds(float(values.min()), float(values.max()))
