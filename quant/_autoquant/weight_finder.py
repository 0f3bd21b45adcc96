"""Which parameters are weights, and along which of their axes they are summed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal
from jax.typing import ArrayLike

from quant._autoquant import products
from quant._autoquant.axes import is_bag, is_lookup, laid_out, row_axes, sources
from quant._autoquant.facts import unchanged_carry
from quant._autoquant.traced_call import TracedCall
from quant._jaxpr.walker import AnyJaxpr, Loop, Walker, type_of
from xops.extend import Nested, open_jaxpr

ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg", "pad"})
"""What a weight may go through and stay one."""


class Found(NamedTuple):
    """What became of the parameters, by their places.

    Attributes:
        summed: For each weight, the axes that must share their scales.
        reasons: For each of the others, why it is no weight.
        hidden: For the matrices among those that go into an unknown function, its primitive's name.
    """

    summed: dict[int, frozenset[int]]
    reasons: dict[int, str]
    hidden: dict[int, str]


class Origin(NamedTuple):
    """A parameter that a value is made from, and for each axis of the value, from which.

    Attributes:
        computed: Whether arithmetic was done on it, and not only layouts.
        repeated: Whether a layout has made copies of its elements.
        uneven: The parameter's axes along which a factor of it varies. A scale that is shared along
            one would suit the entries that the factor hides, and not those that count.
    """

    parameter: int
    axes: tuple[frozenset[int], ...]
    computed: bool = False
    repeated: bool = False
    uneven: frozenset[int] = frozenset()

    def moved(self, axes: Sequence[Iterable[int]], repeats: bool) -> "Origin":
        """The origin of a value whose every axis is made from some `axes` of this one's."""
        return self._replace(axes=tuple(map(self.behind, axes)), repeated=self.repeated or repeats)

    def behind(self, axes: Iterable[int]) -> frozenset[int]:
        """The parameter's axes that these are made from."""
        return frozenset().union(*(self.axes[axis] for axis in axes))


class Stage(IntEnum):
    """How far a value is from the parameters."""

    FIXED = 0  # It is made from them and from scalars alone.
    INPUT = 1  # Another array has a part in it, such as an input, a mask or an adapter.
    ACTIVATION = 2  # Such an array has been multiplied by a parameter on the way.


class Trail(NamedTuple):
    """What a value is made from.

    Attributes:
        origins: Several if weights were joined or added.
        is_product: Whether it comes from a matrix product, as an adapter does.
        tables: The parameters whose rows were looked up and are terms of it.
    """

    stage: Stage
    origins: tuple[Origin, ...] = ()
    is_product: bool = False
    tables: frozenset[int] = frozenset()

    @property
    def is_followed(self) -> bool:
        return bool(self.origins or self.tables)


def find_weights(traced: TracedCall) -> Found:
    """Sort the parameters into weights and others."""
    variables = open_jaxpr(traced.closed)[0].invars
    count, finder = len(traced.paths), _Finder()
    params = [_first_trail(i, x, i in traced.state) for i, x in enumerate(variables[:count])]
    finder.walk(traced.closed, params + [Trail(Stage.INPUT)] * (len(variables) - count))
    tables = {i: axes for i, axes in finder.rows.items() if i not in finder.masks}
    summed = finder.only_looked_up | finder.summed
    summed |= {i: axes | finder.summed[i] for i, axes in tables.items()}

    def reason(i: int) -> str:
        if i in traced.state:
            return "`fn` changes it"
        if i in finder.masks:
            return "its rows are added before a softmax"
        return finder.ends.get(i, "no product or lookup reads it")

    others = {i: reason(i) for i in range(count) if i not in summed}
    matrices = [i for i in others if type_of(variables[i]).ndim > 1]
    hidden = {i: finder.hidden[i] for i in matrices if i in finder.hidden}
    return Found({i: summed[i] for i in sorted(summed)}, others, hidden)


def _first_trail(parameter: int, variable: object, is_state: bool) -> Trail:
    """The trail of a parameter as it arrives. Only one that holds floats can be a weight."""
    own = type_of(variable)
    if is_state:
        return Trail(Stage.ACTIVATION)
    if not jnp.issubdtype(own.dtype, jnp.floating) or own.size == 0:
        return Trail(Stage.FIXED)
    axes = tuple(frozenset({axis}) for axis in range(own.ndim))
    return Trail(Stage.FIXED, (Origin(parameter, axes),))


def _stage(operands: Iterable[Trail]) -> Stage:
    return max((x.stage for x in operands), default=Stage.FIXED)


class _Finder(Walker[Trail]):
    """Follows the parameters through layouts and arithmetic, and notes the axes that are summed."""

    def __init__(self) -> None:
        self.summed: dict[int, frozenset[int]] = defaultdict(frozenset)
        # Whole matrices that are picked by ids, as experts are. What multiplies them says more.
        self.only_looked_up: dict[int, frozenset[int]] = defaultdict(frozenset)
        self.rows: dict[int, frozenset[int]] = defaultdict(frozenset)
        self.masks: set[int] = set()  # The tables whose rows reach an exponential.
        self.ends: dict[int, str] = {}  # Where each parameter's trail was first lost.
        self.hidden: dict[int, str] = {}  # The unknown primitive that each goes into.

    def constant(self, value: ArrayLike) -> Trail:
        return Trail(Stage.INPUT if jnp.ndim(value) else Stage.FIXED)

    def literal(self, literal: Literal) -> Trail:
        return self.constant(literal.val)

    def visit(self, equation: JaxprEqn, operands: list[Trail]) -> Sequence[Trail]:
        if not any(x.is_followed for x in operands):
            return self._lost(equation, operands)
        return super().visit(equation, operands)

    def call(self, equation: JaxprEqn, nested: Nested, operands: list[Trail]) -> Sequence[Trail]:
        results = super().call(equation, nested, operands)
        if nested.kind in ("call", "checkpoint"):
            return results
        self._end(results, f"`{nested.name}` returns it")
        return [x._replace(origins=()) for x in results]

    def loop(self, loop: Loop[Trail]) -> Sequence[Trail]:
        """Look into a loop. What it changes is no weight."""
        pairs = list(zip(loop.carry, unchanged_carry(loop), strict=True))
        self._end([x for x, unchanged in pairs if not unchanged], "a loop changes it")
        carry = [x if unchanged else Trail(Stage.ACTIVATION) for x, unchanged in pairs]
        slices = [
            x._replace(origins=tuple(o._replace(axes=o.axes[1:]) for o in x.origins))
            for x in loop.scanned
        ]
        if loop.condition is not None:
            self.walk(loop.condition, [*loop.condition_constants, *carry])
        self.walk(loop.body, [*loop.constants, *carry, *slices])
        return carry + [Trail(Stage.ACTIVATION)] * (len(loop.equation.outvars) - len(carry))

    def cond(
        self, equation: JaxprEqn, branches: Sequence[AnyJaxpr], index: Trail, operands: list[Trail]
    ) -> Sequence[Trail]:
        for branch in branches:
            self._end(self.walk(branch, operands), "`cond` returns it")
        return [Trail(Stage.ACTIVATION)] * len(equation.outvars)

    def unknown(self, equation: JaxprEqn, nested: Nested, operands: list[Trail]) -> Sequence[Trail]:
        self.hidden |= {origin.parameter: nested.name for x in operands for origin in x.origins}
        self._end(operands, f"it goes into `{nested.name}`")
        return self._lost(equation, operands)

    def apply(self, equation: JaxprEqn, operands: list[Trail]) -> Sequence[Trail]:
        name = equation.primitive.name
        axes = sources(equation)
        if axes is not None and all(x.origins for x in laid_out(equation, operands)[0]):
            return [self._laid_out(equation, operands, axes)] * len(equation.outvars)
        if name in ARITHMETIC and (trail := self._computed(equation, operands)).origins:
            return [trail]
        after = Stage.ACTIVATION if _stage(operands) else Stage.FIXED
        if is_lookup(equation):
            self._note(self.rows, operands[0], row_axes(equation), operands[1])
            if not row_axes(equation):
                self._end(operands[:1], "each id reads a single number of it")
            if is_bag(equation):  # Pooled rows may be logits, but they are no mask.
                return [Trail(after)]
            tables = operands[0].tables.union(o.parameter for o in operands[0].origins)
            return [Trail(after, tables=tables)]
        if summed := products.summed_axes(equation):
            self._note(self.summed, operands[0], summed[0], operands[1])
            self._note(self.summed, operands[1], summed[1], operands[0])
            return [Trail(after, is_product=True)]
        return self._lost(equation, operands)

    def _laid_out(
        self, equation: JaxprEqn, operands: list[Trail], axes: Sequence[Sequence[int]]
    ) -> Trail:
        name, (moved, _) = equation.primitive.name, laid_out(equation, operands)
        if name == "gather":
            self._note(self.only_looked_up, operands[0], row_axes(equation), operands[1])
        grows = type_of(equation.outvars[0]).size != type_of(equation.invars[0]).size
        repeats = name == "gather" or (grows and name in ("broadcast_in_dim", "tile"))
        origins = dict.fromkeys(origin.moved(axes, repeats) for x in moved for origin in x.origins)
        return Trail(_stage(moved), tuple(origins))

    def _computed(self, equation: JaxprEqn, operands: list[Trail]) -> Trail:
        """Follow the matrices that arithmetic scales or adds to, but no gain, bias or divisor.

        A difference may leave little but the rounding, unless what is taken away is an adapter.
        """
        name, result = equation.primitive.name, type_of(equation.outvars[0]).shape
        if _stage(operands) == Stage.ACTIVATION or (name == "sub" and not operands[1].is_product):
            return Trail(_stage(operands))
        shapes, origins = [type_of(variable).shape for variable in equation.invars], []
        for i, x in enumerate(operands[:1] if name == "div" else operands):
            long = [axis for axis, size in enumerate(shapes[i]) if size != 1]
            if len(long) < 2 or (name != "pad" and shapes[i][long[0] :] != result[long[0] :]):
                continue
            factor = shapes[1 - i] if name in ("mul", "div") else ()
            varying = [axis for axis, size in enumerate(factor) if size != 1]
            origins += [
                origin._replace(computed=True, uneven=origin.uneven | origin.behind(varying))
                for origin in x.origins
                if not origin.repeated
            ]
        return Trail(_stage(operands), tuple(dict.fromkeys(origins)))

    def _note(
        self, found: dict[int, frozenset[int]], x: Trail, axes: Sequence[int], other: Trail
    ) -> None:
        """Note the `axes` that a product with `other` sums, or that a lookup by it reads.

        In `(x + positions) @ w` the sum is no weight, though `w + adapter` in its place would be.
        """
        may_be_computed = other.stage > Stage.FIXED and not (x.stage and other.origins)
        for origin in x.origins:
            if origin.computed and not may_be_computed:
                self.ends.setdefault(origin.parameter, "it is combined with an input")
            elif origin.uneven & origin.behind(axes):
                self.ends.setdefault(origin.parameter, "a factor varies along its summed axis")
            elif behind := origin.behind(axes):
                found[origin.parameter] |= behind

    def _lost(self, equation: JaxprEqn, operands: list[Trail]) -> list[Trail]:
        """End the operands' trails at an equation that no weight gets through."""
        self._end(operands, f"it goes into `{equation.primitive.name}`")
        name, tables = equation.primitive.name, frozenset().union(*(x.tables for x in operands))
        if name == "exp":
            self.masks |= tables
        is_factor = name in ("mul", "div") and all(type_of(x).ndim for x in equation.invars)
        is_product = any(x.is_product for x in operands) or products.holds_product(equation)
        trail = Trail(_stage(operands), (), is_product, frozenset() if is_factor else tables)
        return [trail] * len(equation.outvars)

    def _end(self, trails: Iterable[Trail], reason: str) -> None:
        for origin in (origin for x in trails for origin in x.origins):
            self.ends.setdefault(origin.parameter, reason)
