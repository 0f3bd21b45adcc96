"""Masked logits, without the huge negative numbers that would take all the codes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quant._convert.recognize.errors import Unsupported
from quant._convert.recognize.rules.registry import ViewOf
from quant._convert.recognize.views import View, constant_in, pick
from quant._convert.trace.primitives import Traced
from quant._graph import draft, layers
from quant._graph.draft import Value
from quant._graph.passes.affine import affine, compact

_HIDING = -1e4  # A logit at or below this is a mask.
_MARGIN = 8  # All hidden cells of a row together get less than exp(-8) of it.


class _Mask(NamedTuple):
    """A softmax sees the logits where `array`, which lies along their `axes`, is `shown`."""

    array: Traced
    shown: bool
    axes: Sequence[int]


def logits_of(array: Traced, axis: int, view_of: ViewOf) -> View:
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
