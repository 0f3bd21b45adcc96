"""Rules for `softmax` and `log_softmax`, and for masked logits.

A mask is applied without its huge negative number, which would take up the whole range of codes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quant._convert.recognize.errors import Unsupported
from quant._convert.recognize.rules import Priority, ViewOf, recognizes
from quant._convert.recognize.views import View, constant_in, pick
from quant._convert.trace.primitives import Traced, spell
from quant._graph import draft, layers
from quant._graph.draft import Value
from quant._graph.passes.affine import affine, compact

_HIDING = -1e4  # A logit at or below this is a mask.
_MARGIN = 8  # All hidden cells of a row together get less than exp(-8) of it.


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
    return _by_rows(layers.Softmax(), _masked_logits(_unshifted(logits, axis), axis, view_of), axis)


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


class _Mask(NamedTuple):
    """A softmax sees the logits where `array`, which lies along their `axes`, is `shown`."""

    array: Traced
    shown: bool
    axes: Sequence[int]


def _masked_logits(array: Traced, axis: int, view_of: ViewOf) -> View:
    """Logits with the same softmax along `axis` as an array, which may be masked.

    Each row is raised until its least logit is a margin above zero, and multiplied by the masks.
    """
    unmasked, masks = array, []
    while masked := _masked(unmasked):
        unmasked, mask = masked
        masks.append(mask)
    if not masks:
        return view_of(array).dense()
    x = view_of(unmasked).dense()
    x.refuse_batch_in([axis], "normalizes over")
    order = [*(i for i in x.order if i != axis), axis]
    logits = x.arranged(order)
    least = draft.apply(layers.Min((len(order) - 1,), keep_dims=True), x=logits)
    floor = affine(least, 1, -_MARGIN - np.log(array.shape[axis]))
    raised = draft.apply(layers.Subtract(), a=logits, b=floor)
    for mask in masks:
        ones = _ones_where_shown(mask, View(logits, order, array.shape), view_of)
        raised = draft.apply(layers.Multiply(), a=raised, b=ones)
    return View(raised, order, array.shape)


def _ones_where_shown(mask: _Mask, logits: View, view_of: ViewOf) -> Value:
    if not mask.array.is_constant:
        view = view_of(mask.array).renamed(dict(enumerate(mask.axes)), logits.shape)
        ones = view.arranged(logits.order)
        return ones if mask.shown else affine(ones, -1, 1)
    shown = compact(np.array(mask.array.value, ndmin=len(logits.shape)) == mask.shown)
    if shown.shape[logits.batch] > 1:
        raise Unsupported("its constant mask differs along the batch")
    return draft.constant(constant_in(logits.order, shown.astype(np.float64)))


def _masked(array: Traced) -> tuple[Traced, _Mask] | None:
    """The parts of `where(mask, x, -huge)`, or of `x` plus a mask of zeros and `-huge`."""
    if (found := _where(array)) and not found[0].is_constant:
        return found
    if array.primitive == "add":
        for logits, bias in array.operands, array.operands[::-1]:
            if logits.shape == array.shape and (mask := _as_mask(bias)):
                return logits, mask
    return None


def _where(array: Traced) -> tuple[Traced, _Mask] | None:
    if array.primitive == "select_n" and array.operands[0].dtype == bool:
        test, if_false, if_true = array.operands
        for kept, fill, shown in (if_true, if_false, True), (if_false, if_true, False):
            if _hides(fill):
                return kept, _Mask(test, shown, range(test.ndim))
    return None


def _as_mask(bias: Traced) -> _Mask | None:
    """The mask that a bias stands for. A finite constant is left to calibration."""
    if bias.is_constant:
        value = np.asarray(bias.value)
        if np.isfinite(value).all() or not np.all((value == 0) | (value <= _HIDING)):
            return None
        return _Mask(replace(bias, value=value == 0), True, range(bias.ndim))
    if bias.primitive == "broadcast_in_dim" and (mask := _as_mask(bias.operands[0])):
        return mask._replace(axes=pick(bias.params["broadcast_dimensions"], mask.axes, 0))
    if (found := _where(bias)) and found[0].is_constant and not np.any(np.asarray(found[0].value)):
        return found[1]
    return None


def _hides(fill: Traced) -> bool:
    return fill.is_constant and bool((np.asarray(fill.value, np.float64) <= _HIDING).all())
