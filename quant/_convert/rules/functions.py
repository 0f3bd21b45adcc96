"""Rules for mathematical functions of each element, and for quotients."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from quant._convert.errors import Unsupported
from quant._convert.rules.registry import Priority, ViewOf, recognizes
from quant._convert.tracing import Traced
from quant._convert.views import View, constant_in
from quant._graph import draft, layers
from quant._graph.draft import Value
from quant._graph.passes.affine import affine, compact

_LAYERS = {
    "abs": layers.Absolute(),
    "exp": layers.Exp(),
    "log": layers.Log(),
    "rsqrt": layers.Rsqrt(),
    "sqrt": layers.Sqrt(),
}
_MOST_PRELU_AXES = 4
_DEEPEST_PROOF = 12


@recognizes(*_LAYERS, "expm1", "log1p", "exp2")
def _function(array: Traced, view_of: ViewOf) -> View | None:
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return None
    x = view_of(array.operands[0])
    return x.of(_apply(array.primitive, x.value))


def _apply(name: str, x: Value) -> Value:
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
    if exponent in (0.5, -0.5):
        x = view_of(base)
        return x.of(_apply("sqrt" if exponent > 0 else "rsqrt", x.value))
    if exponent not in (1, 2, 3, 4):
        return None
    x = view_of(base)
    power = x.value
    for _ in range(int(exponent) - 1):
        power = draft.apply(layers.Multiply(), a=power, b=x.value)
    return x.of(power)


def reciprocal(divisor: Traced, view_of: ViewOf) -> View:
    """`1 / divisor`, by RSQRT, since a code of zero makes LiteRT's DIV fail."""
    if divisor.primitive == "sqrt":
        x = view_of(divisor.operands[0])
        return x.of(_apply("rsqrt", x.value))
    x = view_of(divisor)
    if not _is_non_negative(divisor, _DEEPEST_PROOF):
        raise Unsupported(
            "its divisor may be negative. If it never is, divide by `jnp.maximum(divisor, 1e-9)`"
        )
    root = _apply("rsqrt", x.value)
    return x.of(draft.apply(layers.Multiply(), a=root, b=root))


def _is_non_negative(array: Traced, depth: int) -> bool:
    """Whether the primitives that make an array show that it is never below zero."""
    name = array.primitive
    if array.is_constant:
        return bool((np.asarray(array.value) >= 0).all())
    if array.dtype == bool or name in ("abs", "exp", "logistic", "rsqrt", "sqrt", "square"):
        return True
    if name == "integer_pow" and array.params["y"] % 2 == 0:
        return True
    if name == "sum_of_squares" or (name == "mul" and len(set(array.operands)) == 1):
        return True
    shown = (depth > 0 and _is_non_negative(x, depth - 1) for x in array.operands)
    if name == "max":
        return any(shown)
    keeping = ("add", "broadcast_in_dim", "convert_element_type", "div", "min", "mul", "reshape")
    return name in (*keeping, "reduce_max", "reduce_sum") and all(shown)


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
