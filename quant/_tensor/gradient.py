"""How exact integer results get the derivative of a float op."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from quant._tensor.dispatch import carries_gradient
from quant._tensor.params import QParams, fit
from quant._tensor.qarray import QArray, assemble, reals
from xops import extend


def finish(
    codes: Array,
    out: QParams,
    twin: Callable[..., Array],
    *inputs: Any,
    low: Any = None,
    high: Any = None,
) -> QArray:
    """Clamp an integer op's codes, and give them the derivative of its float twin.

    The derivative is zero where a code was clamped, and `out.scale` gets the learned-step-size
    gradient. The twin is traced only under differentiation.

    Args:
        codes: int32, with the zero point added and not yet clamped.
        out: The result's parameters.
        twin: The float op, called on `inputs` with each `QArray` dequantized. It must not close
            over a traced value.
        *inputs: Pytrees of `QArray`s and arrays. Integer and boolean arrays pass unchanged.
        low: The lowest code that a fused activation leaves, by default `out.qmin`.
        high: The highest one, by default `out.qmax`.
    """
    out = fit("quantize", out, codes.shape)
    low, high = out.qmin if low is None else low, out.qmax if high is None else high
    clamped = jnp.clip(codes, low, high)
    carrier = None
    if carries_gradient([out, *jax.tree.leaves(inputs, is_leaf=lambda x: isinstance(x, QArray))]):
        leaves, tree = jax.tree.flatten(inputs)
        operands = codes, clamped, out.zero_point, out.scale, *leaves
        carrier = _carrier(*operands, twin=twin, tree=tree, ends=(out.qmin, out.qmax))
    return assemble(clamped.astype(out.dtype), out, carrier)


def step_size_slope(steps: Array, real: Array, scale: Array, inside: Array) -> Array:
    """The derivative of `steps * scale` in `scale`, with rounding taken as the identity."""
    return lax.stop_gradient(steps - jnp.where(inside & jnp.isfinite(real), real / scale, 0))


@extend.op("surrogate_carrier")
def _carrier(codes: Array, *_: Array, **__: Any) -> Array:
    return jnp.zeros_like(codes, jnp.float32)


@_carrier.def_jvp
def _carrier_jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    (codes, clamped, zero_point, scale, *leaves), (dscale, *dleaves) = operands, tangents[3:]
    moving = {i: t for i, t in enumerate(dleaves) if t is not None}

    def twin(moved: dict[int, Array]) -> Array:
        inputs = params["tree"].unflatten(moved.get(i, x) for i, x in enumerate(leaves))
        return jnp.asarray(params["twin"](*reals(inputs)), jnp.float32)

    inside, terms = codes == clamped, []
    if moving:
        real, dreal = jax.jvp(twin, [{i: leaves[i] for i in moving}], [moving])
        terms.append(jnp.where(inside, dreal, 0))
    if dscale is not None:
        steps = (clamped - zero_point).astype(jnp.float32)
        slope = step_size_slope(steps, real if moving else twin({}), scale, inside)
        # An activation's bound is a real number, which does not move with the scale.
        saturated = (clamped == params["ends"][0]) | (clamped == params["ends"][1])
        terms.append(jnp.where(inside | saturated, slope, 0) * dscale)
    return _carrier(*operands, **params), sum(terms[1:], terms[0]) if terms else None
