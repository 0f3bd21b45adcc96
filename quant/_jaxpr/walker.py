"""`Walker`: evaluating a jaxpr on values of any kind, through its calls, loops and branches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike

from quant._jaxpr import lines
from xops.extend import Nested, open_jaxpr

T = TypeVar("T")

AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr


@dataclass(frozen=True)
class Loop(Generic[T]):
    """A `scan` or a `while`, with its operands sorted.

    Attributes:
        body: Takes `constants`, `carry` and a slice of each of `scanned`. It returns the next
            carry, and then what a `scan` stacks.
        condition: For a `while`, it takes `condition_constants` and `carry`. Otherwise `None`.
    """

    equation: JaxprEqn
    body: AnyJaxpr
    condition: AnyJaxpr | None
    condition_constants: list[T]
    constants: list[T]
    carry: list[T]
    scanned: list[T]

    @property
    def operands(self) -> list[T]:
        """All the operands, in the equation's order."""
        return [*self.condition_constants, *self.constants, *self.carry, *self.scanned]


class Walker(ABC, Generic[T]):
    """Goes through a jaxpr in order, with a value of type `T` for each of its variables.

    A subclass says what a `constant` becomes and how to `apply` a primitive. Calls are looked
    through. Loops, branches and unknown primitives go to `apply`, unless their methods are
    overridden.
    """

    def walk(self, jaxpr: AnyJaxpr, arguments: Sequence[T]) -> list[T]:
        """Return the results of a jaxpr."""
        body, constants = open_jaxpr(jaxpr)
        given = [*map(self.closed_over, constants), *arguments]
        values = dict(zip([*body.constvars, *body.invars], given, strict=True))

        def read(atom: Var | Literal) -> T:
            return values[atom] if isinstance(atom, Var) else self.literal(atom)

        for equation in body.eqns:
            results = self.visit(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in body.outvars]

    def visit(self, equation: JaxprEqn, operands: list[T]) -> Sequence[T]:
        """Return the results of any equation, from the method for its kind."""
        if equation.primitive.name == "optimization_barrier":
            return self.identity(equation, operands)
        nested = Nested.of(equation)
        if nested is None or nested.kind == "reduction":
            return self.apply(equation, operands)
        if nested.kind == "checkpoint_name":
            return self.identity(equation, operands)
        if nested.kind in ("scan", "while"):
            condition = nested.bodies[0] if nested.kind == "while" else None
            parts = Nested.loop_operands(equation, operands)
            return self.loop(Loop(equation, nested.bodies[-1], condition, *parts))
        if nested.kind == "cond":
            return self.cond(equation, nested.bodies, operands[0], operands[1:])
        if nested.kind == "unknown":
            return self.unknown(equation, nested, operands)
        return self.call(equation, nested, operands)

    @abstractmethod
    def constant(self, value: ArrayLike) -> T:
        """Return the value for an array that is known."""

    def closed_over(self, value: ArrayLike) -> T:
        """Return the value for an array that the function closes over, by default a `constant`."""
        return self.constant(value)

    def literal(self, literal: Literal) -> T:
        """Return the value for a literal, by default as a `constant` on the host."""
        return self.constant(np.asarray(literal.val, type_of(literal).dtype))

    @abstractmethod
    def apply(self, equation: JaxprEqn, operands: list[T]) -> Sequence[T]:
        """Return the results of an equation that is not looked into."""

    def identity(self, equation: JaxprEqn, operands: list[T]) -> Sequence[T]:
        """Return the results of a barrier or a checkpoint's name, which equal the operands."""
        return operands

    def call(self, equation: JaxprEqn, nested: Nested, operands: list[T]) -> Sequence[T]:
        """Return the results of a `jit`, a `checkpoint`, a custom derivative or a `shard_map`."""
        return self.walk(nested.bodies[0], operands)

    def loop(self, loop: Loop[T]) -> Sequence[T]:
        """Return the last carry of a loop, and then what a `scan` stacks."""
        return self.apply(loop.equation, loop.operands)

    def cond(
        self, equation: JaxprEqn, branches: Sequence[AnyJaxpr], index: T, operands: list[T]
    ) -> Sequence[T]:
        """Return the results of the branch that `index` chooses."""
        return self.apply(equation, [index, *operands])

    def unknown(self, equation: JaxprEqn, nested: Nested, operands: list[T]) -> Sequence[T]:
        """Return the results of any other primitive that holds a function, such as a kernel."""
        return self.apply(equation, operands)


class LineWalker(Walker[T]):
    """A walker that knows the user's `line` for the equation at hand."""

    line = ""
    _caller = ""  # The line that calls the jaxpr at hand.
    _in_library = False  # Whether that jaxpr is of a library's function.

    def walk_traced(self, closed: AnyJaxpr, arguments: Sequence[T]) -> list[T]:
        """Return the results of a jaxpr that was just traced, so that all its lines are its own."""
        return super().walk(closed, arguments)

    def walk(self, jaxpr: AnyJaxpr, arguments: Sequence[T]) -> list[T]:
        outer = self.line, self._caller, self._in_library
        self._caller = self.line
        self._in_library = not lines.is_users(open_jaxpr(jaxpr)[0])
        results = super().walk(jaxpr, arguments)
        self.line, self._caller, self._in_library = outer
        return results

    def visit(self, equation: JaxprEqn, operands: list[T]) -> Sequence[T]:
        # JAX caches the jaxpr of a library's function, with the lines of its first caller.
        stack = lines.user_lines(equation)
        is_own = stack and (not self._in_library or self._is_called_back(stack))
        self.line = stack[0] if is_own else self._caller
        return super().visit(equation, operands)

    def _is_called_back(self, stack: Sequence[str]) -> bool:
        """Whether the library's function at hand has called one of the user's in turn."""
        return self._caller in stack[1:]


def type_of(variable: Any) -> Any:
    """Return the abstract value of a variable or a literal of a jaxpr."""
    return variable.aval


def bind(equation: JaxprEqn, *operands: Any, **changes: object) -> list[Array]:
    """Apply an equation's primitive to other operands, and with some parameters changed."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))
    return list(results) if primitive.multiple_results else [results]
