"""Every operator that a model may hold, with its float reference and its cases.

`test_layer_table.py` takes each case's values and gradients to the reference, and `test_layers.py`
takes its bits to LiteRT.
"""

import numpy as np

from tests.quant.model import layer_references as reference
from tests.quant.model.layer_cases import (
    CODES,
    Bias,
    Case,
    Constant,
    Input,
    Kernel,
    Operator,
    Scaled,
    Tied,
    Typed,
)

X, Y = Input("x", (1, 7, 6, 4)), Input("y", (1, 1, 6, 1))

RELU = {"fusedActivationFunction": "RELU"}
RELU6 = {"fusedActivationFunction": "RELU6"}
UNIT = {"fusedActivationFunction": "RELU_N1_TO_1"}

NARROW = Scaled(0.025, 4)
"""A result whose range cuts off the tails of most layers."""

OTHER = Scaled(0.08)
"""A result whose parameters are far from an input's."""


def conv(name, kernel, *results, bias=True, **options):
    operands = [X, Kernel(kernel), Bias()] if bias else [X, Kernel(kernel)]
    return Case(name, operands, *results, **{"strideH": 1, "strideW": 1} | options)


def depthwise(name, kernel, *results, bias=True, **options):
    weights = Kernel(kernel, axis=3)
    operands = [X, weights, Bias(axis=3)] if bias else [X, weights]
    defaults = {"strideH": 1, "strideW": 1, "depthMultiplier": kernel[3] // X.shape[3]}
    return Case(name, operands, *results, **defaults | options)


def moving(function, cases, steps=0):
    """An operator whose kernel takes no notice of the result's parameters."""
    return Operator(function, cases, steps, clips=False, moves_codes=True)


def pool_cases():
    window = {"filterHeight": 3, "filterWidth": 2, "strideH": 2, "strideW": 1}
    return [
        Case("padded", [X], **window),
        Case("valid", [X], padding="VALID", **window, **UNIT),
        Case("other parameters", [X], OTHER, dtypes=CODES, **window, **RELU6),
    ]


def resize_cases():
    return [
        Case("asymmetric", [X, [12, 4]]),
        Case("aligned corners", [X, [12, 4]], alignCorners=True),
        Case("half pixels", [X, [12, 4]], halfPixelCenters=True),
        Case("other parameters", [X, [3, 9]], OTHER, dtypes=CODES),
    ]


OPERATORS = {
    "CONV_2D": Operator(
        reference.conv,
        [
            conv("strided", (5, 3, 2, 4), strideH=2, **RELU6),
            conv("dilated", (3, 2, 3, 4), NARROW, padding="VALID", dilationHFactor=2),
            conv("grouped pointwise", (6, 1, 1, 2), **UNIT),
            conv("grouped", (4, 2, 2, 2), strideW=2, dilationWFactor=2, **RELU),
            conv("no bias", (2, 3, 3, 4), bias=False, in_litert=False),
        ],
    ),
    "DEPTHWISE_CONV_2D": Operator(
        reference.depthwise_conv,
        [
            depthwise("multiplier", (1, 3, 3, 8), NARROW, strideH=2, strideW=2),
            depthwise("dilated", (1, 2, 2, 4), dilationWFactor=3, **RELU),
            depthwise("no bias", (1, 2, 3, 4), bias=False, padding="VALID", strideH=2, **RELU6),
        ],
    ),
    "FULLY_CONNECTED": Operator(
        reference.fully_connected,
        [
            Case("flattening", [X, Kernel((5, 168)), Bias()], **RELU),
            Case("no bias", [X, Kernel((5, 4)), None], NARROW, keepNumDims=True),
            Case("kept axes", [X, Kernel((3, 4)), Bias()], keepNumDims=True, **UNIT),
        ],
    ),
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
    "AVERAGE_POOL_2D": moving(reference.average_pool, pool_cases(), steps=0.5),
    # A fused activation's bound is rounded to a code.
    "MAX_POOL_2D": moving(reference.max_pool, pool_cases(), steps=0.5),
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
    "RESHAPE": moving(
        reference.reshape,
        [
            Case("other parameters", [X], OTHER, newShape=[-1, 168]),
            Case("shape operand", [X, [1, -1, 8]]),
        ],
    ),
    "SQUEEZE": moving(
        lambda x, squeezeDims: x.squeeze(tuple(squeezeDims)),
        [
            Case("one axis", [Y], squeezeDims=[-3]),
            Case("other parameters", [Y], OTHER, dtypes=CODES, squeezeDims=[1, 3]),
        ],
    ),
    "EXPAND_DIMS": moving(
        lambda x, axis: np.expand_dims(x, axis.item()), [Case("negative axis", [X, -2])]
    ),
    "TRANSPOSE": moving(
        np.transpose,
        [
            Case("channels first", [X, [0, 3, 1, 2]]),
            Case("other parameters", [X, [0, 2, 1, 3]], OTHER, dtypes=CODES),
        ],
    ),
    "PAD": moving(
        np.pad,
        [
            Case("uneven", [X, [[0, 0], [1, 0], [2, 1], [0, 3]]]),
            Case("other parameters", [X, [[0, 0], [0, 1], [1, 0], [0, 0]]], OTHER, dtypes=CODES),
        ],
    ),
    "CONCATENATION": Operator(
        lambda *parts, axis: np.concatenate(parts, axis),
        [
            Case("repeated", [X, Constant((1, 2, 6, 4), tied=True), X], Tied(), axis=-3),
            Case("two inputs", [X, Input("z", (1, 7, 6, 2), tied=True)], Tied(), axis=3),
            # Only the uint8 kernel rescales.
            Case("in part", [X, Constant((1, 2, 6, 4)), X], Tied(), dtypes=[np.uint8], axis=-3),
            Case("rescaled", [Constant((1, 7, 1, 4)), X], Scaled(0.04), dtypes=[np.uint8], axis=2),
        ],
    ),
    "RESIZE_BILINEAR": moving(reference.resize_bilinear, resize_cases(), steps=2),
    "RESIZE_NEAREST_NEIGHBOR": moving(reference.resize_nearest, resize_cases()),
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


def cases(dtype):
    """`(kind, operator, case)` for each case that is tried in a dtype."""
    for kind, operator in OPERATORS.items():
        for case in operator.cases:
            if dtype in case.dtypes:
                yield kind, operator, case
