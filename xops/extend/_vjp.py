"""Both modes of differentiation from a reverse rule alone."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from xops.extend._sharding import vary_together

if TYPE_CHECKING:
    from xops.extend._op import Op


def jvp_from_vjp(op: "Op", rule: Callable[..., Any]) -> Callable[..., Any]:
    """A JVP rule that applies a second op, `push`, whose transpose is `rule`.

    Reverse mode thus runs `rule` once, as it is written, and only forward mode differentiates it.
    `push` takes the operands and then the tangents of those that are `moving`, and returns a
    tangent for each result that is `live`.
    """

    def pull(cotangents: Any, *args: Any, moving: Any, live: Any, params: Any) -> list[Any]:
        operands, given = args[: -len(moving)], iter(cotangents)
        cotangent = tuple(next(given) if is_live else None for is_live in live)
        pulled = rule(cotangent if op._multiple else cotangent[0], *operands, **dict(params))
        pulled = pulled if isinstance(pulled, tuple | list) else [pulled]
        if len(pulled) != len(operands) or any(
            pulled[i] is not None and jnp.shape(pulled[i]) != operands[i].shape for i in moving
        ):
            raise ValueError(
                f"{op._name}: the VJP rule must return None or a cotangent of the same shape for "
                f"each operand, got {[ct if ct is None else jnp.shape(ct) for ct in pulled]} for "
                f"{[x.shape for x in operands]}. Sum over the axes that were broadcast."
            )
        return [None] * len(operands) + [_like(pulled[i], operands[i]) for i in moving]

    def zeros(*args: Array, moving: Any, live: Any, params: Any) -> tuple[Array, ...]:
        results = jax.tree.leaves(op(*args[: -len(moving)], **dict(params)))
        return tuple(_like(None, y) for y, is_live in zip(results, live, strict=True) if is_live)

    def body(*args: Array, **static: Any) -> tuple[Array, ...]:
        _, transposed = jax.vjp(lambda cts: pull(cts, *args, **static), zeros(*args, **static))
        count = len(args) - len(static["moving"])
        return transposed([None] * count + list(args[count:]))[0]

    push = type(op)(f"{op._name}_jvp", body, multiple_results=True)
    push.def_shape(zeros)
    push._joint_transpose = pull

    @push.def_jvp
    def _(args: Sequence[Array], tangents: Sequence[Any], **static: Any) -> Any:
        changes = {i: t for i, t in enumerate(tangents) if t is not None}

        def changed(new: dict[int, Array]) -> Any:
            return body(*[new.get(i, x) for i, x in enumerate(args)], **static)

        return jax.jvp(changed, ({i: args[i] for i in changes},), (changes,))

    def jvp(operands: Sequence[Array], tangents: Sequence[Any], /, **params: Any) -> Any:
        result = op(*operands, **params)
        moving = tuple(i for i, t in enumerate(tangents) if t is not None)
        live = tuple(jnp.issubdtype(y.dtype, jnp.inexact) for y in jax.tree.leaves(result))
        if not moving or not any(live):
            return result, None
        args = *operands, *[tangents[i] for i in moving]
        pushed = iter(push(*args, moving=moving, live=live, params=tuple(params.items())))
        tangent = [next(pushed) if is_live else None for is_live in live]
        return result, tangent if op._multiple else tangent[0]

    return jvp


def _like(cotangent: Any, x: Array) -> Array:
    """A cotangent with the type of `x`, where `None` is zero."""
    value = jnp.zeros_like(x) if cotangent is None else jnp.asarray(cotangent).astype(x.dtype)
    return vary_together([value, x])[0]
