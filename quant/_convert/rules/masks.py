"""Masked logits, without the huge negative numbers that would take all the codes."""

from typing import NamedTuple

import numpy as np

from quant._convert.errors import Unsupported
from quant._convert.rules.registry import ViewOf
from quant._convert.tracing import Traced
from quant._convert.views import View, constant_in
from quant._graph import draft, layers
from quant._graph.draft import Value
from quant._graph.passes.affine import affine, compact

_HIDING = -1e4  # A logit at or below this is a mask.
_MARGIN = 8  # All hidden cells of a row together get less than exp(-8) of it.


class _Masked(NamedTuple):
    """`logits`, of which a softmax sees those where `mask` is `shown`."""

    logits: Traced
    mask: Traced
    shown: bool


def logits_of(array: Traced, axis: int, view_of: ViewOf) -> View:
    """Logits with the same softmax along `axis` as an array, which may be masked.

    Each row is raised until its least logit is a margin above zero, and multiplied by the mask.
    """
    if (masked := _masked(array)) is None:
        return view_of(array).dense()
    x = view_of(masked.logits).dense()
    x.refuse_batch_in([axis], "normalizes over")
    order = [*(i for i in x.order if i != axis), axis]
    logits = x.arranged(order)
    least = draft.apply(layers.Min((len(order) - 1,), keep_dims=True), x=logits)
    floor = affine(least, 1, -_MARGIN - np.log(array.shape[axis]))
    raised = draft.apply(layers.Subtract(), a=logits, b=floor)
    ones = _ones_where_shown(masked, View(logits, order, array.shape), view_of)
    return View(draft.apply(layers.Multiply(), a=raised, b=ones), order, array.shape)


def _ones_where_shown(masked: _Masked, logits: View, view_of: ViewOf) -> Value:
    if not masked.mask.is_constant:
        ones = view_of(masked.mask).arranged(logits.order)
        return ones if masked.shown else affine(ones, -1, 1)
    shown = compact(np.array(masked.mask.value, ndmin=len(logits.shape)) == masked.shown)
    if shown.shape[logits.batch] > 1:
        raise Unsupported("its constant mask differs along the batch")
    return draft.constant(constant_in(logits.order, shown.astype(np.float64)))


def _masked(array: Traced) -> _Masked | None:
    """The parts of `where(mask, x, -huge)`, or of `x` plus a mask of zeros and `-huge`."""
    if array.primitive == "select_n" and array.operands[0].dtype == bool:
        mask, if_false, if_true = array.operands
        for logits, fill, shown in (if_true, if_false, True), (if_false, if_true, False):
            if _hides(fill) and not logits.is_constant:
                return _Masked(logits, mask, shown)
    if array.primitive == "add":
        for logits, bias in array.operands, array.operands[::-1]:
            if logits.shape == array.shape and (found := _as_mask(bias)) is not None:
                return _Masked(logits, *found)
    return None


def _as_mask(bias: Traced) -> tuple[Traced, bool] | None:
    """The mask that a bias stands for, and its value where the bias is zero."""
    if bias.is_constant:
        value = np.asarray(bias.value)
        if np.isfinite(value).all() or not np.all((value == 0) | (value <= _HIDING)):
            return None
        return Traced("constant", bias.shape, np.dtype(bool), value=value == 0), True
    if bias.primitive == "broadcast_in_dim" and (found := _as_mask(bias.operands[0])):
        mask, shown = found
        return Traced(bias.primitive, bias.shape, mask.dtype, [mask], bias.params), shown
    if bias.primitive == "select_n" and bias.operands[0].dtype == bool:
        mask, if_false, if_true = bias.operands
        for zero, fill, shown in (if_true, if_false, True), (if_false, if_true, False):
            if _hides(fill) and zero.is_constant and not np.any(np.asarray(zero.value)):
                return mask, shown
    return None


def _hides(fill: Traced) -> bool:
    return fill.is_constant and bool((np.asarray(fill.value, np.float64) <= _HIDING).all())
