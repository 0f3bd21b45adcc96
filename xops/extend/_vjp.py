"""Both modes of differentiation from a reverse rule alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from xops.extend._sharding import vary_together


@dataclass(frozen=True, eq=False)
class Pushforward:
    """The rules of a second op, which maps tangents to tangents and whose transpose is `vjp`.

    Reverse mode thus runs `vjp` once, as it is written, and only forward mode differentiates it.
    The second op takes the operands of `f`, and then the tangents of those whose positions are in
    `moving`. It returns a tangent for each result that is `live`.

    Attributes:
        name: The name of `f`, for errors.
        f: The function to differentiate.
        vjp: Its reverse rule, as `Op.def_vjp` takes it.
        multiple_results: Whether `f` returns a tuple.
    """

    name: str
    f: Callable[..., Any]
    vjp: Callable[..., Any]
    multiple_results: bool

    def jvp_of_f(
        self,
        push: Callable[..., Any],
        operands: Sequence[Array],
        tangents: Sequence[Any],
        /,
        **params: Any,
    ) -> Any:
        """The JVP rule of `f`, given the second op as `push`."""
        result = self.f(*operands, **params)
        moving = tuple(i for i, t in enumerate(tangents) if t is not None)
        live = tuple(jnp.issubdtype(y.dtype, jnp.inexact) for y in jax.tree.leaves(result))
        if not moving or not any(live):
            return result, None
        args = *operands, *[tangents[i] for i in moving]
        pushed = iter(push(*args, moving=moving, live=live, params=tuple(params.items())))
        tangent = [next(pushed) if is_live else None for is_live in live]
        return result, tangent if self.multiple_results else tangent[0]

    def body(self, *args: Array, **static: Any) -> tuple[Array, ...]:
        """The tangents of the results, by transposing `transpose`."""
        zeros = self.zeros(*args, **static)
        _, transposed = jax.vjp(lambda cts: self.transpose(cts, *args, **static), zeros)
        count = len(args) - len(static["moving"])
        return transposed([None] * count + list(args[count:]))[0]

    def zeros(self, *args: Array, moving: Any, live: Any, params: Any) -> tuple[Array, ...]:
        """The shape rule: a zero tangent for each live result."""
        results = jax.tree.leaves(self.f(*args[: -len(moving)], **dict(params)))
        return tuple(_like(None, y) for y, is_live in zip(results, live, strict=True) if is_live)

    def transpose(
        self, cotangents: Any, *args: Any, moving: Any, live: Any, params: Any
    ) -> list[Any]:
        """The transpose in all the tangents at once, which calls `vjp`."""
        operands, given = args[: -len(moving)], iter(cotangents)
        each = tuple(next(given) if is_live else None for is_live in live)
        pulled = self.vjp(each if self.multiple_results else each[0], *operands, **dict(params))
        pulled = pulled if isinstance(pulled, tuple | list) else [pulled]
        if len(pulled) != len(operands) or any(
            pulled[i] is not None and jnp.shape(pulled[i]) != operands[i].shape for i in moving
        ):
            raise ValueError(
                f"{self.name}: the VJP rule must return None or a cotangent of the same shape for "
                f"each operand, got {[ct if ct is None else jnp.shape(ct) for ct in pulled]} for "
                f"{[x.shape for x in operands]}. Sum over the axes that were broadcast."
            )
        return [None] * len(operands) + [_like(pulled[i], operands[i]) for i in moving]

    def jvp(self, args: Sequence[Array], tangents: Sequence[Any], **static: Any) -> Any:
        """The second op's own JVP rule, for higher derivatives."""
        changes = {i: t for i, t in enumerate(tangents) if t is not None}

        def changed(new: dict[int, Array]) -> Any:
            return self.body(*[new.get(i, x) for i, x in enumerate(args)], **static)

        return jax.jvp(changed, ({i: args[i] for i in changes},), (changes,))


def _like(cotangent: Any, x: Array) -> Array:
    """A cotangent with the type of `x`, where `None` is zero."""
    value = jnp.zeros_like(x) if cotangent is None else jnp.asarray(cotangent).astype(x.dtype)
    return vary_together([value, x])[0]
