"""The LSTM layers. `lstm_operands.py` names their operands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._graph.layers.base import Layer, Result, require
from quant._graph.layers.lstm_operands import check_shapes, count_macs, gather, has_kernel
from quant._graph.tensor import Shape, Tensor, bias_scale
from quant._ops.recurrent import lstm
from quant._ops.recurrent.integer_lstm import integer_lstm
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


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

    @classmethod
    def accepts(cls, operands: Mapping[str, str], results: Sequence[str]) -> bool:
        return has_kernel(operands) and {*results} == {operands["x"]}

    def macs(self, shapes: Mapping[str, Shape]) -> int:
        return count_macs(shapes)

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
        size = check_shapes(x[1] if self.time_major else x[0], x[2], operands)
        return [(*x[:2], size), operands["hidden"], operands["cell"]]

    def in_float(self, x: Array, **operands: Any) -> list[Result]:
        outputs, state = lstm.float_lstm(x, *gather(operands), self.options(self.time_major))
        return [outputs, *state]

    def in_integers(self, x: Result, *, out: Sequence[QParams], **operands: Any) -> list[Result]:
        if not isinstance(x, QArray):
            return Lstm.in_float(self, x, **operands)
        gate_scales = dict(zip(lstm.GATES, self.gate_scales, strict=False))
        inner = lstm.Inner(gate_scales, self.gated_scale, self.gated_zero_point)
        return [*integer_lstm(x, *gather(operands), self.options(self.time_major), inner, out)]

    def bias_scales(self, tensors: Mapping[str, Tensor]) -> Mapping[str, np.ndarray]:
        x, (_, weights) = tensors["x"], gather(tensors)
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


@dataclass(frozen=True)
class LstmStep(Lstm):
    """One step of an LSTM, on `x` of shape `(batch, inputs)`."""

    label = "LSTM"

    def shape(self, x: Shape, **operands: Shape) -> list[Shape]:
        self.check_input(x, 2)
        return [(x[0], check_shapes(x[0], x[1], operands)), operands["hidden"], operands["cell"]]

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

    @classmethod
    def accepts(cls, operands: Mapping[str, str], results: Sequence[str]) -> bool:
        return super().accepts(operands, results) and operands["x"] == "float32"

    def shape(self, x: Shape, aux_x: Shape | None = None, **operands: Shape) -> list[Shape]:
        self.check_input(x, 3)
        forward, backward = _directions(operands)
        crossed = "forget_aux" in forward
        require(crossed == ("forget_aux" in backward), "aux weights must go both ways", "one")
        if crossed or aux_x is not None:
            fits = aux_x is not None and aux_x[:-1] == x[:-1] and (crossed or aux_x == x)
            require(fits, "the second input must fit the first", aux_x, x)
        batch, aux = x[1] if self.time_major else x[0], aux_x[2] if aux_x else 0
        sizes = [check_shapes(batch, x[2], shapes, aux) for shapes in (forward, backward)]
        outputs: list[Shape] = [
            (*x[:2], n) for n in ([sum(sizes)] if self.merge_outputs else sizes)
        ]
        return outputs + [operands[role] for role in self.variables]

    def in_float(self, x: Array, aux_x: Array | None = None, **operands: Any) -> list[Result]:
        forward, backward = _directions(operands)
        options, aux = self.options(self.time_major), aux_x if "forget_aux" in forward else None

        def reverse(sequence: Array) -> Array:
            return jnp.flip(sequence, 0 if self.time_major else 1)

        ahead, first = lstm.float_lstm(x, *gather(forward), options, aux)
        if aux is not None:
            aux = reverse(aux)
        elif aux_x is not None:
            x = aux_x
        behind, second = lstm.float_lstm(reverse(x), *gather(backward), options, aux)
        outputs = [ahead, reverse(behind)]
        return [
            *([jnp.concatenate(outputs, -1)] if self.merge_outputs else outputs),
            *first,
            *second,
        ]

    def in_integers(self, *, out: Sequence[None], **operands: Any) -> list[Result]:
        return self.in_float(**operands)


def _directions(operands: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The operands of the forward and of the backward LSTM, each under an LSTM's names."""
    return [
        {role.removeprefix(way): x for role, x in operands.items() if role.startswith(way)}
        for way in ("forward_", "backward_")
    ]
