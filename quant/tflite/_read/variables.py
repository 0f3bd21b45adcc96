"""State, which a file keeps in two ways.

A resource variable has a handle, through which operators read and assign it. A variable tensor is
an operand that its layer overwrites. Both become a tensor that a run is fed, and one that it
leaves.
"""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from quant._graph import layers
from quant._graph.graph import Node, Variable
from quant._graph.layers.base import require
from quant._graph.tensor import Tensor
from quant.tflite._read.draft import Draft, check_per_tensor
from quant.tflite._schema import Table, schema
from quant.tflite._subgraph import ports_of

OPERATORS = ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE")


class Variables:
    """Follows each variable through the operators of a draft.

    Attributes:
        latest: The tensor that holds each variable's value at this point.
    """

    def __init__(self, draft: Draft):
        self.latest: dict[Hashable, str] = {}
        self._draft = draft
        self._handles: dict[int, Hashable] = {}
        self._initial: dict[Hashable, np.ndarray] = {}
        self._fed: dict[Hashable, str] = {}

    def start_as(self, values: dict[Hashable, np.ndarray]) -> None:
        """Give resource variables their values before the first run."""
        if self.latest.keys() & values.keys():
            raise NotImplementedError("CALL_ONCE after the use of a variable that it assigns")
        self._initial |= values

    def add_handle(self, operator: Table) -> None:
        """Read a VAR_HANDLE."""
        (handle,), options = ports_of(operator, 0, 1), operator.builtinOptions
        has_name = isinstance(options, schema().VarHandleOptionsT)
        require(has_name, "needs the name of a variable", type(options).__name__)
        self._handles[handle] = options.container or b"", options.sharedName or b""

    def assign(self, operator: Table) -> None:
        """Read an ASSIGN_VARIABLE."""
        handle, value = ports_of(operator, 2, 0)
        check_per_tensor(tensor := self._draft.operand(value))
        self.latest[self._key(handle)] = tensor.name

    def read(self, operator: Table) -> None:
        """Read a READ_VARIABLE. The result of a variable's first use, if it is one, is fed."""
        draft, (handle, index) = self._draft, ports_of(operator, 1, 1)
        key = self._key(handle)
        if key in self.latest:
            x = draft.tensors[self.latest[key]]
            result = draft.define(index, x.shape, reshaped=x.name in draft.reshaped)
            require(result.kind == x.kind, f"the result must be {x.kind}", result.kind)
            draft.add_node(Node(layers.Reshape(x.shape), {"x": x.name}, (result.name,)))
            return
        initial = self._initial.get(key)
        result = draft.define(
            index, draft.subgraph.shape(index) if initial is None else initial.shape
        )
        if initial is not None:
            require(result.dtype == initial.dtype, f"the result must be {initial.dtype}", result)
        self._feed(key, result)

    def operand(self, index: int) -> Tensor:
        """Like `Draft.operand`. The first reader of a variable tensor makes it state.

        One that is an input, or that a layer has written, starts each run afresh and is no state.
        """
        draft = self._draft
        if draft.subgraph.entry(index).isVariable and index not in self.latest:
            self.latest[index] = draft.subgraph.name(index)
            if self.latest[index] not in draft.tensors:
                tensor = draft.describe(index, draft.subgraph.shape(index))
                draft.renamed[index] = draft.add_like(tensor, "state")
                self._feed(index, draft.tensors[draft.renamed[index]])
        return draft.operand(index)

    def overwrite(self, index: int) -> str:
        """A tensor for the new value of a variable tensor. The first takes the name in the file."""
        draft = self._draft
        require(index in self.latest, "its state must be a variable", draft.subgraph.name(index))
        tensor = replace(draft.operand(index), name=draft.subgraph.name(index))
        name = draft.add_like(tensor, "next") if tensor.name in draft.tensors else tensor.name
        draft.tensors[name] = replace(tensor, name=name)
        draft.renamed[index] = self.latest[index] = name
        return name

    def state(self) -> tuple[Variable, ...]:
        """The variables whose values one run leaves to the next."""
        draft, state = self._draft, []
        for key, name in self._fed.items():
            fed, final = draft.tensors[name], draft.tensors[self.latest[key]]
            if (fed.shape, fed.kind) != (final.shape, final.kind):
                raise NotImplementedError(f"a variable that changes from {fed} to {final}")
            initial = self._initial.get(key)
            constant = None if initial is None else draft.add_like(fed, "initial", initial)
            state.append(Variable(name, final.name, constant))
        return tuple(state)

    def _feed(self, key: Hashable, tensor: Tensor) -> None:
        check_per_tensor(tensor)
        self._fed[key] = self.latest[key] = tensor.name
        self._draft.flowing.add(tensor.name)

    def _key(self, handle: int) -> Hashable:
        require(handle in self._handles, "needs a handle", self._draft.subgraph.name(handle))
        return self._handles[handle]
