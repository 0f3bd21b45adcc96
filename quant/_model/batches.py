"""From the batches that users pass to runs of a graph, and back."""

from collections.abc import Sequence
from typing import cast

import jax.numpy as jnp
from jax import Array

from quant import _ops
from quant._graph.graph import Graph
from quant._graph.layers.base import Result
from quant._graph.tensor import Shape, Tensor
from quant._model import execution
from quant._tensor.params import common_runtime
from quant._tensor.qarray import QArray
from xops.extend import ArrayLike


def check_inputs(graph: Graph, inputs: Sequence[ArrayLike | QArray]) -> list[Result]:
    """The inputs as arrays and `QArray`s, or an error that says what the model expects."""
    tensors = [graph.tensors[name] for name in graph.inputs]
    if len(inputs) != len(tensors):
        expected = ", ".join(f"{tensor.name!r} {tensor}" for tensor in tensors)
        raise TypeError(f"Model: expected {len(tensors)} inputs ({expected}), got {len(inputs)}.")
    arrays = list(map(_as_array, inputs))
    own, given = _own_batch(graph), _batch([x.shape for x in arrays])
    resizable = own == 1 or _keeps_examples_apart(graph, own)
    for tensor, x in zip(tensors, arrays, strict=True):
        _check_dtype(graph, tensor, x)
        free = resizable and tensor.shape[:1] == (own,)
        if x.shape != ((given, *tensor.shape[1:]) if free else tensor.shape):
            sizes = ("batch", *tensor.shape[1:]) if free else tensor.shape
            raise ValueError(
                f"Model: input {tensor.name!r} must have shape ({', '.join(map(str, sizes))}), "
                f"got {x.shape}." + " All inputs share one batch size." * (len(tensors) > 1)
            )
    return arrays


def split(graph: Graph, inputs: Sequence[Result]) -> dict[str, Result]:
    """The inputs as `runs.for_each` takes them, in the dtypes that the graph declares."""
    runs: dict[str, Result] = {}
    for name, x in _split(graph, inputs).items():
        if not graph.tensors[name].is_quantized:
            runs[name] = x.astype(jnp.float32)
        elif jnp.issubdtype(x.dtype, jnp.integer):
            runs[name] = QArray(x, graph.params(name))
        else:
            quantized = _ops.quantize(x, graph.params(name))
            runs[name] = execution.with_params(graph, name, quantized.values, quantized._carrier)
    return runs


def split_real(graph: Graph, inputs: Sequence[Result]) -> dict[str, Array]:
    """Like `split`, but as real values. Float inputs are not rounded."""
    runs = {}
    for name, x in _split(graph, inputs).items():
        if jnp.issubdtype(x.dtype, jnp.integer):
            runs[name] = QArray(x, graph.params(name)).dequantize()
        else:
            runs[name] = x.astype(jnp.float32)
    return runs


def join(graph: Graph, name: str, runs: Result, inputs: Sequence[Result]) -> Result:
    """A tensor for the whole batch, from its value in each run.

    A tensor that has no batch axis gains one.
    """
    tensor, count = graph.tensors[name], runs.shape[0]
    own, given = _own_batch(graph), _batch([x.shape for x in inputs])
    if given == own or (count == 1 and own == 1):
        return runs.reshape(tensor.shape)
    if not tensor.batched:
        return runs
    whole = runs.reshape(count * tensor.shape[0], *tensor.shape[1:])
    return whole if own == 1 else whole[:given]


def _split(graph: Graph, inputs: Sequence[Result]) -> dict[str, Array]:
    """Cut each input that is not of its declared shape into runs, padding the last with zeros."""
    own, runs = _own_batch(graph), {}
    for name, given in zip(graph.inputs, inputs, strict=True):
        x, shape = jnp.asarray(given), graph.tensors[name].shape
        if x.shape == shape:
            runs[name] = x
        elif own == 1:
            runs[name] = x[:, None]
        else:
            x = jnp.pad(x, [(0, -x.shape[0] % own)] + [(0, 0)] * (x.ndim - 1))
            runs[name] = x.reshape(x.shape[0] // own, *shape)
    return runs


def _as_array(x: ArrayLike | QArray) -> Result:
    """An input with a shape and a dtype. NumPy arrays stay as they are, so int64 is seen."""
    return cast(Result, x) if hasattr(x, "shape") else jnp.asarray(x)


def _check_dtype(graph: Graph, tensor: Tensor, x: Result) -> None:
    if isinstance(x, QArray):
        if tensor.is_quantized:
            common_runtime("Model", x.params, graph.params(tensor.name))
    elif x.dtype != tensor.dtype and not jnp.issubdtype(x.dtype, jnp.floating):
        codes = f", or {tensor.dtype} codes" if tensor.is_quantized else ""
        raise TypeError(
            f"Model: input {tensor.name!r} must be floats or a QArray{codes}, got dtype "
            f"{x.dtype}. Convert real values with `astype(float)`."
        )


def _own_batch(graph: Graph) -> int:
    """The batch size that the graph was made for."""
    return _batch([graph.tensors[name].shape for name in graph.inputs])


def _batch(shapes: Sequence[Shape]) -> int:
    """The batch size of some inputs: the first axis of the first one that has the most axes."""
    shape = max(shapes, key=len, default=())
    return shape[0] if shape else 1


def _keeps_examples_apart(graph: Graph, size: int) -> bool:
    """Whether a graph made for `size` examples at once keeps each in its own row throughout."""
    if any(len(graph.tensors[name].shape) < 2 for name in graph.inputs):
        return False  # A vector may be one example or many.
    flowing = graph.downstream(graph.inputs)
    for node in graph.nodes:
        roles = [role for role, name in node.operands.items() if name in flowing]
        if not all(node.layer.keeps_examples_apart(r, graph.operand_shapes(node)) for r in roles):
            return False
        if roles and any(graph.tensors[name].shape[:1] != (size,) for name in node.results):
            return False
    return flowing.issuperset(graph.outputs)
