"""`rewrite`: apply rules to a draft until none applies, in time proportional to its size.

A rule looks at one operation and its near neighbours. So after a change, only the operations
around it are tried again.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeAlias

from quant._graph.draft import Operation, Value, in_order
from quant._graph.layers import Layer

ReadOnce: TypeAlias = Callable[[Value], bool]
"""Whether exactly one operand or output is this value, so that changing it affects no other."""

Replace: TypeAlias = Callable[[Operation[Any], ReadOnce], Value | list[Value] | None]
"""Gives values that equal an operation's results, or `None` to leave the operation alone."""


@dataclass(frozen=True)
class Rule:
    """A way to `replace` operations whose layer has one of these `types`."""

    types: tuple[type[Layer], ...]
    replace: Replace


def rule(*types: type[Layer]) -> Callable[[Replace], Rule]:
    """Decorate a function to make it a `Rule` for these types of layer."""
    return lambda replace: Rule(types, replace)


def rewrite(outputs: Sequence[Value], *priorities: Sequence[Rule]) -> list[Value]:
    """Apply rules until none is left that applies, and return the new outputs.

    Args:
        outputs: The outputs of the draft, whose operations are edited in place.
        *priorities: Groups of rules. A rule applies only while no rule of an earlier group does,
            anywhere in the draft. Within a group, operations take turns in running order.
    """
    return _Rewriter(outputs, priorities).run()


class _Rewriter:
    def __init__(self, outputs: Sequence[Value], priorities: Sequence[Sequence[Rule]]):
        self._outputs, self._priorities = list(outputs), priorities
        # For each operation of the draft, its place in running order. What replaces an operation
        # shares its place.
        self._places: dict[Operation, int] = {}
        # For each value, how often each operation reads it. `None` reads the outputs.
        self._readers: defaultdict[Value, Counter[Operation | None]] = defaultdict(Counter)
        # What to try next, as (priority, place, ticket, operation). Tickets break ties.
        self._queue: list[tuple[int, int, int, Operation]] = []
        self._tickets = count()

        for value in outputs:
            self._readers[value][None] += 1
        for place, operation in enumerate(in_order(outputs)):
            self._add(operation, place)

    def run(self) -> list[Value]:
        while self._queue:
            priority, *_, operation = heapq.heappop(self._queue)
            if operation in self._places:
                self._try(operation, self._priorities[priority])
        return self._outputs

    def _try(self, operation: Operation, rules: Sequence[Rule]) -> None:
        for candidate in rules:
            if isinstance(operation.layer, candidate.types):
                new = candidate.replace(operation, self._is_read_once)
                if new is not None:
                    self._replace(operation, new if isinstance(new, list) else [new])
                    return

    def _is_read_once(self, value: Value) -> bool:
        readers = self._readers[value]
        return len(readers) == 1 and readers.total() == 1

    def _add(self, operation: Operation, place: int) -> None:
        self._places[operation] = place
        for value in operation.operands.values():
            self._readers[value][operation] += 1
        self._enqueue(operation)

    def _enqueue(self, operation: Operation) -> None:
        for priority, rules in enumerate(self._priorities):
            if any(isinstance(operation.layer, candidate.types) for candidate in rules):
                entry = priority, self._places[operation], next(self._tickets), operation
                heapq.heappush(self._queue, entry)

    def _replace(self, operation: Operation, values: Sequence[Value]) -> None:
        for added in in_order(values, known=self._places):
            added.line = added.line or operation.line
            self._add(added, self._places[operation])
        for old, new in zip(operation.results, values, strict=True):
            new.tensor = new.tensor or old.tensor
            self._redirect(old, new)
        self._remove(operation)

    def _redirect(self, old: Value, new: Value) -> None:
        """Make everything that reads `old` read `new`."""
        readers = self._readers.pop(old, Counter())
        self._readers[new].update(readers)
        for reader in readers:
            if reader is None:
                self._outputs = [new if value is old else value for value in self._outputs]
                continue
            operands = reader.operands.items()
            reader.operands = {role: new if value is old else value for role, value in operands}
            self._enqueue(reader)

    def _remove(self, unread: Operation) -> None:
        """Drop an operation, and all that only it needed."""
        stack = [unread]
        while stack:
            operation = stack.pop()
            del self._places[operation]
            for value in dict.fromkeys(operation.operands.values()):
                readers = self._readers[value]
                del readers[operation]
                if len(readers) == 1 and (last := next(iter(readers))) is not None:
                    self._enqueue(last)  # It may now have the value to itself.
                if value.maker and not any(self._readers[y] for y in value.maker.results):
                    stack.append(value.maker)
