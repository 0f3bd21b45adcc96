"""From the batches that users pass to runs of a graph, and back."""

from collections.abc import Mapping, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arrays.quantize import quantize
from quant._graph.graph import Graph
from quant._graph.layers import Indexing
from quant._graph.layers.base import Result
from quant._graph.tensor import Tensor
from quant._model import execution
from quant._tensor.arguments import unwrapped
from quant._tensor.params import common_runtime
from quant._tensor.qarray import QArray
from xops import extend
from xops.extend import ArrayLike


def check_inputs(graph: Graph, inputs: Sequence[ArrayLike | QArray]) -> list[Result]:
    """The inputs as arrays and `QArray`s, or an error that says what the model expects."""
    tensors = [graph.tensors[name] for name in graph.inputs]
    if len(inputs) != len(tensors):
        expected = ", ".join(f"{tensor.name!r} {tensor}" for tensor in tensors)
        raise TypeError(f"Model: expected {len(tensors)} inputs ({expected}), got {len(inputs)}.")
    pairs = zip(tensors, map(unwrapped, inputs), strict=True)
    arrays = [_as_input(graph, tensor, x) for tensor, x in pairs]
    own, given, resizable = own_size(graph), size(arrays), is_resizable(graph)
    for tensor, x in zip(tensors, arrays, strict=True):
        free = resizable and tensor.shape[:1] == (own,)
        if x.shape != ((given, *tensor.shape[1:]) if free else tensor.shape):
            sizes = ("batch", *tensor.shape[1:]) if free else tensor.shape
            raise ValueError(
                f"Model: input {tensor.name!r} must have shape ({', '.join(map(str, sizes))}), "
                f"got {x.shape}." + " All inputs share one batch size." * (len(tensors) > 1)
            )
    _check_indices(graph, dict(zip(graph.inputs, arrays, strict=True)))
    return arrays


def size(inputs: Sequence[Result | Tensor]) -> int:
    """The batch size of some inputs: the first axis of the first one that has the most axes."""
    shape = max((x.shape for x in inputs), key=len, default=())
    return shape[0] if shape else 1


def own_size(graph: Graph) -> int:
    """The batch size that the graph was made for."""
    return size([graph.tensors[name] for name in graph.inputs])


def is_resizable(graph: Graph) -> bool:
    """Whether a graph takes a batch of any size."""
    own = own_size(graph)
    return own == 1 or (not graph.state and _keeps_examples_apart(graph, own))


def split(graph: Graph, inputs: Sequence[Result]) -> dict[str, Array]:
    """The inputs as `runs.for_each` takes them.

    The last run is filled up with its last example, since zeros could make a gradient NaN.
    """
    own, runs = own_size(graph), {}
    for name, given in zip(graph.inputs, inputs, strict=True):
        x, shape = jnp.asarray(given), graph.tensors[name].shape
        if x.shape == shape:
            runs[name] = x
        elif own == 1:
            runs[name] = x[:, None]
        else:
            x = jnp.pad(x, [(0, -x.shape[0] % own)] + [(0, 0)] * (x.ndim - 1), "edge")
            runs[name] = x.reshape(x.shape[0] // own, *shape)
    return runs


def as_declared(graph: Graph, name: str, x: Array) -> Result:
    """What is fed to a tensor, in the dtype that the graph declares."""
    if not graph.tensors[name].is_quantized:
        return as_real(graph, name, x)
    if jnp.issubdtype(x.dtype, jnp.integer):
        return QArray(x, graph.params(name))
    quantized = quantize(x, graph.params(name))
    return execution.with_params(graph, name, quantized.values, quantized._carrier)


def as_real(graph: Graph, name: str, x: Array) -> Array:
    """Like `as_declared`, but codes become real values, and floats are not rounded."""
    tensor = graph.tensors[name]
    if tensor.is_quantized and jnp.issubdtype(x.dtype, jnp.integer):
        return QArray(x, graph.params(name)).dequantize()
    return x.astype(jnp.float32) if tensor.is_real else x


def join(graph: Graph, name: str, runs: Result, inputs: Sequence[Result]) -> Result:
    """A tensor for the whole batch, from its value in each run.

    A tensor that has no batch axis gains one.
    """
    tensor, count = graph.tensors[name], runs.shape[0]
    own, given = own_size(graph), size(inputs)
    if given == own or (count == 1 and own == 1):
        return runs.reshape(tensor.shape)
    if not tensor.batched:
        return runs
    whole = runs.reshape(count * tensor.shape[0], *tensor.shape[1:])
    return whole if own == 1 else whole[:given]


def _as_input(graph: Graph, tensor: Tensor, given: ArrayLike | QArray) -> Result:
    """An input with a shape and a dtype. NumPy arrays stay as they are, so int64 is seen."""
    if not tensor.is_real:
        return _as_integers(tensor, given)
    x = cast(Result, given) if hasattr(given, "shape") else jnp.asarray(given)
    _check_dtype(graph, tensor, x)
    return x


def _as_integers(tensor: Tensor, given: ArrayLike | QArray) -> Array:
    """Plain integers or truth values, in the input's dtype. Other integers must be known to fit."""
    dtype = jax.dtypes.canonicalize_dtype(tensor.dtype)
    x = cast(Array, given if hasattr(given, "shape") else np.asarray(given))
    kind = "bool" if dtype.kind == "b" else "integral"
    if isinstance(given, QArray) or not jnp.isdtype(x.dtype, kind):
        got = "a QArray" if isinstance(given, QArray) else f"dtype {x.dtype}"
        raise TypeError(f"Model: input {tensor.name!r} must hold {tensor.dtype}, got {got}.")
    if not np.can_cast(x.dtype, dtype):
        if (value := extend.known(x)) is None:
            raise TypeError(
                f"Model: input {tensor.name!r} must hold {dtype}, got traced {x.dtype}, which may "
                "not fit. Convert it with `astype`."
            )
        if (wrong := value.astype(dtype) != value).any():
            raise ValueError(
                f"Model: input {tensor.name!r} must fit {dtype}, got {value[wrong][0]}."
            )
    return x.astype(dtype)


def _check_indices(graph: Graph, inputs: Mapping[str, Result]) -> None:
    """Refuse known inputs that a layer would take as indices outside its operand."""
    ids = {name: extend.known(x) for name, x in inputs.items() if not graph.tensors[name].is_real}
    for node in graph.nodes if ids else ():
        if isinstance(node.layer, Indexing):
            name, bounds = node.operands["indices"], node.layer.bounds(graph.operand_shapes(node))
            value = ids.get(name)
            if value is not None and (wrong := (value < 0) | (value >= np.squeeze(bounds))).any():
                raise ValueError(
                    f"Model: input {name!r} must hold indices from 0 to below "
                    f"{', '.join(map(str, bounds))}, got {value[wrong][0]}."
                )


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
