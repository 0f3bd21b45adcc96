"""`Tape`: a function on one batch, as straight lines that are cut at each product with a weight.

The loops and branches that hold a weight are unrolled, along the path that the float model takes.
So each layer of a `scan` is a product of its own. Values are numbered by their slots.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from quant._autoquant import axes, products
from quant._autoquant.calibration.matrices import Product, product_of
from quant._autoquant.calibration.views import Known, Operation, View
from quant._autoquant.weight_finder import ARITHMETIC
from quant._jaxpr.walker import AnyJaxpr, Loop, Walker, type_of
from xops.extend import Nested, open_jaxpr

Function: TypeAlias = Callable[..., Sequence[Array]]


class Step(NamedTuple):
    """A function from the values in some slots to those in others. A `View` reads a weight."""

    function: Function | View
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(eq=False)
class Use:
    """A product with a weight.

    Attributes:
        view: The weight, before any arithmetic.
        operands: The slots of the other operand, and of a ragged product's group sizes.
        result: The slot of the result.
        stream: The slot of an earlier activation that the result is added to, if nothing else
            reads the result.
    """

    product: Product
    view: View
    operands: tuple[int, ...]
    result: int
    stream: int | None = None


class Line(NamedTuple):
    """Some steps, which are those of one `use` or hold none."""

    steps: list[Step]
    use: Use | None


@dataclass
class Tape:
    """What a function does to one batch.

    Attributes:
        constants: The values that no step makes.
        types: The shape and dtype of each activation.
        other_reads: The views that go into something other than a `Use`.
        hidden: The parameters that go into a product which has no `Use`.
    """

    lines: list[Line] = field(default_factory=lambda: [Line([], None)])
    results: list[int] = field(default_factory=list)
    constants: dict[int, Any] = field(default_factory=dict)
    types: dict[int, Any] = field(default_factory=dict)
    other_reads: set[View] = field(default_factory=set)
    hidden: set[int] = field(default_factory=set)


def record(jaxpr: AnyJaxpr, arguments: Sequence[Any], kinds: Mapping[int, object]) -> Tape:
    """Unroll a jaxpr. `kinds` has the places of its weights, of which equal kinds may be joined."""
    recorder = _Recorder({i: arguments[i] for i in kinds}, kinds)
    given = [
        _Weight(View((i,))) if i in kinds else recorder.constant(x) for i, x in enumerate(arguments)
    ]
    results = [recorder.cell(x).slot for x in recorder.walk(jaxpr, given)]
    recorder.tape.results.extend(results)
    recorder.keep_sole_streams()
    return recorder.tape


@dataclass(eq=False)
class _Node:
    """A step, which is run in float only if an index or a condition needs its `values`."""

    function: Function | None
    inputs: Sequence["_Cell"]
    values: Sequence[Any] | None = None


class _Cell(NamedTuple):
    """A value on the tape.

    Attributes:
        is_active: Whether it is an activation, which has met a weight.
        use: The product whose result it is, up to a bias, a cast or a reshape.
    """

    slot: int
    node: _Node
    place: int
    is_active: bool = False
    use: Use | None = None

    @property
    def value(self) -> Any:
        assert self.node.values is not None
        return self.node.values[self.place]


class _Weight(NamedTuple):
    """A weight that is not yet read, since its codes are chosen only at its product.

    Attributes:
        compute: If there was arithmetic on the way, it puts that on the tape. It is told whether
            that is for a `Use`.
    """

    view: View
    compute: Callable[[bool], _Cell] | None = None


_Value: TypeAlias = _Cell | _Weight


def _slice(x: Array, index: Array) -> list[Array]:
    return [lax.dynamic_index_in_dim(x, index, keepdims=False)]


def _stack(*slices: Array) -> list[Array]:
    return [jnp.stack(slices)]


class _Recorder(Walker[_Value]):
    def __init__(self, weights: Mapping[int, Array], kinds: Mapping[int, object]):
        self.tape, self._slots = Tape(), count()
        self._weights, self._kinds = weights, kinds
        self._operations: dict[int, Operation] = {}
        self._carried: dict[int, Use] = {}  # The slots that lead from a product to its stream.

    def keep_sole_streams(self) -> None:
        """A result that makes up for its stream's error would be wrong for any other reader."""
        steps = [step for line in self.tape.lines for step in line.steps]
        readers = Counter([*self.tape.results, *(slot for step in steps for slot in step.inputs)])
        for slot, use in self._carried.items():
            if readers[slot] > 1:
                use.stream = None

    def constant(self, value: ArrayLike) -> _Cell:
        slot = next(self._slots)
        self.tape.constants[slot] = value
        return _Cell(slot, _Node(None, (), [value]), 0)

    def cell(self, x: _Value, for_use: bool = False) -> _Cell:
        """`x` as a value on the tape. A weight is read anew each time."""
        if isinstance(x, _Cell):
            return x
        if x.compute is not None:
            return x.compute(for_use)
        if not for_use:
            self.tape.other_reads.add(x.view)
        slot = next(self._slots)
        self.tape.lines[-1].steps.append(Step(x.view, (), (slot,)))
        return _Cell(slot, _Node(lambda: [x.view.take(self._weights)], ()), 0)

    def apply(self, equation: JaxprEqn, operands: list[_Value]) -> Sequence[_Value]:
        if not _has_weight(operands):
            return self._follow_result(equation, list(map(self.cell, operands)))
        if products.summed_axes(equation):
            return self._multiply(equation, operands)
        if moved := self._lay_out(equation, operands) or self._compute(equation, operands):
            return moved
        if (nested := Nested.of(equation)) is not None and nested.kind != "reduction":
            self._hide(operands)
        return self._run(equation, operands, is_active=axes.is_lookup(equation))

    def call(self, equation: JaxprEqn, nested: Nested, operands: list[_Value]) -> Sequence[_Value]:
        keeps_derivative = nested.kind == "custom_derivative" and not _has_weight(operands)
        if nested.kind == "shard_map" or keeps_derivative:
            return self.apply(equation, operands)
        return super().call(equation, nested, operands)

    def cond(
        self,
        equation: JaxprEqn,
        branches: Sequence[AnyJaxpr],
        index: _Value,
        operands: list[_Value],
    ) -> Sequence[_Value]:
        if not _has_weight(operands):
            return self.apply(equation, [index, *operands])
        return self.walk(branches[int(self._known(index))], operands)

    def loop(self, loop: Loop[_Value]) -> Sequence[_Value]:
        if not _has_weight(loop.operands) or loop.equation.params.get("length") == 0:
            return self.apply(loop.equation, loop.operands)
        if loop.condition is None:
            return self._scan(loop)
        if type_of(open_jaxpr(loop.condition)[0].outvars[0]).ndim:  # One for each example.
            return self.apply(loop.equation, loop.operands)
        carry = loop.carry
        while self._known(self.walk(loop.condition, [*loop.condition_constants, *carry])[0]):
            carry = self.walk(loop.body, [*loop.constants, *carry])
        return carry

    def _scan(self, loop: Loop[_Value]) -> list[_Value]:
        length, carry = loop.equation.params["length"], loop.carry
        sliced = open_jaxpr(loop.body)[0].invars[len(loop.constants) + len(carry) :]
        stacked: dict[int, list[_Cell]] = {}
        for i in reversed(range(length)) if loop.equation.params["reverse"] else range(length):
            slices = [self._index(x, i, v) for x, v in zip(loop.scanned, sliced, strict=True)]
            results = self.walk(loop.body, [*loop.constants, *carry, *slices])
            carry, stacked[i] = results[: len(carry)], list(map(self.cell, results[len(carry) :]))
        columns = zip(*(stacked[i] for i in range(length)), strict=True)
        pairs = zip(columns, loop.equation.outvars[len(carry) :], strict=True)
        return [*carry, *(self._append(_stack, cells, [variable])[0] for cells, variable in pairs)]

    def _index(self, x: _Value, i: int, variable: object) -> _Value:
        index = np.asarray(i, np.int32)

        def take(for_use: bool) -> _Cell:
            operands = [self.cell(x, for_use), self.constant(index)]
            return self._append(_slice, operands, [variable])[0]

        if isinstance(x, _Cell):
            return take(False)
        return _Weight(View.after(Known.of(index), [x.view]), x.compute and take)

    def _multiply(self, equation: JaxprEqn, operands: list[_Value]) -> list[_Cell]:
        """A product. One of two weights is no `Use`: it makes a weight, such as an adapter."""
        sides = [side for side in range(2) if isinstance(operands[side], _Weight)]
        if len(sides) == 2:
            return self._run(equation, operands)
        (side,), weight = sides, operands[sides[0]]
        assert isinstance(weight, _Weight)
        if (product := product_of(self._operation(equation), side)) is None:
            self._hide(operands)
            return self._run(equation, operands, is_active=True)
        others = [self.cell(x) for i, x in enumerate(operands) if i != side]
        self.tape.lines.append(line := Line([], None))
        cells = [*others[:side], self.cell(weight, for_use=True), *others[side:]]
        (result,) = self._run(equation, cells, is_active=True)
        use = Use(product, weight.view, tuple(x.slot for x in others), result.slot)
        self.tape.lines[-1:] = line._replace(use=use), Line([], None)
        return [result._replace(use=use if weight.compute is None else None)]

    def _follow_result(self, equation: JaxprEqn, operands: list[_Cell]) -> list[_Cell]:
        """An equation without weights, which may add a product's result to a residual stream."""
        results, name = self._run(equation, operands), equation.primitive.name
        use = max((x.use for x in operands if x.use), key=lambda use: use.result, default=None)
        keeps_order = name == "reshape" and equation.params["dimensions"] is None
        if use is None or not (keeps_order or name in ("add", "convert_element_type")):
            return results
        if type_of(equation.outvars[0]).size != self.tape.types[use.result].size:
            return results
        self._carried |= {x.slot: use for x in operands if x.use is use}
        streams = [x.slot for x in operands if x.is_active and x.use is not use]
        if not streams:
            return [results[0]._replace(use=use)]
        if (
            streams[0] < use.result
            and self.tape.types[streams[0]].size == self.tape.types[use.result].size
        ):
            use.stream = streams[0]
        return results

    def _lay_out(self, equation: JaxprEqn, operands: list[_Value]) -> list[_Weight]:
        """The results of a layout of weights, or none if it is no such thing."""
        moved = axes.laid_out(equation, operands)[0]
        weights = [x for x in moved if isinstance(x, _Weight)]
        kinds = {self._kinds[i] for x in weights for i in x.view.parameters}
        if axes.sources(equation) is None or len(weights) < len(moved) or len(kinds) > 1:
            return []
        given = [x.view if isinstance(x, _Weight) else Known.of(self._known(x)) for x in operands]
        views = [
            View.after(self._operation(equation), given, i) for i in range(len(equation.outvars))
        ]
        if all(x.compute is None for x in weights):
            return list(map(_Weight, views))
        return self._later(equation, operands, views, weights)

    def _compute(self, equation: JaxprEqn, operands: list[_Value]) -> list[_Weight]:
        """A weight that is scaled, padded or added to, or none if the result is no weight."""
        name, shape = equation.primitive.name, type_of(equation.outvars[0]).shape
        if name not in ARITHMETIC or any(isinstance(x, _Cell) and x.is_active for x in operands):
            return []
        for x, variable in zip(
            operands[: 1 if name == "div" else 2], equation.invars, strict=False
        ):
            if isinstance(x, _Weight) and name == "pad":
                view = View.after(self._operation(equation), [x.view])
                return self._later(equation, operands, [view], [x])
            if isinstance(x, _Weight) and type_of(variable).shape == shape:
                return self._later(equation, operands, [x.view], [x])
        return []

    def _later(
        self,
        equation: JaxprEqn,
        operands: list[_Value],
        views: Sequence[View],
        followed: Sequence[_Weight],
    ) -> list[_Weight]:
        """The results of an equation that goes on the tape only when one of them is read."""

        def compute(result: int, for_use: bool) -> _Cell:
            cells = [self.cell(x, for_use and x in followed) for x in operands]
            return self._run(equation, cells)[result]

        return [_Weight(view, partial(compute, i)) for i, view in enumerate(views)]

    def _hide(self, operands: Sequence[_Value]) -> None:
        weights = [x for x in operands if isinstance(x, _Weight)]
        self.tape.hidden.update(i for x in weights for i in x.view.parameters)

    def _operation(self, equation: JaxprEqn) -> Operation:
        if id(equation) not in self._operations:
            self._operations[id(equation)] = Operation(equation)
        return self._operations[id(equation)]

    def _run(
        self, equation: JaxprEqn, operands: Sequence[_Value], is_active: bool = False
    ) -> list[_Cell]:
        cells = list(map(self.cell, operands))
        return self._append(self._operation(equation), cells, equation.outvars, is_active)

    def _append(
        self,
        function: Function,
        inputs: Sequence[_Cell],
        variables: Sequence[object],
        is_active: bool = False,
    ) -> list[_Cell]:
        slots = tuple(next(self._slots) for _ in variables)
        self.tape.lines[-1].steps.append(Step(function, tuple(x.slot for x in inputs), slots))
        if is_active := is_active or any(x.is_active for x in inputs):
            self.tape.types.update(zip(slots, map(type_of, variables), strict=True))
        node = _Node(function, inputs)
        return [_Cell(slot, node, place, is_active) for place, slot in enumerate(slots)]

    def _known(self, x: _Value) -> np.ndarray:
        """The value of `x` in the float model. Only what it depends on is run."""
        cell = self.cell(x)
        waiting = [cell.node]
        while waiting:
            node = waiting[-1]
            if missing := [y.node for y in node.inputs if y.node.values is None]:
                waiting += missing
                continue
            if node.values is None and node.function is not None:
                operands = [y.value for y in node.inputs]
                node.values, node.inputs = node.function(*operands), ()  # Which frees them.
            waiting.pop()
        return np.asarray(cell.value)


def _has_weight(operands: Sequence[_Value]) -> bool:
    return any(isinstance(x, _Weight) for x in operands)
