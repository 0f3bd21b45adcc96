"""`Facts`: following what is known of each value through a jaxpr's calls, loops and branches."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import TypeVar

from jax.extend.core import JaxprEqn, Literal
from jax.typing import ArrayLike

from quant._jaxpr import AnyJaxpr, Walker, equations

T = TypeVar("T")


class Facts(Walker[T]):
    """A walker whose values are facts, of which only those that hold on every path are kept.

    Attributes:
        nothing: The fact about a value of which nothing is known.
    """

    nothing: T

    @abstractmethod
    def step(self, equation: JaxprEqn, operands: list[T]) -> Sequence[T]:
        """The facts about the results of an equation that holds no jaxpr to look into."""

    @abstractmethod
    def common(self, first: T, second: T) -> T:
        """What holds of a value that may be either."""

    @abstractmethod
    def sliced(self, fact: T) -> T:
        """What holds of each slice that a `scan` takes."""

    @abstractmethod
    def stacked(self, fact: T) -> T:
        """What holds of the results that a `scan` stacks."""

    def constant(self, value: ArrayLike) -> T:
        return self.nothing

    def literal(self, literal: Literal) -> T:
        return self.nothing

    def call(
        self, equation: JaxprEqn, callee: AnyJaxpr, operands: list[T], line: str
    ) -> Sequence[T]:
        if equation.primitive.name in equations.ENTERED:
            return self.walk(callee, operands, line)
        return [self.nothing] * len(equation.outvars)

    def apply(self, equation: JaxprEqn, operands: list[T], line: str) -> Sequence[T]:
        name, params = equation.primitive.name, equation.params
        if name == "optimization_barrier":
            return operands
        if name == "cond":
            results = [self.walk(branch, operands[1:], line) for branch in params["branches"]]
            return [reduce(self.common, facts) for facts in zip(*results, strict=True)]
        if name == "scan":
            constants, carry, scanned = equations.scan_parts(equation, operands)
            slices = list(map(self.sliced, scanned))
            carry, rest = self._loop(params["jaxpr"], constants, carry, slices, line)
            return [*carry, *map(self.stacked, rest)]
        if name == "while":
            tested, used, carry = equations.while_parts(equation, operands)
            carry, _ = self._loop(params["body_jaxpr"], used, carry, [], line)
            self.walk(params["cond_jaxpr"], [*tested, *carry], line)
            return carry
        return self.step(equation, operands)

    def _loop(
        self, body: AnyJaxpr, constants: list[T], carry: list[T], slices: list[T], line: str
    ) -> tuple[list[T], list[T]]:
        """What holds of the carry at every step, and of the body's other results."""
        while True:
            results = self.walk(body, [*constants, *carry, *slices], line)
            kept = list(map(self.common, carry, results))
            if kept == carry:
                return carry, results[len(carry) :]
            carry = kept
