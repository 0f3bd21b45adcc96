"""Identities that keep XLA from a rewrite that changes a result, or makes it slow."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import ArrayLike

from xops._compiler import thresholds


def opaque(x: Array) -> Array:
    """`x`, behind a select that XLA cannot see through to regroup products or drop a rounding."""
    return jnp.where(x == x, x, jnp.nan)


def rounded(x: Array) -> Array:
    """`x`, with no more precision than its dtype has.

    A TPU holds half precision as float32 until it is stored, so there this takes a barrier.
    """
    if x.dtype.itemsize >= 4 or not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return lax.platform_dependent(x, tpu=lax.optimization_barrier, default=lambda x: x)


def unfused(product: Array) -> Array:
    """A product that LLVM cannot contract with a later sum into a fused multiply-add.

    LLVM can prove that some products are never NaN, but not that they are never subnormal.
    """
    subnormal = abs(product) < jnp.finfo(product.dtype).tiny
    return jnp.where(subnormal, product + product * 0, product)


def true_divide(x: Array, y: Array) -> Array:
    """`x / y` on a CPU, where XLA would multiply by the reciprocal of a constant or broadcast `y`.

    A divisor that depends on `x` is neither, and the barriers keep it from becoming one. They
    also end a fused loop. Without them, XLA may never finish compiling a chain of exact steps.
    """
    x = lax.optimization_barrier(x)
    return x / lax.optimization_barrier(jnp.where(x == x, y, 1))


def divide_in_place(x: Array, y: ArrayLike) -> Array:
    """`true_divide` without the barriers, which would cost a pass, for a `y` that is a constant."""
    return x / jnp.where(x == x, y, 1)


def hidden_weights(weights: Array) -> Array:
    """Constant weights that XLA cannot see are equal, or it would add up their terms first."""
    return lax.optimization_barrier(weights)


def max_or_nan(a: Array, b: Array) -> Array:
    """`lax.max`, in a form that XLA does not hand to a CPU library that skips NaNs."""
    return lax.select(a != a, a, lax.max(a, b))


def stored_on_cpu(x: Array) -> Array:
    """`x`, kept in memory, where XLA would compute it again for each of its readers.

    Older XLA fuses through a barrier, but not through control flow that it cannot predict.
    """
    never = lax.optimization_barrier(jnp.array(False))
    change = lax.neg if jnp.issubdtype(x.dtype, jnp.inexact) else lax.bitwise_not
    if isinstance(x.size, int) and x.size * x.dtype.itemsize <= thresholds.CHEAP_COPY:
        return lax.cond(never, change, lambda x: x, x)
    # A branch copies its result. A loop keeps its state in place, unless axes of size 1 let XLA
    # choose another layout for it.
    return _only_if(never, change, x.reshape([n for n in x.shape if n != 1])).reshape(x.shape)


def stored_for_gather(table: Array, reads: int) -> Array:
    """A table of floats from which a CPU will gather so many elements, stored if that is far more.

    XLA would compute an activation before the gather anew for each read.
    """
    if not isinstance(reads * table.size, int) or not jnp.issubdtype(table.dtype, jnp.floating):
        return table
    return stored_on_cpu(table) if reads > thresholds.READS_PER_COPY * table.size else table


def in_a_branch(f: Callable[..., Array], *operands: Array) -> Array:
    """`f(*operands)`, which a CPU fuses with nothing before or after it. No array is copied.

    It drops a barrier before it fuses the work, or orders it.
    """
    f = jax.jit(f)  # So that it is traced once.
    result, always = jax.eval_shape(f, *operands), lax.optimization_barrier(jnp.array(True))
    return lax.cond(always, f, lambda *_: jnp.zeros_like(result), *operands)


def cond_in_place(
    test: Array, if_true: Callable[[Array], Array], if_false: Callable[[Array], Array], x: Array
) -> Array:
    """`lax.cond` for a `test` that seldom holds, and branches that change a small part of `x`.

    On a CPU, older XLA copies all of `x` in a branch, but not in a loop that runs at most once.
    """

    def by_loops(x: Array) -> Array:
        return _only_if(~test, if_false, seldom(test, if_true, x))

    return lax.platform_dependent(
        x, cpu=by_loops, default=lambda x: lax.cond(test, if_true, if_false, x)
    )


def seldom(test: Array, f: Callable[[Array], Array], x: Array) -> Array:
    """`f(x)` if `test` holds. Otherwise `x`, with no copy, and with no work even under `vmap`."""

    def body(x: Array) -> Array:
        # An export cannot settle the symbolic size of a window reduction that has an attribute.
        with set_xla_metadata(_xla_disable_loop_instr_hoisting=None):
            return lax.cond(test, f, lambda x: x, x)

    # XLA would hoist the work out of the loop, and `vmap` would turn a branch alone into a select.
    with set_xla_metadata(_xla_disable_loop_instr_hoisting="true"):
        return _only_if(test, body, x)


def _only_if(runs: Array, f: Callable[[Array], Array], x: Array) -> Array:
    """`f(x)` if `runs`, and otherwise `x`, as a loop that runs at most once."""
    return lax.while_loop(lambda s: s[0], lambda s: (~s[0], f(s[1])), (runs, x))[1]
