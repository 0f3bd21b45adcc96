"""From traced primitives to draft layers."""

import linecache
from collections.abc import Sequence

from quant._convert import activations, rules_linear, rules_pointwise, rules_shape, rules_windows
from quant._convert.draft import Step, Unsupported
from quant._convert.tracing import Node
from quant._convert.views import View

# A rule takes a node and a function that gives the view of any earlier node. It returns the
# node's view, or None to pass; the first that does not pass wins.
_RULES = [
    *activations.RULES,
    *rules_windows.RULES,
    *rules_linear.RULES,
    *rules_pointwise.RULES,
    *rules_shape.RULES,
]
_HINTS = {
    "log": "If this is log_softmax, return the logits or their softmax",
    "erf": "If this is GELU, use relu, hard_swish or silu",
    "erfc": "If this is GELU, use relu, hard_swish or silu",
    "rsqrt": "Normalize by stored statistics, as batch norm does in inference mode",
    "sqrt": "Normalize by stored statistics, as batch norm does in inference mode",
    "scan": "Unroll it into a Python loop",
}


class _Needs(Exception):
    """A rule asked for a node that has no view yet. Networks are too deep to recurse into."""


def recognize(inputs: Sequence[Node], outputs: Sequence[Node]) -> tuple[list[Step], list[Step]]:
    """The draft steps for a traced function's inputs and outputs."""
    steps = [Step("input", [], (1, *node.shape[1:])) for node in inputs]
    views = {
        node: View(step, list(range(len(node.shape))), node.shape)
        for node, step in zip(inputs, steps, strict=True)
    }

    def view(node: Node) -> View:
        if node.is_constant:
            raise Unsupported("a constant operand cannot follow the batch size here")
        if node not in views:
            raise _Needs(node)
        return views[node]

    if any(node.is_constant for node in outputs):
        raise ValueError("convert: every output of `fn` must depend on its inputs, got a constant.")
    stack = [node for node in outputs if node not in views]
    while stack:
        node = stack[-1]
        try:
            if node not in views:
                views[node] = _match(node, view)
            stack.pop()
        except _Needs as needs:
            stack.append(needs.args[0])
        except Unsupported as reason:
            raise refusal(node.op, node.where, str(reason)) from None
    return steps, [_output(views[node]) for node in outputs]


def refusal(op: str, where: str, reason: str) -> ValueError:
    file, _, number = where.rpartition(":")
    line = linecache.getline(file, int(number)).strip() if file else ""
    place = f" at {where}" if where else ""
    return ValueError(f"convert: cannot convert `{op}`{place}: {reason}.\n    {line}".rstrip())


def _match(node: Node, view: activations.Views) -> View:
    for ops, rule in _RULES:
        if node.op in ops and (result := rule(node, view)) is not None:
            result.step.where = result.step.where or node.where
            return result
    for operand in node.inputs:  # An earlier operation is the likelier cause.
        if not operand.is_constant and operand.dtype != bool:
            view(operand)
    raise Unsupported(". ".join(filter(None, ["no int8 layer computes it", _HINTS.get(node.op)])))


def _output(view: View) -> Step:
    if view.batch != 0:
        raise ValueError(
            f"convert: every output of `fn` must have the batch first, got it on axis {view.batch}."
        )
    return view.dense().arranged(range(len(view.shape)))
