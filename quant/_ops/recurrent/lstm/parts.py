"""What an LSTM is made of, whichever arithmetic it runs in."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from quant._tensor.arguments import Tree

GATES = ("input", "forget", "cell", "output")


class Gate(NamedTuple):
    """The weights of one gate, as arrays, `QArray`s or a `Bias`.

    Attributes:
        weights: `(cells, inputs)`.
        recurrent: `(cells, outputs)`, or `(cells,)` for a diagonal matrix.
        bias: `(cells,)`.
        peephole: `(cells,)`, the factors of the cell state, or `None`.
        norm: `(cells,)`, the gains of a layer norm before the bias, or `None`.
        aux: `(cells, size)`, the weights of a second input, or `None`.
    """

    weights: Any
    recurrent: Any
    bias: Any
    peephole: Any = None
    norm: Any = None
    aux: Any = None


class Weights(NamedTuple):
    """The weights of an LSTM.

    Attributes:
        gates: By name. Without an "input" gate, one minus the "forget" gate takes its place.
        projection: `(outputs, cells)`, or `None`.
        projection_bias: `(outputs,)`, or `None`.
    """

    gates: dict[str, Gate]
    projection: Any = None
    projection_bias: Any = None


class State(NamedTuple):
    """The last output and the cell state, each in any shape that holds a row for each example."""

    hidden: Any
    cell: Any


class Options(NamedTuple):
    """A clip of zero is none. `asymmetric` is for hybrid weights."""

    time_major: bool
    activation: str | None = "tanh"
    cell_clip: float = 0.0
    projection_clip: float = 0.0
    asymmetric: bool = False


def over_time(
    step: Callable[[State, Tree], tuple[State, Tree]], state: State, inputs: Tree, time_major: bool
) -> tuple[State, Tree]:
    """`lax.scan` along the time axis, with a state of matrices inside."""

    def swap(x: Array) -> Array:
        return x if time_major else x.swapaxes(0, 1)

    inputs = jax.tree.map(swap, inputs)
    # Adding these gives the loop's carry the type that the inputs have on a mesh.
    zeros = jnp.zeros_like(jax.tree.leaves(inputs)[0][0, :, :1])
    first = State(*(part.reshape(len(zeros), -1) + zeros for part in state))
    last, outputs = lax.scan(step, first, inputs)
    last = jax.tree.map(lambda new, old: new.reshape(old.shape), last, state)
    return last, jax.tree.map(swap, outputs)
