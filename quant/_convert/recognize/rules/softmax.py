"""Rules for `softmax` and `log_softmax`, whose logits may be masked."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from quant._convert.recognize.rules import Priority, ViewOf, recognizes
from quant._convert.recognize.rules.masks import LOG_MARGIN, Mask, Masked, unmask
from quant._convert.recognize.views import View, constant_in, scalar, with_size
from quant._convert.trace.primitives import Traced, spell
from quant._graph import draft, layers
from quant._graph.constant import compact
from quant._graph.draft import Value
from quant._graph.passes.affine import affine

_MARGIN = 8


@recognizes("div", "mul", priority=Priority.IDIOM)
def _softmax(array: Traced, view_of: ViewOf) -> View | None:
    if (found := softmax_of(array)) is None:
        return None
    logits, axis = found
    # Calibration finds where the range of a mask that is arithmetic can end, which costs no layers.
    x = _masked_logits(logits, unmask(logits, products=False), axis, _MARGIN, view_of)
    return x.of(draft.apply(layers.Softmax(), x=x.value))


def softmax_of(array: Traced) -> tuple[Traced, int] | None:
    """`x` and the axis, if an array is `e / sum(e)` for `e = exp(x)` or `exp(x - max(x))`."""
    if array.primitive not in ("div", "mul") or (quotient := _as_quotient(array)) is None:
        return None
    powers, total = quotient
    if powers.primitive != "exp" or (found := _reduction(total, "reduce_sum")) is None:
        return None
    (logits,), (summed, axis) = powers.operands, found
    if summed.primitive != "exp" or summed.operands[0] is not logits:
        return None
    return _unshifted(logits, axis), axis


@recognizes("sub", priority=Priority.IDIOM)
def _log_softmax(array: Traced, view_of: ViewOf) -> View | None:
    """`x - log(sum(exp(x)))`, where `x` may have had its maximum taken off."""
    logits, log = array.operands
    if log.primitive != "log" or (found := _reduction(log.operands[0], "reduce_sum")) is None:
        return None
    powers, axis = found
    if powers.primitive != "exp" or powers.operands[0] is not logits:
        return None
    logits = _unshifted(logits, axis)
    x = _masked_logits(logits, unmask(logits), axis, LOG_MARGIN, view_of)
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


def _masked_logits(
    array: Traced, masked: Masked, axis: int, margin: float, view_of: ViewOf
) -> View:
    """Logits with the same softmax along `axis` as an array, which may be `masked`.

    Each row is raised until its least logit is a margin above zero, and multiplied by the masks.
    All its hidden cells together then get less than `exp(-margin)` of it.
    """
    x = _along_rows(view_of(masked.logits).dense(), axis)
    if not masked.masks:
        return x
    logits = replace(x, shape=array.shape)
    least = draft.apply(layers.Min((len(x.order) - 1,), keep_dims=True), x=x.value)
    floor = affine(least, 1, -margin - np.log(array.shape[axis]))
    raised = draft.apply(layers.Subtract(), a=x.value, b=floor)
    for mask in masked.masks:
        ones = _ones_where_shown(mask, logits, view_of)
        raised = draft.apply(layers.Multiply(), a=raised, b=ones)
    return logits.of(raised)


def _ones_where_shown(mask: Mask, logits: View, view_of: ViewOf) -> Value:
    if not mask.array.is_constant:
        axes = {i: axis for i, axis in enumerate(mask.axes) if axis is not None}
        ones = view_of(mask.array).renamed(axes, logits.shape).arranged(logits.order)
        return ones if mask.shown else affine(ones, -1, 1)
    shown = compact(np.asarray(mask.shown_in(np.asarray(mask.array.value), len(logits.shape))))
    logits.refuse_rows_in(shown)
    return draft.constant(constant_in(logits.order, shown.astype(np.float64)))
