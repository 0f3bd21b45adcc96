"""`Walker`: evaluating a jaxpr on values of any kind, with its calls looked through."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from quant._jaxpr import lines

T = TypeVar("T")

AnyJaxpr: TypeAlias = core.Jaxpr | core.ClosedJaxpr

# Primitives that hold a jaxpr without being one call of it, by the start of their names.
_NOT_CALLS = ("scan", "while", "cond", "reduce", "scatter", "select_and")


class Walker(ABC, Generic[T]):
    """Goes through a jaxpr in order, with a value of type `T` for each of its variables.

    A subclass says what a constant and an equation become. It can `walk` the jaxprs of a loop or
    a branch from `apply`, and override `call` to keep a call or its custom derivative.
    """

    @abstractmethod
    def constant(self, value: ArrayLike) -> T:
        """The value of a literal, or of an array that the function closes over."""

    def literal(self, literal: core.Literal) -> T:
        """The value of a literal, by default as a `constant` on the host."""
        aval: Any = literal.aval
        return self.constant(np.asarray(literal.val, aval.dtype))

    @abstractmethod
    def apply(self, equation: core.JaxprEqn, operands: list[T], line: str) -> Sequence[T]:
        """The results of an equation that is no call. `line` is the user's, as "file:number"."""

    def call(
        self, equation: core.JaxprEqn, callee: AnyJaxpr, operands: list[T], line: str
    ) -> Sequence[T]:
        """The results of a `jit`, a `checkpoint` or the like, by default from its body."""
        return self.walk(callee, operands, line)

    def walk(self, jaxpr: AnyJaxpr, arguments: Sequence[T], caller: str | None = None) -> list[T]:
        """The results of a jaxpr. `caller` is the line that calls it, unless it is outermost."""
        body = jaxpr.jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else jaxpr
        constants = [self.constant(value) for value in getattr(jaxpr, "consts", ())]
        values = dict(zip([*body.constvars, *body.invars], [*constants, *arguments], strict=True))

        def read(atom: core.Var | core.Literal) -> T:
            return values[atom] if isinstance(atom, core.Var) else self.literal(atom)

        is_users = caller is None or lines.is_users(body)
        for equation in body.eqns:
            # JAX caches the jaxpr of a library's function, with the lines of its first caller.
            stack = lines.user_lines(equation)
            line = stack[0] if stack and (is_users or caller in stack) else caller or ""
            operands = [read(atom) for atom in equation.invars]
            if (callee := _callee(equation)) is not None:
                results = self.call(equation, callee, operands, line)
            else:
                results = self.apply(equation, operands, line)
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in body.outvars]


def _callee(equation: core.JaxprEqn) -> AnyJaxpr | None:
    """The jaxpr that an equation calls. JAX renames its call primitives, so none is named here."""
    if equation.primitive.name.startswith(_NOT_CALLS):
        return None
    held = [p for p in equation.params.values() if isinstance(p, core.Jaxpr | core.ClosedJaxpr)]
    return held[0] if len(held) == 1 else None
