"""Chosen gradients, rewritten so that finite differences can check everything around them.

Each primitive with a chosen gradient is replaced by its tangent line: the function that has the
primitive's value at an anchor, and whose true derivative is the chosen one. To know its operands
at the anchor, also in each turn of a loop, the whole function is mapped over two rows, the anchor
and the point. The replacement's batching rule then sees both, and JAX takes care of control flow
and of every other derivative rule.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Primitive,
    Var,
    jaxpr_as_fun,
    primitives,
)
from jax.interpreters import batching, mlir

from xops.extend import Nested, open_jaxpr
from xops_grad._probe import flatten, float_part, is_float
from xops_grad._surrogate import surrogate

AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr

_CHOSEN = frozenset(
    {"xops_surrogate", "xops_surrogate_carrier", "xops_surrogate_product", "xops_fake_quantize"}
)
_LIMIT = "xops_gradient_limit"


def equations(jaxpr: AnyJaxpr) -> Iterator[JaxprEqn]:
    """Every equation of `jaxpr`, and of the jaxprs that those hold."""
    for eqn in jaxpr.eqns:
        yield eqn
        for body in _bodies(eqn):
            yield from equations(body)


def chosen_gradients(jaxpr: AnyJaxpr) -> list[str]:
    """The names of the primitives in `jaxpr` whose derivative is chosen rather than true."""
    return sorted({eqn.primitive.name for eqn in equations(jaxpr)} & {*_CHOSEN, _LIMIT})


def custom_rule_hides_one(jaxpr: AnyJaxpr) -> bool:
    """Whether a chosen gradient is inside a `custom_jvp` or `custom_vjp`, whose rule keeps it."""
    calls = filter(None, map(Nested.of, equations(jaxpr)))
    return any(chosen_gradients(x.bodies[0]) for x in calls if x.kind == "custom_derivative")


def smoothed(
    f: Callable[..., Any], args: Sequence[Any], shift: float, trust_stops: bool = False
) -> Callable[..., list[Array]]:
    """The float results of `f`, with tangent lines at `args` in place of chosen gradients.

    The function moves each of its arguments towards zero, by a random share of at most `shift`.
    With `trust_stops`, a `stop_gradient` on the way into a chosen gradient counts as chosen too.
    """
    anchors = [np.asarray(x, np.float64) for x in flatten("check_op", f, args)[1] if is_float(x)]
    rng = np.random.default_rng(0)
    moves = [-shift * rng.uniform(0.5, 1, x.shape) * _finite_nonzero(x) for x in anchors]

    def smooth(*point: Any) -> list[Array]:
        flat, arrays, _ = flatten("check_op", f, point)
        part, floats = float_part(flat, arrays)
        rows = [
            jnp.stack([anchor.astype(x.dtype), x + np.asarray(move, x.dtype)])
            for x, anchor, move in zip(floats, anchors, moves, strict=True)
        ]
        jaxpr = jax.make_jaxpr(part)(*floats)
        stops = set(_stops_before_chosen(jaxpr) if trust_stops else ())
        jaxpr = _rewrite(jaxpr, partial(_replace, stops))
        return [y[1] for y in jax.vmap(jaxpr_as_fun(jaxpr))(*rows)]

    return smooth


def _finite_nonzero(x: np.ndarray) -> np.ndarray:
    """`x`, with -1 in place of zeros, infinities and NaNs."""
    return np.where(np.isfinite(x) & (x != 0), x, -1)


def _stops_before_chosen(held: AnyJaxpr, results_lead_to_one: bool = False) -> Iterator[Var]:
    """The result of each `stop_gradient` that leads to an operand of a chosen gradient."""
    jaxpr, _ = open_jaxpr(held)
    leading = {v for v in jaxpr.outvars if isinstance(v, Var)} if results_lead_to_one else set()
    for eqn in reversed(jaxpr.eqns):
        leads = not leading.isdisjoint(eqn.outvars)
        if leads and eqn.primitive.name == "stop_gradient":
            yield from eqn.outvars
        called = _bodies(eqn)
        for inner in called:
            yield from _stops_before_chosen(inner, leads)
        if leads or eqn.primitive.name in _CHOSEN or any(map(chosen_gradients, called)):
            leading.update(v for v in eqn.invars if isinstance(v, Var))


def _bodies(eqn: JaxprEqn) -> Sequence[AnyJaxpr]:
    return nested.bodies if (nested := Nested.of(eqn)) else ()


def _rewrite(item: Any, replace: Callable[[JaxprEqn], JaxprEqn]) -> Any:
    """A jaxpr, or any parameter of an equation, with `replace` applied to each equation in it."""
    if type(item) is tuple:  # The branches of a `cond`.
        return tuple(_rewrite(part, replace) for part in item)
    if not isinstance(item, AnyJaxpr):
        return item
    jaxpr, constants = open_jaxpr(item)
    jaxpr = jaxpr.replace(eqns=[replace(_rewrite_bodies(eqn, replace)) for eqn in jaxpr.eqns])
    return jaxpr if isinstance(item, Jaxpr) else ClosedJaxpr(jaxpr, constants)


def _rewrite_bodies(eqn: JaxprEqn, replace: Callable[[JaxprEqn], JaxprEqn]) -> JaxprEqn:
    nested = Nested.of(eqn)
    inside = (inner for body in _bodies(eqn) for inner in equations(body))
    if nested is None or all(replace(inner) is inner for inner in inside):
        return eqn
    if nested.params is eqn.params or nested.kind == "unknown":
        return eqn.replace(params={name: _rewrite(x, replace) for name, x in eqn.params.items()})
    # Under JAX's upgrade flags the body is inside an object, so a plain call takes its place.
    body = _rewrite(nested.bodies[0], replace)
    if nested.kind == "custom_derivative":
        with_rule = surrogate(jaxpr_as_fun(body), partial(eqn.primitive.bind, **eqn.params))
        body = jax.make_jaxpr(with_rule)(*body.in_avals)
    return eqn.replace(primitive=primitives.closed_call_p, params={"call_jaxpr": body})


def _replace(stops: set[Var], eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive.name == _LIMIT:
        return eqn.replace(params={**eqn.params, "lifted": True})
    if eqn.primitive.name in _CHOSEN or not stops.isdisjoint(eqn.outvars):
        original = partial(eqn.primitive.bind, **eqn.params)
        return eqn.replace(primitive=_tangent_line_p, params={"original": original})
    return eqn


def _call_original(*operands: Array, original: Callable[..., Array]) -> Array:
    return original(*operands)


def _tangent_line_type(*types: Any, original: Callable[..., Array]) -> Any:
    return jax.make_jaxpr(original)(*types).out_avals[0]


def _tangent_line_batch(
    _: object,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    original: Callable[..., Array],
) -> tuple[Array, int | None]:
    """Row 0 is the value at the anchor, and row 1 follows the chosen derivative from there."""
    anchors, steps = list(operands), {}
    for i, axis in enumerate(axes):
        if axis is None:
            continue
        anchor, point = jnp.unstack(operands[i], axis=axis)
        anchors[i] = anchor = lax.stop_gradient(anchor)
        if jnp.issubdtype(anchor.dtype, jnp.inexact):
            steps[i] = jnp.where(jnp.isfinite(anchor), point - anchor, 0)

    def of_moving(moving: dict[int, Array]) -> Array:
        return original(*[moving.get(i, x) for i, x in enumerate(anchors)])

    value, change = jax.jvp(of_moving, [{i: anchors[i] for i in steps}], [steps])
    if not steps or not jnp.issubdtype(value.dtype, jnp.inexact):
        return value, None
    return jnp.stack([value, value + change]), 0


_tangent_line_p = Primitive("xops_tangent_line")
_tangent_line_p.def_impl(_call_original)
_tangent_line_p.def_abstract_eval(_tangent_line_type)
mlir.register_lowering(_tangent_line_p, mlir.lower_fun(_call_original, multiple_results=False))
batching.fancy_primitive_batchers[_tangent_line_p] = _tangent_line_batch
