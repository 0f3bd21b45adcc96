"""From the batches that users pass to separate runs of a graph, and back."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from quant._model.graph import Graph, Tensor, is_8_bit
from quant._ops.quantization import quantize
from quant._tensor.params import common_runtime
from quant._tensor.qarray import QArray


def check_inputs(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    """The inputs as arrays and `QArray`s, or an error that says what the model expects."""
    tensors = [graph.tensors[name] for name in graph.inputs]
    if len(inputs) != len(tensors):
        expected = ", ".join(f"{tensor.name!r} {tensor}" for tensor in tensors)
        raise TypeError(f"Model: expected {len(tensors)} inputs ({expected}), got {len(inputs)}.")
    arrays = [x if hasattr(x, "shape") else jnp.asarray(x) for x in inputs]
    own, given = _batch(tensors), _batch(arrays)
    for tensor, x in zip(tensors, arrays, strict=True):
        _check_dtype(graph, tensor, x)
        free = _holds_batch(tensor, own) and (own == 1 or _keeps_examples_apart(graph, own))
        if x.shape != ((given, *tensor.shape[1:]) if free else tensor.shape):
            sizes = ("batch", *tensor.shape[1:]) if free else tensor.shape
            raise ValueError(
                f"Model: input {tensor.name!r} must have shape ({', '.join(map(str, sizes))}), "
                f"got {x.shape}." + " All inputs share one batch size." * (len(tensors) > 1)
            )
    return arrays


def _check_dtype(graph: Graph, tensor: Tensor, x: Any) -> None:
    if isinstance(x, QArray):
        if is_8_bit(tensor):
            common_runtime("Model", x.params, graph.params(tensor.name))
    elif x.dtype != tensor.dtype and not jnp.issubdtype(x.dtype, jnp.floating):
        codes = f", or {tensor.dtype} codes" if is_8_bit(tensor) else ""
        raise TypeError(
            f"Model: input {tensor.name!r} must be floats or a QArray{codes}, got dtype "
            f"{x.dtype}. Convert real values with `astype(float)`."
        )


def split(graph: Graph, inputs: Sequence[Any]) -> dict[str, Any]:
    """Each input as the graph declares it, after a leading axis of runs."""
    runs = {}
    for name, x in _split(graph, inputs).items():
        if not is_8_bit(graph.tensors[name]):
            runs[name] = x.astype(jnp.float32)
        elif jnp.issubdtype(x.dtype, jnp.integer):
            runs[name] = QArray(x, graph.params(name))
        else:
            runs[name] = quantize(x, graph.params(name))
    return runs


def split_real(graph: Graph, inputs: Sequence[Any]) -> dict[str, Any]:
    """Like `split`, but as real values, which float inputs stay."""
    return {
        name: QArray(x, graph.params(name)).dequantize()
        if jnp.issubdtype(x.dtype, jnp.integer)
        else x.astype(jnp.float32)
        for name, x in _split(graph, inputs).items()
    }


def _split(graph: Graph, inputs: Sequence[Any]) -> dict[str, Any]:
    own, runs = _batch([graph.tensors[name] for name in graph.inputs]), {}
    for name, given in zip(graph.inputs, inputs, strict=True):
        x, shape = jnp.asarray(given), graph.tensors[name].shape
        if x.shape == shape:
            runs[name] = x[None]
        elif own == 1:
            runs[name] = x[:, None]
        else:
            x = jnp.pad(x, [(0, -x.shape[0] % own)] + [(0, 0)] * (x.ndim - 1))
            runs[name] = x.reshape(x.shape[0] // own, *shape)
    return runs


def join(graph: Graph, name: str, runs: Any, inputs: Sequence[Any]) -> Any:
    """The value of a tensor for the whole batch. One without a batch axis gains one."""
    tensor, count = graph.tensors[name], runs.shape[0]
    own, given = _batch([graph.tensors[name] for name in graph.inputs]), _batch(inputs)
    if given == own or (count == 1 and own == 1):
        return runs.reshape(tensor.shape)
    if not tensor.batched:
        return runs
    whole = runs.reshape(count * tensor.shape[0], *tensor.shape[1:])
    return whole if own == 1 else whole[:given]


def _batch(inputs: Sequence[Any]) -> Any:
    """The batch size: the first axis of the first input that has the most axes."""
    shape = max((x.shape for x in inputs), key=len, default=())
    return shape[0] if shape else 1


def _holds_batch(tensor: Tensor, size: int) -> bool:
    return tensor.shape[:1] == (size,)


def _keeps_examples_apart(graph: Graph, size: int) -> bool:
    """Whether a graph made for several examples at once keeps them on the first axis."""
    flowing = {name for name in graph.inputs if len(graph.tensors[name].shape) > 1}
    for layer in graph.layers:
        if flowing.intersection(layer.inputs):
            output = graph.tensors[layer.output]
            moved = layer.options.get("permutation", (0,))[0] != 0
            reduced = 0 in np.ravel(layer.options.get("axes", layer.options.get("axis", 1)))
            if moved or reduced or not _holds_batch(output, size):
                return False
            flowing.add(layer.output)
    return flowing.issuperset([*graph.inputs, *graph.outputs])
