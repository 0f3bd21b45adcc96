"""From a traced function to a draft of float layers."""

from collections.abc import Sequence

from quant._convert.errors import Unsupported, refusal
from quant._convert.rules import ViewOf, rules_for
from quant._convert.tracing import Traced
from quant._convert.views import View
from quant._graph.draft import Value, mark_line

_HINTS = {
    "log": "If this is log_softmax, return the logits or their softmax",
    "erf": "If this is GELU, use relu, hard_swish or silu",
    "erfc": "If this is GELU, use relu, hard_swish or silu",
    "rsqrt": "Normalize by stored statistics, as batch norm does in inference mode",
    "sqrt": "Normalize by stored statistics, as batch norm does in inference mode",
    "scan": "Unroll it into a Python loop",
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
    views = {x: View(Value((1, *x.shape[1:])), list(range(x.ndim)), x.shape) for x in inputs}

    def view_of(array: Traced) -> View:
        if array.is_constant:
            raise Unsupported("a constant operand cannot follow the batch size here")
        if array not in views:
            raise _Needs(array)
        return views[array]

    stack = list(outputs)
    while stack:
        array = stack[-1]
        try:
            if array not in views:
                views[array] = _match(array, view_of)
                mark_line(views[array].value, array.line)
            stack.pop()
        except _Needs as needs:
            stack.append(needs.array)
        except Unsupported as reason:
            raise refusal(array.primitive, array.line, str(reason)) from None
    return [views[x].value for x in inputs], [_output(views[y]) for y in outputs]


def _match(array: Traced, view_of: ViewOf) -> View:
    for rule in rules_for(array.primitive):
        if (view := rule(array, view_of)) is not None:
            return view
    for operand in array.operands:  # An earlier operation is the likelier cause.
        if not operand.is_constant and operand.dtype != bool:
            view_of(operand)
    hint = f". {_HINTS[array.primitive]}" if array.primitive in _HINTS else ""
    raise Unsupported(f"no int8 layer computes it{hint}")


def _output(view: View) -> Value:
    if view.batch != 0:
        raise ValueError(
            f"convert: every output of `fn` must have the batch first, got it on axis {view.batch}."
        )
    return view.dense().arranged(range(len(view.shape)))
