"""Operators that compute on each element, or reduce axes."""

from quant._graph import layers
from quant.tflite._operators.spelling import Operator, with_settings


def _binary(layer: type[layers.Layer], table: str) -> Operator:
    return Operator(layer, ("a", "b"), table=table, options=("activation",))


OPERATORS: dict[str, Operator] = {
    "ADD": _binary(layers.Add, "Add"),
    "SUB": _binary(layers.Subtract, "Sub"),
    "MUL": _binary(layers.Multiply, "Mul"),
    "MEAN": with_settings(layers.Mean, "axes", table="Reducer", options=("keep_dims",)),
    "SOFTMAX": Operator(layers.Softmax, table="Softmax", options=("beta",)),
    "LOGISTIC": Operator(layers.Logistic),
    "TANH": Operator(layers.Tanh),
    "HARD_SWISH": Operator(layers.HardSwish, version=1),
    "RELU": Operator(layers.Relu),
    "RELU6": Operator(layers.Relu6),
    "LEAKY_RELU": Operator(layers.LeakyRelu, table="LeakyRelu", options=("alpha",)),
    "ARG_MAX": with_settings(layers.ArgMax, "axis", table="ArgMax"),
    "QUANTIZE": Operator(layers.Quantize, version=1),
    "DEQUANTIZE": Operator(layers.Dequantize),
}
