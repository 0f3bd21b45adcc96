"""STABLEHLO_COMPOSITE: an operator that is computed by another graph, its decomposition.

A model has no calls, so `Inlined` puts the operators of each decomposition in its caller's place.
A file keeps its composites when it is saved. The two functions here make room in it for changes.
"""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence

from quant._graph.layers.base import require
from quant._tensor.formats import INTEGER_FORMATS
from quant.tflite._schema import Table, at, enum_names, freeze, operator_name, schema, text

COMPOSITE = "STABLEHLO_COMPOSITE"

_MOST_DEPTH = 32
_MOST_ADDED = 2**16
"""How many tensors and operators may come from using decompositions more than once."""

# XNNPACK computes these from their attributes, and never reads the constants of the decomposition.
_REPLACED = ("odml.scaled_dot_product_attention",)


class Inlined:
    """The tensors and operators of a graph, and of all the decompositions that it calls.

    Each call has computed tensors of its own. All calls of a decomposition share its constants.

    Attributes:
        entries: The tables of the tensors, starting with the graph's own. Those of constants are
            the file's, so that writing to one changes the file.
        operators: In running order. They refer to `entries` and to `codes`.
        codes: The operator codes.
        inner: Each tensor's table in a decomposition, with the entry that stands for it.
        neighbours: For a constant of a decomposition, the entries of all that graph's tensors.
        passed: For an operator of a decomposition, the entries that the composite passes in. Its
            kernel does not know them to be constants.
        fixed: The constants that must not train.
    """

    def __init__(self, file: Table, index: int):
        graph = at(file.subgraphs, index, "graph")
        self.entries: list[Table] = list(graph.tensors or [])
        self.operators: list[Table] = []
        self.codes: list[Table] = list(file.operatorCodes or [])
        self.inner: list[tuple[Table, int]] = []
        self.neighbours: dict[int, Sequence[int]] = {}
        self.passed: dict[Table, Collection[int]] = {}
        self.fixed: set[int] = set()
        self._file = file
        self._shared: dict[Table, int] = {}
        self._room = _MOST_ADDED + sum(map(_size, file.subgraphs))
        if any(_is_composite(file, operator) for operator in graph.operators or []):
            self._add_operators(graph, range(len(self.entries)), (index,), passed=())
        else:
            self.operators += graph.operators or []

    def _add_operators(
        self, graph: Table, places: Sequence[int], callers: tuple[int, ...], passed: Collection[int]
    ) -> None:
        """Add the operators of a graph whose tensor `i` is entry `places[i]`."""
        for original in graph.operators or []:
            operator = copy.copy(original)
            for field in ("inputs", "outputs", "intermediates"):
                indices = freeze(getattr(original, field))
                setattr(
                    operator, field, [i if i == -1 else at(places, i, "tensor") for i in indices]
                )
            if _is_composite(self._file, operator):
                self._add_call(operator, callers)
            else:
                self.operators.append(operator)
                self.passed[operator] = passed

    def _add_call(self, composite: Table, callers: tuple[int, ...]) -> None:
        index, graph = self._decomposition(composite, callers)
        tensors, given = graph.tensors or [], _written_or_fed(graph)
        inputs = self._pair(graph, freeze(graph.inputs), composite.inputs)
        outputs = self._pair(graph, freeze(graph.outputs), composite.outputs)
        # LiteRT gives a decomposition the shapes of the composite's inputs.
        resized = any(freeze(tensors[i].shape) != freeze(self.entries[o].shape) for i, o in inputs)

        found: dict[int, int] = {}
        for inner, outer in inputs:
            if _means_the_same(tensors[inner], self.entries[outer]):
                found[inner] = outer
            else:
                found[inner] = self._add_computed(tensors[inner], resized)
                self._add_copy(outer, found[inner])
        for inner, outer in outputs:
            if inner in given and _means_the_same(tensors[inner], self.entries[outer]):
                found.setdefault(inner, outer)
        for inner, entry in enumerate(tensors):
            if inner not in given:
                found[inner] = self._add_shared(entry)
            elif inner not in found:
                found[inner] = self._add_computed(entry, resized)

        places = [found[inner] for inner in range(len(tensors))]
        constants = [place for inner, place in enumerate(places) if inner not in given]
        self.inner += zip(tensors, places, strict=True)
        self.neighbours |= dict.fromkeys(constants, places)
        if text(composite.builtinOptions2.name) in _REPLACED:
            self.fixed.update(constants)
        self._add_operators(graph, places, (*callers, index), {places[i] for i, _ in inputs})
        for inner, outer in outputs:
            if places[inner] != outer:
                self._add_copy(places[inner], outer)

    def _decomposition(self, composite: Table, callers: tuple[int, ...]) -> tuple[int, Table]:
        """The index and the table of the graph that a composite calls, if it may be inlined."""
        options = composite.builtinOptions2
        has_options = isinstance(options, schema().StableHLOCompositeOptionsT)
        require(has_options, f"a {COMPOSITE} needs a decomposition", "none")
        index, name = options.decompositionSubgraphIndex, text(options.name)[:80]
        graph = at(self._file.subgraphs, index, "graph")
        if index in callers:
            raise ValueError(f"the decomposition of the composite {name!r} refers to itself")
        self._room -= _size(graph) + 1
        if self._room < 0 or len(callers) > _MOST_DEPTH:
            raise NotImplementedError(
                f"composites that are nested more than {_MOST_DEPTH} deep, or that repeat more "
                f"than {_MOST_ADDED:,} tensors and layers"
            )
        return index, graph

    def _pair(
        self, graph: Table, inner: Sequence[int], outer: Sequence[int]
    ) -> list[tuple[int, int]]:
        """Each input or output of a decomposition with the composite's, or a `ValueError`."""
        types = [at(graph.tensors, i, "tensor").type for i in inner]
        if types != [at(self.entries, i, "tensor").type for i in outer]:
            raise ValueError(
                "a composite and its decomposition differ in the number or the types of their "
                "inputs or outputs"
            )
        return list(zip(inner, outer, strict=True))

    def _add_shared(self, entry: Table) -> int:
        if entry not in self._shared:
            self._shared[entry] = len(self.entries)
            self.entries.append(entry)
        return self._shared[entry]

    def _add_computed(self, entry: Table, forget_shape: bool) -> int:
        self.entries.append(copy.copy(entry))
        if forget_shape:
            self.entries[-1].shape = []
        return len(self.entries) - 1

    def _add_copy(self, source: int, target: int) -> None:
        """Copy values or codes as they are, by a reshape to their own shape."""
        s, shape = schema(), len(self.entries)
        self.entries.append(s.TensorT(type=s.TensorType.INT32))
        for name, inputs, output in (
            ("SHAPE", [source], shape),
            ("RESHAPE", [source, shape], target),
        ):
            self.operators.append(s.OperatorT(len(self.codes), inputs, [output]))
            self.codes.append(s.OperatorCodeT(builtinCode=getattr(s.BuiltinOperator, name)))


def detach_decompositions(file: Table, index: int) -> None:
    """Give a graph its own copy of each decomposition that the rest of the file uses too."""
    own = _reached(file, [index])
    signatures = {entry.subgraphIndex for entry in file.signatureDefs or []} - {index}
    others = _reached(file, set(range(len(file.subgraphs))) - (own - signatures))
    copies = {}
    for shared in sorted(own & others - {index}):
        copies[shared] = len(file.subgraphs)
        file.subgraphs.append(copy.deepcopy(file.subgraphs[shared]))
    for caller in own:
        for call in _calls(file.subgraphs[copies.get(caller, caller)]):
            called = call.decompositionSubgraphIndex
            call.decompositionSubgraphIndex = copies.get(called, called)


def separate_calls(file: Table, index: int) -> None:
    """Give each composite under a graph its own decomposition, so that their scales can differ.

    The copies share the tables of their constants, so `Inlined` gives the same entries as before.
    """
    used, waiting = set(), [file.subgraphs[index]]
    while waiting:
        for call in _calls(waiting.pop()):
            graph = file.subgraphs[call.decompositionSubgraphIndex]
            if call.decompositionSubgraphIndex in used:
                graph, given = copy.copy(graph), _written_or_fed(graph)
                graph.operators = copy.deepcopy(graph.operators)
                tensors = enumerate(graph.tensors or [])
                graph.tensors = [copy.copy(entry) if i in given else entry for i, entry in tensors]
                call.decompositionSubgraphIndex = len(file.subgraphs)
                file.subgraphs.append(graph)
            used.add(call.decompositionSubgraphIndex)
            waiting.append(graph)


def _reached(file: Table, starts: Iterable[int]) -> set[int]:
    """These graphs, and the decompositions under them."""
    reached, waiting = set(), list(starts)
    while waiting:
        if (index := waiting.pop()) not in reached and 0 <= index < len(file.subgraphs):
            reached.add(index)
            waiting += (call.decompositionSubgraphIndex for call in _calls(file.subgraphs[index]))
    return reached


def _calls(graph: Table) -> Iterator[Table]:
    """The options of each composite in a graph."""
    for operator in graph.operators or []:
        if isinstance(operator.builtinOptions2, schema().StableHLOCompositeOptionsT):
            yield operator.builtinOptions2


def _is_composite(file: Table, operator: Table) -> bool:
    return operator_name(at(file.operatorCodes, operator.opcodeIndex, "operator code")) == COMPOSITE


def _written_or_fed(graph: Table) -> set[int]:
    """The tensors of a graph that get a new value in each call."""
    written = (i for operator in graph.operators or [] for i in freeze(operator.outputs))
    return {*freeze(graph.inputs), *written}


def _means_the_same(inner: Table, outer: Table) -> bool:
    """Whether the same bytes stand for the same values in two tensors of one type."""

    def params(table: Table) -> list[object]:
        scale, zero_point = (freeze(getattr(table, name, None)) for name in ("scale", "zeroPoint"))
        axis = table.quantizedDimension if len(scale) > 1 else 0
        return [scale, zero_point, axis, getattr(table, "details", None)]

    holds_codes = enum_names("TensorType").get(inner.type, "").lower() in INTEGER_FORMATS
    return not holds_codes or params(inner.quantization) == params(outer.quantization)


def _size(graph: Table) -> int:
    return len(graph.tensors or []) + len(graph.operators or [])
