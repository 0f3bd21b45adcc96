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
from quant._convert.recognize.views import View, constant_in, pick, scalar, with_size
from quant._convert.trace.primitives import Traced, spell
from quant._graph import draft, layers
from quant._graph.constant import compact
from quant._graph.draft import Value
from quant._graph.passes.affine import affine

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
    x = _masked_logits(_unshifted(logits, axis), axis, view_of)
    return x.of(draft.apply(layers.Softmax(), x=x.value))


@recognizes("sub", priority=Priority.IDIOM)
def _log_softmax(array: Traced, view_of: ViewOf) -> View | None:
    """`x - log(sum(exp(x)))`, where `x` may have had its maximum taken off."""
    logits, log = array.operands
    if log.primitive != "log" or (found := _reduction(log.operands[0], "reduce_sum")) is None:
        return None
    powers, axis = found
    if powers.primitive != "exp" or powers.operands[0] is not logits:
        return None
    x = _along_rows(view_of(_unshifted(logits, axis)).dense(), axis)
    return x.of(draft.apply(layers.LogSoftmax(), x=x.value))


@recognizes("log", priority=Priority.IDIOM)
def _log_of_probabilities(array: Traced, view_of: ViewOf) -> Traced | None:
    """`log(softmax(x))` and `log(sigmoid(x))` in one step, since small probabilities round to 0."""
    (probabilities,) = array.operands
    if probabilities.primitive == "logistic":
        return spell(array, jax.nn.log_sigmoid, *probabilities.operands)
    if probabilities.primitive != "div" or probabilities.operands[0].primitive != "exp":
        return None
    powers, total = probabilities.operands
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


def _along_rows(x: View, axis: int) -> View:
    """The same array, with `axis` last in its value, where the layers normalize."""
    x.refuse_batch_in([axis], "normalizes over")
    order = [*(i for i in x.order if i != axis), axis]
    return View(x.arranged(order), order, x.shape)


def _as_quotient(array: Traced) -> tuple[Traced, Traced] | None:
    """`a` and `b`, if the array is `a / b` or `a * (1 / b)`."""
    left, right = array.operands
    if array.primitive == "div":
        return left, right
    for factor, inverse in (left, right), (right, left):
        if inverse.primitive == "integer_pow" and inverse.params["y"] == -1:
            return factor, inverse.operands[0]
        if inverse.primitive == "div" and scalar(inverse.operands[0]) == 1:
            return factor, inverse.operands[1]
    return None


def _reduction(array: Traced, primitive: str) -> tuple[Traced, int] | None:
    """The operand and axis, if an array reduces one axis by `primitive` and keeps it at size 1."""
    kept = array.shape
    # JAX puts the axis back by a broadcast or a reshape, and gives a maximum a floor of -inf.
    while array.primitive in ("broadcast_in_dim", "reshape", "max"):
        variables = [x for x in array.operands if not x.is_constant]
        floors = [scalar(x) for x in array.operands if x.is_constant]
        if len(variables) != 1 or any(floor != -np.inf for floor in floors):
            return None
        (array,) = variables
        if array.ndim == len(kept):
            kept = array.shape
    if array.primitive != primitive or len(array.params["axes"]) != 1:
        return None
    (x,), (axis,) = array.operands, array.params["axes"]
    return (x, axis) if kept == with_size(x.shape, axis, 1) else None


class _Mask(NamedTuple):
    """A mask along some `axes` of the logits. A logit counts where `array` equals `shown`."""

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
    x = _along_rows(view_of(unmasked).dense(), axis)
    if not masks:
        return x
    logits = replace(x, shape=array.shape)
    least = draft.apply(layers.Min((len(x.order) - 1,), keep_dims=True), x=x.value)
    floor = affine(least, 1, -_MARGIN - np.log(array.shape[axis]))
    raised = draft.apply(layers.Subtract(), a=x.value, b=floor)
    for mask in masks:
        ones = _ones_where_shown(mask, logits, view_of)
        raised = draft.apply(layers.Multiply(), a=raised, b=ones)
    return logits.of(raised)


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
    """The kept operand and the mask of `where(mask, x, -huge)`, in either order."""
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
    if (found := _where(bias)) and scalar(found[0]) == 0:
        return found[1]
    return None


def _hides(fill: Traced) -> bool:
    return fill.is_constant and bool((np.asarray(fill.value, np.float64) <= _HIDING).all())
