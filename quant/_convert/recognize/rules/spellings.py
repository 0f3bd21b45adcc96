"""Primitives that have no layer, written with some that have."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._convert.recognize.errors import Unsupported
from quant._convert.recognize.rules.registry import Priority, ViewOf, recognizes
from quant._convert.trace.primitives import Traced, spell

_LONGEST_CUMULATIVE_SUM = 1024
_LARGEST_FILL = 1e4


def _asinh(x: Array) -> Array:
    """Of each sign apart, since `x + sqrt(x**2 + 1)` cancels below zero."""
    above, below = jnp.maximum(x, 0), jnp.maximum(-x, 0)
    return jnp.log(above + jnp.sqrt(above**2 + 1)) - jnp.log(below + jnp.sqrt(below**2 + 1))


_OF_FLOATS: dict[str, Callable[..., Array]] = {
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
}


@recognizes(*_OF_FLOATS, priority=Priority.SPELLING)
def _of_floats(array: Traced, _: ViewOf) -> Traced | None:
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return None
    return spell(array, _OF_FLOATS[array.primitive], *array.operands)


@recognizes("select_n", priority=Priority.SPELLING)
def _blend(array: Traced, _: ViewOf) -> Traced | None:
    """`where(mask, a, b)`, as a sum of two products."""
    mask, *cases = array.operands
    if mask.dtype != bool or not jnp.issubdtype(array.dtype, jnp.floating):
        return None
    fills = [abs(np.asarray(x.value, np.float64)).max() for x in cases if x.is_constant]
    if not (largest := np.max(fills, initial=0)) < _LARGEST_FILL:
        raise Unsupported(
            f"a fill of size {largest:g} would take all the codes, unless a softmax reads it. "
            "Fill with a number just beyond the other values"
        )

    def blend(mask: Array, if_false: Array, if_true: Array) -> Array:
        ones = mask.astype(if_true.dtype)
        return ones * if_true + (1 - ones) * if_false

    return spell(array, blend, *array.operands)


@recognizes("cumsum", priority=Priority.SPELLING)
def _cumulative_sum(array: Traced, view_of: ViewOf) -> Traced | None:
    """A product with a triangle of ones."""
    (x,), axis = array.operands, array.params["axis"]
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return None
    view_of(x).refuse_batch_in([axis], "sums along")
    if x.shape[axis] > _LONGEST_CUMULATIVE_SUM:
        raise Unsupported(f"it sums along more than {_LONGEST_CUMULATIVE_SUM} cells")
    ones = np.tri(x.shape[axis], dtype=np.float32)
    return spell(array, partial(_along, axis, ones if array.params["reverse"] else ones.T), x)


def _along(axis: int, matrix: np.ndarray, x: Array) -> Array:
    return jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 0)), -1, axis)
