"""What the ops that map each code to another share."""

from collections.abc import Callable, Hashable

import jax.numpy as jnp
from jax import Array

from quant._arithmetic import nearest_away, nearest_even
from quant._ops.core.operands import kept_params
from quant._ops.core.results import fit_output
from quant._ops.core.rules import RuleTable
from quant._ops.core.tables import CodeRule, look_up
from quant._tensor.gradient import finish
from quant._tensor.params import QParams, decode
from quant._tensor.qarray import QArray
from xops.extend import exact_divide, exact_multiply


def unary(
    op: str,
    rules: RuleTable[CodeRule],
    twin: Callable[[Array], Array],
    x: QArray,
    out: QParams,
    *options: Hashable,
) -> QArray:
    """The result of an op on each element: the codes of its rule, and `twin`'s derivative."""
    params = kept_params(op, x)
    out = fit_output(op, params, out, x.shape)
    return finish(look_up(rules.find(op, params, out), x, out, *options), out, twin, x)


def through_float(f: Callable[[Array], Array], quantize: Callable[..., Array]) -> CodeRule:
    """The rule that dequantizes, applies the float32 function `f`, and quantizes."""
    return lambda codes, params, out: quantize(f(decode(codes, params)), out)


def round_then_shift(x: Array, out: QParams) -> Array:
    """How LiteRT quantizes the entries of a table."""
    return nearest_away(_times_reciprocal(x, out)) + out.zero_point


def shift_then_round(x: Array, out: QParams) -> Array:
    """How XNNPACK does."""
    return nearest_even(_times_reciprocal(x, out) + out.zero_point.astype(jnp.float32))


def _times_reciprocal(x: Array, out: QParams) -> Array:
    return exact_multiply(x, exact_divide(1.0, out.scale))
