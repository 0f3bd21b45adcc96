"""Which parameters are weights, and along which of their axes they are summed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal
from jax.typing import ArrayLike

from quant._autoquant import control, products
from quant._autoquant.axes import laid_out, row_axes, sources
from quant._autoquant.control import type_of
from quant._autoquant.tracing import Traced
from quant._jaxpr import AnyJaxpr, Walker


class Origin(NamedTuple):
    """A parameter that a value is laid out from, and for each axis of the value, from which."""

    parameter: int
    axes: tuple[frozenset[int], ...]

    def moved(self, axes: Sequence[Iterable[int]]) -> "Origin":
        """The origin of a value whose every axis is made from some `axes` of this one's."""
        return Origin(self.parameter, tuple(map(self.behind, axes)))

    def behind(self, axes: Iterable[int]) -> frozenset[int]:
        """The parameter's axes that these are made from."""
        return frozenset().union(*(self.axes[axis] for axis in axes))


Origins: TypeAlias = tuple[Origin, ...]
"""None for an activation, and several for weights that were concatenated."""


def find_weights(traced: Traced) -> dict[int, frozenset[int]]:
    """For each weight, by its place among the parameters, the axes that must share their scales."""
    variables = traced.jaxpr.jaxpr.invars
    params, inputs = variables[: len(traced.paths)], variables[len(traced.paths) :]
    finder = _Finder()
    finder.walk(traced.jaxpr, [*(_itself(i, x) for i, x in enumerate(params)), *[()] * len(inputs)])
    found = finder.only_looked_up | finder.summed
    return {i: found[i] for i in sorted(found)}


def _itself(parameter: int, variable: object) -> Origins:
    """The origins of a parameter as it arrives. Only one that holds floats can be a weight."""
    own = type_of(variable)
    if not jnp.issubdtype(own.dtype, jnp.floating) or own.size == 0:
        return ()
    return (Origin(parameter, tuple(frozenset({axis}) for axis in range(own.ndim))),)


class _Finder(Walker[Origins]):
    """Follows the parameters through layouts, and notes the axes that products sum."""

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
            if name in control.TRANSPARENT:
                return results
        return [()] * len(equation.outvars)

    def apply(self, equation: JaxprEqn, operands: list[Origins], line: str) -> Sequence[Origins]:
        name = equation.primitive.name
        activations: list[Origins] = [()] * len(equation.outvars)
        if not any(operands):
            return activations
        if name == "optimization_barrier":
            return operands
        if name in ("scan", "while"):
            carry = self._loop(equation, operands, line)
            return carry + activations[len(carry) :]
        if (axes := sources(equation)) is not None:
            moved, _ = laid_out(equation, operands)
            if not all(moved):
                return activations
            if name == "gather":
                self._note(self.only_looked_up, operands[0], row_axes(equation))
            origins = dict.fromkeys(origin.moved(axes) for own in moved for origin in own)
            return [tuple(origins)] * len(equation.outvars)

        if name == "cond":
            for branch in equation.params["branches"]:
                self.walk(branch, operands[1:], line)
        elif name == "gather":
            self._note(self.summed, operands[0], row_axes(equation))
        else:
            for own, summed in zip(operands, products.summed_axes(equation), strict=False):
                self._note(self.summed, own, summed)
        return activations

    def _loop(self, equation: JaxprEqn, operands: list[Origins], line: str) -> list[Origins]:
        """Look into a loop, and give the origins of its carry. What it changes is no weight."""

        def if_unchanged(carry: list[Origins]) -> list[Origins]:
            pairs = zip(carry, control.unchanged_carry(equation), strict=True)
            return [origins if unchanged else () for origins, unchanged in pairs]

        if equation.primitive.name == "scan":
            constants, carry, scanned = control.scan_parts(equation, operands)
            carry = if_unchanged(carry)
            sliced = [tuple(Origin(o.parameter, o.axes[1:]) for o in own) for own in scanned]
            self.walk(equation.params["jaxpr"], [*constants, *carry, *sliced], line)
        else:
            tested, used, carry = control.while_parts(equation, operands)
            carry = if_unchanged(carry)
            self.walk(equation.params["cond_jaxpr"], [*tested, *carry], line)
            self.walk(equation.params["body_jaxpr"], [*used, *carry], line)
        return carry

    def _note(
        self, found: dict[int, frozenset[int]], origins: Origins, axes: Iterable[int]
    ) -> None:
        for origin in origins:
            if behind := origin.behind(axes):
                found[origin.parameter] |= behind
