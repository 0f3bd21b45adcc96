"""Convolutions and matrix products."""

import numpy as np

from tests.quant.model import layer_references as reference
from tests.quant.model.layer_cases import (
    NARROW,
    RELU,
    RELU6,
    UNIT,
    Bias,
    Case,
    Constant,
    Input,
    Kernel,
    Operator,
    Scaled,
    X,
)


def conv(name, kernel, *results, bias=True, **options):
    operands = [X, Kernel(kernel), Bias()] if bias else [X, Kernel(kernel)]
    return Case(name, operands, *results, **{"strideH": 1, "strideW": 1} | options)


def depthwise(name, kernel, *results, bias=True, **options):
    weights = Kernel(kernel, axis=3)
    operands = [X, weights, Bias(axis=3)] if bias else [X, weights]
    defaults = {"strideH": 1, "strideW": 1, "depthMultiplier": kernel[3] // X.shape[3]}
    return Case(name, operands, *results, **defaults | options)


class LastBias:
    """The bias that follows a shape, a kernel and an input."""

    def make(self, b, earlier):
        _, kernel, x = earlier
        return b.bias(x, kernel, 0)


SIGNED = (np.float32, np.int8)

OPERATORS = {
    "TRANSPOSE_CONV": Operator(
        reference.transpose_conv,
        [
            Case(
                "strided",
                [[1, 13, 18, 3], Kernel((3, 5, 2, 4)), X, LastBias()],
                Scaled(0.004),
                strideH=2,
                strideW=3,
                **RELU,
            ),
        ],
    ),
    "BATCH_MATMUL": Operator(
        reference.batch_matmul,
        [
            Case("computed", [X, Input("z", (1, 1, 3, 4))], Scaled(0.3), dtypes=SIGNED, adjY=True),
            Case("constant", [X, Constant((6, 2))], Scaled(0.1), dtypes=SIGNED, adjX=True),
        ],
    ),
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
}
