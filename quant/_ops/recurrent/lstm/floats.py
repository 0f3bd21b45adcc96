"""The LSTM on real values, with float or hybrid weights."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from quant._ops.recurrent.float_dense import ACTIVATIONS, float_dense
from quant._ops.recurrent.lstm.parts import Options, State, Weights, over_time
from quant._tensor.arguments import reals
from quant._tensor.gradient import graft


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


def _normalize(x: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-8)


def _clip(x: Array, limit: float) -> Array:
    return jnp.where(abs(x) >= limit, jnp.copysign(limit, x), x) if limit else x


def _pinned(x: Array, pin: Pin | None) -> Array:
    return x if pin is None else graft(pin.value, x * pin.slope)
