"""The layers that have state: LSTMs, and the SVDF of keyword spotters.

In an LSTM, each of the gates `input`, `forget`, `cell` and `output` has the operands
`<gate>_weights`, `<gate>_recurrent` and `<gate>_bias`. These are optional: the whole input gate, a
`<gate>_peephole` for all but `cell`, a `<gate>_norm` or a `<gate>_aux` for all, and a `projection`
with or without a `projection_bias`. The state is `hidden` and `cell`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._graph.layers.base import Layer, Result, require
from quant._graph.tensor import Shape, Tensor, bias_scale
from quant._ops.recurrent import lstm
from quant._ops.recurrent.integer_lstm import integer_lstm
from quant._ops.recurrent.lstm import ACTIVATIONS
from quant._ops.recurrent.svdf import float_svdf, integer_svdf
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray

_MOST_TERMS = 2**15
"""A sum of so many products of bytes still fits int32."""


@dataclass(frozen=True)
class Gated(Layer):
    """What all LSTM layers share.

    Attributes:
        activation: Of the cell gate, and of the cell state on its way out.
        cell_clip: The largest size of the cell state, or zero for any.
        projection_clip: The same for the projection.
        asymmetric: Whether hybrid weights meet inputs that have zero points.
    """

    activation: str | None = "tanh"
    cell_clip: float = 0.0
    projection_clip: float = 0.0
    asymmetric: bool = False

    def macs(self, shapes: Mapping[str, Shape]) -> int:
        factors = ("weights", "recurrent", "aux", "projection", "peephole")
        each_step = sum(prod(shape) for role, shape in shapes.items() if _part(role) in factors)
        return prod(shapes["x"][:-1]) * each_step

    def check_input(self, x: Shape, rank: int) -> None:
        require(len(x) == rank, f"the input must have {rank} axes", x)
        clips = self.cell_clip, self.projection_clip
        require(all(clip >= 0 for clip in clips), "a clip must be zero or more", *clips)

    def options(self, time_major: bool) -> lstm.Options:
        clips = self.cell_clip, self.projection_clip
        return lstm.Options(time_major, self.activation, *clips, self.asymmetric)


@dataclass(frozen=True)
class Lstm(Gated):
    """An LSTM over a sequence `x`, from the state `hidden` and `cell`.

    Attributes:
        time_major: Whether `x` is `(time, batch, inputs)`, and not `(batch, time, inputs)`.
        gate_scales: On codes, the scale of what each gate's layer norm takes.
        gated_scale: On codes, the scale of the output before any projection.
        gated_zero_point: Its zero point.
    """

    label = "UNIDIRECTIONAL_SEQUENCE_LSTM"
    variables = ("hidden", "cell")

    time_major: bool = False
    gate_scales: tuple[float, ...] = ()
    gated_scale: float = 0.0
    gated_zero_point: int = 0

    def shape(self, x: Shape, **operands: Shape) -> list[Shape]:
        self.check_input(x, 3)
        size = _output_size(x[1] if self.time_major else x[0], x[2], operands)
        return [(*x[:2], size), operands["hidden"], operands["cell"]]

    def in_float(self, x: Array, **operands: Any) -> list[Result]:
        outputs, state = lstm.float_lstm(
            x, *_state_and_weights(operands), self.options(self.time_major)
        )
        return [outputs, *state]

    def in_integers(self, x: Result, *, out: Sequence[QParams], **operands: Any) -> list[Result]:
        if not isinstance(x, QArray):
            return Lstm.in_float(self, x, **operands)
        gate_scales = dict(zip(lstm.GATES, self.gate_scales, strict=False))
        inner = lstm.Inner(gate_scales, self.gated_scale, self.gated_zero_point)
        return [
            *integer_lstm(
                x, *_state_and_weights(operands), self.options(self.time_major), inner, out
            )
        ]

    def bias_scales(self, tensors: Mapping[str, Tensor]) -> Mapping[str, np.ndarray]:
        x, (_, weights) = tensors["x"], _state_and_weights(tensors)
        if not x.is_quantized:
            return {}
        normalized = replace(x, scale=(lstm.NORMALIZED_SCALE,))
        scales = {}
        for name, gate in weights.gates.items():
            factors = (x, gate.weights) if gate.norm is None else (normalized, gate.norm)
            scales[f"{name}_bias"] = bias_scale(*factors)
        if weights.projection_bias is not None:
            gated = replace(x, scale=(self.gated_scale,))
            scales["projection_bias"] = bias_scale(gated, weights.projection)
        return scales

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        by_rows = ("x", *self.variables)
        rows = {shapes[role][:1] for role in by_rows}
        return not self.time_major and len(rows) == 1 and operand in by_rows


class LstmStep(Lstm):
    """One step of an LSTM, on `x` of shape `(batch, inputs)`."""

    label = "LSTM"

    def shape(self, x: Shape, **operands: Shape) -> list[Shape]:
        self.check_input(x, 2)
        return [(x[0], _output_size(x[0], x[1], operands)), operands["hidden"], operands["cell"]]

    def in_float(self, x: Array, **operands: Any) -> list[Result]:
        outputs, *state = super().in_float(x[:, None], **operands)
        return [outputs[:, 0], *state]

    def in_integers(self, x: Result, *, out: Sequence[QParams], **operands: Any) -> list[Result]:
        outputs, *state = super().in_integers(x[:, None], out=out, **operands)
        return [outputs[:, 0], *state]


@dataclass(frozen=True)
class BidirectionalLstm(Gated):
    """Two LSTMs on real values, whose operands begin with `forward_` and `backward_`.

    Both read `x`, and a second input `aux_x` if their gates have weights for it. If they have none,
    the backward one reads `aux_x` in place of `x`.

    Attributes:
        time_major: Whether `x` is `(time, batch, inputs)`, and not `(batch, time, inputs)`.
        merge_outputs: Whether the two results are joined along their last axis.
    """

    label = "BIDIRECTIONAL_SEQUENCE_LSTM"
    multiple_results = True
    variables = ("forward_hidden", "forward_cell", "backward_hidden", "backward_cell")

    time_major: bool = False
    merge_outputs: bool = False

    def shape(self, x: Shape, aux_x: Shape | None = None, **operands: Shape) -> list[Shape]:
        self.check_input(x, 3)
        forward, backward = _directions(operands)
        crossed = "forget_aux" in forward
        require(crossed == ("forget_aux" in backward), "aux weights must go both ways", "one")
        if crossed or aux_x is not None:
            fits = aux_x is not None and aux_x[:-1] == x[:-1] and (crossed or aux_x == x)
            require(fits, "the second input must fit the first", aux_x, x)
        batch, aux = x[1] if self.time_major else x[0], aux_x[2] if aux_x else 0
        sizes = [_output_size(batch, x[2], shapes, aux) for shapes in (forward, backward)]
        sizes = [sum(sizes)] if self.merge_outputs else sizes
        return [*((*x[:2], n) for n in sizes), *(operands[role] for role in self.variables)]

    def in_float(self, x: Array, aux_x: Array | None = None, **operands: Any) -> list[Result]:
        forward, backward = _directions(operands)
        options, aux = self.options(self.time_major), aux_x if "forget_aux" in forward else None

        def reverse(sequence: Array) -> Array:
            return jnp.flip(sequence, 0 if self.time_major else 1)

        ahead, first = lstm.float_lstm(x, *_state_and_weights(forward), options, aux)
        if aux is not None:
            aux = reverse(aux)
        elif aux_x is not None:
            x = aux_x
        behind, second = lstm.float_lstm(reverse(x), *_state_and_weights(backward), options, aux)
        outputs = [ahead, reverse(behind)]
        outputs = [jnp.concatenate(outputs, -1)] if self.merge_outputs else outputs
        return [*outputs, *first, *second]

    def in_integers(self, *, out: Sequence[None], **operands: Any) -> list[Result]:
        return self.in_float(**operands)


@dataclass(frozen=True)
class Svdf(Layer):
    """A dense layer, a `memory` of its last results, and a filter over those.

    Attributes:
        rank: How many filters each output sums.
        activation: Of the outputs. The kernels on codes apply none.
        asymmetric: Whether hybrid weights meet inputs that have zero points.
    """

    label = "SVDF"
    variables = ("memory",)

    rank: int = 1
    activation: str | None = None
    asymmetric: bool = False

    def shape(
        self,
        x: Shape,
        weights: Shape,
        time_weights: Shape,
        memory: Shape,
        bias: Shape | None = None,
    ) -> list[Shape]:
        matrices = x, weights, time_weights
        require({*map(len, matrices)} == {2}, "the input and the weights need 2 axes", *matrices)
        fits = x[1] == weights[1] and weights[0] == time_weights[0]
        require(fits, "the input and the weights must fit each other", *matrices)
        fits = self.rank > 0 and weights[0] % self.rank == 0
        require(fits, f"its rank must divide its {weights[0]} filters", self.rank)
        kept, units = (x[0], prod(time_weights)), weights[0] // self.rank
        require(memory == kept, f"its state must have shape {kept}", memory)
        require(bias in (None, (units,)), f"the bias must have size {units}", bias)
        return [(x[0], units), memory]

    def in_float(
        self, x: Array, weights: Result, time_weights: Result, memory: Array, bias: Any = None
    ) -> list[Result]:
        sums, memory = float_svdf(
            x, weights, time_weights, bias, memory, self.rank, self.asymmetric
        )
        return [ACTIVATIONS[self.activation](sums), memory]

    def in_integers(
        self, x: Result, bias: Any = None, *, out: Sequence[QParams], **others: Any
    ) -> list[Result]:
        if isinstance(x, QArray):
            return [*integer_svdf(x, bias=bias, rank=self.rank, out=out, **others)]
        return self.in_float(x, bias=bias, **others)

    def bias_scales(self, tensors: Mapping[str, Tensor]) -> Mapping[str, np.ndarray]:
        if "bias" not in tensors or not tensors["x"].is_quantized:
            return {}
        return {"bias": bias_scale(tensors["memory"], tensors["time_weights"])}

    def macs(self, shapes: Mapping[str, Shape]) -> int:
        return shapes["x"][0] * (prod(shapes["weights"]) + prod(shapes["time_weights"]))

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return operand in ("x", "memory")


def _directions(operands: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The operands of the forward and of the backward LSTM, each under an LSTM's names."""
    return [
        {role.removeprefix(way): x for role, x in operands.items() if role.startswith(way)}
        for way in ("forward_", "backward_")
    ]


def _state_and_weights(operands: Mapping[str, Any]) -> tuple[lstm.State, lstm.Weights]:
    """The state, and the weights gate by gate."""
    gates = {
        name: lstm.Gate(*(operands.get(f"{name}_{part}") for part in lstm.Gate._fields))
        for name in lstm.GATES
        if f"{name}_weights" in operands
    }
    weights = lstm.Weights(gates, operands.get("projection"), operands.get("projection_bias"))
    return lstm.State(operands["hidden"], operands["cell"]), weights


def _output_size(batch: int, inputs: int, shapes: Mapping[str, Shape], aux: int = 0) -> int:
    """The size of the output, or a `ValueError` if the weights and the state do not fit.

    Args:
        batch: How many sequences there are.
        inputs: The size of the input at one step.
        shapes: Of every operand but the inputs.
        aux: The size of the second input, if the gates read one.
    """
    _check_roles(shapes)
    matrices = shapes["output_weights"], shapes["output_recurrent"]
    require(all(matrices), "the weights must not be scalars", *matrices)
    cells, outputs = matrices[0][0], matrices[1][-1]
    sizes = inputs, aux, cells, outputs
    require(max(sizes) <= _MOST_TERMS, f"its sizes must be at most {_MOST_TERMS}", max(sizes))
    fits = "projection" in shapes or outputs == cells
    require(fits, "without a projection it must have an output for each cell", outputs, cells)

    allowed: dict[str, list[Shape]] = {
        "weights": [(cells, inputs)],
        "aux": [(cells, aux)],
        "recurrent": [(cells, outputs), (cells,)] if outputs == cells else [(cells, outputs)],
        "projection": [(outputs, cells)],
    }
    states = {"hidden": outputs, "cell": cells}
    for role, shape in shapes.items():
        if role in states:
            fits = prod(shape) == batch * states[role]
            require(fits, f"its {role} state must be {batch} x {states[role]}", shape)
        else:
            vector = (outputs,) if role == "projection_bias" else (cells,)
            choices = allowed.get(_part(role), [vector])
            require(shape in choices, f"its {role} must have shape {choices[0]}", shape)
    return outputs


def _check_roles(shapes: Mapping[str, Shape]) -> None:
    """Each optional part must be there for every gate that can have it, or for none."""
    gates = lstm.GATES if "input_weights" in shapes else lstm.GATES[1:]
    parts = ["weights", "recurrent", "bias"]
    parts += [part for part in ("peephole", "norm", "aux") if f"forget_{part}" in shapes]
    roles = {f"{gate}_{part}" for gate in gates for part in parts} - {"cell_peephole"}
    if "projection" in shapes:
        roles |= {"projection", "projection_bias"} & shapes.keys()
    odd = sorted({*roles, "hidden", "cell"} ^ shapes.keys())
    require(not odd, "its optional operands must come in whole sets", f"a lack or excess of {odd}")


def _part(role: str) -> str:
    """The last word of an operand's name, such as "weights"."""
    return role.split("_")[-1]
