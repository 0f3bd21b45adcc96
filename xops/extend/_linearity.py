"""Whether a function that is linear in an operand also has a term without it.

`x * y` is zero where `x` is, so its derivative in `x` is the function itself, applied to the
tangent. That is not so for `x + y`, although it has a transpose in each operand too. To tell the
two apart, this file follows a zero through the function's jaxpr.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from xops.extend._call import OpPrimitive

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
    return all(zero for zero, y in zip(zeros, jaxpr.jaxpr.outvars, strict=True) if _is_float(y))


def _follow(jaxpr: Jaxpr | ClosedJaxpr, operands: Sequence[bool]) -> list[bool]:
    """Which results are zero, given which operands are."""
    zeros: set[Var] = set()
    if isinstance(jaxpr, ClosedJaxpr):
        constants = zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True)
        zeros = {var for var, value in constants if _holds_zeros(value)}
        jaxpr = jaxpr.jaxpr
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
    if primitive.name == "cond":
        branches = [_follow(branch, operands[1:]) for branch in equation.params["branches"]]
        return [all(results) for results in zip(*branches, strict=True)]
    if primitive.name == "while":
        return _follow_loop(equation, operands)
    if called := list(jaxprs_in_params(equation.params)):
        if primitive.name == "jit" or "call_jaxpr" in equation.params or "call" in equation.params:
            return _follow(called[0], operands)
        if not primitive.name.startswith(("scatter", "reduce")):  # These hold only their sum.
            return [False] * count

    # Any other primitive moves or adds its floats. Integers beside them only say where.
    floats = [zero for zero, x in zip(operands, equation.invars, strict=True) if _is_float(x)]
    if isinstance(primitive, OpPrimitive) and any(floats) and not all(floats):
        body = jax.make_jaxpr(primitive.body(**equation.params))
        return _follow(body(*[x.aval for x in equation.invars]), operands)
    if floats:
        return [all(floats) and _is_float(y) for y in equation.outvars]
    return [primitive.name in _KEEP_INTEGERS and operands[0]] * count


def _follow_loop(equation: JaxprEqn, operands: list[bool]) -> list[bool]:
    """Which parts of a `while` loop's state start as zero, and stay so."""
    start = equation.params["cond_nconsts"]
    end = start + equation.params["body_nconsts"]
    constants, state = operands[start:end], operands[end:]
    for _ in range(len(state)):
        after = _follow(equation.params["body_jaxpr"], constants + state)
        before, state = state, [old and new for old, new in zip(state, after, strict=True)]
        if state == before:
            break
    return state


def _holds_zeros(value: object) -> bool:
    return not isinstance(value, jax.Array) and not np.asarray(value).any()


def _is_float(atom: Var | Literal) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.inexact)
