"""Float functions with poles, whose derivatives stay finite.

A layer's result is often clipped or masked at a pole, and zero times an infinite slope is NaN.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from xops import extend
from xops.extend import exact_divide


def with_finite_slopes(f: Callable[..., Array]) -> Callable[..., Array]:
    """An elementwise `f` of arrays that broadcast, with zero for each infinite or NaN slope."""
    function = jax.custom_jvp(lambda *operands: f(*operands))

    @function.defjvp
    def _(operands: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        def moved(i: int, x: Array) -> Array:
            return f(*operands[:i], x, *operands[i + 1 :])

        terms = []
        for i, (x, tangent) in enumerate(zip(operands, tangents, strict=True)):
            _, slope = jax.jvp(partial(moved, i), [x], [jnp.ones_like(x)])
            terms.append(jnp.where(jnp.isfinite(slope), slope, 0) * tangent)
        return function(*operands), sum(terms[1:], terms[0])

    return function


@jax.custom_jvp
def with_finite_gradient_at_zero(x: Array) -> Array:
    """`x`, whose zeros get no gradient that is infinite or NaN, whatever is computed from them."""
    return x


@with_finite_gradient_at_zero.defjvp
def _(operands: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    (x,), (tangent,) = operands, tangents
    return with_finite_gradient_at_zero(x), _drop_poles(tangent, x == 0, transposed=False)


@extend.op("drop_poles")
def _drop_poles(tangent: Array, at: Array, *, transposed: bool) -> Array:
    return jnp.where(at & ~jnp.isfinite(tangent), 0, tangent) if transposed else tangent


@_drop_poles.def_transpose(0)
def _drop_poles_transpose(cotangent: Array, _: object, at: Array, *, transposed: bool) -> Array:
    return _drop_poles(cotangent, at, transposed=not transposed)


sqrt = with_finite_slopes(jnp.sqrt)
rsqrt = with_finite_slopes(lambda x: exact_divide(1.0, jnp.sqrt(x)))  # Rounded as LiteRT's is.
exp = with_finite_slopes(jnp.exp)
log = with_finite_slopes(jnp.log)
divide = with_finite_slopes(exact_divide)
power = with_finite_slopes(jnp.power)
atan2 = with_finite_slopes(jnp.arctan2)
