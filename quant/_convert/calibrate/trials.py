"""Trials: the sample again, with values of its integers that the calibration data never had.

A formula bounds what an integer can do where it chooses a branch, picks a row of a table, or is the
angle of a sine. Running such values gives every later layer its range, which bounds alone could not
do for a product with a matrix.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import ceil, prod

import numpy as np

from quant._convert.data import Batch, on_host
from quant._convert.float_model import FloatModel
from quant._graph import layers
from quant._graph.graph import Node

_MOST_CHOICES = 512
_ROUNDS = 8

# A table with more rows is a vocabulary, which no data covers. Its data need only span half of it.
_MOST_ROWS = 1024

# The slowest of the usual sinusoids takes about so many positions for a period.
_POSITIONS = 2**16

_BOUNDED = layers.Cos, layers.Predicate, layers.Sin


class Trials:
    """Notes what the data does with a model's integers, and makes batches that do the rest.

    Attributes:
        flags: The truth values that choose among real values.
    """

    def __init__(self, model: FloatModel):
        self._model, self._random = model, np.random.default_rng(0)
        self._makers = {name: node for node in model.graph.nodes for name in node.results}
        self.flags = tuple(dict.fromkeys(_flags(model)))
        self._choices: set[tuple[int, bytes]] = set()
        self._unseen_rows = {x: np.ones(size, bool) for x, size in self._table_sizes().items()}

    def note(self, inputs: Batch, flags: Sequence[np.ndarray]) -> bool:
        """Note a batch of the data, and return whether its `flags` chose anything new."""
        for name, x in zip(self._model.graph.inputs, inputs, strict=True):
            if (unseen := self._unseen_rows.get(name)) is not None:
                unseen[on_host(x).astype(int).clip(0, len(unseen) - 1)] = False
        by_size = defaultdict(list)
        for flag in flags:
            by_size[flag.size // len(inputs[0])].append(flag.ravel())
        count = len(self._choices)
        for size, alike in by_size.items():
            cells = np.ascontiguousarray(np.packbits(np.stack(alike, 1), 1))
            self._choices |= {(size, bytes(x)) for x in np.unique(cells.view(f"V{len(cells[0])}"))}
        return len(self._choices) > count

    def of_branches(self, sample: Sequence[Batch]) -> Iterator[list[Batch]]:
        """The sample with each setting of the inputs that may make `flags` choose otherwise."""
        model, sources = self._model, self._sources(self.flags, through_truths=True)
        numbers = {0, 1}
        for name in sources & model.constants.keys():
            if (constant := model.constants[name]).size == 1:
                numbers |= {int(constant.item()) + step for step in (-1, 0, 1)}
        settings = {
            name: [0, 1] if model.graph.tensors[name].dtype == bool else sorted(numbers, key=abs)
            for name in model.graph.inputs
            if name in sources
        }
        choices = (
            dict(zip(names, values, strict=True))
            for count in range(1, len(settings) + 1)
            for names in itertools.combinations(settings, count)
            for values in itertools.product(*(settings[name] for name in names))
        )
        for choice in itertools.islice(choices, _MOST_CHOICES):
            yield [self._with(batch, choice) for batch in sample]

    def of_rows(self, sample: Sequence[Batch]) -> Iterator[Batch]:
        """The sample with the rows of tables that the data left out."""
        for name, unseen in self._unseen_rows.items():
            is_spanned = 2 * np.ptp(np.flatnonzero(~unseen)) > len(unseen)
            if not unseen.any() or (len(unseen) > _MOST_ROWS and is_spanned):
                continue
            rows = self._random.permutation(np.flatnonzero(unseen))
            shape = sample[0][self._model.graph.inputs.index(name)].shape
            count = max(_ROUNDS, ceil(min(len(rows), _MOST_ROWS) / prod(shape)))
            for batch, values in zip(itertools.cycle(sample), np.resize(rows, (count, *shape))):
                yield self._with(batch, {name: values})

    def of_angles(self, sample: Sequence[Batch]) -> Iterator[tuple[Batch, set[str]]]:
        """The sample at far positions, each time with the tensors that those take out of bounds."""
        graph = self._model.graph
        sines = [node for node in graph.nodes if isinstance(node.layer, layers.Sin | layers.Cos)]
        sources = self._sources(node.operands["x"] for node in sines)
        for i, name in enumerate(graph.inputs):
            if name not in sources or graph.tensors[name].dtype.kind not in "iu":
                continue
            if not graph.tensors[name].is_real and (unbounded := self._unbounded(name)):
                for batch in itertools.islice(itertools.cycle(sample), _ROUNDS):
                    positions = self._random.integers(_POSITIONS, size=batch[i].shape)
                    yield self._with(batch, {name: positions}), unbounded

    def _with(self, batch: Batch, values: Mapping[str, int | np.ndarray]) -> Batch:
        return [
            np.broadcast_to(values[name], x.shape).astype(x.dtype) if name in values else x
            for name, x in zip(self._model.graph.inputs, batch, strict=True)
        ]

    def _sources(self, names: Iterable[str], through_truths: bool = False) -> set[str]:
        """The integers and truth values that some tensors are computed from, without a lookup."""
        tensors, found, stack = self._model.graph.tensors, set(), list(names)
        while stack:
            if (name := stack.pop()) in found:
                continue
            found.add(name)
            node = self._makers.get(name)
            if node and (through_truths or tensors[name].dtype != bool):
                is_lookup = isinstance(node.layer, layers.Gather) and tensors[name].is_real
                stack += [node.operands["x"]] if is_lookup else node.operands.values()
        return {name for name in found if not tensors[name].is_real}

    def _table_sizes(self) -> dict[str, int]:
        """For each input that picks rows of a constant, or is made one-hot, how many there are."""
        model, sizes = self._model, dict[str, int]()
        for node in model.graph.nodes:
            given = [model.constants[x] for x in node.operands.values() if x in model.constants]
            if isinstance(node.layer, layers.Gather) and node.operands["x"] in model.constants:
                size = given[0].shape[node.layer.axis]
            elif isinstance(node.layer, layers.Equal) and given and given[0].size > 1:
                size = given[0].size
            else:
                continue
            for name in self._sources(node.operands.values()) & set(model.graph.inputs):
                if model.graph.tensors[name].dtype != bool:
                    sizes[name] = max(size, sizes.get(name, 0))
        return sizes

    def _unbounded(self, name: str) -> set[str]:
        """The real tensors that can grow with an integer input."""
        graph, found = self._model.graph, {name}
        for node in graph.nodes:
            read = {x for role, x in node.operands.items() if role != "indices"}
            if read & found and not isinstance(node.layer, _BOUNDED):
                found.update(node.results)
        return {x for x in found if graph.tensors[x].is_real}


def _flags(model: FloatModel) -> Iterator[str]:
    """The conditions of real selections, and the truth values by which whole examples are gated."""
    tensors = model.graph.tensors

    def flag_of(node: Node) -> str | None:
        if isinstance(node.layer, layers.Select) and tensors[node.results[0]].is_real:
            return node.operands["condition"]
        if isinstance(node.layer, layers.Cast) and prod(tensors[node.results[0]].shape) == 1:
            return node.operands["x"]
        return None

    for name in map(flag_of, model.graph.nodes):
        if name and name not in model.constants and tensors[name].dtype == bool:
            yield name
