"""What an LSTM is made of, and the LSTM on real values, with float or hybrid weights."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from quant._compiler import tricks
from quant._ops.core import results
from quant._ops.linear.hybrid import hybrid_matmul
from quant._tensor.arguments import Tree, reals
from quant._tensor.gradient import graft
from quant._tensor.qarray import QArray
from xops import extend

GATES = ("input", "forget", "cell", "output")


NORMALIZED_SCALE = 2.0**-10
"""The scale of the normalized values, and so that of a bias over that of the gains."""

ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    **{name: partial(results.activate, activation=name) for name in results.ACTIVATIONS},
    "tanh": jnp.tanh,
}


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


class Inner(NamedTuple):
    """The parameters of values that never leave the layer.

    Attributes:
        gate_scales: Of what each gate's layer norm takes, if there is one.
        gated_scale: Of the gated activation of the cell state.
        gated_zero_point: Of the same.
    """

    gate_scales: Mapping[str, float]
    gated_scale: float
    gated_zero_point: int


class Pin(NamedTuple):
    """The `value` to put in place of a computed one, and the `slope` of the first in the second."""

    value: Array
    slope: Array


def float_lstm(
    x: Array,
    state: State,
    weights: Weights,
    options: Options,
    aux: Array | None = None,
    pins: Mapping[str, Pin] | None = None,
) -> tuple[Array, State]:
    """The output at each step, and the last state.

    Args:
        x: `(batch, time, inputs)`, or `(time, batch, inputs)` if the options say so.
        state: The state before the first step.
        weights: Floats, or hybrid weights.
        options: The layout, the activation and the clips.
        aux: A second input, if the gates have weights for one.
        pins: Values at each step as another arithmetic found them, so that the derivative is
            taken along its path. They are each gate's term "<gate>_from_x" and its whole sum
            "<gate>", the cell's "state", its "gated" activation and the "projected" output.
    """
    activate = ACTIVATIONS[options.activation]

    def step(state: State, inputs: tuple[dict[str, Array], dict[str, Pin]]) -> tuple[State, Array]:
        from_x, pins = inputs

        def gate(name: str, cell: Array) -> Array:
            _, recurrent, bias, peephole, norm, _ = weights.gates[name]
            total = from_x[name] + bias[None] if norm is None else from_x[name]
            total = _pinned(total, pins.get(f"{name}_from_x"))
            if recurrent.ndim == 1:
                total += state.hidden * recurrent[None]
            else:
                total += float_dense(state.hidden, recurrent, options.asymmetric)
            if peephole is not None:
                total += cell * reals(peephole)[None]
            total = _pinned(total, pins.get(name))
            return total if norm is None else _normalize(total) * norm[None] + bias[None]

        forget = jax.nn.sigmoid(gate("forget", state.cell))
        admit = jax.nn.sigmoid(gate("input", state.cell)) if "input" in from_x else 1 - forget
        cell = forget * state.cell + admit * activate(gate("cell", state.cell))
        cell = _pinned(_clip(cell, options.cell_clip), pins.get("state"))
        hidden = _pinned(jax.nn.sigmoid(gate("output", cell)) * activate(cell), pins.get("gated"))
        if weights.projection is not None:
            hidden = float_dense(hidden, weights.projection, options.asymmetric)
            if weights.projection_bias is not None:
                hidden += weights.projection_bias[None]
            hidden = _pinned(_clip(hidden, options.projection_clip), pins.get("projected"))
        return State(hidden, cell), hidden

    from_x = {}
    for name, gate in weights.gates.items():
        from_x[name] = float_dense(x, gate.weights, options.asymmetric)
        if aux is not None:
            from_x[name] += float_dense(aux, gate.aux, options.asymmetric)
    last, outputs = over_time(step, state, (from_x, dict(pins or {})), options.time_major)
    return outputs, last


def float_dense(x: Array, weights: Array | QArray, asymmetric: bool) -> Array:
    """`x @ weights.T`. Hybrid weights quantize each row, with a zero point if `asymmetric`."""
    if isinstance(weights, QArray):
        return hybrid_matmul(x, weights.T, asymmetric=asymmetric)
    return tricks.at_full_precision(jnp.inner, x, weights)


@extend.classic_scan()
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


def _normalize(x: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-8)


def _clip(x: Array, limit: float) -> Array:
    return jnp.where(abs(x) >= limit, jnp.copysign(limit, x), x) if limit else x


def _pinned(x: Array, pin: Pin | None) -> Array:
    return x if pin is None else graft(pin.value, x * pin.slope)
