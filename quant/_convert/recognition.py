"""From a traced function to a draft of float layers."""

from collections.abc import Sequence

from quant._convert import integers, normalizing
from quant._convert.errors import Unsupported, refusals
from quant._convert.rules import ViewOf, rules_for
from quant._convert.tracing import LONGEST_SCAN, Traced
from quant._convert.views import View
from quant._graph.draft import Value, mark_line

_HINTS = {
    "erf": "It converts only as a part of GELU",
    "erfc": "It converts only as a part of GELU",
    "scan": f"A scan converts if it has from 1 to {LONGEST_SCAN} steps",
    "while": "Give the loop a fixed number of steps, as `lax.scan` does",
    "xops_surrogate_product": "For `quant.einsum` or `quant.dot_general`, write the product of "
    "floats, with `q.dequantize()` for a weight",
}


class _Needs(Exception):
    """A rule asked for an array that has no view yet. Networks are too deep to recurse into."""

    def __init__(self, array: Traced):
        self.array = array


def recognize(
    inputs: Sequence[Traced], outputs: Sequence[Traced]
) -> tuple[list[Value], list[Value]]:
    """The draft's values for a traced function's inputs and outputs.

    This works back from the outputs, so an array that a rule reads past needs no rule of its own.
    """
    if any(array.is_constant for array in outputs):
        raise ValueError("convert: every output of `fn` must depend on its inputs, got a constant.")
    if any(array.dtype.kind in "ub" for array in outputs):
        raise ValueError(
            "convert: every output of `fn` must be floats or indices, got bool or uint."
        )
    integers.mark_ids(inputs, outputs)
    normalizing.respell(outputs)
    entered = {x: integers.enter(x) for x in inputs}
    views = {x: View(value, list(range(x.ndim)), x.shape) for x, (_, value) in entered.items()}

    def view_of(array: Traced) -> View:
        if array.is_constant:
            raise Unsupported("a constant operand cannot follow the batch size here")
        if array not in views:
            raise _Needs(array)
        return views[array]

    missing: dict[Traced, str] = {}
    stack = list(outputs)
    while stack:
        array = stack[-1]
        try:
            if array in missing and array not in views:
                views[array] = _stand_in(array, view_of)
            elif array not in views:
                views[array] = _match(array, view_of)
                mark_line(views[array].value, array.line)
            stack.pop()
        except _Needs as needs:
            stack.append(needs.array)
        except Unsupported as reason:
            missing[array] = str(reason)
    if missing:
        in_order = sorted(missing, key=lambda x: x.order)
        raise refusals([(x.primitive, x.line, missing[x]) for x in in_order])
    return [given for given, _ in entered.values()], [_output(views[y]) for y in outputs]


def _match(array: Traced, view_of: ViewOf) -> View:
    for rule in rules_for(array.primitive):
        if (view := rule(array, view_of)) is not None:
            return view
    hint = f". {_HINTS[array.primitive]}" if array.primitive in _HINTS else ""
    raise Unsupported(f"no int8 layer computes it{hint}")


def _stand_in(array: Traced, view_of: ViewOf) -> View:
    """A view for an array that has no layer, so that what else is missing can be found."""
    operands = [view_of(x) for x in array.operands if not x.is_constant]
    shape = array.shape or (1,)
    batch = next((x.batch for x in operands if len(x.shape) == array.ndim), 0)
    others = [axis for axis in range(len(shape)) if axis != batch]
    return View(Value((1, *(shape[axis] for axis in others))), [batch, *others], shape)


def _output(view: View) -> Value:
    if view.batch != 0:
        raise ValueError(
            f"convert: every output of `fn` must have the batch first, got it on axis {view.batch}."
        )
    return view.dense().arranged(range(len(view.shape)))
