"""The LSTM layer of a `.tflite` model, on real values and on codes."""

from quant._ops.lstm.floats import float_lstm
from quant._ops.lstm.grids import Inner
from quant._ops.lstm.integers import integer_lstm
from quant._ops.lstm.layer_norm import NORMALIZED_SCALE
from quant._ops.lstm.parts import GATES, Gate, Options, State, Weights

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
