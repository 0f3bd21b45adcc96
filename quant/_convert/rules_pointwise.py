"""Rules for arithmetic, softmax, reductions and `fake_quantize`."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np

from quant._convert.activations import Views
from quant._convert.draft import Step, Unsupported, affine, compact
from quant._convert.tracing import Node
from quant._convert.views import View, constant_in
from quant._tensor.params import QParams

_KINDS = {"add": "ADD", "add_any": "ADD", "sub": "SUB", "mul": "MUL", "div": "DIV"}
_KINDS |= {"xops_exact_multiply": "MUL", "xops_exact_divide": "DIV"}


def _with_constant(node: Node, view: Views) -> View | None:
    kind, (a, b) = _KINDS[node.op], node.inputs
    if not (b.is_constant or (a.is_constant and kind != "DIV")) or "vmaps" in node.params:
        return None
    variable, constant = (a, b) if b.is_constant else (b, a)
    x = _broadcast(view(variable), node)
    value = compact(np.array(constant.value, np.float64, ndmin=len(node.shape)))
    if value.shape[x.batch] > 1:
        raise Unsupported("its constant differs along the batch. If this is dropout, turn it off")
    with np.errstate(divide="ignore"):
        terms: dict[str, Any] = {"ADD": (1, value), "MUL": (value, 0), "DIV": (1 / value, 0)}
    terms["SUB"] = (1, -value) if b.is_constant else (-1, value)
    if not all(np.isfinite(term).all() for term in terms[kind]):
        raise Unsupported("its constant gives NaN or infinity")
    order = x.order_with(i for i, n in enumerate(value.shape) if n > 1)
    scale, offset = (constant_in(order, np.broadcast_to(v, value.shape)) for v in terms[kind])
    return View(affine(x.arranged(order), scale, offset), order, node.shape)


def _of_two(node: Node, view: Views) -> View | None:
    if _KINDS[node.op] == "DIV" or "vmaps" in node.params:
        return None
    a, b = (_broadcast(view(x), node) for x in node.inputs)
    larger, smaller = sorted([a, b], key=lambda x: -prod(x.step.shape))
    order = larger.order_with(i for i in smaller.order if i is not None and smaller.size(i) > 1)
    x, y = a.arranged(order), b.arranged(order)
    step = Step(
        _KINDS[node.op], [x, y], np.broadcast_shapes(x.shape, y.shape), {"activation": None}
    )
    return View(step, order, node.shape)


def _broadcast(x: View, node: Node) -> View:
    """An operand at the shape of the result."""
    if not jnp.issubdtype(node.dtype, jnp.floating):
        raise Unsupported(f"it computes in {node.dtype}, and only float arithmetic converts")
    extra = len(node.shape) - len(x.shape)
    return x.renamed({i: i + extra for i in range(len(x.shape))}, node.shape)


def _negate(node: Node, view: Views) -> View:
    x = _broadcast(view(node.inputs[0]), node)
    return x.of(affine(x.step, -1))


def _square(node: Node, view: Views) -> View | None:
    if node.params.get("y", 2) != 2:
        return None
    return _of_two(replace(node, op="mul", inputs=[node.inputs[0]] * 2), view)


def _softmax(node: Node, view: Views) -> View | None:
    """`e / sum(e)` for `e = exp(x)` or `exp(x - max(x))`."""
    exponential, total = node.inputs if node.op == "div" else _as_quotient(node)
    if exponential.op != "exp" or (found := _reduction(total, "reduce_sum")) is None:
        return None
    (logits,), (summed, axis) = exponential.inputs, found
    if summed is not exponential and (summed.op, summed.inputs) != ("exp", exponential.inputs):
        return None
    if logits.op == "sub" and _reduction(logits.inputs[1], "reduce_max") == (
        logits.inputs[0],
        axis,
    ):
        logits = logits.inputs[0]
    x = view(logits).dense()
    x.off_batch([axis], "normalizes over")
    order = [*(i for i in x.order if i != axis), axis]
    step = x.arranged(order)
    return View(Step("SOFTMAX", [step], step.shape, {"beta": 1.0}), order, node.shape)


def _as_quotient(product: Node) -> Sequence[Node]:
    """`a` and `b` if the product is `a * (1 / b)`, and otherwise the product itself twice."""
    for a, inverse in (product.inputs, product.inputs[::-1]):
        if inverse.op == "integer_pow" and inverse.params["y"] == -1:
            return a, inverse.inputs[0]
        if inverse.op == "div" and np.all(inverse.inputs[0].value == 1):
            return a, inverse.inputs[1]
    return product, product


def _reduction(node: Node, op: str) -> tuple[Node, int] | None:
    """The operand and axis, if `node` reduces one axis by `op` and is put back in its place."""
    kept = node.shape
    while node.op in ("broadcast_in_dim", "reshape", "max"):
        variables = [x for x in node.inputs if not x.is_constant]
        floors = [np.asarray(x.value) for x in node.inputs if x.is_constant]
        if len(variables) != 1 or not all((floor == -np.inf).all() for floor in floors):
            return None
        (node,) = variables
        kept = node.shape if len(node.shape) == len(kept) else kept
    if node.op != op or len(node.params["axes"]) != 1:
        return None
    (x,), (axis,) = node.inputs, node.params["axes"]
    return (x, axis) if kept == (*x.shape[:axis], 1, *x.shape[axis + 1 :]) else None


def _sum(node: Node, view: Views) -> View:
    x, axes = view(node.inputs[0]).dense(), node.params["axes"]
    x.off_batch(axes, "reduces")
    reduced = tuple(sorted(x.order.index(i) for i in axes if x.size(i) > 1))
    if reduced:
        shape = tuple(1 if i in reduced else n for i, n in enumerate(x.step.shape))
        mean = Step("MEAN", [x.step], shape, {"axes": reduced, "keep_dims": True})
        x = x.of(affine(mean, prod(map(x.size, axes))))
    return x.without(axes)


def _arg_max(node: Node, view: Views) -> View:
    x, (axis,) = view(node.inputs[0]).dense(), node.params["axes"]
    x.off_batch([axis], "reduces")
    order = x.order_with([axis])
    step, position = x.arranged(order), order.index(axis)
    del order[position]
    shape = step.shape[:position] + step.shape[position + 1 :]
    return View(Step("ARG_MAX", [step], shape, {"axis": position}), order, x.shape).without([axis])


def _fake_quantize(node: Node, view: Views) -> View:
    x, *params = node.inputs
    if not all(p.is_constant for p in params):
        raise Unsupported("its parameters depend on the input. Pass learned or calibrated ones")
    scale, zero_point = (compact(np.asarray(p.value)) for p in params)
    if scale.size > 1 or zero_point.size > 1:
        raise Unsupported("activations must have one scale, and these are per channel")
    shift = 128 if node.params["dtype"] == np.uint8 else 0
    pinned, source = QParams(scale.item(), zero_point.item() - shift), view(x)
    return source.of(Step("QUANTIZE", [source.step], source.step.shape, pinned=pinned))


RULES = [
    ({"div", "mul"}, _softmax),
    (_KINDS, _with_constant),
    (_KINDS, _of_two),
    ({"neg"}, _negate),
    ({"square", "integer_pow"}, _square),
    ({"reduce_sum"}, _sum),
    ({"argmax"}, _arg_max),
    ({"xops_fake_quantize"}, _fake_quantize),
]
