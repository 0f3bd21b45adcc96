"""Respelling the normalizations of a traced function, so that 8 bits can compute them.

1. A sum of squares under a root becomes one primitive, `sum_of_squares`.
2. A variance spelled `mean(x**2) - mean(x)**2`, whose terms cancel, is centred first.
3. A gain multiplies the normalized values and not the inverse root, so that it can fold.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from quant._convert.tracing import Traced, reached

_BEFORE_A_ROOT = ("add", "broadcast_in_dim", "div", "max", "mul", "reshape", "squeeze")


def respell(outputs: Sequence[Traced]) -> None:
    """Edit the arrays that the outputs depend on. Each keeps its value."""
    for array in reached(outputs):
        if array.primitive in ("rsqrt", "sqrt"):
            _respell_spread(array.operands[0])
        elif array.primitive == "mul":
            _apply_gain_last(array)


def _respell_spread(array: Traced) -> None:
    while array.primitive in _BEFORE_A_ROOT and (x := _only_variable(array)):
        array = x
    if array.primitive == "reduce_sum" and (x := _squared(array.operands[0])):
        array.primitive, array.operands = "sum_of_squares", [x]
    elif array.primitive == "sub":
        _centre(array)


def _centre(variance: Traced) -> None:
    first, second = variance.operands
    mean = _squared(second)
    squares, total = _sum_in_mean(first), mean and _sum_in_mean(mean)
    if not squares or not total or not first.shape == second.shape == variance.shape:
        return
    (x,), axes = total.operands, total.params["axes"]
    if _squared(squares.operands[0]) is not x or squares.params["axes"] != axes:
        return

    def new(primitive: str, like: Traced, *operands: Traced, **params: object) -> Traced:
        return replace(
            variance, primitive=primitive, shape=like.shape, operands=operands, params=params
        )

    count = Traced("constant", (), x.dtype, value=np.float32(prod(x.shape) / prod(total.shape)))
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    means = new("broadcast_in_dim", x, new("div", total, total, count), broadcast_dimensions=kept)
    spread = new("sum_of_squares", total, new("sub", x, x, means), axes=axes)
    variance.operands = [new("div", total, spread, count)]
    variance.primitive, variance.params = "reshape", {}


def _sum_in_mean(array: Traced) -> Traced | None:
    """The `reduce_sum` that an array is the mean of, perhaps with more unit axes."""
    size, divisor = prod(array.shape), 1.0
    while array.primitive in ("broadcast_in_dim", "div", "reshape"):
        if array.primitive == "div":
            if not array.operands[1].is_constant or array.operands[1].ndim:
                return None
            divisor *= float(np.asarray(array.operands[1].value))
        array = array.operands[0]
    if array.primitive != "reduce_sum" or prod(array.shape) != size:
        return None
    return array if divisor * size == prod(array.operands[0].shape) else None


def _apply_gain_last(product: Traced) -> None:
    for x, factor in product.operands, product.operands[::-1]:
        root = _only_variable(factor) if factor.primitive == "mul" else None
        if root is None or root.primitive != "rsqrt" or x.is_constant or x.shape != product.shape:
            continue
        if gains := [operand for operand in factor.operands if operand.is_constant]:
            product.operands = [replace(product, operands=[x, root]), *gains]
            return


def _squared(array: Traced) -> Traced | None:
    """`x`, if the array is its square."""
    name = array.primitive
    is_power = name == "square" or (name == "integer_pow" and array.params["y"] == 2)
    is_product = name == "mul" and array.operands[0] is array.operands[1]
    return array.operands[0] if is_power or is_product else None


def _only_variable(array: Traced) -> Traced | None:
    variables = [x for x in array.operands if not x.is_constant]
    return variables[0] if len(variables) == 1 else None
