"""Constant folding: the tensors that depend only on constants and shapes are worked out at load.

Shapes are those of one run, so a folded shape suits a batch of any size. The operators in `KNOWN`
are always folded, and so have no layers.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from math import ceil, prod

import jax
import jax.numpy as jnp
import numpy as np

from quant._graph import layers
from quant._graph.graph import Graph, Node
from quant._graph.layers.base import Operand, require
from quant._model import execution, weights
from quant._model.weights import to_leaf
from quant._tensor.qarray import QArray
from quant.tflite._read.draft import Draft
from quant.tflite._schema import Table
from quant.tflite._subgraph import ports_of

_MOST_MACS = 2**24


class ConstantFolder:
    """Evaluates a draft's constant tensors, and records which tensors that took."""

    def __init__(self, draft: Draft):
        self._draft = draft
        self._values: dict[str, Operand] = {}
        self._used: set[str] = set()

    def value(self, name: str) -> np.ndarray:
        """What a runtime holds for a tensor: floats, integers or codes."""
        draft = self._draft
        require(name not in draft.flowing, "needs a constant", f"tensor {name!r}")
        self._used.add(name)
        if name in draft.constants:
            return draft.constants[name]
        self._evaluate(name)
        value = self._values[name]
        held = value.values if isinstance(value, QArray) else value
        return np.asarray(held).astype(draft.tensors[name].dtype)

    def integers(self, what: str, index: int) -> np.ndarray:
        """The value of a tensor that holds a setting."""
        tensor = self._draft.operand(index)
        if tensor.dtype.kind != "i" or tensor.is_quantized or np.prod(tensor.shape) > 2**10:
            raise ValueError(f"its {what} must be a few integers, got {tensor}")
        return self.value(tensor.name)

    def drop_folded(self, wanted: Collection[str]) -> None:
        """Remove from the draft what only folding read. What else it read must not train."""
        draft, needed, kept = self._draft, set(wanted), []
        for node in reversed(draft.nodes):
            if self._used.isdisjoint(node.results) or not needed.isdisjoint(node.results):
                kept.append(node)
                needed.update(node.operands.values(), node.results)
        draft.nodes = kept[::-1]
        draft.tensors = {name: t for name, t in draft.tensors.items() if name in needed}
        draft.constants = {name: c for name, c in draft.constants.items() if name in needed}
        draft.fix(self._used)

    def _evaluate(self, target: str) -> None:
        draft, unknown, stack = self._draft, set(), [target]
        while stack:
            name = stack.pop()
            if name not in self._values and name not in unknown:
                unknown.add(name)
                if name in draft.makers:
                    stack += draft.nodes[draft.makers[name]].operands.values()
        self._used |= unknown
        positions = sorted({draft.makers[name] for name in unknown if name in draft.makers})
        nodes = tuple(draft.nodes[position] for position in positions)
        graph = Graph(draft.tensors, nodes, (), (), draft.runtime)
        for node in graph.nodes:
            macs = node.layer.macs(graph.operand_shapes(node))
            require(macs <= _MOST_MACS, "a shape must take few products to work out", macs)
            for tensor in (draft.tensors[name] for name in node.results):
                draft.allowance.take(tensor.name, tensor.shape, tensor.dtype)

        constants = {name: draft.constants[name] for name in unknown & draft.constants.keys()}
        with jax.ensure_compile_time_eval():
            stored = {
                name: jnp.asarray(to_leaf(draft.tensors[name], c)) for name, c in constants.items()
            }
            self._values |= weights.operands(graph, stored, {})
            read = {name for node in graph.nodes for name in node.operands.values()}
            known = {name: self._values[name] for name in read if name in self._values}
            self._values |= execution.run(graph, known)


def _shape(draft: Draft, folder: ConstantFolder, operator: Table) -> None:
    x, result = ports_of(operator, 1, 1)
    _define_integers(draft, result, draft.operand(x).shape)


def _rank(draft: Draft, folder: ConstantFolder, operator: Table) -> None:
    x, result = ports_of(operator, 1, 1)
    _define_integers(draft, result, len(draft.operand(x).shape))


def _broadcast_args(draft: Draft, folder: ConstantFolder, operator: Table) -> None:
    *operands, result = ports_of(operator, 2, 1)
    shapes = [folder.integers("shape", index).ravel().tolist() for index in operands]
    require(max(map(len, shapes)) <= 8, "a shape must have at most 8 axes", *shapes)
    _define_integers(draft, result, np.broadcast_shapes(*shapes))


def _range(draft: Draft, folder: ConstantFolder, operator: Table) -> None:
    *operands, result = ports_of(operator, 3, 1)
    tensors, dtype = list(map(draft.operand, operands)), draft.subgraph.dtype(result)
    alike = all(prod(tensor.shape) == 1 and tensor.kind == dtype for tensor in tensors)
    numbers = alike and dtype in ("int32", "int64", "float32")
    require(numbers, "needs three numbers of the result's type", *tensors)
    start, limit, step = (folder.value(tensor.name).ravel()[0] for tensor in tensors)
    with np.errstate(all="ignore"):
        steps = (limit - start) / step
    require(0 <= steps < 2**31, "the step must lead to the limit", start, limit, step)
    draft.allowance.take(draft.subgraph.name(result), (ceil(steps),), np.dtype(dtype))
    terms = np.full(ceil(steps), step)
    terms[:1] = start
    draft.define_constant(result, np.cumsum(terms, dtype=dtype))  # Floats drift, as LiteRT's do.


def _zeros_like(draft: Draft, folder: ConstantFolder, operator: Table) -> None:
    x, index = ports_of(operator, 1, 1)
    result = draft.define(index, draft.operand(x).shape, reshaped=True)
    zero = draft.add_like(replace(result, shape=()), "zero", np.zeros((), result.dtype))
    draft.add_node(Node(layers.Fill(result.shape), {"x": zero}, (result.name,)))


def _densify(draft: Draft, folder: ConstantFolder, operator: Table) -> None:
    """A sparse tensor is read as a dense one, so it stands for the result too."""
    x, index = ports_of(operator, 1, 1)
    require(draft.subgraph.entry(x).sparsity, "needs a sparse tensor", draft.subgraph.name(x))
    sparse = draft.operand(x)
    result = draft.define(index, sparse.shape)
    same = replace(result, name=sparse.name, batched=sparse.batched, fixed=sparse.fixed) == sparse
    require(same, "the result must have the type and scales of the input", result, sparse)
    draft.renamed[index] = sparse.name


def _define_integers(draft: Draft, index: int, value: int | tuple[int, ...]) -> None:
    dtype = draft.subgraph.dtype(index)
    require(dtype in ("int32", "int64"), "the result must be int32 or int64", dtype)
    draft.define_constant(index, np.array(value, dtype))


KNOWN: dict[str, Callable[[Draft, ConstantFolder, Table], None]] = {
    "SHAPE": _shape,
    "RANK": _rank,
    "BROADCAST_ARGS": _broadcast_args,
    "RANGE": _range,
    "ZEROS_LIKE": _zeros_like,
    "DENSIFY": _densify,
}
"""For each operator that is always folded, how to add its result to a draft."""

FROM_SHAPES = ("SHAPE", "RANK", "ZEROS_LIKE")
"""Those that read only the shape of their input. The others need their inputs' values."""
