"""Rules for mathematical functions of each element, and for quotients."""

from dataclasses import replace
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import lax

from quant._convert.recognize.errors import Unsupported
from quant._convert.recognize.rules import bounds, curves
from quant._convert.recognize.rules.registry import Priority, ViewOf, recognizes
from quant._convert.recognize.views import View, constant_in
from quant._convert.trace.primitives import Traced
from quant._graph import draft, layers
from quant._graph.draft import Value
from quant._graph.passes.affine import affine, compact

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
_MOST_PRELU_AXES = 4
_HIGHEST_POWER = 8


@recognizes(*_LAYERS, "erf", "expm1", "log1p", "exp2")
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


def _apply(name: str, x: Value) -> Value:
    if name == "erf":
        return curves.erf(x)
    if name == "expm1":
        return affine(_apply("exp", x), 1, -1)
    if name == "log1p":
        return _apply("log", affine(x, 1, 1))
    if name == "exp2":
        return _apply("exp", affine(x, np.log(2)))
    return draft.apply(_LAYERS[name], x=x)


@recognizes("square", "integer_pow", "pow")
def _power(array: Traced, view_of: ViewOf) -> View | None:
    base, *given = array.operands
    exponent = array.params.get("y", 2)
    if given:
        if not given[0].is_constant or (values := compact(np.asarray(given[0].value))).size > 1:
            return None
        exponent = values.item()
    if not jnp.issubdtype(array.dtype, jnp.floating) or base.shape != array.shape:
        return None
    if exponent == -1:
        return reciprocal(base, view_of)
    x = view_of(base)
    if exponent in (0.5, -0.5):
        return x.of(_apply("sqrt" if exponent > 0 else "rsqrt", x.value))
    if 2 * exponent % 1 or not 0 < abs(exponent) <= _HIGHEST_POWER:
        return x.of(draft.apply(layers.Power(), a=x.value, b=_filled(x.value, exponent)))
    if exponent > 0:
        power = _product(x.value, int(exponent))
        return x.of(_times(power, _apply("sqrt", x.value)) if exponent % 1 else power)
    if exponent % 1:
        return x.of(_product(_apply("rsqrt", x.value), int(-2 * exponent)))
    if exponent % 2 == 0:
        x = x.of(_apply("abs", x.value)) if bounds.of(base).low < 0 else x
        return x.of(_product(_apply("rsqrt", x.value), int(-2 * exponent)))
    return x.of(_product(reciprocal(base, view_of).value, int(-exponent)))


def _product(x: Value, count: int) -> Value:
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
    if bounds.of(divisor).low < 0:
        return x.of(draft.apply(layers.Divide(), a=_filled(x.value, 1), b=x.value))
    return x.of(_product(_apply("rsqrt", x.value), 2))


@recognizes("select_n", priority=Priority.IDIOM)
def _prelu(array: Traced, view_of: ViewOf) -> View | None:
    """`where(x > 0, x, slopes * x)`, for any constant slopes."""
    test, *cases = array.operands
    if test.primitive not in ("ge", "gt", "le", "lt") or len(cases) != 2:
        return None
    source, zero = test.operands
    below, above = cases if test.primitive in ("ge", "gt") else cases[::-1]
    if not zero.is_constant or np.any(np.asarray(zero.value)) or above is not source:
        return None
    factors = [x for x in below.operands if x is not source]
    if below.primitive != "mul" or len(factors) != 1 or not factors[0].is_constant:
        return None
    x = view_of(source).dense()
    slopes = compact(np.array(factors[0].value, np.float64, ndmin=array.ndim))
    if slopes.shape[x.batch] > 1 or len(x.order) > _MOST_PRELU_AXES:
        return None
    if not np.isfinite(slopes).all():
        raise Unsupported("its slopes hold NaN or infinity")
    b = draft.constant(constant_in(x.order, slopes)[0])
    return replace(x, value=draft.apply(layers.Prelu(), a=x.value, b=b))
