"""Rules for sums, differences, products and quotients, and for `fake_quantize`."""

from dataclasses import replace
from math import prod

import jax.numpy as jnp
import numpy as np
from jax import lax

from quant._convert.recognize.errors import Unsupported
from quant._convert.recognize.pinning import Pinned
from quant._convert.recognize.rules import bounds, clips, functions
from quant._convert.recognize.rules.registry import Priority, ViewOf, recognizes
from quant._convert.recognize.views import Order, View, constant_in
from quant._convert.trace.primitives import Traced, spell
from quant._graph import draft, layers
from quant._graph.draft import Value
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
        if not a.is_constant and bounds.of(b).low < 0:
            return _of_two(array, layers.Divide(), view_of(a), view_of(b))
        inverse = functions.reciprocal(b, view_of)
        if a.is_constant:
            return _with_constant(array, "*", inverse)
        return _of_two(array, layers.Multiply(), view_of(a), inverse)
    if a.is_constant or b.is_constant:
        return _with_constant(array, sign, view_of(a if b.is_constant else b))
    return _of_two(array, _LAYERS[sign], view_of(a), view_of(b))


@recognizes("max", "min")
def _extreme(array: Traced, view_of: ViewOf) -> View:
    a, b = array.operands
    if not (a.is_constant or b.is_constant):
        layer = layers.Maximum() if array.primitive == "max" else layers.Minimum()
        return _of_two(array, layer, view_of(a), view_of(b))
    x, order, bound = _beside_constant(array, view_of(a if b.is_constant else b))
    if not np.isfinite(bound).all():
        raise Unsupported("its constant holds NaN or infinity")
    limit = clips.at_least if array.primitive == "max" else clips.at_most
    return View(limit(x, bound), order, array.shape)


@recognizes("pow", "atan2", priority=Priority.SPELLING)
def _in_floats(array: Traced, view_of: ViewOf) -> View | Traced:
    a, b = array.operands
    if array.primitive == "pow" and a.is_constant and (np.asarray(a.value) > 0).all():
        return spell(array, lambda a, b: jnp.exp(jnp.log(a) * b), a, b)
    if a.is_constant or b.is_constant:  # It gets the batch of the other.
        whole = getattr(lax, array.primitive)
        if a.is_constant:
            return spell(array, lambda a, b: whole(a + 0 * b, b), a, b)
        return spell(array, lambda a, b: whole(a, b + 0 * a), a, b)
    layer = layers.Power() if array.primitive == "pow" else layers.Atan2()
    return _of_two(array, layer, *(_broadcast(view_of(x), array).dense() for x in (a, b)))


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
    (_, b), (x, order, value) = array.operands, _beside_constant(array, variable)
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
    return View(affine(x, scale, offset), order, array.shape)


def _beside_constant(array: Traced, variable: View) -> tuple[Value, Order, np.ndarray]:
    """The operand that varies, an order that suits both, and the constant one in that order."""
    a, b = array.operands
    x, constant = _broadcast(variable, array), b if b.is_constant else a
    value = compact(np.array(constant.value, np.float64, ndmin=array.ndim))
    if value.shape[x.batch] > 1:
        raise Unsupported("its constant differs along the batch. If this is dropout, turn it off")
    order = x.order_with(axis for axis, size in enumerate(value.shape) if size > 1)
    return x.arranged(order), order, constant_in(order, value)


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
