"""The operators that keep their state in variable tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

from quant._graph import layers
from quant._graph.tensor import Shape
from quant._ops.recurrent.lstm import GATES
from quant.tflite._operators.base import Operator, Options

_WEIGHTS = (
    *(f"{gate}_weights" for gate in GATES),
    *(f"{gate}_recurrent" for gate in GATES),
    *(f"{gate}_peephole" for gate in GATES if gate != "cell"),
    *(f"{gate}_bias" for gate in GATES),
    "projection",
    "projection_bias",
)
_STATE = ("hidden", "cell")
_ONE_WAY = ("x", *_WEIGHTS, *_STATE, *(f"{gate}_norm" for gate in GATES))


def _both_ways(*roles: str) -> tuple[str, ...]:
    return tuple(f"{way}_{role}" for way in ("forward", "backward") for role in roles)


_BOTH_WAYS = (
    "x",
    *_both_ways(*_WEIGHTS),
    *_both_ways(*_STATE),
    "aux_x",
    *_both_ways(*(f"{gate}_aux" for gate in GATES)),
)


def _optional(roles: tuple[str, ...]) -> tuple[str, ...]:
    """All but the input and the state. The layer checks which weights go together."""
    return tuple(role for role in roles if role != "x" and not role.endswith(_STATE))


_OPTIONS = ("recurrent_activation", "asymmetric_quantize_inputs")
_LSTM_OPTIONS = (*_OPTIONS, "proj_clip", "cell_clip")


@dataclass(frozen=True)
class _Lstm(Operator):
    """An LSTM on codes has five intermediate tensors: one for each gate, and the gated output."""

    reads_intermediates: bool = True

    def to_layer(self, options: Options, shapes: Mapping[str, Shape]) -> layers.Layer:
        options = {name: value for name, value in options.items() if name != "kernel_type"}
        inner = [params or (0.0, 0) for params in options.pop("intermediates")]
        if len(inner) == 5:
            options["gate_scales"] = tuple(scale for scale, _ in inner[:4])
            options["gated_scale"], options["gated_zero_point"] = inner[4]
        elif len(inner) == 12:
            raise NotImplementedError(f"{self.layer.label} with 8-bit gates")
        return super().to_layer(options, shapes)


OPERATORS = {
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _Lstm(
        layers.Lstm,
        _ONE_WAY,
        optional=_optional(_ONE_WAY),
        table="UnidirectionalSequenceLSTM",
        options=(*_LSTM_OPTIONS, "time_major"),
    ),
    "LSTM": _Lstm(
        layers.LstmStep,
        _ONE_WAY,
        optional=_optional(_ONE_WAY),
        table="LSTM",
        options=(*_LSTM_OPTIONS, "kernel_type"),
    ),
    "BIDIRECTIONAL_SEQUENCE_LSTM": Operator(
        layers.BidirectionalLstm,
        _BOTH_WAYS,
        optional=_optional(_BOTH_WAYS),
        table="BidirectionalSequenceLSTM",
        options=(*_LSTM_OPTIONS, "time_major", "merge_outputs"),
    ),
    "SVDF": Operator(
        layers.Svdf,
        ("x", "weights", "time_weights", "bias", "memory"),
        optional=("bias",),
        table="SVDF",
        options=(*_OPTIONS, "rank"),
    ),
}
