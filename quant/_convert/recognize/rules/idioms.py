"""Patterns of primitives that the rules of more than one family look for."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from quant._convert.trace.primitives import Traced


class Product(NamedTuple):
    """A `dot_general` of `x` and a constant `matrix`, with the axes of each that are summed."""

    x: Traced
    summed: Sequence[int]
    matrix: Traced
    matrix_summed: Sequence[int]
    x_is_left: bool


def product_with_constant(array: Traced) -> Product | None:
    """The parts of a `dot_general`, if one operand is constant and there are no batch axes."""
    (left_summed, right_summed), (batch_axes, _) = array.params["dimension_numbers"]
    left, right = array.operands
    if batch_axes:
        return None
    if right.is_constant:
        return Product(left, left_summed, right, right_summed, x_is_left=True)
    if left.is_constant:
        return Product(right, right_summed, left, left_summed, x_is_left=False)
    return None


class Repeat(NamedTuple):
    """`x` with each element repeated, and the `counts` for the axes along which it is."""

    x: Traced
    counts: dict[int, int]


def repeat(array: Traced) -> Repeat | None:
    """The parts of a `jnp.repeat`, which is a broadcast into new axes and then a reshape."""
    if array.primitive != "reshape" or array.operands[0].primitive != "broadcast_in_dim":
        return None
    broadcast = array.operands[0]
    (x,), axes = broadcast.operands, list(broadcast.params["broadcast_dimensions"])
    if x.ndim == broadcast.ndim and x.primitive == "broadcast_in_dim":  # The new axes came first.
        (x,), axes = x.operands, list(x.params["broadcast_dimensions"])
    if len(axes) != array.ndim or not axes or axes[0] != 0:
        return None
    ends = [*axes[1:], broadcast.ndim]
    counts = [prod(broadcast.shape[axis + 1 : end]) for axis, end in zip(axes, ends, strict=True)]
    if tuple(np.multiply(x.shape, counts)) != array.shape:
        return None
    return Repeat(x, {axis: count for axis, count in enumerate(counts) if count > 1})
