"""The LSTM on codes, with int16 gates and an int16 cell state."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arithmetic import wide
from quant._arithmetic.rescaling import rescale
from quant._ops.linear.bias import Bias
from quant._ops.recurrent.lstm import (
    NORMALIZED_SCALE,
    Gate,
    Inner,
    Options,
    Pin,
    State,
    Weights,
    float_lstm,
    over_time,
)
from quant._ops.recurrent.lstm_kernels import (
    KERNELS,
    Grid,
    Kernel,
    dense_layers,
    join_biases,
    layer_norm,
    scale_of,
    to_int16,
)
from quant._tensor.arguments import carries_gradient, is_qarray, reals
from quant._tensor.gradient import graft
from quant._tensor.layout import fit
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray, assemble
from xops import extend

_GATE_BITS = 3
"""The integer bits of what a gate's activation takes."""

_GATE_SCALE, _UNIT_SCALE = 2.0 ** (_GATE_BITS - 15), 2.0**-15
"""The scales of what a gate's activation takes, and of what it gives."""

Path: TypeAlias = dict[str, Array]
"""The codes on each grid before they are clamped, under the names that `float_lstm` pins."""


def integer_lstm(
    x: QArray,
    state: State,
    weights: Weights,
    options: Options,
    inner: Inner,
    out: Sequence[QParams],
) -> list[QArray]:
    """The output at each step and the two parts of the last state, with the parameters `out`.

    All parameters are known, and the activation is tanh. The derivative is that of the float LSTM
    at the states that the codes pass through, and is zero where one of those was clamped.
    """
    kernel = KERNELS.find("lstm", x._params, out[0])
    output, hidden, cell = map(Grid.of, out)
    grids = _grids(kernel, weights, options, inner, output, hidden, cell)
    final = "gated" if weights.projection is None else "projected"
    weights = _with_short_peepholes(weights)

    gates = weights.gates
    bias = join_biases([gate.bias for gate in gates.values() if gate.norm is None])
    matrices, scales = [gate.weights for gate in gates.values()], [grids[g].scale for g in gates]
    terms = dense_layers(kernel, Grid.of(x._params), matrices, bias, scales)(x.values)
    from_x = dict(zip(gates, terms, strict=True))
    first = State(*(part.values.astype(jnp.int32) for part in state))
    step = _make_step(kernel, weights, hidden, grids)
    last, path = over_time(step, first, from_x, options.time_major)
    codes = grids[final].clamp(path[final]), *last

    carriers: Sequence[Array | None] = [None] * 3
    if carries_gradient(jax.tree.leaves((x, state, weights), is_leaf=is_qarray)):
        path |= {f"{name}_from_x": term for name, term in from_x.items()}
        grids |= {f"{name}_from_x": grids[name] for name in from_x}
        read_as = grids | {final: hidden}
        pins = {name: _pin(path[name], grids[name], read_as[name]) for name in path}
        gated_scale = grids["gated"].scale
        outputs, last = _float_twin(x, state, weights, options.time_major, pins, gated_scale)
        sources = outputs * (output.scale / hidden.scale), *last
        carriers = [graft(jnp.zeros_like(source), source) for source in sources]
    return [
        assemble(values.astype(params.dtype), fit("lstm", params, values.shape), carrier)
        for values, params, carrier in zip(codes, out, carriers, strict=True)
    ]


def _grids(
    kernel: Kernel,
    weights: Weights,
    options: Options,
    inner: Inner,
    output: Grid,
    hidden: Grid,
    cell: Grid,
) -> dict[str, Grid]:
    """The grid of each gate's sum, and of the stages after the gates."""
    grids = {
        name: Grid(_GATE_SCALE if gate.norm is None else inner.gate_scales[name])
        for name, gate in weights.gates.items()
    }
    grids |= {"state": cell.clipped(options.cell_clip, cell.scale), "gated": hidden}
    if kernel.reads_inner:
        grids["gated"] = hidden._replace(scale=inner.gated_scale, zero_point=inner.gated_zero_point)
    if weights.projection is not None:
        # LiteRT subtracts this zero point, and its projection adds it back.
        grids["gated"] = grids["gated"]._replace(zero_point=-grids["gated"].zero_point)
        grids["projected"] = hidden.clipped(options.projection_clip, output.scale)
    return grids


def _make_step(
    kernel: Kernel, weights: Weights, hidden: Grid, grids: Mapping[str, Grid]
) -> Callable[[State, Path], tuple[State, Path]]:
    """One step in time, from the last state and each gate's term from `x`."""
    gates, cell_scale, gated = weights.gates, grids["state"].scale, grids["gated"]
    cell_bits = 15 + round(math.log2(cell_scale))
    logistic = partial(_look_up, kernel.logistic_table(_GATE_BITS))
    tanh = partial(_look_up, kernel.tanh_table(_GATE_BITS))
    matrices, scales = [gate.recurrent for gate in gates.values()], [grids[g].scale for g in gates]
    recurrent = dense_layers(kernel, hidden, matrices, join_biases([]), scales)
    if weights.projection is not None:
        bias = join_biases([weights.projection_bias])
        project = dense_layers(kernel, gated, [weights.projection], bias, [hidden.scale])

    def step(state: State, from_x: Path) -> tuple[State, Path]:
        from_hidden = dict(zip(gates, recurrent(state.hidden), strict=True))
        path = {}

        def gate(name: str, cell: Array) -> Array:
            peephole, norm, term = gates[name].peephole, gates[name].norm, from_hidden[name]
            total = to_int16(from_x[name]) + (to_int16(term) if kernel.clamps_terms else term)
            if peephole is not None:
                by = kernel.ratio(2.0 ** (cell_bits - 15), scale_of(peephole), grids[name].scale)
                term = rescale(cell * peephole.values.astype(jnp.int32)[None], by)
                total = to_int16(total) + term
            path[name], total = total, to_int16(total)
            if norm is None:
                return total
            bias = jnp.asarray(join_biases([gates[name].bias]).codes)
            return to_int16(layer_norm(total, norm.values, scale_of(norm), bias))

        forget = logistic(gate("forget", state.cell))
        admit = logistic(gate("input", state.cell)) if "input" in gates else 2**15 - 1 - forget
        candidate = tanh(gate("cell", state.cell))
        kept = kernel.into_cell(forget * state.cell, _UNIT_SCALE, cell_scale, cell_scale)
        added = kernel.into_cell(admit * candidate, _UNIT_SCALE, _UNIT_SCALE, cell_scale)
        path["state"] = kept + to_int16(added)
        cell = grids["state"].clamp(path["state"])

        product = logistic(gate("output", cell)) * _look_up(kernel.tanh_table(cell_bits), cell)
        by = kernel.ratio(_UNIT_SCALE, _UNIT_SCALE, gated.scale)
        path["gated"] = rescale(product, by) + gated.zero_point
        output = gated.clamp(path["gated"])
        if weights.projection is not None:
            path["projected"] = project(output)[0] + hidden.zero_point
            output = grids["projected"].clamp(path["projected"])
        return State(output, cell), path

    return step


def _with_short_peepholes(weights: Weights) -> Weights:
    """LiteRT gives a peephole only to as many cells as there are outputs."""

    def shorten(gate: Gate) -> Gate:
        cells, outputs = gate.recurrent.shape
        if gate.peephole is None or outputs >= cells:
            return gate
        used, carrier = np.arange(cells) < outputs, gate.peephole._carrier
        carrier = None if carrier is None else jnp.where(used, carrier, 0)
        codes = jnp.where(used, gate.peephole.values, 0)
        return gate._replace(peephole=assemble(codes, gate.peephole._params, carrier))

    return weights._replace(gates={name: shorten(gate) for name, gate in weights.gates.items()})


@extend.op("int16_table")
def _look_up(table: Array, x: Array) -> Array:
    """The entries for int16 values. As an op, it is free of the typing of an Explicit mesh."""
    entries = table.at[x + 2**15]
    return entries.get(mode="promise_in_bounds", wrap_negative_indices=False).astype(jnp.int32)


def _pin(codes: Array, grid: Grid, read_as: Grid) -> Pin:
    """The real values of unclamped codes that are made on one grid and read on another."""
    clamped = grid.clamp(codes)
    value = (clamped - read_as.zero_point).astype(jnp.float32) * read_as.scale
    return Pin(value, (codes == clamped).astype(jnp.float32) * (read_as.scale / grid.scale))


def _float_twin(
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
