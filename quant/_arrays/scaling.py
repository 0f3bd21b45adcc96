"""Multiplying or dividing by a factor that only changes the scales, and so loses nothing."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arrays.slopes import divide
from quant._numerics import HUGE, TINY
from quant._tensor.dispatch import Argument, carries_gradient, public
from quant._tensor.encoding import count_steps, steps
from quant._tensor.gradient import frozen, graft
from quant._tensor.groups import is_per_tensor
from quant._tensor.params import QParams, broadcasts_to, with_leaves, with_narrow
from quant._tensor.qarray import QArray, assemble, faults, for_each_element, real_array
from quant._tensor.validity import spoil
from xops import extend
from xops.extend import ArrayLike


def is_factor(x: Argument, q: Argument) -> bool:
    """Whether `x` is a plain array with one value for each scale of `q`, or for all."""
    if isinstance(x, QArray) or not isinstance(q, QArray):
        return False
    return all(broadcasts_to(np.shape(x), shape) for shape in (q.shape, q._params.scale.shape))


@public("q", reals=["factor"], takes_blocks=True)
def scaled(q: QArray, factor: ArrayLike, divides: bool = False) -> QArray:
    """`q * factor` or `q / factor`, for an `is_factor`. A negative one mirrors the codes."""
    factor = real_array("mul", factor, "factor").astype(jnp.float32)
    real = divide(q.dequantize(), factor) if divides else q.dequantize() * factor
    old, by = frozen(q._params), lax.broadcast_to_rank(lax.stop_gradient(factor), q.ndim)
    scale = (extend.exact_divide if divides else extend.exact_multiply)(old.scale, abs(by))
    zero_point = jnp.where(jnp.signbit(by), _mirrored(old), old.zero_point)
    new = with_leaves(old, spoil(jnp.clip(scale, TINY, HUGE), [faults(q)]), zero_point)

    before, unclipped = (
        for_each_element("mul", params, q.values)
        for params in (old, with_leaves(new, scale, zero_point))
    )
    kept = jnp.where(jnp.signbit(by), -1, 1) * steps(q.values, before)
    # A scale that underflows, as for a factor of zero, cannot keep the codes.
    fewer = count_steps(real, np.asarray(TINY), old.dtype, old.runtime)
    codes = jnp.where(unclipped.scale < TINY, fewer, kept) + unclipped.zero_point

    # Like any other result of per-tensor operands, it then has the use of the lowest code.
    new = with_narrow(new, new.narrow and not is_per_tensor(q))
    carrier = graft(jnp.zeros_like(real), real) if carries_gradient([q, factor]) else None
    values = jnp.clip(codes, new.qmin, new.qmax).astype(new.dtype)
    return assemble(values, new, carrier, q._extras.real_dtype)


def _mirrored(params: QParams) -> Array:
    """The zero point under which the negated steps are codes again."""
    return jnp.minimum(params.qmin + params.qmax - params.zero_point, params.qmax)
