"""Working out at load what depends only on constants and shapes.

Shapes are those of one run, so a folded shape suits a batch of any size.
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from quant._graph.graph import Graph
from quant._graph.layers.base import Operand, require
from quant._model import execution, weights
from quant._model.leaves import to_leaf
from quant._tensor.qarray import QArray
from quant.tflite._reading.draft import Draft

_MOST_MACS = 2**24


class Folder:
    """Gives the values of tensors of a draft, and knows which were needed for that."""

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
