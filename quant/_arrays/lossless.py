"""Joining, widening and scaling quantized arrays, which keeps every code and so loses nothing."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arrays.slopes import divide
from quant._numerics import HUGE, TINY, AnyArray, broadcasts_to, namespace
from quant._tensor.arguments import Argument, carries_gradient, public, real_array
from quant._tensor.blocks import (
    ALL,
    EACH,
    block_of,
    common_run,
    common_runs,
    is_per_tensor,
    runs_of,
    storable,
    subdivide,
)
from quant._tensor.formats import format_of
from quant._tensor.gradient import frozen, graft
from quant._tensor.layout import for_each_element
from quant._tensor.params import (
    QParams,
    common_runtime,
    encode,
    steps,
    unchecked_params,
    with_leaves,
    with_narrow,
    with_scale,
)
from quant._tensor.qarray import QArray, assemble, faults
from quant._tensor.validity import spoil
from xops import extend
from xops.extend import ArrayLike


def join(arrays: Sequence[QArray], axis: int) -> QArray:
    """Concatenate along an axis that counts from the front, keeping every real value."""
    dtype = max((x._params.dtype for x in arrays), key=lambda dtype: format_of(dtype).bits)
    arrays = [with_wider_codes(x, dtype) for x in arrays]
    runs = _joined_runs(arrays, axis)
    parts = []
    for x in arrays[:1] if runs[axis] == ALL else arrays:
        own = x._params if x._carrier is not None else frozen(x._params)
        parts.append([subdivide(leaf, own, x.shape, runs) for leaf in (own.scale, own.zero_point)])
    scale, zero_point = (namespace(*x).concatenate(x, axis) for x in zip(*parts, strict=True))
    narrow = all(x._params.narrow for x in arrays)
    runtime = common_runtime("concatenate", *(x._params for x in arrays))
    params = unchecked_params(scale, zero_point, dtype, narrow, runtime, block_of(runs))
    carrier = None
    if any(x._carrier is not None for x in arrays):
        carrier = jnp.concatenate(jax.tree.leaves([x.attach()._carrier for x in arrays]), axis)
    values = jnp.concatenate([x.values for x in arrays], axis)
    return assemble(values, params, carrier, arrays[0]._extras.real_dtype)


def with_wider_codes(x: QArray, dtype: np.dtype) -> QArray:
    """The same real values in codes that are at least as wide."""
    old = x._params
    if old.dtype == dtype:
        return x
    values, zero_point = format_of(old.dtype).widen(x.values, old.zero_point, format_of(dtype))
    scale = spoil(old.scale, [faults(x)])
    params = unchecked_params(scale, zero_point, dtype, old.narrow, old.runtime, old.block)
    return assemble(values, params, x._carrier, x._extras.real_dtype)


def _joined_runs(arrays: Sequence[QArray], axis: int) -> tuple[int, ...]:
    """The longest runs in which no two groups of the arrays meet."""
    runs = list(common_runs(map(runs_of, arrays)))
    if runs[axis] == ALL and all(same_params(x._params, arrays[0]._params) for x in arrays):
        return storable(tuple(runs))
    sizes = [x.shape[axis] for x in arrays]
    has_other_blocks = any(run and run > EACH for run in runs[:axis] + runs[axis + 1 :])
    if has_other_blocks or not all(isinstance(size, int) for size in sizes):
        runs[axis] = EACH
    else:  # Each array must start a block, and only the last may end in a short one.
        runs[axis] = common_run([runs[axis], *sizes[:-1]]) or max(sizes[-1], EACH)
    return storable(tuple(runs))


def same_params(a: QParams, b: QParams) -> bool:
    """Whether two sets of parameters are known to be equal."""

    def equal(x: AnyArray, y: AnyArray) -> bool:
        if x is y:
            return True
        first, second = extend.known(x), extend.known(y)
        if first is None or second is None:
            return False
        comparable = first.shape == second.shape or first.size == second.size == 1
        return comparable and bool((first == second).all())

    alike = a.dtype == b.dtype and a.block == b.block
    return alike and equal(a.scale, b.scale) and equal(a.zero_point, b.zero_point)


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
    fewer = encode(real, with_scale(unclipped, np.asarray(TINY)))
    codes = jnp.where(unclipped.scale < TINY, fewer, kept + unclipped.zero_point)

    # Like any other result of per-tensor operands, it then has the use of the lowest code.
    new = with_narrow(new, new.narrow and not is_per_tensor(q))
    carrier = graft(jnp.zeros_like(real), real) if carries_gradient([q, factor]) else None
    values = jnp.clip(codes, new.qmin, new.qmax).astype(new.dtype)
    return assemble(values, new, carrier, q._extras.real_dtype)


def _mirrored(params: QParams) -> Array:
    """The zero point under which the negated steps are codes again."""
    return jnp.minimum(params.qmin + params.qmax - params.zero_point, params.qmax)
