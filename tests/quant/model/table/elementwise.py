"""Arithmetic, activations, reductions and conversions."""

import numpy as np

from tests.quant.model import layer_references as reference
from tests.quant.model.layer_cases import (
    CODES,
    NARROW,
    OTHER,
    RELU,
    RELU6,
    UNIT,
    Case,
    Constant,
    Operator,
    Scaled,
    Tied,
    Typed,
    X,
    Y,
)

OPERATORS = {
    "ADD": Operator(
        np.add,
        [
            Case("broadcast", [X, Y], **RELU),
            Case("constant first", [Constant((4,)), X]),
            Case("both broadcast", [Y, Constant((7, 1, 4))], **RELU6),
            Case("to itself", [X, X], OTHER),
        ],
    ),
    "SUB": Operator(
        np.subtract,
        [
            Case("broadcast", [Y, X], **UNIT),
            Case("constant first", [Constant((6, 1)), X]),
            Case("constant second", [X, Constant((4,))], **RELU),
        ],
    ),
    "MUL": Operator(
        np.multiply,
        [
            Case("broadcast", [X, Y], Scaled(0.2)),
            Case("by a scalar", [X, Constant(())], **RELU6),
            Case("constant first", [Constant((6, 4)), X], OTHER),
            Case("by itself", [X, X], Scaled(0.3)),
        ],
    ),
    "MEAN": Operator(
        reference.mean,
        [
            Case("over space", [X, [1, 2]], Scaled(0.01), keepDims=True),
            Case("over channels", [X, -1], NARROW),
            Case("same parameters", [X, [1, 3]], Tied()),
        ],
    ),
    "ARG_MAX": Operator(
        reference.arg_max,
        [
            Case("int64", [X, 3], Typed(np.int64), outputType="INT64"),
            Case("int32", [X, [-2]], Typed(np.int32), outputType="INT32"),
        ],
        clips=False,
    ),
    "SOFTMAX": Operator(
        reference.softmax, [Case("beta", [X], Scaled(1 / 256, -128), beta=0.7)], clips=False
    ),
    "LOGISTIC": Operator(
        reference.logistic, [Case("plain", [X], Scaled(1 / 256, -128))], clips=False
    ),
    "TANH": Operator(np.tanh, [Case("plain", [X], Scaled(1 / 128, 0))], clips=False),
    "HARD_SWISH": Operator(reference.hard_swish, [Case("narrow", [X], NARROW), Case("wide", [X])]),
    "RELU": Operator(lambda x: np.maximum(x, 0), [Case("narrow", [X], NARROW), Case("wide", [X])]),
    "RELU6": Operator(
        lambda x: np.clip(x, 0, 6), [Case("narrow", [X], NARROW), Case("wide", [X], Scaled(0.07))]
    ),
    "LEAKY_RELU": Operator(
        reference.leaky_relu,
        [Case("narrow", [X], NARROW, alpha=0.2), Case("wide", [X], OTHER, alpha=0.6)],
    ),
    "QUANTIZE": Operator(
        lambda x: x,
        [
            Case("to int8", [X], Typed(np.int8, 0.03, 9)),
            Case("to uint8", [X], Typed(np.uint8, 0.04, 100)),
        ],
    ),
    "DEQUANTIZE": Operator(
        lambda x: x, [Case("plain", [X], Typed(np.float32), dtypes=CODES)], clips=False
    ),
}
