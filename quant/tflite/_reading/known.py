"""Operators whose results are known at load, and so are no layers."""

from collections.abc import Callable
from dataclasses import replace
from math import ceil, prod

import numpy as np

from quant._graph import layers
from quant._graph.graph import Node
from quant._graph.layers.base import require
from quant.tflite._reading.draft import Draft
from quant.tflite._reading.folding import Folder
from quant.tflite._schema import Table
from quant.tflite._subgraph import ports_of


def _shape(draft: Draft, folder: Folder, operator: Table) -> None:
    x, result = ports_of(operator, 1, 1)
    _define_integers(draft, result, draft.operand(x).shape)


def _rank(draft: Draft, folder: Folder, operator: Table) -> None:
    x, result = ports_of(operator, 1, 1)
    _define_integers(draft, result, len(draft.operand(x).shape))


def _broadcast_args(draft: Draft, folder: Folder, operator: Table) -> None:
    *operands, result = ports_of(operator, 2, 1)
    shapes = [folder.integers("shape", index).ravel().tolist() for index in operands]
    require(max(map(len, shapes)) <= 8, "a shape must have at most 8 axes", *shapes)
    _define_integers(draft, result, np.broadcast_shapes(*shapes))


def _range(draft: Draft, folder: Folder, operator: Table) -> None:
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


def _zeros_like(draft: Draft, folder: Folder, operator: Table) -> None:
    x, index = ports_of(operator, 1, 1)
    result = draft.define(index, draft.operand(x).shape, reshaped=True)
    zero = draft.add_like(replace(result, shape=()), "zero", np.zeros((), result.dtype))
    draft.add_node(Node(layers.Fill(result.shape), {"x": zero}, (result.name,)))


def _densify(draft: Draft, folder: Folder, operator: Table) -> None:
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


KNOWN: dict[str, Callable[[Draft, Folder, Table], None]] = {
    "SHAPE": _shape,
    "RANK": _rank,
    "BROADCAST_ARGS": _broadcast_args,
    "RANGE": _range,
    "ZEROS_LIKE": _zeros_like,
    "DENSIFY": _densify,
}
"""How to add each one's result to a draft."""

FROM_SHAPES = ("SHAPE", "RANK", "ZEROS_LIKE")
"""Those that read only the shape of their input. The others need their inputs' values."""
