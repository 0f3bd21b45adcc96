"""Rules for sums, extremes, softmax and its logarithm."""

from math import prod

import jax
import jax.numpy as jnp
import numpy as np

from quant._convert.recognize.rules import masks
from quant._convert.recognize.rules.registry import Priority, ViewOf, recognizes
from quant._convert.recognize.views import View
from quant._convert.trace.primitives import Traced, spell
from quant._graph import draft, layers
from quant._graph.passes.affine import affine


@recognizes("reduce_sum")
def _sum(array: Traced, view_of: ViewOf) -> View:
    x, axes = view_of(array.operands[0]).dense(), array.params["axes"]
    x.refuse_batch_in(axes, "reduces")
    reduced = tuple(sorted(x.order.index(axis) for axis in axes if x.size(axis) > 1))
    if reduced:
        mean = draft.apply(layers.Mean(reduced, keep_dims=True), x=x.value)
        x = x.of(affine(mean, prod(map(x.size, axes))))
    return x.without(axes)


@recognizes("reduce_and", "reduce_max", "reduce_min", "reduce_or", priority=Priority.SPELLING)
def _extreme(array: Traced, view_of: ViewOf) -> View | None:
    if array.dtype.kind in "iu":
        return None
    x, axes = view_of(array.operands[0]), array.params["axes"]
    x.refuse_batch_in(axes, "reduces")
    layer = layers.Min if array.primitive in ("reduce_and", "reduce_min") else layers.Max
    if reduced := tuple(sorted(x.order.index(axis) for axis in axes if x.size(axis) > 1)):
        x = x.of(draft.apply(layer(reduced, keep_dims=True), x=x.value))
    return x.without(axes)


@recognizes("argmax", "argmin")
def _arg_extreme(array: Traced, view_of: ViewOf) -> View:
    x, (axis,) = view_of(array.operands[0]).dense(), array.params["axes"]
    x.refuse_batch_in([axis], "reduces")
    order = x.order_with([axis])
    layer = layers.ArgMax if array.primitive == "argmax" else layers.ArgMin
    indices = draft.apply(layer(order.index(axis)), x=x.arranged(order))
    return View(indices, [i for i in order if i != axis], x.shape).without([axis])


@recognizes("div", "mul", priority=Priority.IDIOM)
def _softmax(array: Traced, view_of: ViewOf) -> View | None:
    """`e / sum(e)` for `e = exp(x)` or `exp(x - max(x))`."""
    if (quotient := _as_quotient(array)) is None:
        return None
    powers, total = quotient
    if powers.primitive != "exp" or (found := _reduction(total, "reduce_sum")) is None:
        return None
    (logits,), (summed, axis) = powers.operands, found
    if summed.primitive != "exp" or summed.operands[0] is not logits:
        return None
    return _by_rows(
        layers.Softmax(), masks.logits_of(_unshifted(logits, axis), axis, view_of), axis
    )


@recognizes("sub", priority=Priority.IDIOM)
def _log_softmax(array: Traced, view_of: ViewOf) -> View | None:
    """`x - log(sum(exp(x)))`, where `x` may have had its maximum taken off."""
    logits, log = array.operands
    if log.primitive != "log" or (found := _reduction(log.operands[0], "reduce_sum")) is None:
        return None
    powers, axis = found
    if powers.primitive != "exp" or powers.operands[0] is not logits:
        return None
    return _by_rows(layers.LogSoftmax(), view_of(_unshifted(logits, axis)).dense(), axis)


@recognizes("log", priority=Priority.IDIOM)
def _log_of_shares(array: Traced, view_of: ViewOf) -> Traced | None:
    """`log(softmax(x))` and `log(sigmoid(x))`, without the shares, whose small ones round to 0."""
    (shares,) = array.operands
    if shares.primitive == "logistic":
        return spell(array, jax.nn.log_sigmoid, *shares.operands)
    if shares.primitive != "div" or shares.operands[0].primitive != "exp":
        return None
    powers, total = shares.operands
    if (found := _reduction(total, "reduce_sum")) is None or found[0] is not powers:
        return None
    return spell(array, lambda x, total: x - jnp.log(total), powers.operands[0], total)


def _unshifted(logits: Traced, axis: int) -> Traced:
    """`x`, if the logits are `x - max(x)`."""
    if logits.primitive != "sub":
        return logits
    unshifted, shift = logits.operands
    if _reduction(shift, "reduce_max") == (unshifted, axis):
        return unshifted
    # Under `vmap` the maximum may be of a transposed copy. No shift of whole rows matters.
    if unshifted.shape != logits.shape or shift.ndim != logits.ndim or shift.shape[axis] > 1:
        return logits
    while shift.primitive in ("broadcast_in_dim", "max", "reshape", "transpose"):
        shift = next(x for x in shift.operands if not x.is_constant)
    return unshifted if shift.primitive == "reduce_max" and not unshifted.is_constant else logits


def _by_rows(layer: layers.Layer, x: View, axis: int) -> View:
    x.refuse_batch_in([axis], "normalizes over")
    order = [*(i for i in x.order if i != axis), axis]
    return View(draft.apply(layer, x=x.arranged(order)), order, x.shape)


def _as_quotient(array: Traced) -> tuple[Traced, Traced] | None:
    """`a` and `b`, if the array is `a / b` or `a * (1 / b)`."""
    left, right = array.operands
    if array.primitive == "div":
        return left, right
    for factor, inverse in (left, right), (right, left):
        if inverse.primitive == "integer_pow" and inverse.params["y"] == -1:
            return factor, inverse.operands[0]
        if inverse.primitive == "div" and np.all(inverse.operands[0].value == 1):
            return factor, inverse.operands[1]
    return None


def _reduction(array: Traced, primitive: str) -> tuple[Traced, int] | None:
    """The operand and axis, if an array reduces one axis by `primitive` and keeps it at size 1."""
    kept = array.shape
    # JAX puts the axis back by a broadcast or a reshape, and gives a maximum a floor of -inf.
    while array.primitive in ("broadcast_in_dim", "reshape", "max"):
        variables = [x for x in array.operands if not x.is_constant]
        floors = [np.asarray(x.value) for x in array.operands if x.is_constant]
        if len(variables) != 1 or not all((floor == -np.inf).all() for floor in floors):
            return None
        (array,) = variables
        if array.ndim == len(kept):
            kept = array.shape
    if array.primitive != primitive or len(array.params["axes"]) != 1:
        return None
    (x,), (axis,) = array.operands, array.params["axes"]
    return (x, axis) if kept == (*x.shape[:axis], 1, *x.shape[axis + 1 :]) else None
