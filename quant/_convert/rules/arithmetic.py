"""Rules for sums, differences, products and quotients, and for `fake_quantize`."""

from dataclasses import replace
from math import prod

import jax.numpy as jnp
import numpy as np

from quant._convert.errors import Unsupported
from quant._convert.pinning import Pinned
from quant._convert.rules import functions
from quant._convert.rules.registry import ViewOf, recognizes
from quant._convert.tracing import Traced
from quant._convert.views import View, constant_in
from quant._graph import draft, layers
from quant._graph.passes.affine import affine, compact
from quant._tensor.params import QParams

_SIGNS = {
    "add": "+",
    "add_any": "+",
    "sub": "-",
    "mul": "*",
    "xops_exact_multiply": "*",
    "div": "/",
    "xops_exact_divide": "/",
}
_LAYERS = {"+": layers.Add(), "-": layers.Subtract(), "*": layers.Multiply()}


@recognizes(*_SIGNS)
def _binary(array: Traced, view_of: ViewOf) -> View | None:
    sign, (a, b) = _SIGNS[array.primitive], array.operands
    if array.vmaps:
        return None
    if array.dtype == bool and sign == "*":
        return product(array, view_of)
    if sign == "/" and not b.is_constant:
        inverse = functions.reciprocal(b, view_of)
        if a.is_constant:
            return _with_constant(array, "*", inverse)
        return _of_two(array, layers.Multiply(), view_of(a), inverse)
    if a.is_constant or b.is_constant:
        return _with_constant(array, sign, view_of(a if b.is_constant else b))
    return _of_two(array, _LAYERS[sign], view_of(a), view_of(b))


def product(array: Traced, view_of: ViewOf) -> View:
    """The product of an array's two operands, which may be truth values."""
    a, b = array.operands
    real = replace(array, dtype=np.dtype(np.float32))
    if a.is_constant or b.is_constant:
        return _with_constant(real, "*", view_of(a if b.is_constant else b))
    return _of_two(real, layers.Multiply(), view_of(a), view_of(b))


@recognizes("select_n")
def _or_zero(array: Traced, view_of: ViewOf) -> View | None:
    """`where(mask, x, 0)`."""
    mask, if_false, *cases = array.operands
    if mask.dtype != bool or array.dtype.kind in "iu" or not if_false.is_constant:
        return None
    if np.any(np.asarray(if_false.value)):
        return None
    return product(replace(array, operands=[mask, *cases]), view_of)


@recognizes("neg")
def _negate(array: Traced, view_of: ViewOf) -> View:
    x = _broadcast(view_of(array.operands[0]), array)
    return x.of(affine(x.value, -1))


@recognizes("xops_fake_quantize")
def _fake_quantize(array: Traced, view_of: ViewOf) -> View:
    operand, *params = array.operands
    if not all(param.is_constant for param in params):
        raise Unsupported("its parameters depend on the input. Pass learned or calibrated ones")
    if (dtype := array.params["dtype"]) not in (np.int8, np.uint8):
        raise Unsupported(f"activations must have 8-bit codes, and these have {dtype}")
    scale, zero_point = (compact(np.asarray(param.value)) for param in params)
    if scale.size > 1 or zero_point.size > 1:
        raise Unsupported("activations must have one scale, and these are per channel")
    to_int8 = np.iinfo(np.int8).min - jnp.iinfo(dtype).min
    pinned = Pinned(QParams(scale.item(), zero_point.item() + to_int8))
    x = view_of(operand)
    return x.of(draft.apply(pinned, x=x.value))


def _with_constant(array: Traced, sign: str, variable: View) -> View:
    """Arithmetic with a constant is an affine layer."""
    a, b = array.operands
    x, constant = _broadcast(variable, array), b if b.is_constant else a
    value = compact(np.array(constant.value, np.float64, ndmin=array.ndim))
    if value.shape[x.batch] > 1:
        raise Unsupported("its constant differs along the batch. If this is dropout, turn it off")

    scale, offset = np.ones_like(value), np.zeros_like(value)
    if sign == "+":
        offset = value
    elif sign == "-":
        scale, offset = (scale, -value) if b.is_constant else (-scale, value)
    elif sign == "*":
        scale = value
    else:
        with np.errstate(divide="ignore"):
            scale = 1 / value
    if not (np.isfinite(scale).all() and np.isfinite(offset).all()):
        raise Unsupported("its constant gives NaN or infinity")

    order = x.order_with(axis for axis, size in enumerate(value.shape) if size > 1)
    result = affine(x.arranged(order), constant_in(order, scale), constant_in(order, offset))
    return View(result, order, array.shape)


def _of_two(array: Traced, layer: layers.Layer, a: View, b: View) -> View:
    """A layer on two activations, in the larger one's order, so that only the smaller moves."""
    a, b = _broadcast(a, array), _broadcast(b, array)
    larger, smaller = (a, b) if prod(a.value.shape) >= prod(b.value.shape) else (b, a)
    order = larger.order_with(i for i in smaller.order if i is not None and smaller.size(i) > 1)
    return View(draft.apply(layer, a=a.arranged(order), b=b.arranged(order)), order, array.shape)


def _broadcast(x: View, result: Traced) -> View:
    """An operand at the shape of the result."""
    if not jnp.issubdtype(result.dtype, jnp.floating):
        raise Unsupported(f"it computes in {result.dtype}, and only float arithmetic converts")
    extra = result.ndim - len(x.shape)
    return x.renamed({axis: axis + extra for axis in range(len(x.shape))}, result.shape)
