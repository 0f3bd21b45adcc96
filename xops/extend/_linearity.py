"""Whether a function that is linear in an operand also has a term without it.

`x * y` is zero where `x` is, so its derivative in `x` is the function itself, applied to the
tangent. That is not so for `x + y`, although it has a transpose in each operand too. To tell the
two apart, this file follows a zero through the function's jaxpr.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from xops.extend._call import OpPrimitive
from xops.extend._nested import Nested, open_jaxpr

_PRODUCTS = frozenset(
    {"mul", "dot_general", "ragged_dot_general", "conv_general_dilated", "xops_exact_multiply"}
)
_QUOTIENTS = frozenset({"div", "xops_exact_divide"})
_KEEP_INTEGERS = frozenset({"convert_element_type", "broadcast_in_dim"})
# Nothing can be read from these, so they are taken to be the products that the op declares.
_FOREIGN = frozenset({"pure_callback", "ffi_call", "pallas_call"})


def vanishes_with(jaxpr: ClosedJaxpr, position: int) -> bool:
    """Whether the float results of `jaxpr` can be shown to be zero where this operand is."""
    zeros = _follow(jaxpr, [i == position for i in range(len(jaxpr.in_avals))])
    results = open_jaxpr(jaxpr)[0].outvars
    return all(zero for zero, y in zip(zeros, results, strict=True) if _is_float(y))


def _follow(held: Jaxpr | ClosedJaxpr, operands: Sequence[bool]) -> list[bool]:
    """Which results are zero, given which operands are."""
    jaxpr, constants = open_jaxpr(held)
    zeros = {var for var, x in zip(jaxpr.constvars, constants, strict=True) if _holds_zeros(x)}
    zeros |= {var for var, zero in zip(jaxpr.invars, operands, strict=True) if zero}

    def is_zero(atom: Var | Literal) -> bool:
        return _holds_zeros(atom.val) if isinstance(atom, Literal) else atom in zeros

    for equation in jaxpr.eqns:
        results = _follow_equation(equation, [is_zero(atom) for atom in equation.invars])
        zeros |= {var for var, zero in zip(equation.outvars, results, strict=True) if zero}
    return [is_zero(atom) for atom in jaxpr.outvars]


def _follow_equation(equation: JaxprEqn, operands: list[bool]) -> list[bool]:
    primitive, count = equation.primitive, len(equation.outvars)
    if primitive.name in _PRODUCTS or primitive.name in _FOREIGN:
        return [any(operands)] * count
    if primitive.name in _QUOTIENTS:
        return operands[:1]
    if (nested := Nested.of(equation)) and nested.bodies and nested.kind != "reduction":
        return _follow_nested(equation, nested, operands)

    # Any other primitive moves or adds its floats. Integers beside them only say where.
    floats = [zero for zero, x in zip(operands, equation.invars, strict=True) if _is_float(x)]
    if isinstance(primitive, OpPrimitive) and any(floats) and not all(floats):
        body = jax.make_jaxpr(primitive.body(**equation.params))
        return _follow(body(*[x.aval for x in equation.invars]), operands)
    if floats:
        return [all(floats) and _is_float(y) for y in equation.outvars]
    return [primitive.name in _KEEP_INTEGERS and operands[0]] * count


def _follow_nested(equation: JaxprEqn, nested: Nested, operands: list[bool]) -> list[bool]:
    if nested.kind in ("call", "checkpoint", "custom_derivative") or "call" in nested.params:
        return _follow(nested.bodies[0], operands)
    if nested.kind == "cond":
        branches = [_follow(branch, operands[1:]) for branch in nested.bodies]
        return [all(results) for results in zip(*branches, strict=True)]
    if nested.kind != "while":
        return [False] * len(equation.outvars)
    _, constants, state, _ = Nested.loop_operands(equation, operands)
    # Keep the parts of the state that start as zero and stay so.
    for _ in range(len(state)):
        after = _follow(nested.bodies[1], constants + state)
        before, state = state, [old and new for old, new in zip(state, after, strict=True)]
        if state == before:
            break
    return state


def _holds_zeros(value: object) -> bool:
    return not isinstance(value, jax.Array) and not np.asarray(value).any()


def _is_float(atom: Var | Literal) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.inexact)
