"""Which parameters are weights, and along which of their axes they are summed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal
from jax.typing import ArrayLike

from quant._autoquant import control, layouts, products
from quant._autoquant.control import type_of
from quant._autoquant.tracing import Traced
from quant._jaxpr import AnyJaxpr, Walker


class Origin(NamedTuple):
    """A parameter that a value is laid out from, and for each axis of the value, from which."""

    parameter: int
    axes: tuple[frozenset[int], ...]

    def moved(self, sources: Sequence[Iterable[int]]) -> "Origin":
        """The origin of a value whose every axis is made from some `sources` of this one's."""
        return Origin(self.parameter, tuple(map(self.behind, sources)))

    def behind(self, axes: Iterable[int]) -> frozenset[int]:
        """The parameter's axes that these are made from."""
        return frozenset().union(*(self.axes[axis] for axis in axes))


Origins: TypeAlias = tuple[Origin, ...]
"""None for an activation, and several for weights that were concatenated."""


def find_weights(traced: Traced) -> dict[int, frozenset[int]]:
    """For each weight, by its place among the parameters, the axes that must share their scales."""
    arguments: list[Origins] = []
    for i, variable in enumerate(traced.jaxpr.jaxpr.invars):
        aval = type_of(variable)
        eligible = i < len(traced.paths) and jnp.issubdtype(aval.dtype, jnp.floating) and aval.size
        arguments.append(
            (Origin(i, tuple(frozenset({n}) for n in range(aval.ndim))),) * bool(eligible)
        )
    finder = _Finder()
    finder.walk(traced.jaxpr, arguments)
    return dict(sorted({**finder.only_looked_up, **finder.summed}.items()))


class _Finder(Walker[Origins]):
    def __init__(self) -> None:
        self.summed: dict[int, frozenset[int]] = defaultdict(frozenset)
        # Whole matrices that are picked by ids, as experts are. What multiplies them says more.
        self.only_looked_up: dict[int, frozenset[int]] = defaultdict(frozenset)

    def constant(self, value: ArrayLike) -> Origins:
        return ()

    def literal(self, literal: Literal) -> Origins:
        return ()

    def call(
        self, equation: JaxprEqn, callee: AnyJaxpr, operands: list[Origins], line: str
    ) -> Sequence[Origins]:
        name = equation.primitive.name
        if name in control.ENTERED and any(operands):
            results = self.walk(callee, operands, line)
            if name in control.INLINED:
                return results
        return [()] * len(equation.outvars)

    def apply(self, equation: JaxprEqn, operands: list[Origins], line: str) -> Sequence[Origins]:
        name = equation.primitive.name
        if not any(operands):
            pass
        elif (sources := layouts.sources(equation)) is not None:
            moved = operands if name in layouts.JOINS else operands[:1]
            if all(moved):
                origins = tuple(origin.moved(sources) for own in moved for origin in own)
                if name == "gather":
                    self._note(self.only_looked_up, operands[0], layouts.row_axes(equation))
                return [origins] * len(equation.outvars)
        elif name == "gather":
            self._note(self.summed, operands[0], layouts.row_axes(equation))
        elif name in ("scan", "while", "cond"):
            self._enter(equation, operands, line)
        else:
            for origins, axes in zip(operands, products.summed_axes(equation), strict=False):
                self._note(self.summed, origins, axes)
        return [()] * len(equation.outvars)

    def _enter(self, equation: JaxprEqn, operands: list[Origins], line: str) -> None:
        """Look into control flow. What a loop carries may change, so it is no weight."""
        params = equation.params
        if equation.primitive.name == "scan":
            constants, carry, scanned = control.scan_parts(equation, operands)
            sliced = [tuple(Origin(o.parameter, o.axes[1:]) for o in own) for own in scanned]
            self.walk(params["jaxpr"], [*constants, *[()] * len(carry), *sliced], line)
        elif equation.primitive.name == "while":
            tested, used, carry = control.while_parts(equation, operands)
            self.walk(params["cond_jaxpr"], [*tested, *[()] * len(carry)], line)
            self.walk(params["body_jaxpr"], [*used, *[()] * len(carry)], line)
        else:
            for branch in params["branches"]:
                self.walk(branch, operands[1:], line)

    def _note(
        self, found: dict[int, frozenset[int]], origins: Origins, axes: Iterable[int]
    ) -> None:
        for origin in origins:
            if behind := origin.behind(axes):
                found[origin.parameter] |= behind
