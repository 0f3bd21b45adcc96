"""How exact integer results get the derivative of a float op."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import PyTreeDef

import xops_grad
from quant._numerics import AnyArray, on_host
from quant._tensor.arguments import Tree, carries_gradient, is_qarray, is_traced, qarrays, reals
from quant._tensor.formats import format_of
from quant._tensor.layout import fit
from quant._tensor.params import QParams, map_leaves, step, with_scale
from quant._tensor.qarray import QArray, assemble, faults
from quant._tensor.storage import PLAIN
from quant._tensor.validity import bad_scale, nan_where, spoil
from xops import extend

_zero_derivative = xops_grad.surrogate(lambda x: x, lambda _: np.float32(0))

graft = xops_grad.surrogate(lambda value, _: value, lambda _, source: source)
"""The value of the first argument, with the derivative of the second."""


def finish(
    codes: Array,
    out: QParams,
    twin: Callable[..., Array],
    *inputs: Tree,
    low: AnyArray | int | None = None,
    high: AnyArray | int | None = None,
    bad: Sequence[AnyArray] | None = None,
) -> QArray:
    """Clamp an integer op's codes, and give them the derivative of its float twin.

    The derivative is zero where a code was clamped, and `out.scale` gets the learned-step-size
    gradient. The twin is traced only under differentiation. An input with a bad scale makes the
    result's scale NaN.

    Args:
        codes: As `encode` gives them, with the zero point added and not yet clamped.
        out: The result's parameters.
        twin: The float op, called on `inputs` with each `QArray` dequantized. It must not close
            over a traced value.
        *inputs: Pytrees of `QArray`s and arrays. Integer and boolean arrays pass unchanged.
        low: The lowest code that a fused activation leaves, by default `out.qmin`.
        high: The highest one, by default `out.qmax`.
        bad: The inputs' `faults` along the axes of the result, for an op that moves channels.
    """
    out = fit("quantize", out, codes.shape)
    low, high = out.qmin if low is None else low, out.qmax if high is None else high
    clamped = jnp.clip(codes, low, high)
    differentiable = carries_gradient([out, *jax.tree.leaves(inputs, is_leaf=is_qarray)])
    out = with_scale(out, spoil(out.scale, map(faults, qarrays(inputs)) if bad is None else bad))
    carrier = None
    if differentiable:
        leaves, tree = jax.tree.flatten(inputs)
        operands = codes, clamped, out.zero_point, step(out), *leaves
        ends = out.qmin, out.qmax
        carrier = _carrier(*operands, twin=twin, tree=tree, dtype=out.dtype, ends=ends)
    real_dtype = next((q._extras for q in qarrays(inputs)), PLAIN).real_dtype
    values = extend.evenly(clamped.astype(format_of(out.dtype).dtype))
    return assemble(values, out, carrier, real_dtype)


def without_gradient(tree: Tree) -> Tree:
    """`tree` with a derivative chosen to be zero.

    `check_op` accepts that, but reports a `lax.stop_gradient` on the way to a float result.
    """
    return jax.tree.map(lambda x: _zero_derivative(x) if carries_gradient(x) else x, tree)


def step_size_slope(steps: Array, real: Array, scale: Array, inside: Array) -> Array:
    """The derivative of `steps * scale` in `scale`, with rounding taken as the identity."""
    return lax.stop_gradient(steps - jnp.where(inside & jnp.isfinite(real), real / scale, 0))


def gate(tangent: Array, passes: Array, scale: Array) -> Array:
    """A float32 `tangent` where it `passes` and zero elsewhere, but NaN wherever `scale` is bad."""
    bad = bad_scale(scale)
    return jnp.where(passes | bad, nan_where(bad, tangent), 0)


@extend.op("surrogate_carrier")
def _carrier(codes: Array, *_: Array, **__: object) -> Array:
    return jnp.zeros_like(codes, jnp.float32)


@_carrier.def_jvp
def _carrier_jvp(
    operands: Sequence[Array],
    tangents: Sequence[Array | None],
    *,
    twin: Callable[..., Array],
    tree: PyTreeDef,
    dtype: np.dtype,
    ends: tuple[int, int],
) -> tuple[Array, Array | None]:
    codes, clamped, zero_point, scale, *leaves = operands
    dscale, *dleaves = tangents[3:]
    moving = {i: tangent for i, tangent in enumerate(dleaves) if tangent is not None}

    def float_op(moved: dict[int, Array]) -> Array:
        inputs = tree.unflatten(moved.get(i, x) for i, x in enumerate(leaves))
        return jnp.asarray(twin(*reals(inputs)), jnp.float32)

    inside, terms = codes == clamped, []
    if moving:
        real, dreal = jax.jvp(float_op, [{i: leaves[i] for i in moving}], [moving])
        terms.append(gate(dreal, inside, scale))
    if dscale is not None:
        steps = format_of(dtype).steps(clamped, zero_point)
        slope = step_size_slope(steps, real if moving else float_op({}), scale, inside)
        # An activation's bound is a real number, which does not move with the scale.
        saturated = (clamped == ends[0]) | (clamped == ends[1])
        terms.append(gate(slope, inside | saturated, scale) * dscale)
    carrier = _carrier(*operands, twin=twin, tree=tree, dtype=dtype, ends=ends)
    return carrier, sum(terms[1:], terms[0]) if terms else None


def frozen(params: QParams) -> QParams:
    """`params` on the host if known, and passing no gradient."""
    return map_leaves(lambda x: lax.stop_gradient(x) if is_traced(x) else on_host(x), params)
