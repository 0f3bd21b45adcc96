"""The LSTM layer of a `.tflite` model, on real values and on codes."""

from quant._ops.recurrent.lstm.floats import float_lstm
from quant._ops.recurrent.lstm.grids import Inner
from quant._ops.recurrent.lstm.integers import integer_lstm
from quant._ops.recurrent.lstm.layer_norm import NORMALIZED_SCALE
from quant._ops.recurrent.lstm.parts import GATES, Gate, Options, State, Weights

__all__ = [
    "GATES",
    "NORMALIZED_SCALE",
    "Gate",
    "Inner",
    "Options",
    "State",
    "Weights",
    "float_lstm",
    "integer_lstm",
]
