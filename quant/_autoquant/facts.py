"""`Facts`: what is known of each value in a jaxpr, such as that it is an argument unchanged."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeVar

from jax.extend.core import JaxprEqn, Literal
from jax.typing import ArrayLike

from quant._autoquant.axes import MARKS
from quant._jaxpr.walker import AnyJaxpr, Loop, Walker, type_of
from xops.extend import Nested, open_jaxpr

T = TypeVar("T")


class Facts(Walker[T]):
    """A walker whose values are facts, of which only those that hold on every path are kept.

    Attributes:
        nothing: The fact about a value of which nothing is known.
    """

    nothing: T

    @abstractmethod
    def common(self, first: T, second: T) -> T:
        """Return what holds of a value that may be either."""

    @abstractmethod
    def sliced(self, fact: T) -> T:
        """Return what holds of each slice that a `scan` takes."""

    @abstractmethod
    def stacked(self, fact: T) -> T:
        """Return what holds of the results that a `scan` stacks."""

    def constant(self, value: ArrayLike) -> T:
        return self.nothing

    def literal(self, literal: Literal) -> T:
        return self.nothing

    def unknown(self, equation: JaxprEqn, nested: Nested, operands: list[T]) -> Sequence[T]:
        return [self.nothing] * len(equation.outvars)

    def cond(
        self, equation: JaxprEqn, branches: Sequence[AnyJaxpr], index: T, operands: list[T]
    ) -> Sequence[T]:
        results = [self.walk(branch, operands) for branch in branches]
        return [reduce(self.common, facts) for facts in zip(*results, strict=True)]

    def loop(self, loop: Loop[T]) -> Sequence[T]:
        carry, slices = loop.carry, list(map(self.sliced, loop.scanned))
        while True:
            results = self.walk(loop.body, [*loop.constants, *carry, *slices])
            before, carry = carry, list(map(self.common, carry, results))
            if carry == before:
                break
        if loop.condition is not None:
            self.walk(loop.condition, [*loop.condition_constants, *carry])
        return [*carry, *map(self.stacked, results[len(carry) :])]


def returned_arguments(jaxpr: AnyJaxpr, *, values_only: bool) -> list[int | None]:
    """For each result, return the place of the argument that it is, or `None` if it is computed.

    With `values_only`, it may differ from the argument in its derivative and its placement.
    """
    ranks = [type_of(x).ndim for x in open_jaxpr(jaxpr)[0].invars]
    arguments = [_Argument(i, tuple(range(rank))) for i, rank in enumerate(ranks)]
    results = _ArgumentFinder(values_only).walk(jaxpr, arguments)
    return [x.place if x is not None and x == arguments[x.place] else None for x in results]


def unchanged_carry(loop: Loop[Any]) -> list[bool]:
    """For each value that a loop carries, return whether every step only hands it on."""
    places = returned_arguments(loop.body, values_only=False)
    return [places[i] == len(loop.constants) + i for i in range(len(loop.carry))]


class _Argument(NamedTuple):
    """An argument, with the order that its `axes` now have, and those that scans have `sliced`."""

    place: int
    axes: tuple[int, ...]
    sliced: tuple[int, ...] = ()


class _ArgumentFinder(Facts[_Argument | None]):
    nothing = None

    def __init__(self, values_only: bool):
        self._values_only = values_only

    def common(self, first: _Argument | None, second: _Argument | None) -> _Argument | None:
        return first if first == second else None

    def sliced(self, fact: _Argument | None) -> _Argument | None:
        return fact and _Argument(fact.place, fact.axes[1:], (fact.axes[0], *fact.sliced))

    def stacked(self, fact: _Argument | None) -> _Argument | None:
        if fact is None or not fact.sliced:
            return None
        return _Argument(fact.place, (fact.sliced[0], *fact.axes), fact.sliced[1:])

    def call(
        self, equation: JaxprEqn, nested: Nested, operands: list[_Argument | None]
    ) -> Sequence[_Argument | None]:
        if self._values_only or nested.kind in ("call", "checkpoint"):
            return super().call(equation, nested, operands)
        return [None] * len(equation.outvars)

    def apply(
        self, equation: JaxprEqn, operands: list[_Argument | None]
    ) -> Sequence[_Argument | None]:
        name, first = equation.primitive.name, operands[0] if operands else None
        if self._values_only and name in MARKS and len(operands) == len(equation.outvars):
            return operands
        if name == "transpose" and first is not None:
            order = tuple(first.axes[axis] for axis in equation.params["permutation"])
            return [first._replace(axes=order)]
        return [None] * len(equation.outvars)
