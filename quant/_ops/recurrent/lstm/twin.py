"""The derivative of an integer LSTM: that of the float one, at the states that the codes reach."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from quant._arithmetic import wide
from quant._ops.linear.bias import Bias
from quant._ops.recurrent.lstm.floats import Pin, float_lstm
from quant._ops.recurrent.lstm.grids import Grid, scale_of
from quant._ops.recurrent.lstm.layer_norm import NORMALIZED_SCALE
from quant._ops.recurrent.lstm.parts import Gate, Options, State, Weights
from quant._tensor.arguments import reals
from quant._tensor.gradient import graft
from quant._tensor.qarray import QArray


def pin(codes: Array, grid: Grid, read_as: Grid) -> Pin:
    """The real values of unclamped codes that are made on one grid and read on another."""
    clamped = grid.clamp(codes)
    value = (clamped - read_as.zero_point).astype(jnp.float32) * read_as.scale
    return Pin(value, (codes == clamped).astype(jnp.float32) * (read_as.scale / grid.scale))


def float_twin(
    x: QArray,
    state: State,
    weights: Weights,
    time_major: bool,
    pins: Mapping[str, Pin],
    gated_scale: float,
) -> tuple[Array, State]:
    """The float LSTM along the path in `pins`, which take the place of its clips."""

    def with_real_bias(gate: Gate) -> Gate:
        if gate.norm is None:
            scale = scale_of(x) * scale_of(gate.weights)
        else:
            scale = NORMALIZED_SCALE * scale_of(gate.norm)
        return gate._replace(bias=_real_bias(gate.bias, scale))

    gates, projection, bias = weights
    gates = {name: with_real_bias(gate) for name, gate in gates.items()}
    bias = None if bias is None else _real_bias(bias, gated_scale * scale_of(projection))
    real_weights = reals(Weights(gates, projection, bias))
    return float_lstm(x.dequantize(), reals(state), real_weights, Options(time_major), pins=pins)


def _real_bias(bias: Array | Bias, scale: float) -> Array:
    codes, real, high = bias if isinstance(bias, Bias) else Bias(bias, None)
    if high is None:
        steps = jnp.asarray(codes, jnp.float32)
    else:
        steps = wide.to_float32(wide.Wide(jnp.asarray(high), jnp.asarray(codes).view(jnp.uint32)))
    return steps * scale if real is None else graft(steps * scale, real)
