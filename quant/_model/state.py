"""The state that a recurrent model carries from one step to the next.

Users hold it as real values, so that a gradient passes through a loop's carry. Each value is a
dequantized code, and quantizes to the same code again.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._graph.graph import Graph
from quant._graph.layers.base import Result, relabel
from quant._graph.tensor import Shape
from quant._model import batches, weights
from quant._tensor.qarray import QArray

State = dict[str, Array]


def initial(graph: Graph, constants: Mapping[str, Array], batch_size: int) -> State:
    """The state before the first step, from the real values of the constants."""
    own = batches.own_size(graph)
    if graph.state and own != 1 and batch_size not in (1, own):
        raise ValueError(
            f"init_state: the model is made for a batch of {own}, got `batch_size` {batch_size}. "
            "Use `vmap` for several of those."
        )
    state = {}
    for variable in graph.state:
        name, declared = variable.name, graph.tensors[variable.name].shape
        value = 0 if variable.initial is None else constants[variable.initial]
        runs = jnp.full((_runs(graph, batch_size), *declared), value, _dtype(graph, name))
        state[name] = runs.reshape(_shape(graph, name, batch_size))
    return state


def from_stored(graph: Graph, stored: weights.Arrays, batch_size: int) -> State:
    """The state before the first step, from the constants as a model stores them."""
    held = {v.initial: stored[v.initial] for v in graph.state if v.initial is not None}
    return initial(graph, weights.decode(graph, held, {}) if held else {}, batch_size)


def check_keys(graph: Graph, state: object) -> None:
    """Raise a `TypeError` unless `state` has an entry for each variable, and no other."""
    names = [variable.name for variable in graph.state]
    if not isinstance(state, Mapping) or set(state) != set(names):
        got = f"one with {list(state)}" if isinstance(state, Mapping) else type(state).__name__
        raise TypeError(
            f"step: the first argument must be the dict of state that `init_state` or `step` gave, "
            f"with the keys {names}, got {got}."
        )


def as_arrays(graph: Graph, state: Mapping[str, Array], batch_size: int) -> State:
    """The state as JAX arrays, or a `ValueError` if it does not suit the batch."""
    arrays = {name: jnp.asarray(x) for name, x in state.items()}
    for name, x in arrays.items():
        shape, dtype = _shape(graph, name, batch_size), _dtype(graph, name)
        if (x.shape, x.dtype) != (shape, dtype):
            raise ValueError(
                f"step: for these inputs, state {name!r} must be {dtype}{list(shape)}, got "
                f"{x.dtype}{list(x.shape)}. Start from `init_state({batch_size})`."
            )
    return arrays


def split(graph: Graph, state: State, batch_size: int) -> State:
    """The state as `execution.for_each` takes it."""
    count = _runs(graph, batch_size)
    leading = () if count == 1 else (count,)
    return {name: x.reshape(leading + graph.tensors[name].shape) for name, x in state.items()}


def join(graph: Graph, finals: Sequence[Result], batch_size: int) -> State:
    """The state from each variable's last value in each run."""
    state = {}
    for variable, final in zip(graph.state, finals, strict=True):
        name = variable.name
        if isinstance(final, QArray):
            final = relabel(final, graph.params(name)).dequantize()
        runs = jnp.broadcast_to(final, (_runs(graph, batch_size), *final.shape[1:]))
        state[name] = runs.reshape(_shape(graph, name, batch_size))
    return state


def _runs(graph: Graph, batch_size: int) -> int:
    return batch_size if batches.own_size(graph) == 1 else 1


def _shape(graph: Graph, name: str, batch_size: int) -> Shape:
    """A variable's shape for a batch. One that has no batch axis gains one."""
    declared = graph.tensors[name].shape
    if batches.own_size(graph) != 1:
        return declared
    return (batch_size, *(declared[1:] if declared[:1] == (1,) else declared))


def _dtype(graph: Graph, name: str) -> np.dtype:
    tensor = graph.tensors[name]
    return jax.dtypes.canonicalize_dtype(np.float32 if tensor.is_real else tensor.dtype)
